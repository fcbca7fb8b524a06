import numpy as np
import pytest

import steerlens as sl
from tests import tiny


def test_the_matrix_is_indexed_by_name():
    a, b = sl.SteeringVector([3, 0, 0], 1), sl.SteeringVector([1, 1, 0], 2)
    result = sl.similarity({"a": a, "<b>": b, "away": -a})
    assert result.table.loc["a"].to_dict() == pytest.approx({"a": 1, "<b>": 0.5**0.5, "away": -1})
    assert result.ceiling.isna().all(axis=None)
    assert "<b>" not in result._repr_html_()
    assert sl.similarity(sl.VectorSet([a, b])).table.index.tolist() == ["block 1", "block 2"]
    assert sl.similarity([a, a, a.top_k(1)]).table.index.is_unique


def test_the_ceiling_is_what_two_estimates_of_one_direction_reach():
    random = np.random.default_rng(0)
    true = random.normal(size=20_000)

    def estimate(noise):
        halves = [sl.SteeringVector(true + noise * random.normal(size=len(true)), 0) for _ in "ab"]
        return (halves[0] + halves[1]).replace(split_half=halves[0].cosine(halves[1]))

    clean = estimate(0.7)
    result = sl.similarity({"clean": clean, "noisy": estimate(2), "sparse": clean.top_k(9)})
    found, ceiling = (matrix.loc["clean", "noisy"] for matrix in (result.table, result.ceiling))
    assert found == pytest.approx(ceiling, abs=0.015)
    assert result.split_half["noisy"] == pytest.approx(0.2, abs=0.02)
    assert np.isnan(result.ceiling.loc["clean", "sparse"])


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        ([tiny.vector()], "at least two"),
        ([tiny.vector(), tiny.vector(site="z")], "different spaces"),
        ([tiny.vector(), 0 * tiny.vector()], "all zeros"),
        ({"a": tiny.vector(), "b": [1, 2]}, "SteeringVector"),
    ],
)
def test_what_cannot_be_compared_is_named(vectors, message):
    with pytest.raises(sl.InputError, match=message):
        sl.similarity(vectors)
