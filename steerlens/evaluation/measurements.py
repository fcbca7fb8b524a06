"""What a run measured on each prompt, and the intervals that follow from how it was sampled."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

from steerlens.data.relations import codes
from steerlens.stats.intervals import UNKNOWN, Interval
from steerlens.stats.resampling import Resampler


@dataclass(frozen=True)
class Measurement:
    """A number for each of a run's prompts, or NaN, under each draw of its random controls.

    Attributes:
        draws: The controls' numbers of draws. Column j has draw j of each, counted round.
        unseen: The size of a rare event, if these values may have missed it.
    """

    values: Float[np.ndarray, "prompt draw"]
    draws: frozenset[int] = frozenset()
    unseen: float = 0

    @property
    def by_prompt(self) -> Float[np.ndarray, " prompt"]:
        return self.values.mean(1)

    @property
    def known(self) -> Bool[np.ndarray, " prompt"]:
        return ~np.isnan(self.by_prompt)

    @property
    def by_draw(self) -> Float[np.ndarray, " draw"]:
        if not self.known.any():
            return np.full(self.values.shape[1], math.nan)
        return self.values[self.known].mean(0)

    @property
    def mean(self) -> float:
        return float(self.by_draw.mean())

    def where(self, chosen: Bool[np.ndarray, " prompt"]) -> "Measurement":
        """The same, for only some prompts."""
        values = np.where(chosen[:, None], self.values, math.nan)
        return Measurement(values, self.draws, self.unseen)


class SamplingPlan:
    """What a run sampled: prompts, or the units or crossed factors of its pairs, and draws.

    `groups` has a label in each factor for the prompts that were not sampled one by one.
    """

    def __init__(self, prompts: Sequence[str], groups: Mapping[str, Sequence[str]]) -> None:
        labels = [groups.get(prompt, [prompt]) for prompt in prompts]
        # A folder may hold a grid beside other pairs, which are their own label in every factor.
        self._factors = [
            codes(row[index % len(row)] for row in labels)
            for index in range(max(map(len, labels), default=1))
        ]
        self._latest: tuple[object, Resampler] | None = None

    def means(
        self, measurements: Sequence[Measurement]
    ) -> tuple[Resampler, Float[np.ndarray, "replicate measurement"]] | None:
        """Resample measurements together, on the prompts that all have. None if there are none."""
        known = np.logical_and.reduce([measurement.known for measurement in measurements])
        if not known.any():
            return None
        draws = frozenset().union(*(measurement.draws for measurement in measurements))
        columns = np.arange(math.lcm(*draws))
        values = [
            measurement.values[known][:, columns % measurement.values.shape[1]].ravel()
            for measurement in measurements
        ]
        resampler = self._resampler(known, draws)
        return resampler, resampler.means(np.stack(values, axis=1))

    def interval(self, measurement: Measurement, low: float = -math.inf) -> Interval:
        if (found := self.means([measurement])) is None:
            return UNKNOWN
        resampler, means = found
        return resampler.interval(means[:, 0], low, unseen=measurement.unseen)

    def share_interval(self, measurement: Measurement) -> Interval:
        if (found := self.means([measurement])) is None:
            return UNKNOWN
        resampler, means = found
        return resampler.share_interval(means[:, 0])

    def _resampler(self, known: Bool[np.ndarray, " prompt"], draws: frozenset[int]) -> Resampler:
        key = known.tobytes(), draws
        if self._latest is None or self._latest[0] != key:
            columns = np.arange(math.lcm(*draws))
            factors = [labels[known] for labels in self._factors]
            # Within one context, only the contrasts were sampled.
            factors = [labels for labels in factors if np.ptp(labels)] or factors[:1]
            crossed = [labels.repeat(len(columns)) for labels in factors]
            crossed += [np.tile(columns % count, known.sum()) for count in sorted(draws)]
            self._latest = key, Resampler(*crossed)
        return self._latest[1]
