import math

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from steerlens.stats.intervals import Resampler
from tests import made_up

VALUES = np.random.default_rng(0).normal(size=(300, 4))


def test_symmetric_data_get_students_interval():
    values = 1 + np.concatenate([VALUES[:6, 0], -VALUES[:6, 0]])
    resampler = Resampler.independent(12)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert resampler.interval(resampler.means(values)) == pytest.approx((1, *expected))


@pytest.mark.parametrize("factors", [[np.arange(300)], np.divmod(np.arange(300), 10)])
def test_means_are_weighted_means_and_columns_do_not_meet(factors):
    resampler, among = Resampler(*factors), VALUES[:, 0] > 0
    means = resampler.means(VALUES, among)
    expected = [np.average(VALUES, axis=0, weights=row * among) for row in resampler.weights]
    np.testing.assert_allclose(means, expected, atol=1e-12)
    assert resampler.weights.min() > 0
    assert resampler.intervals(means)[:, 2] == pytest.approx(resampler.interval(means[:, 2]))


def test_any_statistic_of_weights_such_as_the_auroc_gets_delongs_error():
    labels = np.arange(60) < 30
    scores, resampler = VALUES[:60, 0] + 0.3 * labels, Resampler.independent(60)
    found = resampler.interval(
        [roc_auc_score(labels, scores, sample_weight=row) for row in resampler.weights]
    )
    wins = scores[:30, None] > scores[30:]
    error = math.sqrt((wins.mean(0).var(ddof=1) + wins.mean(1).var(ddof=1)) / 30)
    assert found.estimate == pytest.approx(wins.mean())
    assert found.high - found.low == pytest.approx(4 * error, rel=0.07)


def test_nested_factors_count_as_the_coarser_one():
    coarse, fine = np.arange(300) // 30, np.arange(300) // 10
    values = VALUES[:, 0] + 5 * VALUES[coarse, 1]
    both, alone = (
        r.interval(r.means(values)) for r in (Resampler(coarse, fine), Resampler(coarse))
    )
    assert both == pytest.approx(alone, abs=0.05 * (alone.high - alone.low))


@pytest.mark.filterwarnings("error")
def test_one_prompt_or_one_draw_has_no_interval():
    for result in (made_up.sweep(["a"], 1), made_up.sweep(["a"], 9, draws=1)):
        row = result.summary().iloc[0]
        assert (row["effect"], math.isnan(row["effect_low"])) == (0, True)


def test_a_ratio_to_what_may_be_zero_has_no_bounds():
    resampler = Resampler.independent(300)
    top, bottom = resampler.means(VALUES[:, :2] - VALUES[:, :2].mean(0) + [1, 0.01]).T
    assert resampler.ratio_interval(top, bottom) == pytest.approx(
        (100, math.nan, math.nan), nan_ok=True
    )


def test_an_event_that_was_not_seen_is_not_ruled_out():
    row = made_up.sweep(["a"], 24, score=lambda k: 0.0).summary().iloc[0]
    reach = stats.binomtest(0, 24).proportion_ci().high
    assert (row["effect_low"], row["effect_high"]) == pytest.approx((-reach, reach), abs=1e-3)


def test_a_row_depends_on_neither_other_rows_nor_units():
    def interval(outlier, unit):
        def score(k):
            usual = 0.02 + 0.016 * k["sign"] + 1e-4 * k["case"] * k["sign"]
            return unit * np.where((k["vector"] == "b") & (k["case"] == 0), outlier, usual)

        return np.divide(
            made_up.sweep(["a", "b"], 24, score=score).summary().filter(like="effect").iloc[0], unit
        )

    for outlier, unit in ((0.99, 1), (0.99, 100)):
        np.testing.assert_allclose(interval(outlier, unit), interval(0.02, 1))


def test_scores_of_two_values_give_a_possible_effect():
    row = made_up.sweep(["a"], 24, score=lambda k: 1.0 * (k["sign"] > 0)).summary().iloc[0]
    assert (row["effect_low"], row["effect_high"]) == pytest.approx((0.86, 1), abs=0.005)


def test_a_second_factor_never_narrows_a_share():
    contexts, contrasts = np.divmod(np.arange(50), 10)
    alone, crossed = Resampler(contexts), Resampler(contexts, contrasts)
    lows = [each.share_interval(each.means(np.ones(50))).low for each in (alone, crossed)]
    assert lows == pytest.approx([0.478] * 2, abs=1e-3)


def test_p_values_are_students():
    resampler = Resampler.independent(20)
    expected = stats.ttest_1samp(VALUES[:20], 0).pvalue
    np.testing.assert_allclose(resampler.p_values(resampler.means(VALUES[:20])), expected, 1e-6)
