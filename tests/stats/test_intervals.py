import math

import numpy as np
import pytest

from steerlens.stats.intervals import interval


@pytest.mark.parametrize("prompts", [6, 24, 96])
def test_intervals_cover_95_percent_when_prompts_differ(prompts):
    """Bounded, lumpy scores like VADER's, with a strong per-prompt effect and 4 samples each."""
    rng = np.random.default_rng(1)

    def effects(shape):
        latent = 0.4 + 0.6 * rng.normal(size=(*shape, 1)) + rng.normal(size=(*shape, 4))
        return (np.tanh(latent) * (abs(latent) > 0.3)).mean(-1)

    truth = effects((500_000,)).mean()
    intervals = [interval(trial) for trial in effects((2000, prompts))]
    assert np.mean([low <= truth <= high for _, low, high in intervals]) == pytest.approx(
        0.95, abs=0.02
    )


def test_a_ratio_resamples_both_columns_together():
    base = np.random.default_rng(0).uniform(1, 2, 20)
    ratio = interval(np.stack([base / 2, base], 1), lambda means: means[:, 0] / means[:, 1])
    assert tuple(ratio) == pytest.approx((0.5, 0.5, 0.5))


def test_one_prompt_has_no_interval():
    alone = interval([0.3])
    assert alone.estimate == 0.3
    assert math.isnan(alone.low)
    assert not alone.excludes_zero
