"""The look that every figure shares. Nothing here touches pyplot or rcParams."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from steerlens.errors import InputError

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colour-blind-safe palette, without its yellow, which is faint on white.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
POSITIVE, NEGATIVE = PALETTE[:2]
MUTED = "#767676"
DIVERGING = "RdBu"
BAND_ALPHA = 0.15
# Eight markers against seven colours: 56 series before a pair repeats.
_MARKERS = "osD^vPX*"


def new_figure(
    rows: int = 1,
    columns: int = 1,
    *,
    size: tuple[float, float] = (7.0, 4.0),
    sharex: bool = False,
    sharey: bool = False,
) -> tuple["Figure", list["Axes"]]:
    """A figure of `size` inches and its axes, row by row."""
    from steerlens.drawing.notebook_figure import NotebookFigure

    figure = NotebookFigure(figsize=size, dpi=110, layout="constrained")
    axes = list(figure.subplots(rows, columns, sharex=sharex, sharey=sharey, squeeze=False).flat)
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(color=MUTED, alpha=0.15, linewidth=0.8)
        ax.set_axisbelow(True)
    return figure, axes


def series_style(index: int) -> dict[str, Any]:
    """The colour and marker of the `index`-th series, as keywords for `Axes.plot`."""
    return {"color": PALETTE[index % len(PALETTE)], "marker": _MARKERS[index % len(_MARKERS)]}


def plain(text: object, width: int = 70) -> str:
    """Anyone's text as a label: never mathtext, control characters visible, long lines wrapped."""
    printable = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))
    wrapped = textwrap.fill(printable, width) if len(printable) > width else printable
    return wrapped.replace("$", r"\$")


def add_legend(figure: "Figure", entries: Sequence[tuple["Artist", object]]) -> None:
    """List (artist, name) pairs beside the axes, and widen the figure to make room."""
    labels = [plain(name, 32) for _, name in entries]
    lines = sum(label.count("\n") + 1 for label in labels)
    legend = figure.legend(
        [artist for artist, _ in entries],
        # Some matplotlib versions drop labels that start with "_", so the real ones are set below.
        ["-"] * len(entries),
        loc="outside right center",
        frameon=False,
        fontsize="small",
        ncols=1 + lines // int(4.5 * figure.get_figheight()),
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
    figure.set_figwidth(figure.get_figwidth() + legend.get_window_extent().width / figure.dpi)


def add_note(figure: "Figure", note: str) -> None:
    """Put a line of small print under the axes."""
    figure.supxlabel(plain(note, 100), fontsize="small", color=MUTED)


def check_table(table: pd.DataFrame, columns: Iterable[str]) -> None:
    """Raise unless `table` is a DataFrame with rows and with these columns."""
    if not isinstance(table, pd.DataFrame):
        raise InputError(f"Give a DataFrame to draw, not a {type(table).__name__}.")
    if missing := [name for name in columns if name not in table]:
        raise InputError(f"The table lacks the columns {', '.join(missing)}. Draw the whole table.")
    if table.empty:
        raise InputError("The table has no rows to draw. Check how it was filtered.")
