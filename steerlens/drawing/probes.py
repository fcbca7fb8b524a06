"""Figures of probes: their scores by block, k or head, and a confusion matrix."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from steerlens.drawing import style
from steerlens.drawing.canvas import NEW, Canvas
from steerlens.drawing.explanations import components_figure

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_TITLES = {"accuracy": "balanced accuracy", "r2": "R²"}
_MOST_BANDS = 3  # More would hide each other.
_MOST_NUMBERED, _MOST_NAMED = 12, 50  # classes


def probe_figure(table: pd.DataFrame, note: str = "", canvas: Canvas = NEW) -> "Figure":
    """Each block's score, its control and the words' score, above any `contrast`."""
    score = _checked_score(table)
    panels = 2 if "contrast" in table else 1
    figure, axes = canvas.open(panels, size=(6.5, 2.4 + 1.4 * panels), sharex=True)
    line = _banded(axes[0], table, "layer", score, style.series_style(0))
    entries = [(line, "probe"), *_references(axes[0], table, "layer", score)]
    if panels == 2:
        bottom, contrast = axes[1], table["contrast"]
        _banded(bottom, table, "layer", "contrast", style.series_style(1))
        if contrast.max() > 30 * contrast.min() > 0:
            bottom.set(yscale="log", ylim=(contrast.min() / 3, contrast.max() * 3))
        else:
            bottom.set_ylim(bottom=0)
        bottom.set_ylabel("contrast\n(‖difference‖ ÷ residual norm)")
    lowest = axes[0] if len(canvas.given) == 1 else axes[-1]
    lowest.set_xlabel("block")
    lowest.set_xticks(table["layer"].iloc[:: 1 + len(table) // 20])
    canvas.legend(figure, entries)
    canvas.note(figure, note)
    return figure


def probe_sizes_figure(table: pd.DataFrame, note: str = "", canvas: Canvas = NEW) -> "Figure":
    """A curve for each block: its score against `k`."""
    from matplotlib import colormaps

    score = _checked_score(table, "k")
    figure, (ax,) = canvas.open(size=(6.5, 4.2))
    blocks = table.groupby("layer")
    entries = []
    for number, (layer, rows) in enumerate(blocks):
        if len(blocks) <= _MOST_BANDS:
            line = _banded(ax, rows, "k", score, style.series_style(number))
        else:
            colour = colormaps["viridis"](0.9 * number / (len(blocks) - 1))
            (line,) = ax.plot(rows["k"], rows[score], ".-", color=colour)
        entries.append((line, f"block {layer}"))
    entries += _references(ax, table, "k", score)
    sizes = table["k"].unique()
    ticks = sizes[:: 1 + len(sizes) // 14]
    ax.set(xscale="log", xlabel="coordinates read, k")
    ax.set_xticks(ticks, map(str, ticks))
    ax.minorticks_off()
    canvas.legend(figure, entries)
    canvas.note(figure, note)
    return figure


def probe_heads_figure(
    table: pd.DataFrame, chance: float, note: str = "", canvas: Canvas = NEW
) -> "Figure":
    """A map of how far each head's score lies above `chance`, at the largest `k`."""
    score = _checked_score(table, "head")
    rows = table[table["k"] == table["k"].max()] if "k" in table else table
    above = {name: rows[name] - chance for name in (score, f"{score}_low", f"{score}_high")}
    label = "accuracy above chance" if chance else _TITLES[score]
    notes = [note, f"Each probe reads {rows['k'].max()} coordinates."] if "k" in rows else [note]
    control = rows[f"control_{score}"].max()
    notes.append(
        f"Chance is {chance:.2f}, and with shuffled labels the best head has {control:z.2f}."
    )
    heads = rows.assign(component="head", **above)
    return components_figure(heads, score, label, " ".join(notes), canvas)


def confusion_figure(
    shares: pd.DataFrame, title: str = "", note: str = "", canvas: Canvas = NEW
) -> "Figure":
    """`shares` has a row for each true class, and a column for each predicted one."""
    style.check_table(shares, [])
    side = min(3.2 + 0.3 * len(shares), 10)
    figure, (ax,) = canvas.open(size=(side + 1.3, side))
    image = ax.imshow(shares, "Blues", vmin=0, vmax=1)
    ticks = np.arange(0, len(shares), 1 + len(shares) // _MOST_NAMED)
    names = [style.plain(label, 24) for label in shares.index[ticks]]
    ax.set_xticks(ticks, names, rotation=40, ha="right", rotation_mode="anchor")
    ax.set_yticks(ticks, names)
    if len(shares) <= _MOST_NUMBERED:
        for (row, column), share in np.ndenumerate(shares.to_numpy()):
            colour = "white" if share > 0.6 else "black"
            ax.text(column, row, f"{share:.2f}", ha="center", va="center", color=colour, size=8)
    ax.set(xlabel="predicted", ylabel="true")
    ax.set_title(title, loc="left")
    ax.grid(False)
    ax.figure.colorbar(image, ax=ax, label="share of the true class")
    canvas.note(figure, note)
    return figure


def _checked_score(table: pd.DataFrame, *more: str) -> str:
    """The name of the table's main score."""
    style.check_table(table, [])
    score = "r2" if "r2" in table else "accuracy"
    bounds = [f"{score}_low", f"{score}_high"]
    style.check_table(table, ["layer", *more, f"control_{score}", score, *bounds])
    return score


def _banded(ax: "Axes", table: pd.DataFrame, x: str, y: str, look: dict[str, Any]) -> "Artist":
    bounds = table[f"{y}_low"], table[f"{y}_high"]
    ax.fill_between(table[x], *bounds, color=look["color"], alpha=style.BAND_ALPHA, linewidth=0)
    if len(table) == 1:
        ax.vlines(table[x], *bounds, look["color"])
    return ax.plot(table[x], table[y], markersize=5, **look)[0]


def _references(ax: "Axes", table: pd.DataFrame, x: str, score: str) -> list[tuple["Artist", str]]:
    """Draw the mean control and the words' score, and set the axis that they share."""
    control = table.groupby(x)[f"control_{score}"].mean()
    entries: list[tuple[Artist, str]] = [
        (ax.plot(control.index, control, "x--", color=style.MUTED)[0], "shuffled labels")
    ]
    if (words := f"words_{score}") in table:
        line = ax.axhline(table[words].iloc[0], color="black", linestyle=":", linewidth=1.2)
        entries.append((line, "words alone"))
    lowest = table.filter([f"{score}_low", f"control_{score}", words]).min(axis=None)
    # R² has no floor, and one wild bound must not squash the rest.
    floor = max(lowest, table[score].min() - 0.5)
    ax.set(ylabel=_TITLES[score], ylim=(min(0.4, floor - 0.03, control.min() - 0.03), 1.03))
    return entries
