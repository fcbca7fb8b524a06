"""Figures of one vector's coordinates and of a set's size by block."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from steerlens.drawing import style
from steerlens.drawing.canvas import NEW, Canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_LABELLED = 12


def coordinates_figure(table: pd.DataFrame, title: str = "", canvas: Canvas = NEW) -> "Figure":
    """A stem for each row of (coordinate, value), with the largest ones numbered."""
    style.check_table(table, ["coordinate", "value"])
    figure, (ax,) = canvas.open(size=(8.0, 3.4))
    stems = table[table["value"] != 0]
    colours = np.where(stems["value"] > 0, style.POSITIVE, style.NEGATIVE).tolist()
    ax.vlines(stems["coordinate"], 0, stems["value"], colours, lw=1.8 if len(stems) < 100 else 0.7)
    ax.axhline(0, color=style.MUTED, linewidth=0.8)
    span = table["coordinate"].max() + 1
    ax.set(xlabel="coordinate", ylabel="value", xlim=(-0.5 - span / 50, span * 1.02 - 0.5))
    ax.set_title(style.plain(title), loc="left")
    ax.locator_params(axis="x", integer=True)
    ax.margins(y=0.18)
    _number_largest(ax, stems, span)
    return figure


def contrast_figure(table: pd.DataFrame, title: str = "", canvas: Canvas = NEW) -> "Figure":
    """Each block's `strength`, or `norm` if one is unknown, above any `split_half` cosines."""
    style.check_table(table, ["layer", "norm", "strength", "split_half"])
    has_halves = bool(table["split_half"].notna().any())
    figure, axes = canvas.open(1 + has_halves, size=(7.0, 3.4 + 1.6 * has_halves), sharex=True)
    relative = table["strength"].notna().all()
    axes[0].bar(table["layer"], table["strength" if relative else "norm"], color=style.POSITIVE)
    axes[0].set_ylabel("norm ÷ residual norm" if relative else "norm")
    axes[0].set_title(style.plain(title), loc="left")
    if has_halves:
        axes[1].plot(table["layer"], table["split_half"], **style.series_style(2))
        axes[1].set_ylabel("split-half cosine")
        axes[1].set_ylim(min(0, table["split_half"].min()) - 0.08, 1.08)
    lowest = axes[0 if len(canvas.given) == 1 else -1]
    lowest.set_xlabel("block")
    lowest.set_xticks(table["layer"].iloc[:: 1 + len(table) // 20])
    return figure


def _number_largest(ax: "Axes", stems: pd.DataFrame, span: int) -> None:
    """Write the index at the tips of the longest stems, skipping any that would overlap."""
    largest = stems.sort_values("value", key=abs, ascending=False, kind="stable").head(_LABELLED)
    height = np.ptp(ax.get_ylim())
    placed: list[tuple[int, float]] = []
    for x, y in zip(largest["coordinate"], largest["value"], strict=True):
        if any(abs(x - x0) < span / 60 and abs(y - y0) < height / 9 for x0, y0 in placed):
            continue
        placed.append((x, y))
        ax.annotate(
            str(x),
            (x, y),
            xytext=(0, 3 if y > 0 else -3),
            textcoords="offset points",
            ha="center",
            va="bottom" if y > 0 else "top",
            rotation=90,
            fontsize="x-small",
        )
