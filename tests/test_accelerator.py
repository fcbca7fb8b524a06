"""On another device, everything gives what it gives on the CPU, where the other tests check it.

That device is a GPU if there is one, or the stand-in under `pytest -p tests.stand_in`.
"""

import re
from collections import Counter
from functools import cache, partial
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest
import torch
from accelerate import dispatch_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformer_lens.model_bridge.sources import build_bridge_from_module

import steerlens as sl
from steerlens.engine.completions import _Drawing
from steerlens.models import adapt
from tests import tiny

DEVICE = torch.accelerator.current_accelerator(check_available=True)
pytestmark = pytest.mark.skipif(DEVICE is None, reason="there is no GPU")

BUILTIN = sl.Pairs.builtin()
PAIRS = sl.Pairs(BUILTIN.positive[::7], BUILTIN.negative[::7])
# HookedTransformer refuses a subclass of Tensor, which the stand-in's tensors are.
FAMILIES = [own for own in tiny.FAMILIES if torch.cuda.is_available() or "hooked" not in own]
SOME = dict.fromkeys(["gpt1", "llama", FAMILIES[-1]])

on_gpu = cache(partial(tiny.build, device=DEVICE))
same_table = partial(pd.testing.assert_frame_equal, atol=1e-3, rtol=1e-3)


@pytest.fixture
def both(tiny_model):
    """`both(family, work)` is `work(model)` on the GPU, and on the CPU."""

    def run(family, work):
        assert adapt(on_gpu(family)).device.type == DEVICE.type
        return work(on_gpu(family)), work(tiny_model(family))

    return run


@pytest.mark.parametrize("family", FAMILIES)
def test_a_sweep(both, family):
    vectors = {"early": tiny.vector(0), "last": tiny.vector(2).one_bit(4)}
    gpu, cpu = both(
        family, lambda model: sl.sweep(model, vectors, tiny.PROMPTS, scorers=tiny.vowels)
    )
    same_table(gpu.generations, cpu.generations)
    assert sl.engine_path(on_gpu(family)).fast == (family in tiny.FAST)


@pytest.mark.parametrize("family", SOME)
@pytest.mark.parametrize(
    ("mode", "positions"), [("add", "response"), ("ablate", "prompt"), ("clamp", (0, -1))]
)
def test_attaching(both, family, mode, positions):
    def work(model):
        with sl.attach(model, tiny.vector(), mode=mode, positions=positions):
            texts = sl.generate(model, tiny.PROMPTS, top_p=1.0)
            losses = sl.nll(model, tiny.PROMPTS, [" very good"] * len(tiny.PROMPTS))
            own = model.generate("the room was", max_new_tokens=6, do_sample=False, verbose=False)
        return texts, own, losses

    gpu, cpu = both(family, work)
    assert gpu[:2] == cpu[:2]
    assert gpu[2] == pytest.approx(cpu[2], abs=1e-4)


@pytest.mark.parametrize("family", SOME)
@pytest.mark.parametrize("method", ["mean_diff", "pca", "logistic", "gradient"])
def test_extraction(both, family, method):
    gpu, cpu = both(family, lambda model: sl.extract(model, PAIRS, method=method))
    for layer, vec in cpu.items():
        assert (gpu[layer].values - vec.values).norm() < 0.01 * vec.norm
        assert gpu[layer].resid_norm == pytest.approx(vec.resid_norm, rel=1e-4)


@pytest.mark.parametrize("family", SOME)
@pytest.mark.parametrize("analysis", [sl.probe, sl.rogue_channels, sl.logit_lens])
def test_the_analyses(both, family, analysis):
    subject = tiny.vector() if analysis is sl.logit_lens else PAIRS
    gpu, cpu = both(family, lambda model: analysis(model, subject))
    same_table(gpu.table, cpu.table)


@pytest.mark.parametrize("family", SOME)
def test_compress(both, family):
    gpu, cpu = both(family, lambda model: sl.compress(model, tiny.vector(), PAIRS, 4, steps=2))
    torch.testing.assert_close(gpu.values, cpu.values, atol=0, rtol=0.01)


def test_distil(both):
    def work(model):
        found = sl.distil(model, "be glad", sl.builtin_prompts()[:10], max_new_tokens=4, steps=0)
        return found.matched

    gpu, cpu = both("llama", work)
    assert gpu == pytest.approx(cpu, abs=0.01)


def test_controls_and_a_second_model_on_another_device(both, tiny_model):
    work = partial(
        sl.sweep,
        vectors=tiny.vector(),
        prompts=tiny.PROMPTS,
        scorers=tiny.vowels,
        controls=sl.Controls(PAIRS, prefixes=("good", "bad")),
        fluency_model=tiny_model("gpt2"),
    )
    gpu, cpu = both("gpt1", work)
    same_table(gpu.summary(), cpu.summary())


@pytest.mark.parametrize("family", SOME)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_stays_close(tiny_model, family, dtype):
    half, full = tiny.build(family, dtype, DEVICE), tiny_model(family)
    vec = sl.extract(full, PAIRS)[1].with_strength(0.5)
    assert sl.extract(half, PAIRS)[1].cosine(vec) > 0.99
    options = {"scorers": tiny.vowels, "max_new_tokens": 1, "temperature": 0}
    ours, exact = (sl.sweep(m, vec, **options).generations for m in (half, full))
    agree = ours["text"] == exact["text"]
    assert agree.mean() > 0.85
    assert (ours["nll"] - exact["nll"])[agree].abs().mean() < 0.03
    assert sl.compress(half, vec, PAIRS, 4, steps=1).k == 4


@pytest.mark.parametrize("family", SOME)
def test_evaluating_gating_and_projecting(both, family):
    def work(model):
        gated = sl.Intervention(tiny.vector(), when=sl.probe(model, PAIRS, layers=1)[1])
        return (
            sl.evaluate(model, gated, PAIRS, neutral=tiny.PROMPTS[:2]).summary(),
            sl.project(model, tiny.vector(), tiny.PROMPTS).table,
        )

    for gpu, cpu in zip(*both(family, work), strict=True):
        same_table(gpu, cpu)


def test_a_model_spread_over_two_devices(tiny_model):
    plain, lower = tiny.reference("llama"), ["embed_tokens", "rotary_emb", "layers.0"]
    places = {f"model.{name}": "cpu" for name in lower} | {"lm_head": str(DEVICE)}
    places |= {f"model.{name}": str(DEVICE) for name in ("layers.1", "layers.2", "norm")}
    dispatch_model(plain, places, main_device="cpu")
    spread = build_bridge_from_module(
        plain, type(plain).__name__, hf_config=plain.config, tokenizer=tiny.tokenizer()
    )
    whole = tiny_model("llama")
    assert len(adapt(spread).devices) == 2
    jobs = [
        lambda m: sl.extract(m, PAIRS).table,
        lambda m: sl.extract(m, PAIRS, method="gradient").table,
        lambda m: sl.probe(m, PAIRS).table,
        lambda m: sl.rogue_channels(m, PAIRS).table,
        lambda m: sl.logit_lens(m, tiny.vector()).table,
        lambda m: sl.project(m, tiny.vector(), tiny.PROMPTS).table,
        lambda m: sl.evaluate(m, tiny.vector(), PAIRS).table,
        lambda m: sl.sweep(m, tiny.vector(), tiny.PROMPTS, scorers=tiny.vowels).generations,
        lambda m: pd.DataFrame(sl.compress(m, tiny.vector(), PAIRS, 4, steps=1).values),
    ]
    for job in jobs:
        same_table(job(spread), job(whole))


def test_with_the_device_as_torchs_default(tiny_model):
    def work(model):
        vec, prompts = sl.extract(model, PAIRS)[1], sl.builtin_prompts()[:10]
        watcher = sl.monitor(model, PAIRS, 1, negatives=prompts, fpr=0.5)
        erased = sl.evaluate(model, sl.eraser(model, PAIRS, 1), PAIRS[:3], controls=True)
        return [
            pd.DataFrame(sl.compress(model, vec, PAIRS, 4, steps=1).values),
            pd.DataFrame([sl.distil(model, "be glad", prompts, max_new_tokens=4, steps=0).matched]),
            sl.logit_lens(model, vec).table,
            sl.probe(model, PAIRS, layers=1).table,
            sl.readers(model, vec, PAIRS[:3], exact=2).table,
            sl.sweep(model, sl.Intervention(vec, when=watcher), prompts[:2], scorers=len).table,
            erased.table,
        ]

    fresh = tiny.build("llama", device=DEVICE)
    with torch.device(DEVICE):
        found = work(fresh)
    for gpu, cpu in zip(found, work(tiny_model("llama")), strict=True):
        same_table(gpu, cpu, atol=0.02)


def test_the_report_of_make_gpu(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    import_module("gpu").report(DEVICE, ["small"], prompts=2)
    assert re.search(r"small, 14 rows: steerlens \S+ s, transformers", capsys.readouterr().out)


class Tally(TorchDispatchMode):
    """Counts the operations on the device, the uploads to it, and the waits for it."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        sources, targets = (
            {leaf.device.type for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)}
            for tree in (args, result)
        )
        if DEVICE.type in sources:
            sized_by_values = torch.Tag.dynamic_output_shape in func.tags and "index" not in str(
                func
            )
            # CUDA's attention also returns a seed that it made on the CPU.
            waits = targets == {"cpu"} or torch.Tag.data_dependent_output in func.tags
            self.counts["waits" if waits or sized_by_values else "operations"] += 1
        elif DEVICE.type in targets:
            self.counts["uploads" if sources else "operations"] += 1
        return result


@pytest.mark.parametrize("family", ["gpt1", "llama"])
def test_a_decoding_step_grows_with_neither_rows_nor_conditions(family, monkeypatch):
    real, steps = _Drawing.step, []

    def step(self):
        with Tally() as tally:
            real(self)
        steps.append(tally.counts)

    def counted(prompts, conditions):
        vectors = [tiny.vector(n // 2 % 3, n) for n in range(conditions)]
        named = [
            sl.Intervention(vec, mode=["add", "ablate"][n % 2]) for n, vec in enumerate(vectors)
        ]
        sl.sweep(
            on_gpu(family), named, sl.builtin_prompts()[:prompts], scorers=len, max_new_tokens=3
        )
        return steps[-1]

    monkeypatch.setattr(_Drawing, "step", step)
    monkeypatch.setattr(type(adapt(on_gpu(family))), "stop_ids", frozenset())
    few, many = counted(8, 6), counted(32, 24)
    assert few == many
    assert few["waits"] == 1
