"""What `writers` and `readers` share: a table with a row for each part of the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from steerlens.data import Pairs
from steerlens.drawing import Axes, Canvas, Figure, Shown, View
from steerlens.drawing.analyses import components_figure
from steerlens.errors import InputError, check_count
from steerlens.sites import Component
from steerlens.stats.intervals import Interval, Replicates, Resampler, discoveries
from steerlens.vectors import SteeringVector, held_out

SEEN = (
    "These pairs include some that the vector came from, which flatters the result. "
    "Use train, test = pairs.split(0.25)."
)
_FEW = 6


def component_table(
    components: Sequence[Component],
    measure: str,
    resampler: Resampler,
    replicates: Replicates,
    whole: Interval,
) -> pd.DataFrame:
    """A row for each component, by name, with its `measure` and that as a `share` of the whole.

    A share of what may be zero means nothing, so it is then NaN.
    """
    may_be_zero = whole.low <= 0 <= whole.high or not whole.estimate
    kinds, layers, heads = zip(*components, strict=True)
    estimate, low, high = resampler.intervals(replicates)
    columns = {
        "layer": pd.array(layers, "Int64"),
        "component": list(kinds),
        "head": pd.array(heads, "Int64"),
        measure: estimate,
        f"{measure}_low": low,
        f"{measure}_high": high,
        "share": np.nan if may_be_zero else estimate / whole.estimate,
        "clear": discoveries(resampler.p_values(replicates)) & ((low > 0) | (high < 0)),
    }
    return pd.DataFrame(columns, index=list(map(str, components)))


def doubts_about(pairs: Pairs, vectors: list[SteeringVector], resampler: Resampler) -> list[str]:
    doubts = [SEEN] * (False in held_out(pairs, vectors))
    if resampler.fewest < _FEW:
        doubts.append(f"The intervals rest on only {resampler.fewest} unrelated pairs or groups.")
    return doubts


@dataclass(frozen=True, repr=False, eq=False)
class ComponentsResult(Shown):
    table: pd.DataFrame
    subject: str
    """What was explained, in words."""
    cautions: Sequence[str]

    _MEASURE: ClassVar[str]
    _LABEL: ClassVar[str]

    def top(self, n: int = 10, component: str | None = None) -> pd.DataFrame:
        """The n rows that are farthest from zero, of all kinds or of one, such as "head"."""
        rows = self.table
        if component is not None:
            if component not in (kinds := rows["component"].unique().tolist()):
                raise InputError(f"There is no {component!r} row. Choose from {kinds}.")
            rows = rows[rows["component"] == component]
        return rows.loc[rows[self._MEASURE].abs().nlargest(check_count("n", n)).index]

    def plot(self, *, ax: Axes | None = None, caption: bool = True) -> Figure:
        """Draw a map of blocks by heads, centred on zero, with the MLPs beside it."""
        canvas = Canvas(ax, caption, self.note)
        return components_figure(self.table, self._MEASURE, self._LABEL, canvas)

    def _view(self, finding: str, kind: str) -> View:
        parts = self.table[self.table["clear"] & self.table["layer"].notna()]
        verdict = "No single part stands out from noise."
        if len(parts):
            verdict = f"The largest clear part is {parts[self._MEASURE].abs().idxmax()}."
        rows = self.top(8).rename_axis("part")
        note = f"These are the {len(rows)} largest of the {len(self.table)} rows in .table."
        return View(f"{finding} {verdict}", rows, kind, note, self.cautions)
