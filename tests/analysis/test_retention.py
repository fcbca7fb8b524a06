import numpy as np
import pandas as pd
import pytest
from scipy import stats

import steerlens as sl
from tests import tiny

DENSE = tiny.vector(2)
SPARSE = {f"top {k}": DENSE.top_k(k) for k in (1, 2, 4, 16)} | {"signs": DENSE.one_bit(8)}


@pytest.fixture
def swept(tiny_model):
    def run(vectors, **options):
        prompts, options = sl.builtin_prompts()[:20], {"max_new_tokens": 1} | options
        return sl.sweep(tiny_model(), vectors, prompts, scorers=tiny.vowels, **options)

    return run


def with_effects(result, effect, noise=0.0, seed=0):
    """The same sweep, scored so that each vector has the effect `effect(vec, strength)`."""
    rows = result.generations
    wanted = [
        row.sign / 2 * effect(result.vectors[row.vector], row.strength) if row.sign else 0
        for row in rows.itertuples()
    ]
    scores = wanted + np.random.default_rng(seed).normal(0, noise, len(rows))
    return sl.SweepResult([rows.assign(vowels=scores)], result.manifest)


def test_recovers_a_planted_law_at_each_strength(swept):
    def effect(vec, strength):
        return strength * (1 if vec.kind == "dense" else 0.8 * vec.cosine(DENSE))

    law = sl.retention(with_effects(swept({"d": DENSE} | SPARSE, strengths=[0.5, 2]), effect))
    assert len(law.table) == 10
    np.testing.assert_allclose(law.table["retained"], 0.8 * law.table["cosine"])
    assert law.slope == pytest.approx([0.8] * 3)
    assert law.r == pytest.approx([1] * 3)


def test_noisy_fit_matches_scipy_and_its_intervals_cover(swept):
    result = swept({"d": DENSE} | SPARSE)
    laws = [
        sl.retention(with_effects(result, lambda vec, _: vec.cosine(DENSE), 0.15, seed))
        for seed in range(12)
    ]
    x, y = laws[0].table["cosine"].to_numpy(), laws[0].table["retained"].to_numpy()
    assert laws[0].r.estimate == pytest.approx(stats.pearsonr(x, y).statistic)
    assert laws[0].slope.estimate == pytest.approx(np.linalg.lstsq(x[:, None], y, None)[0][0])
    assert sum(law.slope.low < 1 < law.slope.high for law in laws) >= 10
    assert all(law.slope.high - law.slope.low < 0.4 for law in laws)
    assert all(law.r.low < law.r.estimate < law.r.high for law in laws)


def test_does_not_divide_by_an_effect_that_may_be_zero(swept):
    result = swept({"d": DENSE} | SPARSE, strengths=[0.5, 2])
    partly = sl.retention(with_effects(result, lambda vec, c: (c == 2) * vec.cosine(DENSE)))
    assert partly.table["retained"].isna().tolist() == [True, False] * 5
    assert partly.slope.estimate == pytest.approx(1)
    assert "&#39;d&#39; at strength 0.5 is not distinguishable from zero" in partly._repr_html_()
    never = sl.retention(with_effects(result, lambda *_: 0))
    assert pd.isna([*never.r, *never.slope]).all()
    assert "not distinguishable from zero" in repr(never)
    assert "not distinguishable" in never.plot().get_supxlabel()


def test_vectors_without_a_strength_match_by_norm(swept):
    bare = DENSE.replace(resid_norm=None)
    result = swept({"once": bare, "twice": 2 * bare, "sparse": 2 * bare.top_k(3)})
    assert sl.retention(result).table["dense"].tolist() == ["twice"]


def test_a_compressed_vector_keeps_its_own_scale(swept):
    found = 1.2 * DENSE.one_bit(4).replace(kind="compressed")
    result = with_effects(swept({"d": DENSE, "c": found}), lambda vec, _: vec.k)
    assert sl.retention(result).table["retained"].tolist() == [4 / tiny.WIDTH]
    with pytest.raises(sl.InputError, match="no dense vector"):
        sl.retention(swept({"d": DENSE, "twice": 2 * DENSE, "c": found}))


@pytest.mark.parametrize(
    ("vectors", "options", "message"),
    [
        ({"d": DENSE}, {}, "no sparse vector"),
        (SPARSE, {}, "no dense vector to compare with at block 2 and strength 0.5"),
        ({"d": 2 * DENSE} | SPARSE, {}, "no dense vector"),
        ({"d": tiny.vector(1)} | SPARSE, {}, "no dense vector"),
        ({"a": DENSE, "b": tiny.vector(2, seed=1)} | SPARSE, {}, r"any of \['a', 'b'\]"),
        ({"d": DENSE} | SPARSE, {"mode": "ablate"}, "mode='add'"),
    ],
)
def test_refuses_what_it_cannot_match(swept, vectors, options, message):
    with pytest.raises(sl.InputError, match=message):
        sl.retention(swept(vectors, **options))


def test_controls_are_not_variants_and_unfinished_sweeps_are_refused(swept):
    result = swept({"d": DENSE, "s": DENSE.top_k(2), "r": tiny.vector(2, 1).replace(kind="random")})
    assert sl.retention(result).table["vector"].tolist() == ["s"]
    with pytest.raises(sl.InputError, match="lacks 1 generations"):
        sl.retention(sl.SweepResult([result.generations[:-1]], result.manifest))
