import pandas as pd
import pytest

import steerlens as sl
from steerlens.models import adapt
from tests import tiny

PROMPTS = sl.builtin_prompts()[:36]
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
    costs = full.shifts().query("sign == 1")["nll_cost"].to_numpy()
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
    assert [own.split(",")[0] for own in labels[3:]] == ["budget", "winner"]


def test_the_vector_that_is_returned_is_within_the_budget(setup):
    """The mean cost of both signs is within this budget, and so is one sign, but not the other."""
    model, vectors, options = setup
    options = options | {"strengths": [0.4]}
    dear, cheap = sl.sweep(model, vectors[2], PROMPTS, **options).shifts()["nll_cost"]
    budget = (3 * dear + cheap) / 4
    assert cheap < (dear + cheap) / 2 < budget < dear
    for sign, fits in ((1, False), (-1, True)):
        result = sl.tune(model, sign * vectors[2], PROMPTS, max_nll_cost=budget, **options)
        assert result.table["eligible"].tolist() == [fits]


def test_bands_are_searched_beside_single_blocks(setup):
    model, (first, _, last), options = setup
    vectors = sl.VectorSet([first, sl.SteeringVector(last.values, 1, resid_norm=6.0), last])
    result = sl.tune(model, vectors, PROMPTS, widths=[2], max_nll_cost=1, samples=3, **options)
    assert set(result.table["vector"]) == {"blocks 0 to 1", "blocks 1 to 2"}
    assert list(result.vector) == [1, 2]
    assert result.intervention == sl.Intervention(result.vector).fitted_to(adapt(model))


def test_pairs_select_by_margin_within_a_kl_budget(setup):
    model, vectors, _ = setup
    pairs = sl.Pairs(*([f"{text}{end}" for text in PROMPTS] for end in (" the", " a")))
    result = sl.tune(model, vectors, pairs, max_kl=0.05, strengths=STRENGTHS)
    full = sl.evaluate(model, vectors, pairs.split(1 / 3)[0], strengths=STRENGTHS).summary()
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
    with pytest.raises(sl.NoEffectError, match=message):
        _ = result.vector


def test_too_few_prompts(setup):
    with pytest.raises(sl.InputError, match="at least 6"):
        sl.tune(*setup[:2], PROMPTS[:3])
