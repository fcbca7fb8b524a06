"""On a GPU, everything gives what it gives on the CPU, where the other tests check it."""

from functools import cache, partial

import pandas as pd
import pytest
import torch

import steerlens as sl
from steerlens.models import adapt
from tests import tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")

BUILTIN = sl.Pairs.builtin()
PAIRS = sl.Pairs(BUILTIN.positive[::7], BUILTIN.negative[::7])
SOME = ["gpt1", "llama", tiny.FAMILIES[-1]]

on_gpu = cache(partial(tiny.build, device="cuda"))
same_table = partial(pd.testing.assert_frame_equal, atol=1e-3, rtol=1e-3)


@pytest.fixture
def both(tiny_model):
    """`both(family, work)` is `work(model)` on the GPU, and on the CPU."""

    def run(family, work):
        assert adapt(on_gpu(family)).device.type == "cuda"
        return work(on_gpu(family)), work(tiny_model(family))

    return run


@pytest.mark.parametrize("family", tiny.FAMILIES)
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
    half, full = tiny.build(family, dtype, "cuda"), tiny_model(family)
    vec = sl.extract(full, PAIRS)[1].with_strength(0.5)
    assert sl.extract(half, PAIRS)[1].cosine(vec) > 0.99
    options = {"scorers": tiny.vowels, "max_new_tokens": 1, "temperature": 0}
    ours, exact = (sl.sweep(m, vec, **options).generations for m in (half, full))
    agree = ours["text"] == exact["text"]
    assert agree.mean() > 0.85
    assert (ours["nll"] - exact["nll"])[agree].abs().mean() < 0.03
    assert sl.compress(half, vec, PAIRS, 4, steps=1).k == 4
