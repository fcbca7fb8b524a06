"""Tiny random models of several families, each with its plain transformers twin."""

import copy
import warnings
from functools import cache
from importlib.metadata import version

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformer_lens.model_bridge import TransformerBridge

import steerlens as sl
from steerlens.gpt1 import from_transformers

TL3 = version("transformer-lens").startswith("3.")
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
# TransformerLens 3 has HookedTransformer, and only 4 has a working GPT-1 bridge.
FAMILIES = [*CONFIGS, "hooked-gpt2" if TL3 else "bridge-gpt1"]
FUSED = ["gpt1", "gpt2", "llama", *["hooked-gpt2"] * TL3]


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


def reference(family):
    """The plain transformers model, with random norms and biases so that none can be skipped."""
    torch.manual_seed(0)
    config = copy.deepcopy(CONFIGS[family.rpartition("-")[2]])
    model = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.config.architectures = [type(model).__name__]
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def blocks(plain):
    """A transformers model's list of blocks."""
    return getattr(plain.base_model, "h", None) or plain.base_model.layers


def build(family, dtype=torch.float32, device="cpu"):
    """A new TransformerLens model with the weights of `reference(family)`."""
    plain = reference(family).to(device, dtype)
    if family == "gpt1":
        return from_transformers(plain, tokenizer(pad_token=END))
    with warnings.catch_warnings(action="ignore"):
        if family == "hooked-gpt2":
            return _hooked_gpt2(plain)
        return TransformerBridge.boot_transformers(
            f"tiny-{family}", hf_model=plain, tokenizer=tokenizer(), device=device, dtype=dtype
        )


def _hooked_gpt2(plain):
    """Folded and centred, as `HookedTransformer.from_pretrained` leaves it."""
    from transformer_lens import HookedTransformer, HookedTransformerConfig
    from transformer_lens.pretrained.weight_conversions import convert_gpt2_weights

    cfg = HookedTransformerConfig(
        n_layers=LAYERS,
        d_model=WIDTH,
        d_head=8,
        n_ctx=CONTEXT,
        d_vocab=VOCAB,
        act_fn="gelu_new",
        normalization_type="LNPre",
        original_architecture="GPT2LMHeadModel",
        device=str(plain.device),
        dtype=plain.dtype,
    )
    model = HookedTransformer(cfg)
    model.tokenizer, cfg.tokenizer_prepends_bos = tokenizer(), False
    model.load_and_process_state_dict(convert_gpt2_weights(plain, cfg))
    return model


def vector(layer=1, seed=0, norm=3.0):
    values = torch.randn(WIDTH, generator=torch.Generator().manual_seed(seed))
    values -= values.mean()  # so that projections agree between raw and centred models
    return sl.SteeringVector(values * norm / values.norm(), layer, resid_norm=6.0)


def vowels(text):
    """A scorer that varies on a random model's gibberish."""
    return sum(map(text.count, "aeiou")) / (len(text) + 1)
