"""Paired differences between the conditions of a run, with intervals for how it was sampled."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from steerlens.data.relations import codes
from steerlens.errors import InputError
from steerlens.stats.intervals import UNKNOWN, Interval, Resampler
from steerlens.steering.intervention import rounded
from steerlens.storage.conditions import BASELINE, Condition, Setting
from steerlens.storage.manifest import Manifest

Selector = str | Setting | tuple[str, float | None, int]
Contrast = list[tuple[Condition, float]]
"""Conditions, each with its weight in a sum."""

_QUIET = 0.1  # Probabilities that vary by less than this share of their range show no event.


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


class Contrasts:
    """A table of rows, split by condition and aligned by prompt and sample.

    A setting may be a random control's pooled name, which stands for all of its draws.

    Args:
        scores: The columns in which a rare event may have gone unseen.
        groups: As for `SamplingPlan`.
    """

    def __init__(
        self,
        rows: pd.DataFrame,
        manifest: Manifest,
        scores: Collection[str],
        groups: Mapping[str, Sequence[str]],
    ) -> None:
        self._table, self._scores = rows.reset_index(drop=True), scores
        self._interventions = manifest.interventions
        prompt_of_row, self.prompts = pd.factorize(rows["prompt"])
        samples = rows["sample"].to_numpy()
        most = samples.max(initial=0) + 1
        cases, self._case_of_row = np.unique(prompt_of_row * most + samples, return_inverse=True)
        self._prompt_of_case = cases // most
        self.plan = SamplingPlan(self.prompts.tolist(), groups)

        split = self._table.groupby(list(Condition._fields), sort=False, dropna=False)["sample"]
        self._rows = {Condition.of(*key): group.index.to_numpy() for key, group in split}
        self._signed = {c.vector for grid in manifest.grids for c in grid.conditions if c.sign < 0}
        self._all = list(dict.fromkeys(c[:2] for c in self._rows if c != BASELINE))
        self._draws: dict[Setting, list[Setting]] = {}
        for name, strength in self._all:
            pooled = manifest.draws.get(name, name), strength
            self._draws.setdefault(pooled, []).append((name, strength))
        self.settings: list[Setting] = list(self._draws)

    def draws(self, setting: Setting) -> list[Setting]:
        return self._draws.get(setting, [setting])

    def signs(self, setting: Setting) -> tuple[int, ...]:
        return (1, -1) if self.draws(setting)[0][0] in self._signed else (1,)

    def side(self, setting: Setting, sign: int, weight: float = 1) -> Contrast:
        """One sign of a setting."""
        return [(Condition(*setting, sign), weight)]

    def shift(self, setting: Setting, sign: int) -> Contrast:
        return [*self.side(setting, sign), (BASELINE, -1)]

    def effect(self, setting: Setting) -> Contrast:
        """Positive minus negative or, with nothing to negate, steered minus unsteered."""
        if -1 in self.signs(setting):
            return self.side(setting, 1) + self.side(setting, -1, -1)
        return self.shift(setting, 1)

    def mean_shift(self, setting: Setting) -> Contrast:
        """The average of the signs' shifts."""
        signs = self.signs(setting)
        sides = [(Condition(*setting, sign), 1 / len(signs)) for sign in signs]
        return [*sides, (BASELINE, -1)]

    def column(self, condition: Condition, name: str) -> pd.Series:
        """One condition's values, by prompt and sample."""
        rows = self._table.iloc[self._rows.get(condition, [])]
        return rows.set_index(["prompt", "sample"])[name]

    def measure(self, contrast: Contrast, name: str) -> Measurement:
        """The weighted sum of a column, averaged over the samples that every condition has."""
        values = self._values(contrast, name)
        known = ~np.isnan(values).any(1)
        prompts = self._prompt_of_case[known]
        sums = np.zeros((len(self.prompts), values.shape[1]))
        np.add.at(sums, prompts, values[known])
        with np.errstate(invalid="ignore"):
            means = sums / np.bincount(prompts, minlength=len(sums))[:, None]
        return Measurement(
            means, self._draw_counts(contrast), self._unseen(contrast, name, values[known])
        )

    def count(self, contrast: Contrast, name: str) -> int:
        """How many samples every condition has."""
        return int((~np.isnan(self._values(contrast, name)).any(1)).sum())

    def interval(self, contrast: Contrast, name: str, low: float = -math.inf) -> Interval:
        return self.plan.interval(self.measure(contrast, name), low)

    def spread(self, contrast: Contrast, name: str, label: str) -> Mapping[str, float]:
        """For a pooled control, the least and the most that a draw comes to."""
        if not self._draw_counts(contrast):
            return {}
        means = self.measure(contrast, name).by_draw
        return {"draws": len(means), f"{label}_min": means.min(), f"{label}_max": means.max()}

    def compare(self, a: Selector, b: Selector, name: str) -> Interval:
        first, second = self._select(a), self._select(b)
        if round(sum(weight for _, weight in first)) != round(sum(weight for _, weight in second)):
            raise InputError(
                "An effect cannot be compared with one condition's score. Give both as "
                "(name, strength), or both as (name, strength, sign) or 'baseline'."
            )
        return self.interval(first + [(condition, -weight) for condition, weight in second], name)

    def matching(self, name: object, strength: Any) -> list[Setting]:
        """The one or more settings with this name and strength, where None matches any."""
        wanted = None if strength is None else rounded(strength)
        known = list(dict.fromkeys(self.settings + self._all))
        named = [setting for setting in known if name in (None, setting[0])]
        found = [setting for setting in named if wanted in (None, setting[1])]
        if not found:
            sizeless = {key for key, value in self._interventions.items() if not value.scales}
            found = [setting for setting in named if setting[0] in sizeless]
        if not found:
            raise InputError(
                f"This run has no {name!r} at strength {strength}. It has {self.settings[:12]}."
            )
        return found

    def _draw_counts(self, contrast: Contrast) -> frozenset[int]:
        settings = (condition[:2] for condition, _ in contrast)
        return frozenset(len(self.draws(s)) for s in settings if self.draws(s) != [s])

    def _values(self, contrast: Contrast, name: str) -> Float[np.ndarray, "case draw"]:
        """A case is one sample of one prompt."""
        column = self._table[name].to_numpy(float)
        columns = np.arange(math.lcm(*self._draw_counts(contrast)))
        total = np.zeros((len(self._prompt_of_case), len(columns)))
        for condition, weight in contrast:
            draws = self.draws(condition[:2])
            term = np.full((len(total), len(draws)), math.nan)
            for index, draw in enumerate(draws):
                rows = self._rows.get(Condition(*draw, condition.sign), [])
                term[self._case_of_row[rows], index] = column[rows]
            total += weight * term[:, columns % len(draws)]
        return total

    def _unseen(self, contrast: Contrast, name: str, values: np.ndarray) -> float:
        """The size of an event, if `values` show none: the column's range, or 1 if it has none."""
        if name not in self._scores or not values.size:
            return 0
        lowest, highest = self._table[name].min(), self._table[name].max()
        size = float(highest - lowest) or 1.0
        like_probabilities = lowest >= 0 and highest <= 1
        tolerance = _QUIET * size if like_probabilities else 0
        if np.ptp(values) > tolerance or self._cancels(contrast):
            return 0
        return size

    def _cancels(self, contrast: Contrast) -> bool:
        """Whether it compares conditions with themselves, under whatever names."""
        kinds = [
            (self._interventions.get(condition.vector, condition.vector), *condition[1:])
            for condition, _ in contrast
        ]
        totals = np.zeros(len(contrast))
        for kind, (_, weight) in zip(kinds, contrast, strict=True):
            totals[kinds.index(kind)] += weight
        return not totals.any()

    def _select(self, selector: Selector) -> Contrast:
        """The effect, or the single condition, that a user named."""
        name, *details = (selector,) if isinstance(selector, str) else selector
        strength, sign = [*details, None, None][:2]
        if name == BASELINE.vector:
            return [(BASELINE, 1)]
        setting, *others = self.matching(name, strength)
        if others:
            raise InputError(
                f"{1 + len(others)} settings match {name!r}. Give a strength too, as in {setting}."
            )
        if sign is None:
            return self.effect(setting)
        if sign not in self.signs(setting):
            raise InputError(f"The sign must be one of {self.signs(setting)}, not {sign!r}.")
        return self.side(setting, int(sign))
