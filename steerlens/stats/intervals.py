"""95 % intervals from resampling prompts."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, UInt8
from numpy.typing import ArrayLike
from scipy import stats

_DRAWS = 2000
_AT_ONCE = 50  # draws that are held as 8-byte numbers


class Interval(NamedTuple):
    """An estimate with its 95 % interval. The bounds are NaN if there is only one prompt."""

    estimate: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    def columns(self, name: str) -> dict[str, float]:
        """The three numbers as table columns: `name`, `name_low` and `name_high`."""
        return {name: self.estimate, f"{name}_low": self.low, f"{name}_high": self.high}


UNKNOWN = Interval(math.nan, math.nan, math.nan)


def interval(
    per_prompt: ArrayLike,
    statistic: Callable[[Float[np.ndarray, "draw ..."]], np.ndarray] = np.asarray,
) -> Interval:
    """Bootstrap the mean over axis 0, which has one entry a prompt.

    Further axes hold conditions, which are resampled together. `statistic` maps their means, with
    a leading axis of draws, to one number a draw.
    """
    values = np.asarray(per_prompt, dtype=float)
    count = len(values)
    estimate = float(statistic(values.mean(0, keepdims=True))[0]) if count else math.nan
    if count < 2:
        return Interval(estimate, math.nan, math.nan)
    means = [np.tensordot(times / count, values, 1) for times in _resamples(count)]
    draws = statistic(np.concatenate(means))
    # A plain bootstrap is too narrow with few prompts; this widens it to Student's t.
    widen = stats.t.ppf(0.975, count - 1) / stats.norm.ppf(0.975) * math.sqrt(count / (count - 1))
    low, high = estimate + widen * (np.quantile(draws, [0.025, 0.975]) - estimate)
    return Interval(estimate, float(low), float(high))


def wilson(share: float, variance: float, count: int, critical: float) -> Interval:
    """A share's interval, which stays open at 0 and at 1, where resampling finds no variance.

    It is Wilson's, at the sample size that `variance` implies, and at most `count`.
    """
    size = min(count, share * (1 - share) / variance) if variance > 1e-12 else count
    pull = critical**2 / size
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    low, high = ((share + pull / 2 + side * reach) / (1 + pull) for side in (-1, 1))
    return Interval(share, max(0.0, min(low, share)), min(1.0, max(high, share)))


@lru_cache(maxsize=2)
def _resamples(count: int) -> list[UInt8[np.ndarray, "draw prompt"]]:
    """How often each prompt is in each resample. Seeded, so that a table is repeatable."""
    rng, chances = np.random.default_rng(0), np.full(count, 1 / count)
    return [
        rng.multinomial(count, chances, _AT_ONCE).astype(np.uint8)
        for _ in range(_DRAWS // _AT_ONCE)
    ]
