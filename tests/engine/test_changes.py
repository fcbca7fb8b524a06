"""A model is checked and copied once, yet whatever changes between calls shows in the results."""

import gc
import re
import weakref
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch

import steerlens as sl
from steerlens.engine import Read, Request
from steerlens.engine import run as run_engine
from steerlens.engine.packed import choosing
from steerlens.fitting.search.samples import Settings
from steerlens.models import adapt, copies
from steerlens.sites import Place
from tests import tiny
from tests.engine.test_paths import with_lora

OTHER = tiny.vector()


def agrees_with_its_own_forward(model, tolerance=1e-4):
    """Returns the activations, after checking them against the model's own cache."""
    text = "we sat down for dinner and then"
    found = sl.activations(model, text, layers=-1, pool=None)[-1][0]
    expected = model.run_with_cache(text)[1]["blocks.2.hook_resid_post"][0].float()
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)
    return found


@pytest.mark.parametrize("family", ["gpt1", "llama", "gpt2"])
def test_later_calls_neither_copy_nor_try_the_model(family, few_pairs, monkeypatch):
    model = tiny.build(family)
    model.run_with_cache("a")  # The first one has transformers add to the model.
    sl.generate(model, "a")
    monkeypatch.setattr(copies.Copy, "__init__", lambda *_: pytest.fail("copied again"))
    monkeypatch.setattr(choosing, "_fault", lambda *_: pytest.fail("tried again"))
    vec = sl.extract(model, few_pairs)[1]
    with sl.attach(model, vec):
        model.run_with_cache("a")
        sl.generate(model, "a")
    sl.sweep(model, vec, "a", scorers=len, max_new_tokens=2)
    sl.evaluate(model, tiny.vector(), few_pairs)


def last_norm(model):
    block = model.blocks[2]
    return copies.unwrapped(block.ln2)


def in_place(model):
    next(last_norm(model).parameters()).data.mul_(2)


def new_data(model):
    weight = next(last_norm(model).parameters())
    weight.data = 2 * weight.data


def new_parameter(model):
    name, weight = next(last_norm(model).named_parameters(recurse=False))
    setattr(last_norm(model), name, torch.nn.Parameter(2 * weight.detach()))


def new_hook(model):
    model.add_hook("blocks.1.hook_mlp_out", lambda x, hook: 0 * x)


def new_setting(model):
    norm = last_norm(model)
    setattr(norm, "eps" if hasattr(norm, "eps") else "variance_epsilon", 5.0)


def half_precision(model):
    model.to(torch.bfloat16)


@pytest.mark.parametrize("family", ["gpt1", "llama"])
@pytest.mark.parametrize(
    "change", [in_place, new_data, new_parameter, new_hook, new_setting, half_precision]
)
def test_a_change_between_calls_shows(family, change):
    model = tiny.build(family)
    before = agrees_with_its_own_forward(model)
    change(model)
    after = agrees_with_its_own_forward(model, 0.2 if change is half_precision else 1e-4)
    assert (after - before).abs().max() > 1e-2


def test_an_edit_to_a_split_weight_through_its_data_shows():
    model = tiny.build("gpt2")
    before = agrees_with_its_own_forward(model)
    model.blocks[1].attn.v.original_component.weight.data[:8] = 0
    assert not torch.allclose(agrees_with_its_own_forward(model), before)


def test_an_adapter_that_is_switched_off_or_rescaled_shows():
    plain = with_lora("llama", ["up_proj"], torch.float32)
    layers = [module for module in plain.modules() if hasattr(module, "lora_A")]
    model = tiny.bridged(plain)
    found = [agrees_with_its_own_forward(model)]
    for change in (lambda layer: layer.scale_layer(3), lambda layer: layer.enable_adapters(False)):
        for layer in layers:
            change(layer)
        found.append(agrees_with_its_own_forward(model))
        assert not torch.allclose(found[-1], found[-2])
    assert sl.engine_path(model).fast


@pytest.mark.parametrize("family", ["gpt1", "llama", tiny.FAMILIES[-1]])
def test_nothing_keeps_a_model_or_its_weights_alive(family):
    model = tiny.build(family)
    sl.generate(model, "a", tiny.vector(site="mlp_out"))
    watched = [weakref.ref(model), weakref.ref(next(model.parameters()))]
    del model
    for _ in range(2):  # The copy goes once the model has.
        gc.collect()
    assert [reference() for reference in watched] == [None, None]


def everything(model, pairs):
    vec = sl.extract(model, pairs)[1].with_strength(0.5)
    gone = sl.Intervention([vec, OTHER], mode="ablate", keep_norm=True)
    controls = sl.Controls(pairs, prefixes=("good.", "bad."), draws=1)
    options = {"scorers": tiny.vowels, "max_new_tokens": 3, "controls": controls}
    tables = [
        sl.sweep(model, [vec.one_bit(4), gone], tiny.PROMPTS, **options).generations,
        sl.evaluate(model, [vec.random_k(4), gone], pairs, neutral=tiny.PROMPTS[:2]).summary(),
        sl.probe(model, pairs).table,
        sl.rogue_channels(model, pairs).table,
        sl.logit_lens(model, vec).table,
        sl.project(model, vec, tiny.PROMPTS).table,
        sl.calibrate(model, sl.VectorSet([vec]), tiny.PROMPTS).table,
    ]
    for method in ("gradient", "whitened"):
        tables.append(sl.extract(model, pairs, method=method).table)
    values = [sl.compress(model, vec, pairs, 4, steps=1).values, sl.activations(model, "a b")[1][0]]
    return [*tables, pd.DataFrame(torch.stack(values))]


@pytest.mark.filterwarnings("ignore::steerlens.SteerlensWarning")
@pytest.mark.parametrize("family", ["gpt1", "bloom"])
def test_torchs_default_dtype_changes_nothing(tiny_model, few_pairs, family, monkeypatch):
    few_samples = partial(Settings, samples=12)
    monkeypatch.setattr("steerlens.fitting.search.distillation.Settings", few_samples)
    expected = everything(tiny_model(family), few_pairs)
    for dtype in (torch.float64, torch.bfloat16):
        model = tiny.build(family)
        torch.set_default_dtype(dtype)
        try:
            found = everything(model, few_pairs)
        finally:
            torch.set_default_dtype(torch.float32)
        for ours, usual in zip(found, expected, strict=True):
            pd.testing.assert_frame_equal(ours, usual)


class TensorFloat32(torch.utils._python_dispatch.TorchDispatchMode):
    """While TF32 is turned on, rounds the factors of every product to ten bits, as a GPU does."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_product = func.__name__.split(".")[0] in ("mm", "bmm", "addmm", "baddbmm")
        if is_product and torch.backends.cuda.matmul.fp32_precision == "tf32":
            rounded = [
                (x.view(torch.int32) & -(2**13)).view(x.dtype) if x.dtype == torch.float32 else x
                for x in args[-2:]
            ]
            args = (*args[:-2], *rounded)
        return func(*args, **kwargs or {})


@pytest.mark.filterwarnings("error::steerlens.SteerlensWarning")
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_tf32_keeps_the_fast_path_and_resumes(family, run, few_pairs, tmp_path, request):
    model = tiny.build(family)
    first = run(model=tiny.build(family), out=tmp_path)
    request.addfinalizer(partial(setattr, torch.backends.cuda.matmul, "fp32_precision", "none"))
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    with TensorFloat32():
        assert sl.engine_path(model).fast
        assert run(model=model, out=tmp_path).rows.equals(first.rows)
        assert "rounding" in sl.writers(model, tiny.vector(), few_pairs).table.index
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


def test_only_the_engine_and_the_checks_of_a_model_run_one():
    package = Path(sl.__file__).parent
    calls = re.compile(
        r"adapter\.logits\(|(?<!def )\b_?(model|inner|network)\((?!args|\)|train)|\.forward\("
        r"|(?<!sl)\.generate\(|run_with_(cache|hooks)\(|Wave\("
    )
    runners = {
        path.relative_to(package).parts[0]
        for path in package.rglob("*.py")
        if calls.search(re.sub(r'(?s)""".*?"""|"[^"\n]*"', "", path.read_text()))
    }
    assert calls.search("logits = model(tokens)")
    assert runners == {"engine", "models", "harness.py"}


@pytest.mark.filterwarnings("ignore::steerlens.SteerlensWarning")
def test_a_global_or_a_backward_hook_applies(tiny_model, few_pairs):
    model = tiny_model("plain-llama")
    mlp, usual = model.model.layers[2].mlp, sl.extract(model, few_pairs, method="gradient")[1]
    with mlp.register_full_backward_hook(lambda _, given, __: (0 * given[0],)):
        assert sl.extract(model, few_pairs, method="gradient")[1].cosine(usual) < 0.999
    silence = partial(
        torch.nn.modules.module.register_module_forward_hook,
        lambda m, _, y: 0 * y if m is mlp else y,
    )
    with silence():
        found = sl.nll(model, "it", " was")
    with mlp.register_forward_hook(lambda _, __, y: 0 * y):
        assert found == sl.nll(model, "it", " was")
    assert found != sl.nll(model, "it", " was")


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_gradients_and_the_unsteered_model_can_be_read_together(tiny_model, family):
    model, place = tiny_model(family), Place(1)

    def take(batch):
        steered, *_ = batch.logits(batch.spots([[2]]))
        return torch.stack(batch.gradients(steered.values()[0, 7], batch.spots([[1, 2]])), 1)

    requests = [Request((5, 9, 2), sl.Intervention(tiny.vector(0), positions=[1]))]
    reads = [Read(take, (place,), True, unsteered, gradients=True) for unsteered in (False, True)]
    alone, beside = (next(run_engine(adapt(model), requests, read))[1] for read in reads)
    torch.testing.assert_close(alone, beside)
    assert alone.any()


@pytest.mark.filterwarnings("ignore::steerlens.SteerlensWarning")
def test_writers_under_autocast_does_not_blame_the_architecture(tiny_model, few_pairs):
    exact = sl.writers(tiny_model("llama"), tiny.vector(), few_pairs).gap.estimate
    with torch.autocast("cpu"):
        found = sl.writers(tiny_model("llama"), tiny.vector(), few_pairs).gap.estimate
    assert found == pytest.approx(exact, abs=0.02)
