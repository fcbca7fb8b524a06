"""What `writers` and `readers` share: a table with a row for each part of the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Float

from steerlens.drawing import Canvas, components_figure, table_html
from steerlens.errors import InputError, check_count
from steerlens.sites import Component
from steerlens.stats.intervals import Interval

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def component_table(
    components: Sequence[Component],
    measure: str,
    intervals: Float[np.ndarray, "3 component"],
    whole: Interval,
) -> pd.DataFrame:
    """A row for each component, by name, with its `measure` and that as a `share` of the whole.

    A share of what may be zero means nothing, so it is then NaN.
    """
    may_be_zero = whole.low <= 0 <= whole.high or not whole.estimate
    kinds, layers, heads = zip(*components, strict=True)
    estimate, low, high = intervals
    columns = {
        "layer": pd.array(layers, "Int64"),
        "component": list(kinds),
        "head": pd.array(heads, "Int64"),
        measure: estimate,
        f"{measure}_low": low,
        f"{measure}_high": high,
        "share": np.nan if may_be_zero else estimate / whole.estimate,
    }
    return pd.DataFrame(columns, index=list(map(str, components)))


def in_words(interval: Interval, style: str = "z.3g") -> str:
    estimate, low, high = (format(number, style) for number in interval)
    return estimate if np.isnan(interval.low) or low == high else f"{estimate} ({low} to {high})"


@dataclass(frozen=True, repr=False, eq=False)
class ComponentsResult:
    table: pd.DataFrame
    subject: str
    """What was explained, in words."""

    _MEASURE: ClassVar[str]
    _LABEL: ClassVar[str]

    @property
    def note(self) -> str:
        raise NotImplementedError

    def top(self, n: int = 10, component: str | None = None) -> pd.DataFrame:
        """The n rows that are farthest from zero, of all kinds or of one, such as "head"."""
        rows = self.table
        if component is not None:
            if component not in (kinds := rows["component"].unique().tolist()):
                raise InputError(f"There is no {component!r} row. Choose from {kinds}.")
            rows = rows[rows["component"] == component]
        return rows.loc[rows[self._MEASURE].abs().nlargest(check_count("n", n)).index]

    def plot(self, *, ax: "Axes | None" = None, caption: bool = True) -> "Figure":
        """Draw a map of blocks by heads, centred on zero, with the MLPs beside it."""
        canvas = Canvas(ax, caption)
        return components_figure(self.table, self._MEASURE, self._LABEL, self.note, canvas)

    def __repr__(self) -> str:
        largest = self.top(3)[self._MEASURE].items()
        listed = ", ".join(f"{name} {value:+z.3g}" for name, value in largest)
        return f"{type(self).__name__}({len(self.table)} rows, largest: {listed})"

    def _repr_html_(self) -> str:
        rows = self.top(12).drop(columns=["layer", "component", "head"]).rename_axis("component")
        title = f"{type(self).__name__.removesuffix('Result')} of {self.subject}"
        shown = f"The {len(rows)} largest of {len(self.table)} rows."
        return table_html(rows, title=title, note=f"{shown} {self.note}")
