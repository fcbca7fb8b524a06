"""Paired differences between the conditions of a sweep."""

from typing import Any

import pandas as pd

from steerlens.errors import InputError
from steerlens.evaluation.grid import UNSTEERED, Condition, Setting, rounded, signs_for
from steerlens.evaluation.intervals import Interval, interval
from steerlens.evaluation.jobs import cells_of
from steerlens.hooks import Mode

Selector = str | Setting | tuple[str, float | None, int]
Contrast = list[tuple[Condition, float]]
"""Conditions, each with its weight in a sum."""


class Contrasts:
    """A table of generations, split by condition and aligned by prompt and sample."""

    def __init__(self, generations: pd.DataFrame, mode: Mode) -> None:
        keyed = generations.set_index(["prompt", "sample"], drop=False)
        groups = keyed.groupby(["vector", "strength", "sign"], sort=False, dropna=False)
        self._rows = {cells_of(rows[:1])[0].condition: rows for _, rows in groups}
        self._no_rows, self._signs = keyed[:0], signs_for(mode)
        self.steered = [condition for condition in self._rows if condition != UNSTEERED]
        self.settings: list[Setting] = list(dict.fromkeys(c[:2] for c in self.steered))

    def column(self, condition: Condition, name: str) -> pd.Series:
        return self._rows.get(condition, self._no_rows)[name]

    def values(self, contrast: Contrast, name: str) -> pd.Series:
        """The weighted sum of a column, for each prompt and sample that every condition has."""
        first, *rest = (weight * self.column(condition, name) for condition, weight in contrast)
        return sum(rest, first).dropna()

    def by_prompt(self, contrast: Contrast, name: str) -> pd.Series:
        return self.values(contrast, name).groupby(level="prompt").mean()

    def interval(self, contrast: Contrast, name: str) -> Interval:
        return interval(self.by_prompt(contrast, name))

    def effect(self, setting: Setting) -> Contrast:
        """Positive minus negative; for ablation, which has no sign, ablated minus unsteered."""
        other = Condition(*setting, -1) if -1 in self._signs else UNSTEERED
        return [(Condition(*setting, 1), 1), (other, -1)]

    def mean(self, setting: Setting) -> Contrast:
        """The average over a setting's signs."""
        return [(Condition(*setting, sign), 1 / len(self._signs)) for sign in self._signs]

    def select(self, selector: Selector) -> Contrast:
        """The effect, or the single condition, that a user named."""
        name, *details = (selector,) if isinstance(selector, str) else selector
        strength, sign = [*details, None, None][:2]
        if name == UNSTEERED.vector:
            return [(UNSTEERED, 1)]
        setting, *others = self.matching(name, strength)
        if others:
            raise InputError(
                f"{1 + len(others)} settings match {name!r}. Give a strength too, as in {setting}."
            )
        if sign is None:
            return self.effect(setting)
        if sign not in self._signs:
            raise InputError(f"The sign must be one of {self._signs}, not {sign!r}.")
        return [(Condition(*setting, int(sign)), 1)]

    def matching(self, name: object, strength: Any) -> list[Setting]:
        """The one or more settings with this name and strength, where None matches any."""
        wanted = None if strength is None else rounded(strength)
        found = [s for s in self.settings if name in (None, s[0]) and wanted in (None, s[1])]
        if not found:
            raise InputError(
                f"This sweep has no {name!r} at strength {strength}. It has {self.settings[:12]}."
            )
        return found
