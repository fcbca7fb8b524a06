"""Paired differences between the conditions of a run, with intervals for how it was sampled."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from steerlens.data.relations import Codes, Flags, codes
from steerlens.errors import InputError
from steerlens.evaluation.methods import SPLITS
from steerlens.stats.intervals import NUDGE, UNKNOWN, Interval, Resampler, discoveries
from steerlens.steering.intervention import rounded
from steerlens.storage.conditions import BASELINE, Condition, Setting
from steerlens.storage.folder import Manifest

Selector = str | Setting | tuple[str, float | None, int]
Contrast = list[tuple[Condition, float]]
"""Conditions, each with its weight in a sum."""
ByCase = Float[np.ndarray, "case draw"]
"""A case is one sample of one prompt."""


@dataclass(frozen=True)
class Measurement:
    """A number for each of a run's prompts, or NaN, under each draw of its random controls.

    Attributes:
        draws: The controls' numbers of draws. Column j has draw j of each, counted round.
        unseen: The size of a rare event, if these values may have missed it.
        limits: What is possible, where the scores take only two values.
        gaps: For a `Method`, half the gap between each split's two fits, where that was measured.
    """

    values: Float[np.ndarray, "prompt draw"]
    draws: frozenset[int] = frozenset()
    unseen: float = 0
    limits: tuple[float, float] = (-math.inf, math.inf)
    gaps: Float[np.ndarray, "prompt split"] | float = 0.0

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
        return replace(self, values=np.where(chosen[:, None], self.values, math.nan))


class SamplingPlan:
    """What a run sampled: prompts, or the units or crossed factors of its pairs, and draws.

    `groups` has a label in each factor for the prompts that were not sampled one by one.
    """

    def __init__(self, prompts: Sequence[str], groups: Mapping[str, Sequence[str]]) -> None:
        labels = [groups.get(prompt, [prompt]) for prompt in prompts]
        # A folder may hold a grid beside other pairs, which are their own label in every factor.
        count = max(map(len, labels), default=1)
        self._factors = [codes(row[index % len(row)] for row in labels) for index in range(count)]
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
        tables = (measurement.values[known] for measurement in measurements)
        values = [table[:, columns % table.shape[1]].ravel() for table in tables]
        splits, gaps = _gaps(measurements, known)
        resampler = self._resampler(known, draws, splits)
        means = resampler.means(np.stack(values, axis=1))
        return resampler, np.concatenate([means, means[0] + NUDGE * gaps])

    def interval(self, measurement: Measurement, low: float = -math.inf) -> Interval:
        if (found := self.means([measurement])) is None:
            return UNKNOWN
        resampler, means = found
        interval = resampler.interval(means[:, 0], low, unseen=measurement.unseen)
        return Interval(*np.clip(interval, *measurement.limits).tolist())

    def stand_out(self, measurements: Sequence[Measurement]) -> Bool[np.ndarray, " measurement"]:
        """Which are not zero, allowing for how many there are."""
        found = [self.means([measurement]) for measurement in measurements]
        p_values = [1 if each is None else each[0].p_values(each[1][:, 0]) for each in found]
        sure = [self.interval(measurement).excludes_zero for measurement in measurements]
        return discoveries(np.array(p_values)) & np.array(sure, bool)

    def share_interval(self, measurement: Measurement) -> Interval:
        if (found := self.means([measurement])) is None:
            return UNKNOWN
        resampler, means = found
        return resampler.share_interval(means[:, 0])

    def _resampler(self, known: Flags, draws: frozenset[int], splits: Codes) -> Resampler:
        key = known.tobytes(), draws, splits.tobytes()
        if self._latest is None or self._latest[0] != key:
            columns = np.arange(math.lcm(*draws))
            factors = [labels[known] for labels in self._factors]
            # Within one context, only the contrasts were sampled.
            factors = [labels for labels in factors if np.ptp(labels)] or factors[:1]
            crossed = [labels.repeat(len(columns)) for labels in factors]
            crossed += [np.tile(columns % count, known.sum()) for count in sorted(draws)]
            self._latest = key, Resampler(*crossed, splits=splits)
        return self._latest[1]


def _gaps(
    measurements: Sequence[Measurement], known: Flags
) -> tuple[Codes, Float[np.ndarray, "gap measurement"]]:
    """Each gap that every method among them has, with its split. A split needs two."""
    tables = np.broadcast_arrays(*(each.gaps for each in measurements))
    if not tables[0].ndim:
        return np.zeros(0, int), np.zeros((0, len(tables)))
    usable = ~np.isnan(tables).any(0) & known[:, None]
    usable &= usable.sum(0) > 1
    if usable.any(0).sum() < 2:  # The bounds are then unknown.
        return np.arange(4) // 2, np.full((4, len(tables)), math.nan)
    return usable.nonzero()[1], np.stack(tables, axis=-1)[usable]


class Difference(Interval):
    """What `compare` gives. `covers` says what the interval allows for."""

    covers: str

    def __repr__(self) -> str:
        return f"{self:z.3g}, for {self.covers}"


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
        self._halves = manifest.halves
        hidden = {BASELINE.vector, *chain(*self._halves.values())}
        self._all = list(dict.fromkeys(c[:2] for c in self._rows if c.vector not in hidden))
        self._sampled = "prompts" if manifest.kind == "sweep" else "test pairs"
        self._draws: dict[Setting, list[Setting]] = {}
        for name, strength in self._all:
            pooled = manifest.draws.get(name, name), strength
            self._draws.setdefault(pooled, []).append((name, strength))
        self.settings: list[Setting] = list(self._draws)
        self.signed = [(setting, sign) for setting in self._draws for sign in self.signs(setting)]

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

    def column(self, condition: Condition, name: str) -> pd.Series:
        """One condition's values, by prompt and sample."""
        rows = self._table.iloc[self._rows.get(condition, [])]
        return rows.set_index(["prompt", "sample"])[name]

    def measure(self, contrast: Contrast, name: str) -> Measurement:
        """The weighted sum of a column, averaged over the samples that every condition has."""
        values = self._values(contrast, name)
        found = Measurement(self._by_prompt(values), self._draw_counts(contrast))
        if methods := [term for term in contrast if term[0].vector in self._halves]:
            gaps = [self._values(self._gap(methods, split), name) for split in range(SPLITS)]
            found = replace(found, gaps=np.hstack(list(map(self._by_prompt, gaps))))
        return self._with_range(found, contrast, name, values) if name in self._scores else found

    def covers(self, names: Iterable[str]) -> str:
        """The question that intervals about these vectors answer."""
        fitted = [name in self._halves for name in names if name in self._interventions]
        if not any(fitted):
            return f"new {self._sampled}, with these very vectors"
        whose = "the" if all(fitted) else "each Method's"
        return f"new {self._sampled} and a new draw of {whose} pairs"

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

    def compare(self, a: Selector, b: Selector, name: str) -> Difference:
        first, second = self._select(a), self._select(b)
        if round(sum(weight for _, weight in first)) != round(sum(weight for _, weight in second)):
            raise InputError(
                "An effect cannot be compared with one condition's score. Give both as "
                "(name, strength), or both as (name, strength, sign) or 'baseline'."
            )
        contrast = first + [(condition, -weight) for condition, weight in second]
        difference = Difference(*self.interval(contrast, name))
        difference.covers = self.covers(condition.vector for condition, _ in contrast)
        return difference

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

    def _values(self, contrast: Contrast, name: str) -> ByCase:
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

    def _by_prompt(self, values: ByCase) -> Float[np.ndarray, "prompt draw"]:
        known = ~np.isnan(values).any(1)
        prompts = self._prompt_of_case[known]
        sums = np.zeros((len(self.prompts), values.shape[1]))
        np.add.at(sums, prompts, values[known])
        with np.errstate(invalid="ignore"):
            return sums / np.bincount(prompts, minlength=len(sums))[:, None]

    def _gap(self, methods: Contrast, split: int) -> Contrast:
        """Half of what their sum loses if one of a split's halves stands in for the other."""
        gap = []
        for (name, strength, sign), weight in methods:
            for half, side in zip(self._halves[name][2 * split :], (0.5, -0.5), strict=False):
                condition = Condition(half, strength, sign)
                if condition not in self._rows:  # Each ran at its own scale.
                    condition = Condition(half, self._interventions[half].strength, sign)
                gap.append((condition, side * weight))
        return gap

    def _with_range(
        self, found: Measurement, contrast: Contrast, name: str, values: np.ndarray
    ) -> Measurement:
        """What the contrast's own scores say of events, and of what is possible."""
        conditions = [Condition(*draw, c.sign) for c, _ in contrast for draw in self.draws(c[:2])]
        rows = np.concatenate([self._rows.get(condition, []) for condition in conditions])
        scores = self._table[name].iloc[rows].dropna().unique()
        if len(scores) == 2:
            ends = np.sort(np.outer([weight for _, weight in contrast], scores)).sum(0)
            found = replace(found, limits=(ends[0], ends[1]))
        if len(np.unique(values[~np.isnan(values)])) != 1 or self._cancels(contrast):
            return found
        return replace(found, unseen=float(np.ptp(scores)) or 1.0)

    def _cancels(self, contrast: Contrast) -> bool:
        """Whether it compares conditions with themselves, under whatever names."""
        kinds = [(self._interventions.get(c.vector, c.vector), *c[1:]) for c, _ in contrast]
        weights = [weight for _, weight in contrast]
        return not np.bincount(list(map(kinds.index, kinds)), weights).any()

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
