"""Figures of probes' scores, by block, k or head."""

import pandas as pd

from steerlens.drawing.analyses import components_figure
from steerlens.drawing.canvas import MUTED, Axes, Canvas, Entries, Figure, banded, series

_TITLES = {"accuracy": "balanced accuracy", "r2": "R²"}
_MOST_BANDS = 3  # More would hide each other.


def probe_figure(table: pd.DataFrame, score: str, canvas: Canvas) -> Figure:
    """Each block's score, its control and the words' score, above any `contrast`."""
    panels = 1 + ("contrast" in table)
    top, *below = canvas.open((5.2, 1.8 + 1.3 * panels), [panels], sharex=True)
    line = banded(top, table, "layer", score, series(0))
    entries = [(line, "probe"), *_references(top, table, "layer", score)]
    for ax in below:
        banded(ax, table, "layer", "contrast", series(1))
        least, most = table["contrast"].agg(["min", "max"])
        if most > 30 * least > 0:
            ax.set(yscale="log", ylim=(least / 3, most * 3))
        else:
            ax.set_ylim(bottom=0)
        ax.set_ylabel("contrast (‖difference‖ ÷ residual norm)")
    canvas.axes[-1].set_xlabel("block")
    canvas.ticks(canvas.axes[-1], "x", table["layer"], table["layer"])
    return canvas.finish("", entries)


def probe_sizes_figure(table: pd.DataFrame, score: str, canvas: Canvas) -> Figure:
    """A curve for each block: its score against `k`."""
    (ax,), blocks, entries = canvas.open((5.2, 3.4)), table.groupby("layer"), []
    for number, (layer, rows) in enumerate(blocks):
        look = series(number, len(blocks))
        if len(blocks) <= _MOST_BANDS:
            entries.append((banded(ax, rows, "k", score, look), f"block {layer}"))
        else:
            entries.append((ax.plot(rows["k"], rows[score], **look)[0], f"block {layer}"))
    ax.set(xscale="log", xlabel="coordinates read, k")
    canvas.ticks(ax, "x", table["k"].unique(), table["k"].unique())
    return canvas.finish("", [*entries, *_references(ax, table, "k", score)])


def probe_heads_figure(table: pd.DataFrame, score: str, chance: float, canvas: Canvas) -> Figure:
    """A map of how far each head's score lies above `chance`, at the largest `k`."""
    rows = table[table["k"] == table["k"].max()] if "k" in table else table
    label = f"accuracy above {chance:.2f}" if chance else _TITLES[score]
    label += f", from {rows['k'].max()} coordinates" if "k" in rows else ""
    heads = rows.assign(component="head", **{score: rows[score] - chance})
    return components_figure(heads, score, label, canvas)


def _references(ax: Axes, table: pd.DataFrame, x: str, score: str) -> Entries:
    """Draw the mean control and the words' score, and set the axis that they share."""
    control, words = table.groupby(x)[f"control_{score}"].mean(), table[f"words_{score}"].iloc[0]
    (shuffled,) = ax.plot(control.index, control, "x--", color=MUTED, markersize=4)
    level = ax.axhline(words, color="black", linestyle=":", linewidth=1.2)
    # R² has no floor, and one wild bound must not squash the rest.
    floor = max(min(table[f"{score}_low"].min(), words), table[score].min() - 0.5)
    ax.set(ylabel=_TITLES[score], ylim=(min(0.4, floor - 0.03, control.min() - 0.03), 1.03))
    return [(shuffled, "shuffled labels"), (level, "words alone")]
