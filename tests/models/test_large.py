"""What large models bring: accelerate's hooks, half precision and quantised weights."""

import warnings
from unittest.mock import patch

import pytest
import torch
import transformers as hf
from accelerate import dispatch_model

import steerlens as sl
from steerlens.data.tokenizing import encode
from steerlens.engine.packed.network import Network
from steerlens.fitting.probing.validation import Validation
from steerlens.models import Adapter, adapt
from steerlens.models.loading import loader_of
from tests import naive, tiny

PAIRS = sl.Pairs.builtin()[::13]
ENDINGS = [" very good"] * len(tiny.PROMPTS)


def dispatched(family):
    plain = tiny.reference(family)
    places = dict.fromkeys(["lm_head", *(f"model.{n}" for n, _ in plain.model.named_children())])
    places = {name: "cpu" for name in places if name != "model.layers"}
    places |= {f"model.layers.{n}": "cpu" for n in range(tiny.LAYERS)}
    dispatch_model(plain, places, main_device="cpu", force_hooks=True)
    assert hasattr(plain.model.layers[0], "_old_forward")
    return plain


def saved(plain, folder):
    plain.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def naive_nlls(plain, model, vec):
    starts, wholes = (
        encode(adapt(model), t) for t in (tiny.PROMPTS, [*map(str.__add__, tiny.PROMPTS, ENDINGS)])
    )
    return [naive.nll(plain, a, b[len(a) :], vec) for a, b in zip(starts, wholes, strict=True)]


def steered_nlls(model, vec):
    with sl.attach(model, vec):
        return sl.nll(model, tiny.PROMPTS, ENDINGS)


@pytest.mark.parametrize("wrap", [tiny.with_tokenizer, tiny.bridged])
def test_a_dispatched_model_takes_the_fast_path_and_continues_a_whole_ones_run(wrap, tmp_path):
    split, vec = wrap(dispatched("llama")), tiny.vector()
    assert sl.engine_path(split, vec).fast
    expected = naive_nlls(tiny.reference("llama"), split, vec)
    assert steered_nlls(split, vec) == pytest.approx(expected, abs=1e-4)
    options = {"scorers": tiny.vowels, "max_new_tokens": 3, "out": tmp_path / "run"}
    first = sl.sweep(wrap(tiny.reference("llama")), vec, tiny.PROMPTS, **options)
    assert sl.sweep(split, vec, tiny.PROMPTS, **options).generations.equals(first.generations)


@pytest.mark.skipif(not tiny.TL3, reason="TransformerLens 4 bridges Cohere rightly")
def test_a_dispatched_bridge_is_still_checked_against_its_own_model():
    with pytest.raises(sl.ModelError):
        sl.nll(tiny.bridged(dispatched("cohere")), tiny.PROMPTS, ENDINGS)


@pytest.mark.parametrize("bits", [4, 8])
def test_quantised_weights_load_and_take_the_fast_path(bits, tmp_path):
    wider = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}  # as its kernels need
    config = hf.LlamaConfig(**tiny.CONFIGS["llama"].to_dict() | wider)
    torch.manual_seed(0)
    folder = saved(hf.LlamaForCausalLM(config), tmp_path)
    vec = sl.SteeringVector(torch.randn(64), 1)
    with warnings.catch_warnings(action="ignore"):
        model = sl.load_model(folder, bits=bits)
        how = hf.BitsAndBytesConfig(
            load_in_8bit=bits == 8, load_in_4bit=bits == 4, bnb_4bit_quant_type="nf4"
        )
        plain = hf.AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=how, device_map="cpu"
        )
        assert adapt(model).quantised and sl.engine_path(model, vec).fast
        assert sl.engine_path(tiny.with_tokenizer(plain), vec).fast
        # Eight bits round each token's activations too, and set aside a batch's large channels.
        expected = pytest.approx(naive_nlls(plain, model, vec), abs=0.03 if bits == 8 else 1e-3)
        assert steered_nlls(model, vec) == expected
        assert sl.extract(model, PAIRS, layers=1, method="gradient")[1].norm > 0


def test_large_key_biases_keep_the_fast_path_in_bfloat16():
    def qwen(dtype):
        plain = tiny.reference("qwen2")
        for block in plain.model.layers:
            block.self_attn.k_proj.bias.data[3::4] = 60  # in the channels that rotate slowest
        return plain.to(dtype)

    model, vec = tiny.with_tokenizer(qwen(torch.bfloat16)), tiny.vector()
    assert sl.engine_path(model, vec).fast
    exact = naive_nlls(qwen(torch.bfloat16).float(), model, vec)
    assert steered_nlls(model, vec) == pytest.approx(exact, abs=0.1)


@pytest.mark.weights
@pytest.mark.parametrize("hooked", [False, True], ids=["fast", "general"])
def test_gpt2_in_bfloat16_has_a_small_kl_where_float32_has(hooked):
    model = hf.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    vec = sl.extract(model, PAIRS, layers=6)[6].with_strength(0.02)
    exact = sl.evaluate(model, vec, PAIRS[:2], neutral=sl.builtin_prompts()[:6]).rows["kl"].max()
    model.bfloat16()
    if hooked:
        model.transformer.h[0].register_forward_hook(lambda *_: None)
    half = sl.evaluate(model, vec, PAIRS[:2], neutral=sl.builtin_prompts()[:6]).rows["kl"].max()
    assert half == pytest.approx(exact, abs=0.002)  # Rounded logits would add 0.02.


def test_cublas_running_out_halves_the_batch(tiny_model):
    model, real, refused = tiny_model("llama"), Network.run, []
    expected = sl.nll(model, tiny.PROMPTS, ENDINGS)

    def cramped(network, wave):
        if not refused:
            refused.append(len(wave.tokens))
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate")
        return real(network, wave)

    with patch.object(Network, "run", cramped):
        assert sl.nll(model, tiny.PROMPTS, ENDINGS) == pytest.approx(expected, abs=1e-5)
    assert refused


def test_a_worker_chooses_its_own_device(tmp_path):
    model = sl.load_model(saved(tiny.reference("llama"), tmp_path))
    with patch("steerlens.models.loading.check_device", return_value="cpu") as chosen:
        loader_of(model)()
    chosen.assert_called_once_with(None)


def test_an_old_torch_on_an_apple_gpu_is_refused(tiny_model, monkeypatch):
    model = tiny_model("llama")
    on_mps = property(lambda _: torch.device("mps"), lambda *_: None)
    monkeypatch.setattr(Adapter, "device", on_mps, raising=False)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.8.0"))
    with pytest.raises(sl.ModelError, match="Upgrade torch"):
        sl.generate(model, "it was")


def test_the_host_holds_a_bounded_part_of_the_activations(tiny_model, monkeypatch):
    model, real, sizes = tiny_model("llama"), sl.engine.pooling.span_means, []
    expected = sl.extract(model, PAIRS)[1]
    monkeypatch.setattr("steerlens.engine.pooling._POOLED_AT_ONCE", 5 * tiny.LAYERS * tiny.WIDTH)
    monkeypatch.setattr(
        "steerlens.engine.pooling.span_means",
        lambda batch, read: sizes.append(len(batch.requests)) or real(batch, read),
    )
    assert sl.extract(model, PAIRS)[1].cosine(expected) > 0.9999
    assert max(sizes) == 5


def test_an_interrupted_probe_keeps_its_finished_blocks(tiny_model):
    model, real, calls = tiny_model("llama"), Validation.run, []

    def impatient(*arguments):
        if len(calls) == 2:
            raise KeyboardInterrupt
        return calls.append(None) or real(*arguments)

    with patch.object(Validation, "run", impatient), pytest.raises(KeyboardInterrupt) as stop:
        sl.probe(model, PAIRS)
    assert stop.value.result.table.equals(sl.probe(model, PAIRS, layers=[0, 1]).table)
