"""Figures of the channels, the logit lens and the cosine law."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from steerlens.drawing import style
from steerlens.drawing.canvas import NEW, Canvas

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.figure import Figure

_MARKED = 12
_MAX_TOKENS = 40
_SEQUENTIAL = "viridis"
# The order of a sweep's figure by k, so that a kind has one colour throughout a report.
_KINDS = ["dense", "top_k", "one_bit", "random_k", "compressed", "trained"]


def channels_figure(
    table: pd.DataFrame, rho: float, rho_within: float, canvas: Canvas = NEW
) -> "Figure":
    """One block's |value| against each deviation, with the largest coordinates marked."""
    style.check_table(table, ["layer", "channel", "std", "within_class_std", "value", "value_rank"])
    figure, axes = canvas.open(1, 2, size=(8.5, 4.0), sharex=True, sharey=True)
    marked = table[table["value_rank"] <= _MARKED].sort_values("value_rank")
    panels = [("std", "over both sides", rho), ("within_class_std", "within class", rho_within)]
    for ax, (column, label, correlation) in zip(axes, panels, strict=True):
        ax.scatter(table[column], table["value"].abs(), 9, style.POSITIVE, alpha=0.35, lw=0)
        ax.scatter(marked[column], marked["value"].abs(), 22, style.NEGATIVE, marker="D", lw=0)
        for _, row in marked.head(3).iterrows():
            place = row[column], abs(row["value"])
            name = f"{row['channel']:.0f}"
            ax.annotate(name, place, (5, 0), textcoords="offset points", size="small", va="center")
        ax.set_xlabel(f"standard deviation {label}")
        ax.set_title(f"block {table['layer'].iloc[0]}, rho = {correlation:z.2f}", loc="left")
    axes[0].set_ylabel("|value| in the vector")
    canvas.note(figure, f"A dot per channel. Diamonds are the {len(marked)} largest coordinates.")
    return figure


def energy_figure(
    energy: pd.DataFrame, overlap: pd.DataFrame, k: int, canvas: Canvas = NEW
) -> "Figure":
    """Each block's energy curve, beside the overlap of the top `k` coordinates between blocks."""
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize
    from matplotlib.ticker import MaxNLocator

    style.check_table(energy, ["layer", "k", "energy"])
    figure, (curves, grid) = canvas.open(1, 2, size=(10.0, 4.0))
    depth = ScalarMappable(Normalize(overlap.index[0] - 0.5, overlap.index[-1] + 0.5), _SEQUENTIAL)
    for layer, rows in energy.groupby("layer"):
        curves.plot(rows["k"], rows["energy"], color=depth.to_rgba(layer), linewidth=1.3)
    curves.axvline(k, color=style.MUTED, linewidth=0.8, linestyle=":")
    curves.set(xscale="log", xlabel="largest coordinates, k", ylabel="share of the squared norm")
    curves.set_ylim(0, 1.02)
    curves.figure.colorbar(
        depth, ax=curves, label="block", ticks=MaxNLocator(integer=True, min_n_ticks=1)
    )
    image = grid.imshow(overlap, "Blues", vmin=0, vmax=1)
    ticks = np.arange(0, len(overlap), 1 + len(overlap) // 14)
    grid.set_xticks(ticks, overlap.index[ticks])
    grid.set_yticks(ticks, overlap.index[ticks])
    grid.set(xlabel="block", ylabel="block")
    grid.grid(False)
    grid.figure.colorbar(image, ax=grid, label=f"overlap of the top {k}")
    canvas.note(figure, f"Unrelated vectors overlap by about {k / energy['k'].max():.2f}.")
    return figure


def tokens_figure(
    table: pd.DataFrame, title: str = "", note: str = "", canvas: Canvas = NEW
) -> "Figure":
    """For each `side`, a bar for each token's `shift` and a dot for its `measured` one."""
    style.check_table(table, ["side", "token", "shift", "measured"])
    longest = table["side"].value_counts().max()
    figure, axes = canvas.open(1, 2, size=(8.0, 1.6 + 0.2 * min(longest, _MAX_TOKENS)))
    sides = {"promoted": style.POSITIVE, "suppressed": style.NEGATIVE}
    panels = [[side] for side in sides] if len(canvas.given) != 1 else [list(sides)]
    for ax, panel in zip(axes, panels, strict=False):
        rows = table[table["side"].isin(panel)].groupby("side").head(_MAX_TOKENS)
        places, name = np.arange(len(rows)), " and ".join(panel)
        ax.barh(places, rows["shift"], color=rows["side"].map(sides), alpha=0.55)
        ax.scatter(rows["measured"], places, 14, "black", zorder=3)
        ax.axvline(0, color=style.MUTED, linewidth=0.8)
        ax.set_yticks(places, [style.plain(repr(token)) for token in rows["token"]])
        ax.set(xlabel="logit shift (bar: direct, dot: measured)", ylim=(len(rows) - 0.4, -0.6))
        ax.set_title(style.plain(f"{name}, {title}" if title else name), loc="left")
        ax.grid(False, axis="y")
    cut = f" The first {_MAX_TOKENS} of each side are drawn." if longest > _MAX_TOKENS else ""
    canvas.note(figure, note + cut)
    return figure


def retention_figure(
    table: pd.DataFrame, slope: float, note: str = "", canvas: Canvas = NEW
) -> "Figure":
    """Each variant's `retained` share against its `cosine`, with the identity and the fit."""
    style.check_table(
        table, ["kind", "cosine", "retained", "retained_low", "retained_high", "scorer"]
    )
    figure, (ax,) = canvas.open(size=(6.5, 4.8))
    known = table.dropna(subset=["retained"])
    kinds = list(dict.fromkeys([*_KINDS, *known["kind"]]))
    entries: list[tuple[Artist, object]] = []
    for kind, rows in known.groupby("kind", sort=False):
        look, x = style.series_style(kinds.index(kind)), rows["cosine"]
        ax.vlines(x, rows["retained_low"], rows["retained_high"], look["color"], alpha=0.25)
        entries.append((ax.plot(x, rows["retained"], ls="none", markersize=5, **look)[0], kind))
    ends = np.array([min(0, table["cosine"].min()), 1])
    entries.append((ax.plot(ends, ends, ":", color=style.MUTED)[0], "retained = cosine"))
    if pd.notna(slope):
        entries.append((ax.plot(ends, slope * ends, color="black", lw=1)[0], "fit"))
    # A ratio's interval can be huge, and must not squash the points.
    shown = pd.concat([known["retained"], pd.Series(ends)])
    ax.set_ylim(shown.min() - 0.3, shown.max() + 0.3)
    ax.set(
        xlabel="cosine with the dense vector",
        ylabel=style.plain(f"effect ÷ dense effect ({table['scorer'].iloc[0]})", 40),
    )
    canvas.legend(figure, entries)
    canvas.note(figure, f"{note} Whiskers are 95 % intervals.")
    return figure


def claims_figure(checks: pd.DataFrame, scorer: str, canvas: Canvas = NEW) -> "Figure":
    """Each judged check's interval, over its accepted range."""
    needed = ["claim", "measure", "estimate", "low", "high", "accepted_low", "accepted_high"]
    style.check_table(checks, [*needed, "verdict"])
    rows = checks.dropna(subset=["verdict"]).reset_index(drop=True)
    figure, (ax,) = canvas.open(size=(9.5, 1.2 + 0.34 * len(rows)))
    widths = rows["accepted_high"] - rows["accepted_low"]
    ax.barh(rows.index, widths, 0.7, rows["accepted_low"], color="#E3E3E3", edgecolor="#BBBBBB")
    ax.hlines(rows.index, rows["low"], rows["high"], style.POSITIVE, linewidth=1.8)
    ax.scatter(rows["estimate"], rows.index, 22, style.POSITIVE, zorder=3)
    names = [style.plain(f"{row.claim}. {row.measure}") for row in rows.itertuples()]
    ax.set_yticks(rows.index, names, fontsize="small")
    ax.set(xlabel=style.plain(f"our figure (effects under {scorer})"), ylim=(len(rows) - 0.4, -0.6))
    ax.set_xlim(min(-0.4, rows["estimate"].min() - 0.1), max(1.4, rows["estimate"].max() + 0.1))
    ax.grid(False, axis="y")
    verdicts = ax.secondary_yaxis("right")
    verdicts.set_yticks(rows.index, [style.plain(v) for v in rows["verdict"]], fontsize="small")
    verdicts.tick_params(length=0)
    verdicts.spines["right"].set_visible(False)
    canvas.note(figure, "Whiskers are 95 % intervals. Boxes are the accepted ranges.")
    return figure
