"""A `Method`'s intervals cover the draw of the pairs, wherever a steering could be measured."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import steerlens as sl
from steerlens.evaluation.planning import with_methods
from steerlens.models import adapt
from tests import made_up, tiny

PAIRS, PROMPTS = sl.Pairs.builtin()[::7], sl.builtin_prompts()[:16]
SHORT = {"scorers": tiny.vowels, "max_new_tokens": 4}
pytestmark = pytest.mark.filterwarnings("ignore::steerlens.SteerlensWarning")


@pytest.fixture(scope="module")
def method(tiny_model):
    return sl.Method(partial(sl.extract, tiny_model(), layers=1), PAIRS)


def simulated(adapter, rng, names, spread, noise):
    """Each fit's effect is 1 plus its own luck, of which a half has √2 times as much."""
    manifest = made_up.sweep(names, 24).manifest
    halves = dict.fromkeys(names, [sl.Intervention(tiny.vector())] * 12)
    manifest = with_methods(adapter, manifest, halves, [1.0])
    luck = {"baseline": 0}
    for name, own in manifest.halves.items():
        luck[name], gaps = rng.normal(0, spread), rng.normal(0, spread, (6, 1)) * [1, -1]
        luck |= dict(zip(own, luck[name] + gaps.ravel(), strict=True))
    rows = manifest.grids[0].keys().assign(text="", tokens=1, nll=0.0, kl=0.1, repetition=0.0)
    scores = rows["sign"] * (1 + rows["vector"].map(luck)) / 2 + rng.normal(0, noise, len(rows))
    return sl.SweepResult([rows.assign(score=scores)], manifest)


@pytest.mark.parametrize(("spread", "noise"), [(0.3, 0.1), (0.1, 0.3), (0, 0.3)])
def test_the_methods_mean_is_covered_and_two_draws_seldom_differ(tiny_model, spread, noise):
    rng, names = np.random.default_rng(0), [f"v{number}" for number in range(20)]
    covered, differ = [], []
    for _ in range(15):
        result = simulated(adapt(tiny_model()), rng, names, spread, noise)
        effects = [result.compare((name, 1, 1), (name, 1, -1)) for name in names]
        covered += [effect.low <= 1 <= effect.high for effect in effects]
        differ += [
            result.compare(a, b).excludes_zero
            for a, b in zip(names, np.roll(names, 1), strict=True)
        ]
    assert 0.92 <= np.mean(covered) <= 0.99 and np.mean(differ) <= 0.07


@pytest.mark.parametrize("strengths", [None, (0.2, 0.6)])
@pytest.mark.parametrize("function", ["sweep", "evaluate"])
def test_the_estimate_is_the_whole_fits_at_a_bounded_cost(tiny_model, method, function, strengths):
    measure = partial(sl.sweep, prompts=PROMPTS, **SHORT)
    if function == "evaluate":
        measure = partial(sl.evaluate, pairs=sl.Pairs(list(sl.Pairs.builtin()[3::11])))
    plain, wider = (
        measure(tiny_model(), {"v": v}, strengths=strengths) for v in (method.fits[0], method)
    )
    name = "effect" if function == "sweep" else "shift"
    fixed, drawn = plain.summary(), wider.summary()
    np.testing.assert_allclose(drawn[name], fixed[name], atol=1e-5)
    assert (drawn[f"{name}_high"] >= fixed[f"{name}_high"] - 1e-5).all()
    assert (drawn["kl_high"] > fixed["kl_high"] + 1e-5).any()
    assert len(wider.rows) <= 2.5 * len(plain.rows)
    setting = wider.settings[0]
    assert "a new draw of the pairs" in repr(wider.compare((*setting, 1), "baseline"))
    assert "these very vectors" in plain.compare((*plain.settings[0], 1), "baseline").covers


def test_at_cost_covers_the_draw(tiny_model):
    result = simulated(adapt(tiny_model()), np.random.default_rng(0), ["a", "b"], 0.3, 0.01)
    (row, _), effect = result.at_cost(0.1).to_dict("records"), result.summary().iloc[0]
    assert row["effect_high"] == pytest.approx(effect["effect_high"], abs=0.01)
    alone = sl.SweepResult([result.rows], replace(result.manifest, halves={}))
    assert alone.summary()["effect_high"][0] < row["effect_high"] - 0.1


def test_it_resumes_and_loads(tiny_model, method, tmp_path, monkeypatch):
    run = partial(sl.sweep, tiny_model(), [method, tiny.vector()], PROMPTS, out=tmp_path, **SHORT)
    first = run().summary()
    monkeypatch.setattr("steerlens.evaluation.generating.GenerationJob.run", None)
    assert run().summary().equals(first) and len(first) == 2
    assert sl.SweepResult.load(tmp_path).summary().equals(first)


def test_too_little_data_is_refused(tiny_model, method):
    with pytest.raises(sl.InputError, match="at least 6 prompts"):
        sl.sweep(tiny_model(), method, PROMPTS[:5], **SHORT)
    with pytest.raises(sl.InputError, match="split in half"):
        sl.sweep(tiny_model(), sl.Method(method.fit, PAIRS[:1]), PROMPTS, **SHORT)
