"""A sweep's generations, and the tables that follow from them."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from steerlens.drawing import samples_html, sweep_figure, table_html
from steerlens.errors import FileError, InputError, SteerlensWarning, check_choice
from steerlens.evaluation.grid import UNSTEERED, Cell, Condition, rounded
from steerlens.evaluation.intervals import Interval, interval
from steerlens.evaluation.jobs import cells_of, table_of
from steerlens.evaluation.judging import SECOND_NLL, Judges
from steerlens.evaluation.manifest import Manifest
from steerlens.evaluation.scorers import Scorers, as_scorers
from steerlens.evaluation.store import Store, sole_writer
from steerlens.files import PathLike, write_csv
from steerlens.models import Model, adapt
from steerlens.vectors import SteeringVector

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Setting = tuple[str, float | None]
"""A vector's name and strength: one row of the summary."""
Selector = str | Setting | tuple[str, float | None, int]
Contrast = list[tuple[Condition, float]]


class SweepResult:
    """`.generations` has a row per sample. Every interval is 95 %, paired, and resamples prompts."""

    def __init__(self, parts: Sequence[pd.DataFrame], manifest: Manifest) -> None:
        """Keep the rows of `parts` that the manifest's grids ask for, in the grids' order."""
        self.manifest = manifest
        empty = table_of([]).assign(**dict.fromkeys(manifest.scorers, np.nan))
        table = pd.concat(parts, ignore_index=True) if parts else empty
        found = {cell: row for row, cell in enumerate(cells_of(table))}
        wanted: dict[Cell, None] = {cell: None for grid in manifest.grids for cell in grid}
        cells = [cell for cell in wanted if cell in found]
        self.generations = table.iloc[[found[cell] for cell in cells]].reset_index(drop=True)
        self.missing = len(wanted) - len(cells)
        """How many generations an interrupted sweep still lacks."""

    @classmethod
    def load(cls, folder: PathLike) -> "SweepResult":
        """Open everything that `sweep(out=folder)` or `.save(folder)` stored. Needs no model."""
        store = Store(folder)
        manifest = store.manifest()
        result = cls(store.parts(), manifest)
        if result.missing:
            message = (
                f"{folder} lacks {result.missing:,} generations. Run the same sweep to finish it."
            )
            warnings.warn(message, SteerlensWarning, stacklevel=2)
        return result

    def save(self, folder: PathLike) -> None:
        """Store this result in a folder that holds no sweep yet."""
        store = Store(folder)
        with sole_writer(folder):
            if store.exists():
                raise FileError(f"{folder} already holds a sweep. Choose another folder.")
            store.write_manifest(self.manifest)
            store.add(self.generations)

    def to_csv(self, path: PathLike) -> None:
        """Write the generations for a spreadsheet, which will read no text as a formula."""
        write_csv(self.generations, path)

    @property
    def vectors(self) -> Mapping[str, SteeringVector]:
        return self.manifest.vectors

    @property
    def scorers(self) -> tuple[str, ...]:
        """The scorer columns. Tables use the first unless told otherwise."""
        return self.manifest.scorers

    @property
    def settings(self) -> list[Setting]:
        """Each vector and strength, in the summary's order."""
        return list(dict.fromkeys(c[:2] for c in self._by_condition if c != UNSTEERED))

    def summary(self, scorer: str | None = None) -> pd.DataFrame:
        """Return a row per vector and strength: its effect, fluency cost and repetition."""
        column, rows = self._scorer(scorer), []
        for setting in self.settings:
            effect = self._contrast(self._effect(setting), column)
            steered = [(c, 1 / len(self._signs)) for c in self._conditions(setting)]
            row = self._describe(setting) | _interval(effect).columns("effect")
            for name in self.generations.columns.intersection(["nll", SECOND_NLL]):
                row |= _interval(self._contrast([*steered, (UNSTEERED, -1)], name)).columns(
                    f"{name}_cost"
                )
            repetition = self._contrast(steered, "repetition").mean()
            rows.append(row | {"repetition": repetition, "samples": len(effect)})
        return _table(rows)

    def shifts(self, scorer: str | None = None) -> pd.DataFrame:
        """Return a row per signed condition: its own shift from the baseline, and its own cost."""
        column = self._scorer(scorer)
        return _table(
            [
                self._describe(c[:2])
                | {"sign": c.sign}
                | _interval(self._contrast([(c, 1), (UNSTEERED, -1)], column)).columns("shift")
                | _interval(self._contrast([(c, 1), (UNSTEERED, -1)], "nll")).columns("nll_cost")
                | {"repetition": rows["repetition"].mean()}
                for c, rows in self._by_condition.items()
                if c != UNSTEERED
            ]
        )

    def compare(self, a: Selector, b: Selector, scorer: str | None = None) -> Interval:
        """Return a − b. `name` or `(name, strength)` is an effect; with a sign, a mean score.

        `"baseline"` is the unsteered mean score.
        """
        first, second = self._select(a), self._select(b)
        if len(first) != len(second):
            raise InputError(
                "An effect cannot be compared with one condition's score. Give both as "
                "(name, strength), or both as (name, strength, sign) or 'baseline'."
            )
        contrast = first + [(condition, -weight) for condition, weight in second]
        return _interval(self._contrast(contrast, self._scorer(scorer)))

    def per_prompt(self, scorer: str | None = None) -> pd.DataFrame:
        """Return each prompt's effect: a row per prompt, and a column per row of the summary."""
        column = self._scorer(scorer)
        effects = [_prompt_means(self._contrast(self._effect(s), column)) for s in self.settings]
        return pd.concat(effects, axis="columns", ignore_index=True)

    def samples(
        self, vector: str | None = None, strength: float | None = None, n: int = 4
    ) -> pd.DataFrame:
        """Return the first `n` prompts' negative, unsteered and positive texts, side by side."""
        setting = self._setting(vector, strength, first=True)
        sides = {
            "negative": Condition(*setting, -1),
            "unsteered": UNSTEERED,
            "positive": Condition(*setting, 1),
        }
        table = pd.DataFrame({side: self._column(c, "text") for side, c in sides.items()})
        firsts = self.generations.loc[self.generations["sample"] == 0, "prompt"].unique()[:n]
        table = table.reindex([(prompt, 0) for prompt in firsts]).fillna("")
        return table.droplevel("sample").reset_index()

    def rescore(
        self, scorers: Scorers | None = None, *, fluency_model: Model | None = None
    ) -> "SweepResult":
        """Return a copy with more scorers, which come first, or with a second model's fluency."""
        judges = Judges(
            [] if scorers is None else as_scorers(scorers),
            None if fluency_model is None else adapt(fluency_model),
        )
        manifest = replace(
            self.manifest,
            scorers=tuple(dict.fromkeys(judges.names + self.scorers)),
            fluency_model=judges.fluency_record() or self.manifest.fluency_model,
        )
        return SweepResult([judges.judge(self.generations, manifest.model)], manifest)

    def plot(self, view: Any = "auto", scorer: str | None = None) -> "Figure":
        """Draw the effect by "strength", "k" or "cost", as a block "grid", or as "bars"."""
        return sweep_figure(self.summary(scorer), view, scorer=self._scorer(scorer))

    def __repr__(self) -> str:
        missing = f", {self.missing:,} missing" if self.missing else ""
        return (
            f"SweepResult({len(self.settings)} settings, {len(self.generations):,} generations"
            f"{missing}, scorers={list(self.scorers)})"
        )

    def _repr_html_(self) -> str | None:
        if not self.settings:
            return None
        summary = self.summary()
        note = (
            f"Effect under {self.scorers[0]}, with 95 % intervals. Samples: {self.settings[0][0]}."
        )
        shown = summary.drop(columns=summary.filter(regex="cost_(low|high)").columns)
        return table_html(shown, title=repr(self), note=note) + samples_html(self.samples())

    @cached_property
    def _by_condition(self) -> dict[Condition, pd.DataFrame]:
        groups = self.generations.groupby(["vector", "strength", "sign"], sort=False, dropna=False)
        return {
            cells_of(rows[:1])[0].condition: rows.set_index(["prompt", "sample"])
            for _, rows in groups
        }

    @property
    def _signs(self) -> tuple[int, ...]:
        return signs_for(self.manifest.settings.mode)

    def _conditions(self, setting: Setting) -> list[Condition]:
        return [Condition(*setting, sign) for sign in self._signs]

    def _effect(self, setting: Setting) -> Contrast:
        """Positive minus negative; for ablation, which has no sign, ablated minus unsteered."""
        plus, minus = [*self._conditions(setting), UNSTEERED][:2]
        return [(plus, 1), (minus, -1)]

    def _column(self, condition: Condition, column: str) -> pd.Series:
        rows = self._by_condition.get(condition)
        return (self.generations[:0].set_index(["prompt", "sample"]) if rows is None else rows)[
            column
        ]

    def _contrast(self, contrast: Contrast, column: str) -> pd.Series:
        """The weighted sum over conditions, for each prompt and sample that all of them have."""
        first, *rest = (weight * self._column(condition, column) for condition, weight in contrast)
        return sum(rest, first).dropna()

    def _select(self, selector: Selector) -> Contrast:
        name, strength, sign = (
            *((selector,) if isinstance(selector, str) else selector),
            None,
            None,
        )[:3]
        if name == UNSTEERED.vector:
            return [(UNSTEERED, 1)]
        setting = self._setting(name, strength)
        if sign is not None and sign not in self._signs:
            raise InputError(f"The sign must be one of {self._signs}, not {sign!r}.")
        return self._effect(setting) if sign is None else [(Condition(*setting, int(sign)), 1)]

    def _setting(self, name: object, strength: Any, first: bool = False) -> Setting:
        wanted = None if strength is None else rounded(strength)
        found = [s for s in self.settings if name in (None, s[0]) and wanted in (None, s[1])]
        if not found or (len(found) > 1 and not first):
            raise InputError(
                f"{len(found)} settings match {name!r} at strength {strength}. Give one of "
                f"{(found or self.settings)[:12]}."
            )
        return found[0]

    def _scorer(self, name: str | None) -> str:
        if name is not None:
            check_choice(
                "scorer",
                name,
                (
                    *self.scorers,
                    *self.generations.columns.intersection(["nll", SECOND_NLL, "repetition"]),
                ),
            )
        return name or self.scorers[0]

    def _describe(self, setting: Setting) -> dict[str, object]:
        name, strength = setting
        vec = self.vectors.get(name)
        facts = (None, name, None) if vec is None else (vec.layer, vec.kind, vec.k)
        return dict(zip(_DESCRIPTION, (name, *facts, strength), strict=True))


_DESCRIPTION = {
    "vector": "str",
    "layer": "Int64",
    "kind": "str",
    "k": "Int64",
    "strength": "float64",
}


def signs_for(mode: str) -> tuple[int, ...]:
    return (1,) if mode == "ablate" else (1, -1)


def _prompt_means(values: pd.Series) -> pd.Series:
    return values.groupby(level="prompt").mean()


def _interval(values: pd.Series) -> Interval:
    return interval(_prompt_means(values))


def _table(rows: list[dict[str, object]]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=None if rows else list(_DESCRIPTION)).astype(_DESCRIPTION)
