"""What the results of `sweep` and `evaluate` have in common."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, reduce
from typing import ClassVar, Self

import pandas as pd

from steerlens.drawing import Shown, View
from steerlens.errors import FileError, listing, warn
from steerlens.evaluation.contrasts import Contrasts
from steerlens.files import PathLike
from steerlens.stats.intervals import Interval
from steerlens.steering import Intervention
from steerlens.storage.conditions import KEY, PREFIX, Setting
from steerlens.storage.folder import Folder, Manifest
from steerlens.vectors import SteeringVector

_DESCRIPTION = {"vector": "str", "layer": "Int64", "kind": "str", "k": "Int64", "strength": float}


class Result(Shown):
    _KIND: ClassVar[str]
    _COLUMNS: ClassVar[Mapping[str, str]]

    def __init__(self, parts: Sequence[pd.DataFrame], manifest: Manifest) -> None:
        """Keep the rows of `parts` that the manifest's grids ask for, in the grids' order."""
        self.manifest = manifest
        empty = pd.DataFrame(columns=list(self._COLUMNS)).astype(self._COLUMNS)
        table = pd.concat([empty, *parts], ignore_index=True)
        # A crash can leave a part beside the scored copy that was to replace it.
        fullest = table.iloc[table.isna().sum(axis="columns").argsort(kind="stable")]
        wanted = pd.concat([grid.keys() for grid in manifest.grids]).drop_duplicates()
        self.rows = wanted.merge(fullest.drop_duplicates([*KEY]))
        """The rows as they are stored."""
        self.missing = len(wanted) - len(self.rows)
        """How many rows an interrupted run still lacks."""

    @classmethod
    def load(cls, folder: PathLike) -> Self:
        """Open everything that `out=folder` or `.save(folder)` stored. Needs no model."""
        manifest, parts = Folder(folder).read()
        if manifest.kind != cls._KIND:
            other = "SweepResult" if manifest.kind == "sweep" else "Evaluation"
            raise FileError(f"{folder} holds another kind of run. Open it with {other}.load.")
        result = cls(list(parts.values()), manifest)
        if gaps := result._gaps():
            warn(f"{folder} lacks {gaps}. Run the same call to finish it.")
        return result

    @classmethod
    def joined(cls, results: Sequence[Self]) -> Self:
        manifest = reduce(Manifest.joined, (result.manifest for result in results))
        return cls([result.rows for result in results], manifest)

    def save(self, folder: PathLike) -> None:
        """Store this result in a folder that holds none yet."""
        Folder(folder).create(self.manifest, self.rows)

    @property
    def interventions(self) -> Mapping[str, Intervention]:
        return self.manifest.interventions

    @property
    def vectors(self) -> dict[str, SteeringVector]:
        """The vector of each intervention that has only one."""
        distinct = {name: set(steering.vectors) for name, steering in self.interventions.items()}
        return {name: vectors.pop() for name, vectors in distinct.items() if len(vectors) == 1}

    @property
    def settings(self) -> list[Setting]:
        """Each name and strength, in the summary's order."""
        return self._contrasts.settings

    @cached_property
    def _contrasts(self) -> Contrasts:
        return Contrasts(self.rows, self.manifest, self.manifest.scorers, {})

    def _view(self, table: pd.DataFrame, measure: str, named: str, cautions: list[str]) -> View:
        """`named` is the measure in words. Only a row that is clear is called the largest."""
        controls = [PREFIX, *self.manifest.draws.values(), *self.manifest.matched]
        own = table[table["clear"] & ~table["vector"].isin(controls)]
        own = own[~own["repetitive"]] if "repetitive" in own else own
        finding = f"No steering has a clear {named}."
        if len(own):
            best = own.loc[own[measure].abs().idxmax()]
            size = "" if pd.isna(best["strength"]) else f" at strength {best['strength']:.3g}"
            found = Interval.of(best, measure)
            finding = f"The largest clear {named} is {found:z.3g}, by {best['vector']!r}{size}."
        covers = self._contrasts.covers(name for name, _ in self.settings)
        done = listing(table["steering"].dropna().unique(), 3, width=200)
        note = f"The steering is {done}. Intervals are 95 %, for {covers}. More is in .summary()."
        return View(finding, table, self._KIND, note, [*filter(None, cautions)])

    def _unfinished(self) -> View | None:
        said = f"This {self._KIND} is lacking {self._gaps()}. Run the same call to finish it."
        return View(said) if self._gaps() else None

    def _gaps(self) -> str:
        return f"{self.missing:,} rows" if self.missing else ""

    def _intervention(self, setting: Setting) -> Intervention | None:
        return self.interventions.get(self._contrasts.draws(setting)[0][0])

    def _table(self, rows: Iterable[tuple[Setting, Mapping[str, object]]]) -> pd.DataFrame:
        """Figures for settings, between the columns that describe them."""
        records = []
        for setting, figures in rows:
            intervention = self._intervention(setting)
            record: dict[str, object] = {"vector": setting[0]}
            places = () if intervention is None else intervention.places
            vectors = () if intervention is None else intervention.vectors
            for name, found in (
                ("layer", {place.layer for place in places}),
                ("kind", {vec.kind for vec in vectors} or {setting[0]}),
                ("k", {vec.k for vec in vectors}),
            ):
                record[name] = found.pop() if len(found) == 1 else None
            steering = {"steering": intervention and intervention.description}
            if intervention is not None and intervention.amount is not None:
                record["amount"] = intervention.amount
            records.append(record | {"strength": setting[1], **figures} | steering)
        table = pd.DataFrame(records, columns=None if records else list(_DESCRIPTION))
        return table[[*_DESCRIPTION, *table.columns.drop(list(_DESCRIPTION))]].astype(_DESCRIPTION)
