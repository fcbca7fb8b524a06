from dataclasses import replace

import pandas as pd
import pytest

import steerlens as sl
from steerlens.models import adapt
from tests import tiny

PROMPTS = sl.builtin_prompts()[:36]
PAIRS = sl.Pairs(*([f"{text}{end}" for text in PROMPTS] for end in (" the", " a")))
STRENGTHS = [0.1, 0.2, 0.4, 0.8, 3, 12]


@pytest.fixture(scope="module")
def setup(tiny_model):
    """The last block's vector promotes tokens with an "e"; the others are random."""
    model = tiny_model()
    has_e = ["e" in model.tokenizer.decode([token]) for token in range(tiny.VOCAB)]
    values = model.W_U[:, has_e].mean(1) - model.W_U.mean(1)
    vectors = [tiny.vector(0), tiny.vector(1), sl.SteeringVector(values, 2, resid_norm=6.0)]
    return (
        model,
        vectors,
        {"strengths": STRENGTHS, "scorers": lambda t: t.count("e"), "max_new_tokens": 16},
    )


def test_it_finds_the_grids_best_with_a_third_of_the_generations(setup):
    model, vectors, options = setup
    full = sl.sweep(model, vectors, PROMPTS, **options)
    worst = full.shifts().groupby(["vector", "strength"], sort=False)["repetition"].max()
    costs = full.shifts().groupby(["vector", "strength"], sort=False)["nll_cost"].max().to_numpy()
    fluent = full.summary()[(worst.to_numpy() < 0.1) & (costs <= 1)]
    best = fluent.nlargest(1, "effect").iloc[0]
    result = sl.tune(model, vectors, PROMPTS, max_nll_cost=1, **options)
    assert (result.vector.layer, result.vector.strength) == pytest.approx(
        (best["layer"], best["strength"])
    )
    assert result.generations <= len(full.generations) / 3
    assert result.effect.low > 0
    assert "Best: block 2" in result._repr_html_()
    labels = [text.get_text() for text in result.plot().legends[0].get_texts()]
    assert [own.split(",")[0] for own in labels[3:]] == ["budget", "held out"]
    star, held_out = result.plot().axes[0].collections[-1], result.held_out.summary()
    assert star.get_offsets().tolist() == held_out[["nll_cost", "effect"]].values.tolist()


@pytest.mark.parametrize("cost", ["nll_cost", "kl"])
def test_the_budget_holds_for_both_signs_of_the_effect(setup, cost):
    """The mean cost of both signs is within the tight budget, and so is one sign."""
    model, vectors, options = setup
    options = options | {"strengths": [0.4]}
    searched = sl.tune(model, vectors[2], PROMPTS, max_nll_cost=9, **options)
    unseen = set(searched.held_out.generations["prompt"])
    costs = sl.sweep(model, vectors[2], sorted(set(PROMPTS) - unseen), **options).shifts()[cost]
    cheap, dear = sorted(costs)
    assert searched.table[cost].tolist() == pytest.approx([dear], abs=5e-7)  # an NLL's last bit
    for sign in (1, -1):
        tight = {f"max_{cost}": (3 * dear + cheap) / 4}
        assert sl.tune(model, sign * vectors[2], PROMPTS, **tight, **options).held_out is None


def test_both_budgets_hold_together_and_neither_is_ignored(setup):
    model, vectors, options = setup
    options = options | {"strengths": [0.4], "max_nll_cost": 9}
    assert "and a KL cost" in sl.tune(model, vectors[2], PROMPTS, max_kl=9, **options).verdict
    assert not sl.tune(model, vectors[2], PROMPTS, max_kl=1e-6, **options).steers
    with pytest.raises(sl.InputError, match="Give max_kl instead"):
        sl.tune(model, vectors, PAIRS, max_nll_cost=0.3)


def test_the_pairs_that_a_vector_came_from_are_never_held_out(setup):
    model = setup[0]
    options = {"strengths": [0.1], "max_kl": 9}
    vec = sl.extract(model, PAIRS[:12], layers=1, method="gradient")[1]
    with pytest.raises(sl.InputError, match=r"12 of these 12 pairs.*pairs\.split"):
        sl.tune(model, vec, PAIRS[:12], **options)
    with pytest.warns(sl.SteerlensWarning, match="12 of these 36 pairs, so tune leaves those out"):
        result = sl.tune(model, [vec, tiny.vector()], PAIRS, **options)
    assert result.table["samples"].tolist() == [16, 16]
    assert result.held_out.summary()["pairs"][0] == 8
    assert not result.held_out.caution


def test_an_effect_of_the_negative_sign_alone_is_no_win(setup):
    model, vectors, options = setup
    result = sl.tune(model, vectors[2], PROMPTS, **options | {"strengths": 0.4}, max_nll_cost=9)
    rows, manifest = result.held_out.rows, result.held_out.manifest
    scores = {result.scorer: -1.0 * (rows["sign"] == -1)}
    one_sided = replace(result, held_out=sl.SweepResult([rows.assign(**scores)], manifest))
    assert (result.steers, one_sided.effect.low > 0, one_sided.steers) == (True, True, False)
    assert one_sided.verdict.startswith("Only the negative sign steers")


def test_bands_are_searched_beside_single_blocks(setup):
    model, (first, _, last), options = setup
    vectors = sl.VectorSet([first, sl.SteeringVector(last.values, 1, resid_norm=6.0), last])
    result = sl.tune(model, vectors, PROMPTS, widths=[2], max_nll_cost=1, samples=3, **options)
    assert set(result.table["vector"]) == {"blocks 0 to 1", "blocks 1 to 2"}
    assert list(result.vector) == [1, 2]
    assert result.intervention == sl.Intervention(result.vector).fitted_to(adapt(model))


def test_pairs_select_by_margin_within_a_kl_budget(setup):
    model, vectors, _ = setup
    result = sl.tune(model, vectors, PAIRS, max_kl=0.05, strengths=STRENGTHS)
    full = sl.evaluate(model, vectors, PAIRS.split(1 / 3)[0], strengths=STRENGTHS).summary()
    best = full.query("sign == 1 and kl <= 0.05").nlargest(1, "shift").iloc[0]
    assert result.table.loc[0, ["layer", "strength"]].tolist() == [best["layer"], best["strength"]]
    assert (result.held_out.table["pair"].nunique(), result.generations) == (12, 0)
    assert "under margin at a KL cost" in result.verdict
    assert result.plot().axes


def test_the_reported_prompts_were_not_searched_and_a_rerun_resumes(setup, tmp_path):
    model, vectors, options = setup
    result = sl.tune(model, vectors, PROMPTS, out=tmp_path, **options)
    searched = set(sl.SweepResult.load(tmp_path / "search").generations["prompt"])
    reported = set(result.held_out.generations["prompt"])
    assert (len(reported), searched | reported, searched & reported) == (12, set(PROMPTS), set())
    parts = set(tmp_path.rglob("*.parquet"))
    pd.testing.assert_frame_equal(
        sl.tune(model, vectors, PROMPTS, out=tmp_path, **options).table, result.table
    )
    assert set(tmp_path.rglob("*.parquet")) == parts


def test_repetitive_text_never_wins(setup):
    model, vectors, options = setup
    result = sl.tune(model, vectors, PROMPTS, max_nll_cost=float("inf"), **options)
    assert result.table.nlargest(1, "effect")["repetitive"].item()
    assert result.vector.strength < 12


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scorers": lambda text: 0}, "detectably"),
        ({"max_nll_cost": -9}, "over the fluency budget"),
    ],
)
def test_when_nothing_steers_it_says_so(setup, changes, message):
    model, vectors, options = setup
    result = sl.tune(model, vectors, PROMPTS, **options | changes)
    assert not result.steers
    assert not any("winner" in text.get_text() for text in result.plot().legends[0].get_texts())
    with pytest.raises(sl.NoEffectError, match=message):
        _ = result.vector


def test_too_few_prompts(setup):
    with pytest.raises(sl.InputError, match="at least 6"):
        sl.tune(*setup[:2], PROMPTS[:3])
