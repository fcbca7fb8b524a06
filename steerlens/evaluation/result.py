"""A sweep's generations, and the tables that follow from them."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from steerlens.drawing import SweepView, samples_html, sweep_figure, table_html
from steerlens.errors import FileError, InputError, SteerlensWarning, check_choice
from steerlens.evaluation.contrasts import Contrasts, Selector
from steerlens.evaluation.grid import UNSTEERED, Cell, Condition, Setting
from steerlens.evaluation.intervals import Interval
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

_DESCRIPTION = {
    "vector": "str",
    "layer": "Int64",
    "kind": "str",
    "k": "Int64",
    "strength": "float64",
}


class SweepResult:
    """`.generations` has a row per sample. Intervals are 95 %, paired, and resample prompts."""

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
        return self._contrasts.settings

    def summary(self, scorer: str | None = None) -> pd.DataFrame:
        """Return a row per vector and strength: its effect, fluency cost and repetition."""
        column, contrasts, rows = self._scorer(scorer), self._contrasts, []
        for setting in self.settings:
            effect, mean = contrasts.effect(setting), contrasts.mean(setting)
            row = self._describe(setting) | contrasts.interval(effect, column).columns("effect")
            for name in self._fluencies:
                row |= contrasts.interval([*mean, (UNSTEERED, -1)], name).columns(f"{name}_cost")
            row["repetition"] = contrasts.values(mean, "repetition").mean()
            rows.append(row | {"samples": len(contrasts.values(effect, column))})
        return _table(rows)

    def shifts(self, scorer: str | None = None) -> pd.DataFrame:
        """Return a row per signed condition: its own shift from the baseline, and its own cost."""
        column, contrasts, rows = self._scorer(scorer), self._contrasts, []
        for condition in contrasts.steered:
            shift = [(condition, 1.0), (UNSTEERED, -1)]
            row = self._describe(condition[:2]) | {"sign": condition.sign}
            row |= contrasts.interval(shift, column).columns("shift")
            row |= contrasts.interval(shift, "nll").columns("nll_cost")
            rows.append(row | {"repetition": contrasts.column(condition, "repetition").mean()})
        return _table(rows)

    def compare(self, a: Selector, b: Selector, scorer: str | None = None) -> Interval:
        """Return a − b. `name` or `(name, strength)` is an effect; with a sign, a mean score.

        `"baseline"` is the unsteered mean score.
        """
        first, second = self._contrasts.select(a), self._contrasts.select(b)
        if len(first) != len(second):
            raise InputError(
                "An effect cannot be compared with one condition's score. Give both as "
                "(name, strength), or both as (name, strength, sign) or 'baseline'."
            )
        contrast = first + [(condition, -weight) for condition, weight in second]
        return self._contrasts.interval(contrast, self._scorer(scorer))

    def per_prompt(self, scorer: str | None = None) -> pd.DataFrame:
        """Return each prompt's effect: a row per prompt, and a column per row of the summary."""
        column, contrasts = self._scorer(scorer), self._contrasts
        effects = [contrasts.by_prompt(contrasts.effect(s), column) for s in self.settings]
        return pd.concat(effects, axis="columns", ignore_index=True)

    def samples(
        self, vector: str | None = None, strength: float | None = None, n: int = 4
    ) -> pd.DataFrame:
        """Return the first `n` prompts' negative, unsteered and positive texts, side by side."""
        setting = self._contrasts.matching(vector, strength)[0]
        sides = {
            "negative": Condition(*setting, -1),
            "unsteered": UNSTEERED,
            "positive": Condition(*setting, 1),
        }
        table = pd.DataFrame({side: self._contrasts.column(c, "text") for side, c in sides.items()})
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

    def plot(self, view: SweepView = "auto", scorer: str | None = None) -> "Figure":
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
    def _contrasts(self) -> Contrasts:
        return Contrasts(self.generations, self.manifest.settings.mode)

    @property
    def _fluencies(self) -> list[str]:
        return [name for name in ("nll", SECOND_NLL) if name in self.generations]

    def _scorer(self, name: str | None) -> str:
        if name is not None:
            check_choice("scorer", name, (*self.scorers, *self._fluencies, "repetition"))
        return name or self.scorers[0]

    def _describe(self, setting: Setting) -> dict[str, object]:
        name, strength = setting
        vec = self.vectors.get(name)
        facts = (None, name, None) if vec is None else (vec.layer, vec.kind, vec.k)
        return dict(zip(_DESCRIPTION, (name, *facts, strength), strict=True))


def _table(rows: list[dict[str, object]]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=None if rows else list(_DESCRIPTION)).astype(_DESCRIPTION)
