"""The cost of each sign, and effects at equal cost."""

import math

import numpy as np
import pytest

import steerlens as sl
from steerlens.evaluation.sweep import summary_at_mean_cost
from tests import made_up

pytestmark = pytest.mark.filterwarnings("error::steerlens.SteerlensWarning")
STRENGTHS = [0.5, 1, 2]


def lopsided(**columns):
    """The negative sign costs twice what the positive does, and "b" does twice what "a" does."""
    usual = {
        "score": lambda k: k["sign"] * k["strength"] * (1 + k["number"]) * (1 + k["case"] / 5),
        "nll": lambda k: 3 + k["strength"] * (1 + (k["sign"] < 0)),
        "kl": lambda k: k["strength"] / 10,
    }
    return made_up.sweep(["a", "b"], 6, STRENGTHS, **usual | columns)


def test_one_sign_cannot_pay_for_the_other():
    result = made_up.sweep(
        ["a"],
        6,
        nll=lambda k: k["sign"].map({1: 3.45, 0: 3, -1: 2.87}),
        kl=lambda k: k["sign"].map({1: 0.1, 0: 0, -1: 0.3}),
    )
    assert result.summary().loc[0, ["nll_cost", "kl"]].tolist() == pytest.approx([0.45, 0.3])
    assert result.shifts()["nll_cost"].tolist() == pytest.approx([0.45, -0.13])
    assert summary_at_mean_cost(result)["nll_cost"][0] == pytest.approx(0.16)


def test_each_sign_is_taken_to_the_cost_by_itself():
    table = lopsided().at_cost(1.5, measure="nll", versus="a").set_index("vector")
    expected = {
        "strength": 1.5,
        "negative_strength": 0.75,
        "nll_cost": 1.5,
        "positive_shift": 1.5 * 1.5,
        "negative_shift": -0.75 * 1.5,
        "effect": 2.25 * 1.5,
    }
    assert table.loc["a", list(expected)].to_dict() == pytest.approx(expected, rel=1e-3)
    assert (table["effect_low"] < table["effect"]).all()
    assert table.loc["b", ["ratio", "ratio_low", "ratio_high"]].tolist() == pytest.approx([2] * 3)
    assert table["difference"].tolist() == pytest.approx([0, expected["effect"]], rel=1e-3)


@pytest.mark.parametrize("kl", [0.05, 0.15, 0.2])
def test_by_kl_up_to_the_very_ends(kl):
    row = lopsided().at_cost(kl).iloc[0]
    assert row[["kl", "strength", "effect"]].tolist() == pytest.approx([kl, 10 * kl, 30 * kl])


@pytest.mark.parametrize(
    ("cost", "columns", "advice"),
    [
        (0.75, {}, "negative sign of 'a' already costs 1 at 0.5: add the strength 0.29"),
        (3, {}, "positive sign of 'a' costs only 2 at 2: add the strength 3.7"),
        (
            1.5,
            {"repetition": lambda k: 0.3 * (k["sign"] * k["strength"] == 2)},
            "positive sign of 'a' costs only 1 at 1, and is repetitive at 2: add the strength 1.41",
        ),
        (1.5, {"repetition": lambda k: 0.3 * (k["sign"] < 0)}, "repetitive from 0.5 on"),
    ],
)
def test_it_never_extrapolates_and_names_what_to_add(cost, columns, advice):
    with pytest.warns(sl.SteerlensWarning, match=advice):
        table = lopsided(**columns).at_cost(cost, measure="nll", versus="b")
    assert table.filter(regex="effect|ratio|difference").isna().all(axis=None)


def test_a_sign_that_loops_past_the_cost_is_marked_but_does_not_hinder():
    result = lopsided(repetition=lambda k: 0.3 * (k["sign"] * k["strength"] == -2))
    assert result.summary()["repetitive"].tolist() == [False, False, True] * 2
    assert result.at_cost(1.5, measure="nll")["effect"].tolist() == pytest.approx(
        [3.375, 6.75], rel=1e-3
    )
    assert "loops" in result._repr_html_()


def test_rows_without_a_kl_are_passed_over():
    partly = lopsided(kl=lambda k: np.where(k["strength"] > 0.5, k["strength"] / 10, math.nan))
    assert partly.summary()["kl"].isna().tolist() == [True, False, False] * 2
    assert partly.at_cost(0.15, measure="kl")["effect"][0] == pytest.approx(4.5)
    with pytest.warns(sl.SteerlensWarning, match="no strength with that cost measured"):
        lopsided(kl=lambda _: math.nan).at_cost(0.15, measure="kl")
    with pytest.raises(sl.InputError, match="measure"):
        partly.at_cost(0.15, measure="perplexity")


@pytest.mark.parametrize("curve", [lambda s: s, np.tanh, lambda s: s / (1 + s), np.sqrt])
@pytest.mark.parametrize("power", [1.5, 2, 2.5])
def test_it_follows_the_true_curve_between_strengths_a_factor_of_two_apart(curve, power):
    result = made_up.sweep(
        ["a"],
        6,
        [0.25, 0.5, 1, 2],
        score=lambda k: k["sign"] * curve(k["strength"]),
        kl=lambda k: 0.1 * k["strength"] ** power,
    )
    for strength in (0.35, 0.7, 1.4):
        row = result.at_cost(0.1 * strength**power).iloc[0]
        assert row["strength"] == pytest.approx(strength, rel=1e-3)
        assert row["effect"] == pytest.approx(2 * curve(strength), rel=0.015)
