"""An estimate with its 95 % interval."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np


class Interval(NamedTuple):
    """An estimate with its 95 % interval. The bounds are NaN if only one thing was sampled."""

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


def greatest(intervals: Iterable[Interval]) -> Interval:
    """The greatest of a few quantities. Any of them may be it, so each bound is the greatest."""
    return Interval(*np.max(list(intervals), axis=0).tolist())


def least(intervals: Iterable[Interval]) -> Interval:
    """The least of a few quantities, as in `greatest`."""
    return Interval(*np.min(list(intervals), axis=0).tolist())
