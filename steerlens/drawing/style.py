"""The look that every figure shares. Nothing here touches pyplot or rcParams."""

import textwrap
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from steerlens.errors import InputError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colour-blind-safe palette, without its yellow, which is faint on white.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
POSITIVE, NEGATIVE = PALETTE[:2]
MUTED = "#767676"
DIVERGING = "RdBu"
BAND_ALPHA = 0.15
# Eight markers against seven colours: 56 series before a pair repeats.
_MARKERS = "osD^vPX*"


def series_style(index: int) -> dict[str, Any]:
    """The colour and marker of the `index`-th series, as keywords for `Axes.plot`."""
    return {"color": PALETTE[index % len(PALETTE)], "marker": _MARKERS[index % len(_MARKERS)]}


def plain(text: object, width: int = 70) -> str:
    """Anyone's text as a label: never mathtext, control characters visible, long lines wrapped."""
    printable = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))
    wrapped = textwrap.fill(printable, width) if len(printable) > width else printable
    return wrapped.replace("$", r"\$")


def mark_repetitive(ax: "Axes", rows: pd.DataFrame, x: Any, y: Any) -> None:
    """Cross out the points of rows whose text has collapsed into loops."""
    if (marked := repetitive(rows)).any():
        ax.scatter(
            np.asarray(x)[marked], np.asarray(y)[marked], 130, "black", marker="x", lw=1, zorder=4
        )


def repetitive(rows: pd.DataFrame) -> np.ndarray:
    return rows["repetitive"].to_numpy(bool) if "repetitive" in rows else np.zeros(len(rows), bool)


def repetitive_note(rows: pd.DataFrame) -> str:
    return " × marks repetitive text." if repetitive(rows).any() else ""


def check_table(table: pd.DataFrame, columns: Iterable[str]) -> None:
    """Raise unless `table` is a DataFrame with rows and with these columns."""
    if not isinstance(table, pd.DataFrame):
        raise InputError(f"Give a DataFrame to draw, not a {type(table).__name__}.")
    if missing := [name for name in columns if name not in table]:
        raise InputError(f"The table lacks the columns {', '.join(missing)}. Draw the whole table.")
    if table.empty:
        raise InputError("The table has no rows to draw. Check how it was filtered.")
