"""Figures of a sweep's summary. No view leaves a row out without saying so."""

import math
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np
import pandas as pd

from steerlens.drawing import style
from steerlens.drawing.canvas import NEW, Canvas
from steerlens.drawing.responses import dose_figure
from steerlens.errors import InputError, check_choice

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SweepView = Literal["auto", "strength", "dose", "block", "grid", "k", "cost", "bars"]
_EFFECT = ["effect", "effect_low", "effect_high"]
_NUMBERS = ["layer", "k", "strength", *_EFFECT, "nll_cost", "nll_cost_low", "nll_cost_high"]
_COSTS = {"nll_cost": "fluency cost (nats per token)", "kl": "KL divergence (nats per token)"}
_INTERVALS = "Bands and whiskers are 95 % intervals."
_MAX_LINES = 12


def sweep_figure(summary: pd.DataFrame, view: SweepView = "auto", canvas: Canvas = NEW) -> "Figure":
    """Draw a summary, which has a row per vector and strength, or for "dose" one per sign.

    The effect goes against "strength", "block", "k" for each kind, or fluency "cost". "grid" is
    blocks × strengths, and "bars" has an interval for each row.
    """
    check_choice("view", view, get_args(SweepView))
    style.check_table(summary, ["scorer"])
    scorer = summary["scorer"].iloc[0]
    if view == "dose":
        return dose_figure(
            summary, style.plain(f"shift from the baseline ({scorer})", 40), "", canvas
        )
    rows = _numeric(summary)
    views = {"strength": _by_strength, "block": _by_block, "grid": _grid, "k": _by_k}
    views |= {"cost": _by_cost, "bars": _bars}
    draw = views[_fitting_view(rows) if view == "auto" else view]
    return draw(rows, style.plain(f"effect ({scorer})", 40), canvas)


def tune_figure(
    table: pd.DataFrame,
    cost: str,
    budget: float,
    held_out: pd.Series | None,
    steers: bool,
    canvas: Canvas = NEW,
) -> "Figure":
    """Each vector's path through effect and `cost` in the search, with the budget.

    `held_out` has the first row's figures on held-out data. They get a star if it `steers`.
    """
    from matplotlib import colormaps

    style.check_table(table, ["vector", "strength", *_EFFECT, cost, "scorer"])
    figure, (ax,) = canvas.open(size=(6.0, 4.0))
    names = table.sort_values("layer", kind="stable")["vector"].unique()
    entries: list[tuple[Artist, object]] = []
    for index, name in enumerate(names):
        look = style.series_style(index)
        path = table[table["vector"] == name].sort_values("strength")
        if len(names) > len(style.PALETTE):  # Many blocks read best as a gradient.
            look["color"] = colormaps["viridis"](0.92 * index / (len(names) - 1))
        entries.append((ax.plot(path[cost], path["effect"], markersize=4, lw=1, **look)[0], name))
    style.mark_repetitive(ax, table, table[cost], table["effect"])
    if math.isfinite(budget):
        entries.append(
            (ax.axvline(budget, color="black", linestyle="--", lw=1), f"budget, {budget:g}")
        )
    if held_out is not None:
        entries.append(_held_out_mark(ax, table.iloc[0], held_out, cost, steers))
    # Most settings cost far more than the budget, and would squeeze the others together.
    ax.set_xscale("symlog", linthresh=budget if 0 < budget < math.inf else 1)
    ax.xaxis.set_major_formatter("{x:g}")
    ax.axhline(0, color=style.MUTED, linewidth=0.8)
    ax.set(xlabel=_COSTS[cost], ylabel=style.plain(f"effect ({table['scorer'].iloc[0]})", 40))
    canvas.legend(figure, entries)
    note = "Lines follow strength, as measured in the search, which favours its own choice."
    if held_out is not None:
        note += " Whiskers are 95 % intervals on held-out data."
    note += " Costs past the budget are on a log scale."
    canvas.note(figure, note + style.repetitive_note(table))
    return figure


def _held_out_mark(
    ax: "Axes", searched: pd.Series, held_out: pd.Series, cost: str, steers: bool
) -> tuple["Artist", str]:
    """The held-out figures, tied by a dotted line to the same setting's in the search."""
    x, y = held_out[cost], held_out["effect"]
    ax.plot([searched[cost], x], [searched["effect"], y], color="black", linestyle=":", lw=1)
    _crosses(ax, held_out.to_frame().T.infer_objects(), cost, "black")
    if steers:
        mark = ax.scatter(x, y, 220, "gold", marker="*", edgecolors="black", zorder=5)
        return mark, f"winner, {_label(searched)}, held out"
    mark = ax.scatter(x, y, 50, "white", marker="o", edgecolors="black", zorder=5)
    return mark, f"does not steer: {_label(searched)}, held out"


def _numeric(summary: pd.DataFrame) -> pd.DataFrame:
    style.check_table(summary, ["vector", "kind", *_NUMBERS])
    rows = summary.reset_index(drop=True).astype(dict.fromkeys(_NUMBERS, float))
    # Vectors set to one strength differ from it, and from each other, by float32 rounding.
    rows["strength"] = [float(f"{strength:.5g}") for strength in rows["strength"]]
    return rows


def _fitting_view(rows: pd.DataFrame) -> str:
    if rows.groupby(["kind", "layer"])["k"].nunique().max() >= 3:
        return "k"
    if not rows.groupby("vector")["strength"].nunique().max() >= 2:
        return "bars"
    cells = rows.dropna(subset=["layer", "strength"])
    if cells["layer"].nunique() >= 3 and not cells.duplicated(["layer", "strength"]).any():
        return "grid"
    return "strength" if rows["vector"].nunique() <= _MAX_LINES else "bars"


def _by_strength(rows: pd.DataFrame, label: str, canvas: Canvas) -> "Figure":
    _placeable(rows, ["strength"], "strength")
    figure, (ax,) = canvas.open(size=(6.0, 4.0))
    entries = [
        (_series(ax, group, "strength", style.series_style(index)), name)
        for index, (name, group) in enumerate(rows.groupby("vector", sort=False, dropna=False))
    ]
    ax.axhline(0, color=style.MUTED, linewidth=0.8)
    ax.set(xlabel="strength", ylabel=label)
    canvas.legend(figure, entries)
    canvas.note(figure, _INTERVALS + _marks(rows))
    return figure


def _by_block(rows: pd.DataFrame, label: str, canvas: Canvas) -> "Figure":
    """A line for each kind and strength. What spans several blocks, or none, is a level."""
    placed = _placeable(rows, ["layer"], "block")
    figure, (ax,) = canvas.open(size=(6.0, 4.0))
    kinds = placed["kind"] if placed["kind"].nunique() > 1 else ""
    as_given = placed.groupby("strength", dropna=False)["layer"].nunique().max() == 1
    sizes = placed["strength"].map(
        lambda size: "as given" if as_given or pd.isna(size) else f"strength {size:.2g}"
    )
    names = (kinds + " " + sizes).str.strip().reindex(rows.index).fillna(rows.apply(_label, axis=1))
    entries = [
        (_series(ax, group, "layer", style.series_style(index)), name)
        for index, (name, group) in enumerate(rows.groupby(names, sort=False))
    ]
    ax.axhline(0, color=style.MUTED, linewidth=0.8)
    ax.set(xlabel="block", ylabel=label)
    ax.locator_params(axis="x", integer=True)
    canvas.legend(figure, entries)
    canvas.note(figure, _INTERVALS + _marks(rows))
    return figure


def _by_k(rows: pd.DataFrame, label: str, canvas: Canvas) -> "Figure":
    """A panel for each block and strength, so that a line joins only comparable vectors."""
    rows = rows.assign(k=rows["k"].where(rows["k"] > 0))
    sized = _placeable(rows, ["k"], "k")
    panels = list(sized.groupby(["layer", "strength"], dropna=False))
    if 0 < len(canvas.given) < len(panels):
        raise InputError(f"This view has {len(panels)} panels. Give ax= as many axes.")
    across = 2 if len(panels) == 4 else min(len(panels), 3)
    down = math.ceil(len(panels) / across)
    size = (2.5 + 3.5 * across, 0.8 + 3.2 * down)
    figure, axes = canvas.open(down, across, size=size, sharey=True)
    entries: dict[str, Artist] = {}
    for ax, ((layer, strength), panel) in zip(axes, panels, strict=False):
        shown = pd.concat([panel, rows.drop(sized.index)])
        names = shown["kind"].where(shown["k"].notna(), shown["vector"]).astype(str)
        for name, group in shown.groupby(names, sort=False):
            look = style.series_style([*entries, name].index(name))
            entries[name] = _series(ax, group, "k", look)
            if name == "dense":
                for effect in group["effect"]:
                    ax.axhline(effect, color=look["color"], linewidth=0.8, linestyle=":")
        _label_k_panel(ax, sorted(sized["k"].unique()), layer, strength)
    for ax in axes[::across]:
        ax.set_ylabel(label)
    for ax in axes[len(panels) :]:
        ax.remove()
    canvas.legend(figure, [(artist, name) for name, artist in entries.items()])
    canvas.note(figure, _INTERVALS + _marks(rows))
    return figure


def _label_k_panel(ax: "Axes", ks: list[float], layer: float, strength: float) -> None:
    ax.axhline(0, color=style.MUTED, linewidth=0.8)
    ax.set_xscale("log")
    ticks = [ks[-1]]
    for k in reversed(ks):
        if ticks[-1] / k > (ks[-1] / ks[0]) ** (1 / 12):
            ticks.append(k)
    ax.set_xticks(ticks, [f"{k:.0f}" for k in ticks])
    ax.minorticks_off()
    ax.set_xlabel("non-zero coordinates, k")
    known = {"block": layer, "strength": strength}
    ax.set_title(", ".join(f"{n} {v:.3g}" for n, v in known.items() if pd.notna(v)), loc="left")


def _grid(rows: pd.DataFrame, label: str, canvas: Canvas) -> "Figure":
    cells = _placeable(rows, ["layer", "strength"], "grid")
    if (shared := cells.duplicated(["layer", "strength"])).any():
        clash = cells[shared].iloc[0]
        raise InputError(
            f"Several vectors have block {clash['layer']:g} and strength {clash['strength']:g}, "
            "and the grid has one cell for them. Use view='strength' or view='bars'."
        )
    effects = cells.pivot(index="layer", columns="strength", values="effect")
    down, across = effects.shape
    figure, (ax,) = canvas.open(size=(max(6.5, 2.0 + 0.9 * across), 1.8 + 0.42 * down))
    limit = np.abs(cells["effect"].fillna(0)).max() or 1.0
    image = ax.imshow(effects, style.DIVERGING, vmin=-limit, vmax=limit, aspect="auto")
    for cell, loops in zip(cells.itertuples(), style.repetitive(cells), strict=True):
        ax.text(
            effects.columns.get_loc(cell.strength),
            effects.index.get_loc(cell.layer),
            f"{cell.effect:z.2f}{' ×' if loops else ''}\n({getattr(cell, _cost(rows)):z.2f})",
            color="white" if abs(cell.effect) > 0.65 * limit else "black",
            ha="center",
            va="center",
            fontsize="small",
        )
    ax.set_xticks(range(across), [f"{strength:.3g}" for strength in effects.columns])
    ax.set_yticks(range(down), [f"{layer:g}" for layer in effects.index])
    ax.set(xlabel="strength", ylabel="block")
    ax.grid(False)
    figure.colorbar(image, ax=ax, label=label)
    canvas.note(
        figure,
        f"Cells give the effect and, in brackets, the {_COSTS[_cost(rows)]}."
        + style.repetitive_note(rows)
        + _left_out(rows, cells),
    )
    return figure


def _cost(rows: pd.DataFrame) -> str:
    """The study's tables, and rows from older releases, have no KL."""
    return "kl" if "kl" in rows and rows["kl"].notna().any() else "nll_cost"


def _by_cost(rows: pd.DataFrame, label: str, canvas: Canvas) -> "Figure":
    cost = _cost(rows)
    costed = _placeable(rows, [cost], "cost")
    figure, (ax,) = canvas.open(size=(6.0, 4.0))
    entries: list[tuple[Artist, object]] = []
    for index, (name, group) in enumerate(costed.groupby("vector", sort=False, dropna=False)):
        look, path = style.series_style(index), group.sort_values("strength")
        entries.append((ax.plot(path[cost], path["effect"], markersize=5, **look)[0], name))
        _crosses(ax, path, cost, look["color"])
    style.mark_repetitive(ax, costed, costed[cost], costed["effect"])
    ax.axhline(0, color=style.MUTED, linewidth=0.8)
    ax.set(xlabel=_COSTS[cost], ylabel=label)
    canvas.legend(figure, entries)
    note = "Lines follow strength. Whiskers are 95 % intervals." + style.repetitive_note(rows)
    canvas.note(figure, note + _left_out(rows, costed))
    return figure


def _bars(rows: pd.DataFrame, label: str, canvas: Canvas) -> "Figure":
    names = [style.plain(_label(row), 36) for row in rows.itertuples()]
    lines = max(name.count("\n") + 1 for name in names)
    figure, (ax,) = canvas.open(size=(7.0, 1.3 + (0.14 + 0.17 * lines) * len(rows)))
    kinds, _ = pd.factorize(rows["kind"], use_na_sentinel=False)
    colours = [style.series_style(kind)["color"] for kind in kinds]
    ax.barh(rows.index, rows["effect"], height=0.6, color=colours, alpha=0.35)
    ax.hlines(rows.index, rows["effect_low"], rows["effect_high"], colours, linewidth=1.8)
    ax.scatter(rows["effect"], rows.index, 22, colours, zorder=3)
    style.mark_repetitive(ax, rows, rows["effect"], rows.index)
    for end in ("effect_min", "effect_max") if "draws" in rows else ():
        ax.scatter(rows[end], rows.index, 60, "black", marker="|", linewidths=1)
    ax.axvline(0, color=style.MUTED, linewidth=0.8)
    ax.set_yticks(rows.index, names)
    ax.set(xlabel=label, ylim=(len(rows) - 0.4, -0.6))
    ax.grid(False, axis="y")
    costs = ax.secondary_yaxis("right")
    costs.set_yticks(rows.index, [f"cost {cost:z.2f}" for cost in rows[_cost(rows)]])
    costs.tick_params(length=0, labelcolor=style.MUTED)
    costs.spines["right"].set_visible(False)
    canvas.note(
        figure,
        f"Whiskers are 95 % intervals. The cost is the {_COSTS[_cost(rows)]}." + _marks(rows),
    )
    return figure


def _series(ax: "Axes", rows: pd.DataFrame, x: str, look: dict[str, Any]) -> "Artist":
    """Draw effects against the column `x`. A row without one becomes a dashed level."""
    colour = look["color"]
    for row in rows[rows[x].isna()].itertuples():
        line = ax.axhline(row.effect, color=colour, linestyle="--", linewidth=1.2)
        if getattr(row, "repetitive", False):
            ax.plot(0.5, row.effect, "kx", markersize=11, transform=ax.get_yaxis_transform())
        if pd.notna(row.effect_low) and pd.notna(row.effect_high):
            ax.axhspan(row.effect_low, row.effect_high, color=colour, alpha=0.08, linewidth=0)
    points = rows.dropna(subset=[x]).sort_values(x)
    if points.empty:
        return line
    xs, effect, low, high = (points[name].to_numpy() for name in [x, *_EFFECT])
    style.mark_repetitive(ax, points, xs, effect)
    for end in ("effect_min", "effect_max") if "draws" in rows else ():
        ax.scatter(xs, points[end], 60, colour, marker="_", linewidths=1)
    if len(points) > 1 and points[x].is_unique:
        ax.fill_between(xs, low, high, color=colour, alpha=style.BAND_ALPHA, linewidth=0)
        return ax.plot(xs, effect, markersize=5, **look)[0]
    # Repeats at one x, such as several random supports, are not averaged into a line.
    ax.vlines(xs, low, high, colour, alpha=0.5)
    return ax.plot(xs, effect, markersize=5, linestyle="none", **look)[0]


def _crosses(ax: "Axes", rows: pd.DataFrame, cost: str, colour: str) -> None:
    """The intervals of both the effect and the cost."""
    ax.vlines(rows[cost], rows["effect_low"], rows["effect_high"], colour, alpha=0.5)
    ax.hlines(rows["effect"], rows[f"{cost}_low"], rows[f"{cost}_high"], colour, alpha=0.5)


def _label(row: Any) -> str:
    return str(row.vector) if pd.isna(row.strength) else f"{row.vector} @ {row.strength:.2g}"


def _marks(rows: pd.DataFrame) -> str:
    spread = " Ticks are a control's least and greatest draw." if "draws" in rows else ""
    return spread + style.repetitive_note(rows)


def _placeable(rows: pd.DataFrame, columns: list[str], view: str) -> pd.DataFrame:
    """The rows that have a value in these columns. Raises if there are none."""
    if (placed := rows.dropna(subset=columns)).empty:
        raise InputError(
            f"view={view!r} needs {' and '.join(columns)}, which no row has. Use view='bars'."
        )
    return placed


def _left_out(rows: pd.DataFrame, drawn: pd.DataFrame) -> str:
    others = [f"{row.vector} {row.effect:z.2f}" for row in rows.drop(drawn.index).itertuples()]
    return f" Effects not drawn: {', '.join(others)}." if others else ""
