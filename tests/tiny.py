"""Tiny random models of several families, each with its plain transformers twin."""

import copy
import string
import warnings
from functools import cache
from importlib.metadata import version

import torch
import transformers as hf
from packaging.version import Version
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformer_lens.model_bridge import TransformerBridge

import steerlens as sl
from steerlens.models.gpt1 import from_transformers

TL3 = version("transformer-lens").startswith("3.")
LOSES_CACHE = TL3 and Version(hf.__version__) >= Version("5.24")
"""Whether a bridge's own cached passes are wrong, steered or not."""
LAYERS, WIDTH, VOCAB, CONTEXT = 3, 32, 500, 96
END = "<|endoftext|>"
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
PROMPTS = ["the room was", "we sat down for dinner and then", "it", "the room was very"]

_COMMON = {"vocab_size": VOCAB, "initializer_range": 0.15, "bos_token_id": 0, "eos_token_id": 0}
_GPT = {"n_layer": LAYERS, "n_embd": WIDTH, "n_head": 4, "n_positions": CONTEXT}
_MODERN = {
    "num_hidden_layers": LAYERS,
    "hidden_size": WIDTH,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "max_position_embeddings": CONTEXT,
}
_GROUPED = _MODERN | {"num_key_value_heads": 2, "head_dim": 8}
CONFIGS = {
    "gpt1": hf.OpenAIGPTConfig(**_COMMON | _GPT | {"bos_token_id": None, "eos_token_id": None}),
    "gpt2": hf.GPT2Config(**_COMMON, **_GPT),
    "llama": hf.LlamaConfig(**_COMMON, **_GROUPED),
    "neox": hf.GPTNeoXConfig(**_COMMON, **_MODERN),
    "qwen2": hf.Qwen2Config(**_COMMON, **_GROUPED),
    "gemma2": hf.Gemma2Config(**_COMMON, **_GROUPED, sliding_window=6, pad_token_id=None),
    "bloom": hf.BloomConfig(**_COMMON, n_layer=LAYERS, hidden_size=WIDTH, n_head=4),
}
_WINDOWED = _GROUPED | {"sliding_window": 6, "pad_token_id": None}
_MIXED = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_EXPERTS = {"num_experts_per_tok": 2}
# More families, for the tests of the engine alone.
MORE = {
    "qwen3": hf.Qwen3Config(**_COMMON, **_WINDOWED, **_MIXED, use_sliding_window=True),
    "qwen3_moe": hf.Qwen3MoeConfig(
        **_COMMON, **_GROUPED, **_EXPERTS, num_experts=4, moe_intermediate_size=16
    ),
    "mistral": hf.MistralConfig(**_COMMON, **_WINDOWED),
    "mixtral": hf.MixtralConfig(**_COMMON, **_WINDOWED, **_EXPERTS, num_local_experts=4),
    "gemma3": hf.Gemma3TextConfig(**_COMMON, **_WINDOWED, **_MIXED),
    "phi3": hf.Phi3Config(**_COMMON, **_WINDOWED),
    "granite": hf.GraniteConfig(
        **_COMMON,
        **_GROUPED,
        logits_scaling=0.25,
        residual_multiplier=0.5,
        embedding_multiplier=2.0,
    ),
    "cohere": hf.CohereConfig(**_COMMON, **_GROUPED, logit_scale=0.5, pad_token_id=None),
    "olmo2": hf.Olmo2Config(**_COMMON, **_GROUPED, pad_token_id=None),
    "smollm3": hf.SmolLM3Config(**_COMMON, **_GROUPED, no_rope_layers=[1, 0, 1], pad_token_id=None),
}
# Models that the engine cannot pack, or whose layout is unusual.
ODD = {
    "wide_heads": hf.LlamaConfig(**_COMMON, **_GROUPED | {"head_dim": 12}),
    "mamba": hf.MambaConfig(**_COMMON, hidden_size=WIDTH, num_hidden_layers=LAYERS, state_size=4),
    "opt350": hf.OPTConfig(
        **_COMMON, **_MODERN, ffn_dim=48, word_embed_proj_dim=16, do_layer_norm_before=False
    ),
}
# TransformerLens 3 has HookedTransformer, and only 4 has a working GPT-1 bridge.
FAMILIES = [*CONFIGS, "hooked-gpt2" if TL3 else "bridge-gpt1"]
# TransformerLens 3 gets Cohere's rotary embedding wrong, and is refused.
PACKED = [name for name in (*CONFIGS, *MORE) if name not in ("bloom", "cohere" * TL3)]
FAST = [*PACKED, *["hooked-gpt2", "hooked-neox", "hooked-gemma2"] * TL3]


@cache
def _bpe():
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    pairs = sl.Pairs.builtin()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=[END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator([*pairs.positive, *pairs.negative, *sl.builtin_prompts()], trainer)
    return bpe


def tokenizer(**special):
    """A small byte-level tokenizer whose BOS, EOS and pad are one token, as GPT-2's are."""
    special = special or {"bos_token": END, "eos_token": END, "pad_token": END}
    made = hf.PreTrainedTokenizerFast(
        tokenizer_object=copy.deepcopy(_bpe()), chat_template=TEMPLATE, **special
    )
    # Without these, TransformerLens 3 would try to load the tokenizer again by name.
    made.init_kwargs |= {"name_or_path": "tiny", "add_bos_token": True}
    return made


def gpt1_tokenizer():
    """transformers' tokenizer for GPT-1, with letters and a few merges."""
    merges = [("t", "h"), ("th", "e</w>"), ("w", "a"), ("o", "o"), ("e", "r")]
    letters = [letter + end for letter in string.ascii_lowercase + ",." for end in ("", "</w>")]
    entries = ["<unk>", "⠔", *letters, *map("".join, merges)]
    return hf.OpenAIGPTTokenizer(vocab={entry: n for n, entry in enumerate(entries)}, merges=merges)


def reference(family):
    """The plain transformers model, with random norms and biases so that none can be skipped."""
    torch.manual_seed(0)
    config = copy.deepcopy((CONFIGS | MORE | ODD)[family.rpartition("-")[2]])
    model = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.config.architectures = [type(model).__name__]
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def with_massive(string, family="llama"):
    """A model in which this token has 40 times the usual norm, as Pythia's first period does."""
    plain, (token,) = reference(family), tokenizer().encode(string)
    plain.get_output_embeddings().weight = copy.deepcopy(plain.get_output_embeddings().weight)
    plain.config.tie_word_embeddings = False
    plain.get_input_embeddings().weight.data[token, 3] = 400
    return plain


def blocks(plain):
    """A transformers model's list of blocks."""
    base = getattr(plain.base_model, "decoder", plain.base_model)
    return getattr(base, "h", None) or base.layers


def build(family, dtype=torch.float32, device="cpu"):
    """A new TransformerLens model with the weights of `reference(family)`."""
    plain = reference(family).to(device, dtype)
    if family.startswith(("plain-", "peft-")):
        return with_tokenizer(with_lora(plain) if "peft" in family else plain)
    if family == "gpt1":
        return from_transformers(plain, tokenizer(pad_token=END))
    with warnings.catch_warnings(action="ignore"):
        if family.startswith("hooked-"):
            return _hooked(family.removeprefix("hooked-"), plain)
    return bridged(plain, f"tiny-{family}")


def with_tokenizer(plain):
    """Its tokenizer adds a BOS, so that it reads the very tokens that its bridge does."""
    plain.tokenizer = tokenizer()
    if plain.config.model_type != "openai-gpt":
        plain.tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            f"{END} $A", special_tokens=[(END, 0)]
        )
    return plain


def with_lora(plain, targets="all-linear", **options):
    torch.manual_seed(1)
    config = LoraConfig(
        r=2, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM", **options
    )
    with warnings.catch_warnings(action="ignore"):
        return get_peft_model(plain, config).eval()


def bridged(plain, name="tiny", tokens=None):
    with warnings.catch_warnings(action="ignore"):
        return TransformerBridge.boot_transformers(
            name,
            hf_model=plain,
            tokenizer=tokens or tokenizer(),
            device=plain.device,
            dtype=plain.dtype,
        )


_HOOKED = {
    "gpt2": {"act_fn": "gelu_new", "normalization_type": "LNPre"},
    "neox": {
        "act_fn": "gelu",
        "d_mlp": 48,
        "positional_embedding_type": "rotary",
        "rotary_dim": 2,
        "parallel_attn_mlp": True,
    },
    "gemma2": {
        "act_fn": "gelu_pytorch_tanh",
        "d_mlp": 48,
        "gated_mlp": True,
        "normalization_type": "RMS",
        "final_rms": True,
        "eps": 1e-6,
        "positional_embedding_type": "rotary",
        "n_key_value_heads": 2,
        "attn_scale": 16,
        "use_normalization_before_and_after": True,
        "use_local_attn": True,
        "window_size": 6,
        "attn_types": ["local", "global", "local"],
        "attn_scores_soft_cap": 50.0,
        "output_logits_soft_cap": 30.0,
    },
}


def _hooked(family, plain):
    """GPT-2 is folded and centred, as `HookedTransformer.from_pretrained` leaves it."""
    from transformer_lens import HookedTransformer, HookedTransformerConfig
    from transformer_lens.pretrained import weight_conversions

    cfg = HookedTransformerConfig(
        n_layers=LAYERS,
        d_model=WIDTH,
        d_head=8,
        n_ctx=CONTEXT,
        d_vocab=VOCAB,
        original_architecture=type(plain).__name__,
        device=str(plain.device),
        dtype=plain.dtype,
        **_HOOKED[family],
    )
    model = HookedTransformer(cfg)
    model.tokenizer, cfg.tokenizer_prepends_bos = tokenizer(), False
    convert = getattr(weight_conversions, f"convert_{family.replace('gemma2', 'gemma')}_weights")
    steps = ("fold_ln", "center_writing_weights", "center_unembed", "fold_value_biases")
    model.load_and_process_state_dict(convert(plain, cfg), **dict.fromkeys(steps, family == "gpt2"))
    return model


def greedy(model, tokens, count, **options):
    """The model's own `generate`."""
    if hasattr(model, "cfg"):
        options |= {"stop_at_eos": False, "verbose": False}
    else:
        options |= {
            "eos_token_id": None,
            "pad_token_id": 0,
            "attention_mask": options.get("attention_mask", torch.ones_like(tokens)),
        }
    return model.generate(tokens, max_new_tokens=count, do_sample=False, **options)


def vector(layer=1, seed=0, norm=3.0, site="resid_post"):
    values = torch.randn(WIDTH, generator=torch.Generator().manual_seed(seed))
    values -= values.mean()  # so that projections agree between raw and centred models
    return sl.SteeringVector(values * norm / values.norm(), layer, site=site, resid_norm=6.0)


def vowels(text):
    """A scorer that varies on a random model's gibberish."""
    return sum(map(text.count, "aeiou")) / (len(text) + 1)
