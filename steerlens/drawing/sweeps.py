"""Figures of how a measure responds to steering. No view leaves a row out without saying so."""

import math
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd

from steerlens.drawing import Axes, Canvas, Figure
from steerlens.drawing.canvas import NEGATIVE, POSITIVE, banded, series, whiskers, zero_line
from steerlens.errors import InputError, check_choice

SweepView = Literal["auto", "strength", "dose", "block", "grid", "k", "cost", "bars"]
_EFFECT = ["effect", "effect_low", "effect_high"]
_COSTS = {"nll_cost": "fluency cost (nats per token)", "kl": "KL (nats per token)"}
_SIZE, _MAX_LINES = (5.2, 3.4), 12


def sweep_figure(summary: pd.DataFrame, view: SweepView, label: str, canvas: Canvas) -> Figure:
    """Draw a summary, which has a row per vector and strength, or for "dose" one per sign."""
    check_choice("view", view, get_args(SweepView))
    if summary.empty:
        raise InputError("There are no rows to draw. Run the same call again, to finish it.")
    rows = summary.reset_index(drop=True).rename(columns=lambda n: n.replace("shift", "effect"))
    rows = rows.astype(dict.fromkeys(["layer", "k", "strength", *_EFFECT], float))
    # Vectors set to one strength differ from it, and from each other, by float32 rounding.
    rows["strength"] = [float(f"{strength:.5g}") for strength in rows["strength"]]
    rows["repetitive"] = rows.get("repetitive", False)
    views = {"strength": _by_strength, "block": _by_block, "grid": _grid, "k": _by_k}
    views |= {"cost": _by_cost, "bars": _bars, "dose": _by_dose}
    return views[_fitting_view(rows) if view == "auto" else view](rows, label, canvas)


def tune_figure(
    table: pd.DataFrame, cost: str, budget: float, held_out: pd.DataFrame, canvas: Canvas
) -> Figure:
    """Each vector's path through effect and `cost`, with the budget and any `held_out` row."""
    (ax,) = canvas.open(_SIZE)
    entries = _paths(ax, table.sort_values("layer", kind="stable"), cost, crossed=False)
    if math.isfinite(budget):
        entries.append((ax.axvline(budget, color="black", linestyle="--", lw=1), "budget"))
    for _, row in held_out.iterrows():
        ax.plot([table[cost][0], row[cost]], [table["effect"][0], row["effect"]], "k:", lw=1)
        _crosses(ax, held_out, cost, "black")
        look = {"marker": "*", "edgecolors": "black", "zorder": 5}
        entries.append((ax.scatter(row[cost], row["effect"], 150, "gold", **look), "held out"))
    # Most settings cost far more than the budget, and would squeeze the others together.
    ax.set_xscale("symlog", linthresh=budget if 0 < budget < math.inf else 1)
    ax.xaxis.set_major_formatter("{x:g}")
    ax.set_ylabel(f"effect ({table['scorer'][0]})")
    note = "Lines follow strength in the search. Costs past the budget are on a log scale."
    return canvas.finish(note + _marks(table), entries)


def slopes_figure(slopes: pd.DataFrame, canvas: Canvas) -> Figure:
    """A dot for each pair's `slope`, in a row for each vector and any matching `answer`."""
    groups = slopes.groupby(list(slopes.filter(["vector", "answer"])), sort=False)["slope"]
    (ax,), rng = canvas.open((6, 1.2 + 0.45 * len(groups))), np.random.default_rng(0)
    for place, (_, own) in enumerate(groups):
        colours = np.where(own > 0, POSITIVE, NEGATIVE).tolist()
        ax.scatter(own, place + rng.uniform(-0.25, 0.25, len(own)), 14, colours, alpha=0.6, lw=0)
        ax.vlines(own.mean(), place - 0.38, place + 0.38, "black", linewidth=1.8)
    zero_line(ax, upright=True)
    canvas.rows(ax, [", answer ".join(map(str, key)) for key, _ in groups])
    ax.set_xlabel("slope of the margin (nats per unit of strength)")
    return canvas.finish("A dot per pair, and a bar at the mean. Orange goes the wrong way.")


def _fitting_view(rows: pd.DataFrame) -> str:
    if rows.groupby(["kind", "layer"])["k"].nunique().max() >= 3:
        return "k"
    if not rows.groupby("vector")["strength"].nunique().max() >= 2:
        return "bars"
    cells = rows.dropna(subset=["layer", "strength"])
    if cells["layer"].nunique() >= 3 and not cells.duplicated(["layer", "strength"]).any():
        return "grid"
    return "strength" if rows["vector"].nunique() <= _MAX_LINES else "bars"


def _by_strength(rows: pd.DataFrame, label: str, canvas: Canvas) -> Figure:
    _placeable(rows, ["strength"], "strength")
    return _lines(rows, rows["vector"], "strength", label, canvas)


def _by_dose(rows: pd.DataFrame, label: str, canvas: Canvas) -> Figure:
    """Through the origin. If nothing has a strength, each row gets its own interval instead."""
    signs = rows["sign"].map({1: ", +", -1: ", −"}).where(rows.duplicated("vector", keep=False), "")
    if rows["strength"].isna().all():
        return _bars(rows.assign(vector=rows["vector"] + signs), label, canvas)
    rows["signed strength"] = rows["strength"] * rows["sign"]
    rows["vector"] += signs.where(rows["strength"].isna(), "")
    origins = rows.dropna(subset="strength").drop_duplicates("vector")[["vector"]]
    origins = origins.assign(repetitive=False, **dict.fromkeys(["signed strength", *_EFFECT], 0.0))
    rows = pd.concat([rows, origins], ignore_index=True)
    return _lines(rows, rows["vector"], "signed strength", label, canvas)


def _by_block(rows: pd.DataFrame, label: str, canvas: Canvas) -> Figure:
    """A line for each kind and strength. What spans several blocks, or none, is a level."""
    placed = _placeable(rows, ["layer"], "block")
    kinds = placed["kind"] if placed["kind"].nunique() > 1 else ""
    as_given = placed.groupby("strength", dropna=False)["layer"].nunique().max() == 1
    sizes = placed["strength"].map(
        lambda size: "as given" if as_given or pd.isna(size) else f"strength {size:.2g}"
    )
    names = (kinds + " " + sizes).str.strip().reindex(rows.index).fillna(rows.apply(_label, axis=1))
    return _lines(rows.rename(columns={"layer": "block"}), names, "block", label, canvas)


def _lines(rows: pd.DataFrame, names: pd.Series, x: str, label: str, canvas: Canvas) -> Figure:
    (ax,), groups = canvas.open(_SIZE), enumerate(rows.groupby(names, sort=False))
    entries = [(_series(ax, group, x, series(index)), name) for index, (name, group) in groups]
    zero_line(ax)
    ax.set(xlabel=x, ylabel=label)
    ax.locator_params(axis="x", integer=x == "block")
    return canvas.finish("Bands and whiskers are 95 % intervals." + _marks(rows), entries)


def _by_k(rows: pd.DataFrame, label: str, canvas: Canvas) -> Figure:
    """A panel for each block and strength, so that a line joins only comparable vectors."""
    rows = rows.assign(k=rows["k"].where(rows["k"] > 0))
    sized = _placeable(rows, ["k"], "k")
    panels = list(sized.groupby(["layer", "strength"], dropna=False))
    if 0 < len(canvas.given) < len(panels):
        raise InputError(f"This view has {len(panels)} panels. Give ax= as many axes.")
    across = 2 if len(panels) == 4 else min(len(panels), 3)
    down = math.ceil(len(panels) / across)
    axes = canvas.open((2.2 + 3 * across, 0.6 + 2.8 * down), (down, across), sharey=True)
    entries: dict[str, Any] = {}
    for ax, (where, panel) in zip(axes, panels, strict=False):
        shown = pd.concat([panel, rows.drop(sized.index)])
        names = shown["kind"].where(shown["k"].notna(), shown["vector"]).astype(str)
        for name, group in shown.groupby(names, sort=False):
            look = series([*entries, name].index(name))
            entries[name] = _series(ax, group, "k", look)
            for effect in group["effect"] if name == "dense" else ():
                ax.axhline(effect, color=look["color"], linewidth=0.8, linestyle=":")
        zero_line(ax)
        ax.set(xscale="log", xlabel="non-zero coordinates, k")
        ks = np.unique(sized["k"]).astype(int)[::-1]
        canvas.ticks(ax, "x", ks, ks)
        known = zip(("block", "strength"), where, strict=True)
        ax.set_title(", ".join(f"{n} {v:.3g}" for n, v in known if pd.notna(v)), loc="left")
    for ax in axes[::across]:
        ax.set_ylabel(label)
    for ax in axes[len(panels) :]:
        ax.set_visible(False)
    note = "Bands and whiskers are 95 % intervals." + _marks(rows)
    return canvas.finish(note, [(artist, name) for name, artist in entries.items()])


def _grid(rows: pd.DataFrame, label: str, canvas: Canvas) -> Figure:
    cells, cost = _placeable(rows, ["layer", "strength"], "grid"), _cost(rows)
    if cells.duplicated(["layer", "strength"]).any():
        raise InputError(
            "Several vectors share a block and a strength, for which the grid has one cell. "
            "Use view='strength' or view='bars'."
        )
    written = [
        f"{cell.effect:z.2f}{' ×' if cell.repetitive else ''}\n({getattr(cell, cost):z.2f})"
        for cell in cells.itertuples()
    ]
    wide = cells.assign(text=written).pivot(index="layer", columns="strength")
    effects = wide["effect"].astype(float)
    (ax,) = canvas.open((max(5, 2 + 0.8 * effects.shape[1]), 1.2 + 0.42 * len(effects)))
    canvas.heatmap(ax, effects, label, cells["effect"].fillna(0).abs().max() or 1.0)
    canvas.ticks(ax, "x", [f"{strength:.3g}" for strength in effects.columns])
    canvas.ticks(ax, "y", [f"{layer:g}" for layer in effects.index])
    ax.set(xlabel="strength", ylabel="block")
    is_written = canvas.write_in(ax, wide["text"])
    note = f"Cells give the effect and, in brackets, the {_COSTS[cost]}.{_marks(cells)}"
    return canvas.finish((note if is_written else "") + _left_out(rows, cells))


def _by_cost(rows: pd.DataFrame, label: str, canvas: Canvas) -> Figure:
    costed, (ax,) = _placeable(rows, [_cost(rows)], "cost"), canvas.open(_SIZE)
    entries = _paths(ax, costed, _cost(rows), crossed=True)
    ax.set_ylabel(label)
    note = "Lines follow strength. Whiskers are 95 % intervals."
    return canvas.finish(note + _marks(costed[["repetitive"]]) + _left_out(rows, costed), entries)


def _paths(ax: Axes, rows: pd.DataFrame, cost: str, crossed: bool) -> list[tuple[Any, object]]:
    entries, groups = [], rows.groupby("vector", sort=False)
    for index, (name, group) in enumerate(groups):
        look, path = series(index, len(groups)), group.sort_values("strength")
        entries.append((ax.plot(path[cost], path["effect"], lw=1, **look)[0], name))
        if crossed:
            _crosses(ax, path, cost, look["color"])
    _cross_out(ax, rows, rows[cost], rows["effect"])
    zero_line(ax)
    ax.set_xlabel(_COSTS[cost])
    return entries


def _bars(rows: pd.DataFrame, label: str, canvas: Canvas) -> Figure:
    (ax,), cost = canvas.open((6, 1 + 0.32 * len(rows))), _cost(rows)
    colours = [series(kind)["color"] for kind in pd.factorize(rows["kind"].fillna(""))[0]]
    ax.barh(rows.index, rows["effect"], height=0.6, color=colours, alpha=0.35)
    whiskers(ax, rows["effect"], rows["effect_low"], rows["effect_high"], colours)
    _cross_out(ax, rows, rows["effect"], rows.index)
    for end in rows.filter(["effect_min", "effect_max"]):
        ax.scatter(rows[end], rows.index, 60, "black", marker="|", linewidths=1)
    zero_line(ax, upright=True)
    spent = ["" if pd.isna(value) else f"{value:z.2f}" for value in rows[cost]]
    canvas.rows(ax, list(map(_label, rows.itertuples())), spent)
    ax.set_xlabel(label)
    note = f"Whiskers are 95 % intervals. On the right is the {_COSTS[cost]}."
    return canvas.finish(note + _marks(rows))


def _series(ax: Axes, rows: pd.DataFrame, x: str, look: dict[str, Any]) -> Any:
    """Draw effects against the column `x`. A row without one becomes a dashed level."""
    colour = look["color"]
    for row in rows[rows[x].isna()].itertuples():
        line: Any = ax.axhline(row.effect, color=colour, linestyle="--", linewidth=1.2)
        if row.repetitive:
            ax.plot(0.5, row.effect, "kx", markersize=11, transform=ax.get_yaxis_transform())
        if pd.notna(row.effect_low):
            ax.axhspan(row.effect_low, row.effect_high, color=colour, alpha=0.08, linewidth=0)
    if (points := rows.dropna(subset=[x])).empty:
        return line
    line = banded(ax, points, x, "effect", look)
    _cross_out(ax, points, points[x], points["effect"])
    for end in points.filter(["effect_min", "effect_max"]):
        ax.scatter(points[x], points[end], 60, colour, marker="_", linewidths=1)
    return line


def _crosses(ax: Axes, rows: pd.DataFrame, cost: str, colour: Any) -> None:
    """The intervals of both the effect and the cost."""
    ax.vlines(rows[cost], rows["effect_low"], rows["effect_high"], [colour], alpha=0.5)
    ax.hlines(rows["effect"], rows[f"{cost}_low"], rows[f"{cost}_high"], [colour], alpha=0.5)


def _cross_out(ax: Axes, rows: pd.DataFrame, x: Any, y: Any) -> None:
    if (marked := rows["repetitive"].to_numpy(bool)).any():
        ax.scatter(x[marked], y[marked], 90, "black", marker="x", lw=1, zorder=4)


def _cost(rows: pd.DataFrame) -> str:
    """The study's tables, and rows from older releases, have no KL."""
    has_kl = "kl" in rows and rows["kl"].notna().any()
    return "kl" if has_kl or "nll_cost" not in rows else "nll_cost"


def _label(row: Any) -> str:
    return str(row.vector) if pd.isna(row.strength) else f"{row.vector} @ {row.strength:.2g}"


def _marks(rows: pd.DataFrame) -> str:
    spread = " Ticks are a control's least and greatest draw." if "draws" in rows else ""
    return spread + (" × marks repetitive text." if rows["repetitive"].any() else "")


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
