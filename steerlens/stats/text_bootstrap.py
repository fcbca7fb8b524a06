"""Intervals for statistics of texts that are not independent of each other."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float
from scipy import stats

from steerlens.data import Pairs
from steerlens.data.relations import Codes, Flags, Relations
from steerlens.fitting.extraction.reading import Reading
from steerlens.stats.intervals import Interval, wilson

Draws = Float[np.ndarray, " draw"]

_DRAWS = 200


def relations_of(pairs: Pairs, readings: Sequence[Reading]) -> Relations:
    """Texts are duplicates if the model sees the same tokens, up to the last one that is read."""
    return pairs.relations([reading.ids[: reading.span.stop] for reading in readings])


@dataclass(frozen=True)
class TextBootstrap:
    """Reweighs each factor's groups, or else the units, as wholes."""

    relations: Relations

    @property
    def _clusters(self) -> tuple[Codes, ...]:
        return self.relations.factors or (self.relations.units,)

    @cached_property
    def weights(self) -> Float[np.ndarray, "draw text"]:
        """Row 0 weighs all texts alike. The others are a seeded Bayesian bootstrap of clusters.

        Unlike counts, these weights are never zero, so no draw loses a whole side.
        """
        rng, weights = np.random.default_rng(0), np.ones((1 + _DRAWS, len(self.relations.units)))
        for codes in self._clusters:
            weights[1:] *= rng.exponential(size=(_DRAWS, codes.max() + 1))[:, codes]
        return weights

    @property
    def critical(self) -> float:
        """Student's 97.5 % point for the fewest clusters that any factor has."""
        fewest = min(codes.max() + 1 for codes in self._clusters)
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
        positive = self.relations.positive
        return self.means(values, positive) - self.means(values, ~positive)

    def balanced(self, hits: Flags, labels: Flags) -> Draws:
        """The mean of the two sides' accuracies, under each row of `weights`."""
        return (self.means(hits, labels) + self.means(hits, ~labels)) / 2

    def interval(self, draws: Draws, low: float, high: float = math.inf) -> Interval:
        """The 95 % interval of a statistic of `weights`' rows, which lies from `low` to `high`."""
        reach = self.critical * draws[1:].std(ddof=1)
        return Interval(*np.clip(draws[0] + np.array([0, -reach, reach]), low, high).tolist())

    def share_interval(self, draws: Draws) -> Interval:
        share, count = float(np.clip(draws[0].round(12), 0, 1)), int(self.relations.units.max()) + 1
        return wilson(share, draws[1:].var(ddof=1), count, self.critical)
