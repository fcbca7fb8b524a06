"""Paired differences between the conditions of a run."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from steerlens.errors import InputError
from steerlens.stats.intervals import Interval, interval, wilson
from steerlens.steering.intervention import rounded
from steerlens.storage.conditions import BASELINE, Condition, Setting
from steerlens.storage.manifest import Manifest

Selector = str | Setting | tuple[str, float | None, int]
Contrast = list[tuple[Condition, float]]
"""Conditions, each with its weight in a sum."""


class Contrasts:
    """A table of rows, split by condition and aligned by prompt and sample.

    A setting may be a random control's pooled name, which stands for the mean of its draws.
    """

    def __init__(self, rows: pd.DataFrame, manifest: Manifest) -> None:
        keyed = rows.set_index(["prompt", "sample"], drop=False)
        groups = keyed.groupby(list(Condition._fields), sort=False, dropna=False)
        self._rows = {Condition.of(*key): own for key, own in groups}
        self._no_rows, self._pooled = keyed[:0], manifest.draws
        self._units = {key: own["unit"] for key, own in manifest.facts.items() if "unit" in own}
        self._signed = {c.vector for grid in manifest.grids for c in grid.conditions if c.sign < 0}
        self._sizeless = {name for name, own in manifest.interventions.items() if not own.scales}
        self._all = list(dict.fromkeys(own[:2] for own in self._rows if own != BASELINE))
        self._draws: dict[Setting, list[Setting]] = {}
        for name, strength in self._all:
            self._draws.setdefault((self._pooled.get(name, name), strength), []).append(
                (name, strength)
            )
        self.settings: list[Setting] = list(self._draws)

    def draws(self, setting: Setting) -> list[Setting]:
        return self._draws.get(setting, [setting])

    def signs(self, setting: Setting) -> tuple[int, ...]:
        return (1, -1) if self.draws(setting)[0][0] in self._signed else (1,)

    def side(self, setting: Setting, sign: int, weight: float = 1) -> Contrast:
        """One sign of a setting."""
        draws = self.draws(setting)
        return [(Condition(*own, sign), weight / len(draws)) for own in draws]

    def shift(self, setting: Setting, sign: int) -> Contrast:
        return [*self.side(setting, sign), (BASELINE, -1)]

    def effect(self, setting: Setting) -> Contrast:
        """Positive minus negative or, with nothing to negate, steered minus unsteered."""
        if -1 in self.signs(setting):
            return self.side(setting, 1) + self.side(setting, -1, -1)
        return self.shift(setting, 1)

    def mean(self, setting: Setting) -> Contrast:
        """The average over a setting's signs."""
        signs = self.signs(setting)
        return [term for sign in signs for term in self.side(setting, sign, 1 / len(signs))]

    def column(self, condition: Condition, name: str) -> pd.Series:
        return self._rows.get(condition, self._no_rows)[name]

    def values(self, contrast: Contrast, name: str) -> pd.Series:
        """The weighted sum of a column, for each prompt and sample that every condition has."""
        first, *rest = (weight * self.column(condition, name) for condition, weight in contrast)
        return sum(rest, first).dropna()

    def by_prompt(self, contrast: Contrast, name: str) -> pd.Series:
        return self.values(contrast, name).groupby(level="prompt").mean()

    def interval(self, contrast: Contrast, name: str) -> Interval:
        return self.interval_of(self.by_prompt(contrast, name))

    def interval_of(self, by_prompt: pd.Series) -> Interval:
        """Resample prompts, or the units that related pairs form."""
        if not self._units or by_prompt.empty:
            return interval(by_prompt)
        totals = by_prompt.groupby(lambda key: self._units.get(key, key)).agg(["sum", "count"])
        return interval(totals.to_numpy(), lambda means: means[:, 0] / means[:, 1])

    def share_of(self, by_prompt: pd.Series) -> Interval:
        """`interval_of`, for the share of prompts that pass a test."""
        found = self.interval_of(by_prompt)
        if (count := len({self._units.get(key, key) for key in by_prompt.index})) < 2:
            return found
        critical = stats.t.ppf(0.975, count - 1)
        variance = ((found.high - found.low) / (2 * critical)) ** 2
        return wilson(min(max(found.estimate, 0), 1), variance, count, critical)

    def spread(self, setting: Setting, contrast: Any, name: str, label: str) -> Mapping[str, float]:
        """For a pooled control, the least and the most that `contrast(draw)` comes to."""
        if (draws := self.draws(setting)) == [setting]:
            return {}
        means = [self.by_prompt(contrast(own), name).mean() for own in draws]
        return {"draws": len(draws), f"{label}_min": np.min(means), f"{label}_max": np.max(means)}

    def compare(self, a: Selector, b: Selector, name: str) -> Interval:
        first, second = self._select(a), self._select(b)
        if round(sum(weight for _, weight in first)) != round(sum(weight for _, weight in second)):
            raise InputError(
                "An effect cannot be compared with one condition's score. Give both as "
                "(name, strength), or both as (name, strength, sign) or 'baseline'."
            )
        return self.interval(first + [(own, -weight) for own, weight in second], name)

    def matching(self, name: object, strength: Any) -> list[Setting]:
        """The one or more settings with this name and strength, where None matches any."""
        wanted = None if strength is None else rounded(strength)
        known = list(dict.fromkeys(self.settings + self._all))
        named = [own for own in known if name in (None, own[0])]
        found = [own for own in named if wanted in (None, own[1])]
        if not (found := found or [own for own in named if own[0] in self._sizeless]):
            raise InputError(
                f"This run has no {name!r} at strength {strength}. It has {self.settings[:12]}."
            )
        return found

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
