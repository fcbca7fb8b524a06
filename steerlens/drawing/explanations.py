"""Figures of what writes and reads a direction, where it goes, and how alike vectors are."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from steerlens.drawing import style
from steerlens.drawing.canvas import NEW, Canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_BESIDE = {"attention": "attention", "mlp": "MLP", "other": "other", "steering": "steering"}
_CELL = 0.3  # inches
_DARK = 0.6  # of the colour scale, past which marks are white
_MOST_WRITTEN = 12


def components_figure(
    table: pd.DataFrame, measure: str, label: str, note: str = "", canvas: Canvas = NEW
) -> "Figure":
    """Blocks down and heads across, then a column for each other kind of part.

    Rows that belong to no block go in the caption or, if there are no others, make a bar chart.
    """
    style.check_table(table, ["layer", "component", "head", *_bounded(measure)])
    in_blocks, apart = table[table["layer"].notna()], table[table["layer"].isna()]
    if in_blocks.empty:
        return _bars(apart, measure, label, note, canvas)
    columns, ticks = _columns(in_blocks)
    layers, lines = np.unique(in_blocks["layer"].to_numpy(int), return_inverse=True)
    values = in_blocks[measure].to_numpy()
    grid = np.full((len(layers), max(ticks) + 1), np.nan)
    grid[lines, columns] = values
    cell = min(_CELL, 9 / max(grid.shape))
    size = max(5.4, 1.9 + cell * grid.shape[1]), max(2.9, 1.5 + cell * len(layers))
    figure, (ax,) = canvas.open(size=size)
    reach = np.abs(values).max() or 1
    image = ax.imshow(grid, style.DIVERGING, vmin=-reach, vmax=reach, aspect="auto")
    sure = (in_blocks[f"{measure}_low"] > 0) | (in_blocks[f"{measure}_high"] < 0)
    marked = sure.to_numpy() & (np.abs(values) >= reach / 50)
    colours = np.where(np.abs(values[marked]) > _DARK * reach, "white", "black")
    ax.scatter(columns[marked], lines[marked], 20 * cell, colours, lw=0)
    _as_map(ax)
    ax.set_xticks(list(ticks), list(ticks.values()))
    for text in ax.get_xticklabels():
        text.set_rotation(90 if len(text.get_text()) > 3 and len(ticks) > 2 else 0)
    step = 1 + len(layers) // 33
    ax.set_yticks(range(0, len(layers), step), layers[::step])
    ax.set(xlabel="head" if in_blocks["head"].notna().any() else "", ylabel="block")
    figure.colorbar(image, ax=ax, label=label)
    noticeable = apart[apart[measure].abs() >= reach / 50]
    others = "".join(f" {str(n).capitalize()}: {v:+.3g}." for n, v in noticeable[measure].items())
    dots = " Dots mark cells of at least 2 % of the largest whose 95 % interval excludes zero."
    canvas.note(figure, f"{note}{others}{dots}".strip())
    return figure


def trace_figure(table: pd.DataFrame, note: str = "", canvas: Canvas = NEW) -> "Figure":
    """The `cosine` and the `relative_norm` at each block that the steering reaches."""
    style.check_table(table, ["layer", "norm", *_bounded("cosine"), *_bounded("relative_norm")])
    reached = table[table["norm"].cumsum() > 0] if table["norm"].any() else table
    figure, axes = canvas.open(1, 2, size=(7.5, 3.2), sharex=True)
    panels = {"cosine": "cosine", "relative_norm": "‖change‖ ÷ residual norm"}
    for index, (ax, (name, label)) in enumerate(zip(axes, panels.items(), strict=True)):
        look = style.series_style(index)
        estimate, low, high = (reached[column] for column in _bounded(name))
        ax.plot(reached["layer"], estimate, **look)
        ax.fill_between(reached["layer"], low, high, color=look["color"], alpha=style.BAND_ALPHA)
        ax.axhline(0, color=style.MUTED, lw=0.8)
        ax.set(xlabel="block", ylabel=label)
        ax.set_xticks(reached["layer"].iloc[:: 1 + len(reached) // 13])
    axes[0].set_ylim(-1.05 if (reached["cosine"] < 0).any() else -0.03, 1.05)
    canvas.note(figure, note)
    return figure


def similarity_figure(
    cosines: pd.DataFrame, ceilings: pd.DataFrame, note: str = "", canvas: Canvas = NEW
) -> "Figure":
    """The matrix. If it is small, each cell has its cosine and ceiling written in."""
    style.check_table(cosines, [])
    count, names = len(cosines), [style.plain(name, 20) for name in cosines.index]
    side = min(0.55 * count, 7)
    figure, (ax,) = canvas.open(size=(max(5.2, 2.6 + side), max(3.6, 1.7 + side)))
    image = ax.imshow(cosines, style.DIVERGING, vmin=-1, vmax=1)
    _as_map(ax)
    ax.set_xticks(range(count), names, rotation=45, ha="right", rotation_mode="anchor")
    ax.set_yticks(range(count), names)
    if written := count <= _MOST_WRITTEN:
        for (row, column), cosine in np.ndenumerate(cosines.to_numpy()):
            ceiling = ceilings.iloc[row, column]
            below = "" if row == column or np.isnan(ceiling) else f"\n({ceiling:.2f})"
            look: dict[str, Any] = {"ha": "center", "va": "center", "size": "small"}
            colour = "white" if abs(cosine) > _DARK else "black"
            ax.text(column, row, f"{cosine:z.2f}{below}", color=colour, **look)
    figure.colorbar(image, ax=ax, label="cosine", ticks=[-1, -0.5, 0, 0.5, 1])
    canvas.note(figure, note if written else "")
    return figure


def _columns(rows: pd.DataFrame) -> tuple[np.ndarray, dict[int, str]]:
    """Each row's column in the map, and the columns' labels. One is left blank after the heads."""
    n_heads = int(rows["head"].max()) + 1 if rows["head"].notna().any() else 0
    ticks = {head: str(head) for head in range(0, n_heads, 1 + n_heads // 25)}
    kinds = [kind for kind in _BESIDE if (rows["component"] == kind).any()]
    beside = {kind: n for n, kind in enumerate(kinds, n_heads + 1 if n_heads else 0)}
    ticks |= {column: _BESIDE[kind] for kind, column in beside.items()}
    if n_heads and not kinds:
        ticks.setdefault(n_heads - 1, "")
    return rows["head"].fillna(rows["component"].map(beside)).to_numpy(int), ticks


def _bars(rows: pd.DataFrame, measure: str, label: str, note: str, canvas: Canvas) -> "Figure":
    figure, (ax,) = canvas.open(size=(5.4, 1.6 + _CELL * len(rows)))
    estimate, low, high = (rows[column].to_numpy() for column in _bounded(measure))
    ax.barh(rows.index, estimate, 0.5, xerr=[estimate - low, high - estimate], color=style.POSITIVE)
    ax.set(xlabel=label, ylim=(-0.7, len(rows) - 0.3))
    canvas.note(figure, note)
    return figure


def _as_map(ax: "Axes") -> None:
    ax.grid(False)
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)


def _bounded(name: str) -> list[str]:
    return [name, f"{name}_low", f"{name}_high"]
