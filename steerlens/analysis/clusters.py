"""Which texts are not independent of each other, and intervals that allow for it."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import stats
from scipy.cluster.hierarchy import DisjointSet

from steerlens.evaluation.intervals import Interval
from steerlens.extraction.reading import Reading
from steerlens.pairs import Pairs

Codes = Int[np.ndarray, " text"]
Flags = Bool[np.ndarray, " text"]
Draws = Float[np.ndarray, " draw"]

_DRAWS = 200


@dataclass(frozen=True)
class Clusters:
    """Labels for each text, the positive ones first.

    A unit joins the halves of a pair and all duplicates. A factor is one column of `Pairs.groups`.
    """

    positive: Flags
    units: Codes
    factors: tuple[Codes, ...]

    @classmethod
    def of(cls, pairs: Pairs, readings: Sequence[Reading]) -> Self:
        count = len(pairs.positive)
        # Texts are duplicates if the model sees the same tokens, up to the last one that is read.
        seen = [reading.ids[: reading.span.stop] for reading in readings]
        linked = DisjointSet(seen)
        if pairs.paired:
            for halves in zip(seen[:count], seen[count:], strict=True):
                linked.merge(*halves)
        factors = tuple(_codes(labels * 2) for labels in zip(*pairs.groups or (), strict=True))
        return cls(np.arange(len(seen)) < count, _codes(linked[ids] for ids in seen), factors)

    @cached_property
    def weights(self) -> Float[np.ndarray, "draw text"]:
        """Row 0 weighs all texts alike. The others are a seeded Bayesian bootstrap of clusters.

        Unlike counts, these weights are never zero, so no draw loses a whole side.
        """
        rng, weights = np.random.default_rng(0), np.ones((1 + _DRAWS, len(self.units)))
        for codes in self.factors or (self.units,):
            weights[1:] *= rng.exponential(size=(_DRAWS, codes.max() + 1))[:, codes]
        return weights

    @property
    def critical(self) -> float:
        """Student's 97.5 % point for the fewest clusters that any factor has."""
        fewest = min(codes.max() + 1 for codes in self.factors or (self.units,))
        return float(stats.t.ppf(0.975, fewest - 1))

    def means(
        self, values: Float[np.ndarray, "text *rest"], among: Flags
    ) -> Float[np.ndarray, "draw *rest"]:
        """The mean of the texts `among`, under each row of `weights`."""
        weights = self.weights[:, among]
        return weights / weights.sum(1, keepdims=True) @ values[among]

    def difference(
        self, values: Float[np.ndarray, "text d_model"]
    ) -> Float[np.ndarray, "draw d_model"]:
        """mean(positive) − mean(negative), under each row of `weights`."""
        return self.means(values, self.positive) - self.means(values, ~self.positive)

    def interval(self, draws: Draws, low: float, high: float = math.inf) -> Interval:
        """The 95 % interval of a statistic of `weights`' rows, which lies from `low` to `high`."""
        reach = self.critical * draws[1:].std(ddof=1)
        return Interval(*np.clip(draws[0] + np.array([0, -reach, reach]), low, high).tolist())

    def share_interval(self, draws: Draws) -> Interval:
        """Wilson's interval at the effective sample size, which stays open at 0 and at 1."""
        share, variance = float(np.clip(draws[0].round(12), 0, 1)), draws[1:].var(ddof=1)
        size = float(self.units.max() + 1)
        if variance > 1e-12:
            size = min(size, share * (1 - share) / variance)
        pull = self.critical**2 / size
        reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
        low, high = ((share + pull / 2 + side * reach) / (1 + pull) for side in (-1, 1))
        return Interval(share, max(0.0, min(low, share)), min(1.0, max(high, share)))


def _codes(labels: Iterable[Hashable]) -> Codes:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(label, len(numbers)) for label in labels])
