"""Architectures and checkpoints that need more than `from_pretrained` and a bridge."""

import gc
import shutil

import huggingface_hub
import peft
import pytest
import torch
import transformers as hf

import steerlens as sl
from steerlens.data.tokenizing import encode
from steerlens.engine import Request, Sampling, completions, in_order, run
from steerlens.models import adapt
from steerlens.models.loading import loader_of
from steerlens.storage.identity import ModelRecord
from tests import naive, shrinking, tiny

SIZES = tiny._COMMON | tiny._MODERN
GROUPED = tiny._COMMON | tiny._GROUPED
IDS = (5, 9, 2, 44, 71)
CONFIGS = {
    "deepseek": hf.DeepseekV3Config(
        **SIZES,
        num_key_value_heads=4,
        kv_lora_rank=8,
        q_lora_rank=8,
        qk_rope_head_dim=4,
        qk_nope_head_dim=4,
        v_head_dim=8,
    ),
    "mpt": hf.MptConfig(**tiny._COMMON, d_model=32, n_heads=4, n_layers=3, max_seq_len=96),
    "falcon": hf.FalconConfig(**SIZES, alibi=True, multi_query=False, parallel_attn=False),
    "afmoe": hf.AfmoeConfig(
        **GROUPED, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16
    ),
    "granite_hybrid": hf.GraniteMoeHybridConfig(
        **SIZES,
        num_local_experts=4,
        shared_intermediate_size=16,
        layer_types=["mamba", "attention", "mamba"],
        mamba_n_heads=4,
        mamba_d_state=8,
        mamba_chunk_size=8,
    ),
}


def made(config, auto=hf.AutoModelForCausalLM):
    torch.manual_seed(0)
    plain = auto.from_config(config, attn_implementation="eager").eval()
    plain.config.architectures = [type(plain).__name__]
    for weight in plain.parameters():
        if weight.ndim == 1:
            weight.data += 0.1 * torch.randn_like(weight)
    return plain


def saved(plain, folder):
    plain.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def assert_same_model(model, plain):
    (ids,) = encode(adapt(model), ["the room was"])
    tokens = torch.tensor([ids])
    torch.testing.assert_close(model(tokens), plain(input_ids=tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["deepseek", "mpt", "falcon"])
def test_the_models_own_generate_is_right_under_attach(family):
    plain, model = made(CONFIGS[family]), tiny.bridged(made(CONFIGS[family]))
    with sl.attach(model, tiny.vector(norm=1e-6)):
        got = model.generate(
            torch.tensor([IDS]), 6, do_sample=False, stop_at_eos=False, output_logits=True
        )
    expected = plain(got.sequences).logits[0, len(IDS) - 1 : -1]
    torch.testing.assert_close(torch.cat(got.logits), expected, atol=1e-4, rtol=0)
    gc.collect()
    assert model.adapter.supports_kv_cache


def shrunk(model_type, folder, dtype="float32"):
    plain = shrinking.random_model(model_type).eval()
    return plain, sl.load_model(saved(plain, folder), device="cpu", dtype=dtype)


@pytest.mark.parametrize("model_type", ["bamba", "olmo_hybrid"])
def test_a_hybrids_own_generate_is_right(model_type, tmp_path):
    """TransformerLens 3 loses the first one's positions, and cannot make the second's cache."""
    plain, model = shrunk(model_type, tmp_path)
    options = {"do_sample": False, "stop_at_eos": False, "output_logits": True, "verbose": False}
    got = model.generate(torch.tensor([IDS]), 3, **options)
    expected = plain(got.sequences).logits[0, len(IDS) - 1 : -1]
    torch.testing.assert_close(torch.cat(got.logits), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "dtype"),
    [("mamba", "float32"), ("mamba", "bfloat16"), ("recurrent_gemma", "float32")],
)
def test_a_batch_that_padding_would_change_is_refused(model_type, dtype, tmp_path):
    _, model = shrunk(model_type, tmp_path, dtype)
    with pytest.raises(sl.ModelError, match="Padding changes"):
        model.generate(["it", "the room was"], 2, stop_at_eos=False, verbose=False)
    assert len(model.generate(["it", "it"], 2, verbose=False)) == 2
    if model_type == "mamba":  # transformers' own loop gets it right.
        assert len(model.hf_generate(["it", "the room was"], max_new_tokens=2)) == 2


def test_padding_does_not_count_towards_the_attentions_temperature(tmp_path):
    """Llama 4 scales its queries by their column, from `floor_scale` on."""
    plain, model = shrunk("llama4_text", tmp_path)
    prompts = [tuple(range(5, 5 + length)) for length in (shrinking.WINDOW + 5, 12)]
    read = completions(Sampling.of({"temperature": 0, "max_new_tokens": 2}), costs=True)
    found = in_order(run(adapt(model), [Request(ids) for ids in prompts], read))
    for ids, got in zip(prompts, found, strict=True):
        assert got.nll == pytest.approx(naive.nll(plain, ids, got.tokens), abs=1e-4)
    assert len(model.generate(["it", "the room was"], 2, verbose=False)) == 2
    with pytest.raises(sl.ModelError, match="Padding changes"):
        model.generate(["it", "the room was " * shrinking.WINDOW], 2, verbose=False)


def test_a_name_that_transformer_lens_spells_otherwise_loads(tmp_path):
    plain, model = shrunk("phimoe", tmp_path)
    assert_same_model(model, plain)


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [("biogpt", "has no support for its architecture, BioGpt"), ("hrm_text", "one stack of")],
)
def test_a_refused_architecture_is_told_the_cause(model_type, cause, tmp_path):
    with pytest.raises(sl.ModelError, match=cause):
        shrunk(model_type, tmp_path)


def test_gpt1_loads_as_transformers_saves_it(tmp_path):
    plain, tokenizer = tiny.reference("gpt1"), tiny.gpt1_tokenizer()
    plain.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model = sl.load_model(tmp_path, device="cpu")
    assert model.to_tokens("the room was").tolist() == [tokenizer("the room was").input_ids]
    assert_same_model(model, plain)


@pytest.mark.skipif(not tiny.TL3, reason="TransformerLens 4 gets MPT's cache right")
def test_a_wrong_cache_is_refused_in_transformers_generate():
    model = tiny.bridged(made(CONFIGS["mpt"]))
    with sl.attach(model, tiny.vector()), pytest.raises(sl.ModelError, match="KV cache"):
        model.hf_generate(torch.tensor([IDS]), max_new_tokens=3, stop_at_eos=False)


@pytest.mark.parametrize("family", ["afmoe", "granite_hybrid"])
def test_unusual_layers_give_transformers_texts(family, tmp_path):
    plain = made(CONFIGS[family])
    model = sl.load_model(saved(plain, tmp_path), device="cpu")
    prompts = ["the room was", "it"]
    expected = [naive.greedy(plain, ids, 3) for ids in encode(adapt(model), prompts)]
    got = sl.generate(model, prompts, temperature=0, max_new_tokens=3)
    assert got == [model.tokenizer.decode(ids) for ids in expected]


@pytest.mark.parametrize("fault", [0, 0.03])
def test_half_precision_hides_no_fault_of_a_bridge(fault):
    """The bridge rounds in another order than transformers, and may be 3 % off besides."""
    model = tiny.build("llama", torch.bfloat16)

    class Rounding(type(model.blocks[1].mlp)):
        def forward(self, x, *args, **kwargs):
            return super().forward(x * 3 / (3 + 3 * fault) * 7 / 7, *args, **kwargs)

    model.blocks[1].mlp.__class__ = Rounding
    if fault:
        with pytest.raises(sl.ModelError, match="other logits"):
            adapt(model)
    else:
        assert adapt(model).dtype == torch.bfloat16


@pytest.mark.skipif(not tiny.TL3, reason="TransformerLens 4 gets these right")
@pytest.mark.parametrize("kind", [hf.CohereConfig, hf.HunYuanDenseV1Config])
def test_a_wrong_bridge_is_refused_in_half_precision(kind):
    plain = made(kind(**GROUPED | {"initializer_range": 0.05})).bfloat16()
    with pytest.raises(sl.ModelError, match="other logits"):
        adapt(tiny.bridged(plain))


def test_a_hooked_model_stops_at_the_end_of_its_turn():
    model = tiny.build("gpt1")
    (ids,) = encode(adapt(model), ["the room was"])
    first = naive.greedy(tiny.reference("gpt1"), ids, 1)[0]
    closing = model.tokenizer.convert_ids_to_tokens(first)
    options = {"temperature": 0, "max_new_tokens": 3}
    model.tokenizer.chat_template = "{% for m in messages %}{{ m.content }} END\n{% endfor %}"
    assert not adapt(model).stop_ids
    assert sl.generate(model, "the room was", **options) != [""]
    model.tokenizer.add_tokens([closing], special_tokens=True)
    model.tokenizer.chat_template = model.tokenizer.chat_template.replace(" END", closing)
    assert adapt(model).stop_ids == {first}
    assert sl.generate(model, "the room was", **options) == [""]


def test_a_revision_is_loaded_here_and_on_workers(tmp_path, monkeypatch):
    repository, plain = tmp_path / "models--owner--steps", tiny.reference("llama")
    (repository / "refs").mkdir(parents=True)
    for branch, commit in (("main", "a" * 40), ("step1", "b" * 40)):
        plain.lm_head.weight.data *= 2
        saved(plain, repository / "snapshots" / commit)
        (repository / "refs" / branch).write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    model = sl.load_model("owner/steps", revision="step1", device="cpu")
    assert_same_model(model, plain)
    assert_same_model(loader_of(model)(), plain)
    records = [ModelRecord.of(adapt(each)) for each in (model, sl.load_model("owner/steps"))]
    assert ModelRecord.differences(*records) == ["weights"]
    with pytest.raises(sl.InputError, match="no revisions"):
        sl.load_model(repository, revision="step1")


def test_an_adapter_loads_from_its_folder(tmp_path):
    folder = saved(tiny.reference("neox"), tmp_path / "base")
    base = hf.AutoModelForCausalLM.from_pretrained(folder, use_kernels=False)
    settings = peft.LoraConfig(target_modules=["query_key_value"], init_lora_weights=False)
    tuned = peft.get_peft_model(base, settings).eval()
    tuned.save_pretrained(tmp_path / "lora")
    loaded = sl.load_model(tmp_path / "lora", device="cpu")
    assert_same_model(loaded, tuned)
    tokens = torch.tensor([IDS])
    torch.testing.assert_close(tiny.bridged(tuned.merge_and_unload())(tokens), loaded(tokens))
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(sl.FileError, match="base is not a folder"):
        sl.load_model(tmp_path / "lora")


@pytest.mark.parametrize("family", ["mistral3", "qwen3_vl"])
def test_a_multimodal_checkpoint_gives_its_language_model(family, tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16}
    if family == "mistral3":
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2}
        config = hf.Mistral3Config(text_config=dict(GROUPED), vision_config=vision)
    else:
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
        text = GROUPED | {"rope_parameters": rope}
        config = hf.Qwen3VLConfig(text_config=text, vision_config=vision)
    whole = made(config, hf.AutoModelForImageTextToText)
    assert_same_model(sl.load_model(saved(whole, tmp_path), device="cpu"), whole)


def test_offloading_is_named_as_the_cause(tmp_path, monkeypatch):
    load = hf.AutoModelForCausalLM.from_pretrained

    def in_little_memory(*args, **options):
        return load(*args, **options, max_memory={"cpu": 140_000}, offload_folder=tmp_path / "off")

    monkeypatch.setattr(hf.AutoModelForCausalLM, "from_pretrained", in_little_memory)
    with pytest.raises(sl.ModelError, match="would offload"):
        sl.load_model(saved(tiny.reference("llama"), tmp_path), device="auto")
