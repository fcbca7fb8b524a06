"""The figures of vectors, probes and explanations."""

import numpy as np
import pandas as pd
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.ticker import MaxNLocator

from steerlens.drawing import Axes, Canvas, Entries, Figure
from steerlens.drawing.canvas import MUTED, NEGATIVE, POSITIVE, banded, series, whiskers, zero_line

_MARKED, _MAX_TOKENS, _MAX_DRAWN = 12, 40, 80
_BESIDE = {"attention": "attention", "mlp": "MLP", "other": "other", "steering": "steering"}
# The order of a sweep's figure by k, so that a kind has one colour throughout a report.
_KINDS = ["dense", "top_k", "one_bit", "random_k", "compressed", "trained"]
_TITLES = {"accuracy": "balanced accuracy", "r2": "R²"}
_MOST_BANDS = 3  # More would hide each other.


def coordinates_figure(values: pd.Series, canvas: Canvas) -> Figure:
    """A stem for each coordinate, with the largest ones numbered where there is room."""
    (ax,), stems, span = canvas.open((6.5, 3)), values[values != 0], len(values)
    colours = np.where(stems > 0, POSITIVE, NEGATIVE).tolist()
    ax.vlines(stems.index, 0, stems, colours, lw=1.8 if len(stems) < 100 else 0.7)
    zero_line(ax)
    ax.set(xlabel="coordinate", ylabel="value", xlim=(-0.5 - span / 50, span * 1.02 - 0.5))
    ax.locator_params(axis="x", integer=True)
    ax.margins(y=0.18)
    apart, placed = np.array([span / 20, np.ptp(ax.get_ylim()) / 7]), list[tuple[int, float]]()
    for x, y in stems[stems.abs().nlargest(_MARKED).index].items():
        if all((np.abs(np.subtract(other, (x, y))) > apart).any() for other in placed):
            placed.append((x, y))
            side = "bottom" if y > 0 else "top"
            ax.text(x, y, f" {x} ", ha="center", va=side, rotation=90, size=canvas.points - 1.5)
    return canvas.finish()


def contrast_figure(table: pd.DataFrame, canvas: Canvas) -> Figure:
    """Each block's `strength`, or `norm` if one is unknown, above any `split_half` cosines."""
    panels, relative = 1 + table["split_half"].notna().any(), table["strength"].notna().all()
    top, *below = canvas.open((5.5, 1.6 + 1.4 * panels), [panels], sharex=True)
    top.bar(table["layer"], table["strength" if relative else "norm"], color=POSITIVE)
    top.set_ylabel("norm ÷ residual norm" if relative else "norm")
    for ax in below:
        ax.plot(table["layer"], table["split_half"], **series(2))
        ax.set(ylabel="split-half cosine", ylim=(min(0, table["split_half"].min()) - 0.08, 1.08))
    canvas.axes[-1].set_xlabel("block")
    canvas.ticks(canvas.axes[-1], "x", table["layer"], table["layer"])
    return canvas.finish()


def channels_figure(table: pd.DataFrame, rho: float, within: float, canvas: Canvas) -> Figure:
    """One block's |value| against each deviation, with the largest coordinates marked."""
    axes = canvas.open((7, 3.4), (1, 2), sharex=True, sharey=True)
    marked = table[table["value_rank"] <= _MARKED].sort_values("value_rank")
    panels = [("std", "over both sides", rho), ("within_class_std", "within class", within)]
    for ax, (column, label, correlation) in zip(axes, panels, strict=True):
        ax.scatter(table[column], table["value"].abs(), 9, POSITIVE, alpha=0.35, lw=0)
        ax.scatter(marked[column], marked["value"].abs(), 18, NEGATIVE, marker="D", lw=0)
        for _, row in marked.head(3).iterrows():
            ax.text(row[column], abs(row["value"]), f" {row['channel']:.0f}", size=canvas.points)
        ax.set_xlabel(f"standard deviation {label}")
        ax.set_title(f"block {table['layer'].iloc[0]}, rho = {correlation:z.2f}", loc="left")
    axes[0].set_ylabel("|value| in the vector")
    return canvas.finish(f"A dot per channel. Diamonds are the {len(marked)} largest coordinates.")


def energy_figure(energy: pd.DataFrame, overlap: pd.DataFrame, k: int, canvas: Canvas) -> Figure:
    """Each block's energy curve, beside the overlap of the top `k` coordinates between blocks."""
    curves, grid = canvas.open((8, 3.2), (1, 2))
    depth = ScalarMappable(Normalize(overlap.index[0] - 0.5, overlap.index[-1] + 0.5), "viridis")
    for layer, rows in energy.groupby("layer"):
        curves.plot(rows["k"], rows["energy"], color=depth.to_rgba(layer), linewidth=1.3)
    curves.axvline(k, color=MUTED, linewidth=0.8, linestyle=":")
    curves.set(xscale="log", xlabel="largest coordinates, k", ylabel="share of the squared norm")
    canvas.colour_bar(curves, depth, "block").locator = MaxNLocator(integer=True, min_n_ticks=1)
    canvas.heatmap(grid, overlap, f"overlap of the top {k}", 1, signed=False)
    for side in "xy":
        canvas.ticks(grid, side, overlap.index)
    grid.set(xlabel="block", ylabel="block")
    return canvas.finish(f"Unrelated vectors overlap by about {k / energy['k'].max():.2f}.")


def tokens_figure(table: pd.DataFrame, canvas: Canvas) -> Figure:
    """For each `side`, a bar for each token's `shift` and a dot for its `measured` one."""
    sides = {"promoted": POSITIVE, "suppressed": NEGATIVE}
    together = len(canvas.given) == 1
    most = min(table["side"].value_counts().max(), 6 if together else _MAX_TOKENS)
    axes = canvas.open((6.5, 1.2 + 0.18 * most), (1, 2))
    for ax, panel in zip(axes, [list(sides)] if together else zip(sides), strict=False):
        rows = table[table["side"].isin(panel)].groupby("side").head(most)
        ax.barh(range(len(rows)), rows["shift"], color=rows["side"].map(sides), alpha=0.55)
        ax.scatter(rows["measured"], range(len(rows)), 12, "black", zorder=3)
        zero_line(ax, upright=True)
        canvas.rows(ax, list(map(repr, rows["token"])))
        ax.set_xlabel("logit shift (bar: direct, dot: measured)")
        ax.set_title(" and ".join(panel), loc="left")
    return canvas.finish(f"The first {most} of each side are drawn.")


def retention_figure(table: pd.DataFrame, slope: float, canvas: Canvas) -> Figure:
    """Each variant's `retained` share against its `cosine`, with the identity and the fit."""
    (ax,), known = canvas.open((5.2, 3.8)), table.dropna(subset=["retained"])
    kinds, entries = list(dict.fromkeys([*_KINDS, *known["kind"]])), []
    for kind, rows in known.groupby("kind", sort=False):
        look, x = series(kinds.index(kind)), rows["cosine"]
        ax.vlines(x, rows["retained_low"], rows["retained_high"], look["color"], alpha=0.25)
        entries.append((ax.plot(x, rows["retained"], ls="none", **look)[0], kind))
    ends = np.array([min(0, table["cosine"].min()), 1])
    entries.append((ax.plot(ends, ends, ":", color=MUTED)[0], "identity"))
    if pd.notna(slope):
        entries.append((ax.plot(ends, slope * ends, color="black", lw=1)[0], "fit"))
    shown = [*known["retained"], *ends]  # A huge interval must not squash the points.
    ax.set(ylim=(min(shown) - 0.3, max(shown) + 0.3), xlabel="cosine with the dense vector")
    ax.set_ylabel(f"effect ÷ dense effect ({table['scorer'].iloc[0]})")
    return canvas.finish("Whiskers are 95 % intervals.", entries)


def claims_figure(checks: pd.DataFrame, canvas: Canvas) -> Figure:
    """Each judged check's interval, over its accepted range."""
    rows = checks.dropna(subset=["verdict"]).reset_index(drop=True)
    (ax,) = canvas.open((6.5, 1 + 0.3 * len(rows)))
    widths = rows["accepted_high"] - rows["accepted_low"]
    ax.barh(rows.index, widths, 0.7, rows["accepted_low"], color="#E3E3E3", edgecolor="#BBBBBB")
    whiskers(ax, rows["estimate"], rows["low"], rows["high"])
    canvas.rows(ax, [f"{row.claim}. {row.label}" for row in rows.itertuples()], rows["verdict"])
    ax.set_xlabel(f"our figure (effects under {rows['scorer'][0]})")
    ax.set_xlim(min(-0.4, rows["estimate"].min() - 0.1), max(1.4, rows["estimate"].max() + 0.1))
    return canvas.finish("Whiskers are 95 % intervals. Boxes are the accepted ranges.")


def components_figure(table: pd.DataFrame, measure: str, label: str, canvas: Canvas) -> Figure:
    """Blocks down and heads across, then a column for each other kind of part.

    Rows that belong to no block go in the caption or, if there are no others, make a chart.
    """
    rows, apart = table[table["layer"].notna()], table[table["layer"].isna()]
    if rows.empty:
        (ax,) = canvas.open((5, 1.2 + 0.3 * len(apart)))
        whiskers(ax, *(apart[measure + end] for end in ("", "_low", "_high")))
        canvas.rows(ax, apart.index)
        ax.set_xlabel(label)
        return canvas.finish()
    n_heads = int(rows["head"].max()) + 1 if rows["head"].notna().any() else 0
    kinds = [kind for kind in _BESIDE if (rows["component"] == kind).any()]
    beside = {kind: n for n, kind in enumerate(kinds, n_heads + 1 if n_heads else 0)}
    columns = rows["head"].fillna(rows["component"].map(beside)).to_numpy(int)
    layers, lines = np.unique(rows["layer"].to_numpy(int), return_inverse=True)
    grid = np.full((len(layers), columns.max() + 1), np.nan)
    grid[lines, columns] = values = rows[measure].to_numpy()
    cell, reach = min(0.25, 8 / max(grid.shape)), np.abs(values).max() or 1
    (ax,) = canvas.open((max(4.6, 1.8 + cell * grid.shape[1]), max(2.4, 1 + cell * len(grid))))
    canvas.heatmap(ax, grid, label, reach)
    marked = rows["clear"].to_numpy(bool)
    inks = [canvas.ink(value / reach) for value in values[marked]]
    ax.scatter(columns[marked], lines[marked], 2 * canvas.points * cell, inks, lw=0)
    named = [_BESIDE[kind] for kind in beside]
    canvas.ticks(ax, "x", range(n_heads) or named)
    if n_heads:
        ax.set_xticks([*beside.values()], named, minor=True, rotation=90, size=canvas.points)
        ax.tick_params(which="minor", length=0)
    canvas.ticks(ax, "y", layers)
    ax.set(xlabel="head" if n_heads else "", ylabel="block")
    noticeable = apart.loc[apart[measure].abs() >= reach / 50, measure].items()
    others = "".join(f"{str(name).capitalize()}: {value:+.3g}. " for name, value in noticeable)
    return canvas.finish(f"{others}Dots mark what is clear at a false discovery rate of 5 %.")


def trace_figure(table: pd.DataFrame, canvas: Canvas) -> Figure:
    """The `cosine` and the `relative_norm` at each block that the steering reaches."""
    reached = table[table["norm"].cumsum() > 0] if table["norm"].any() else table
    axes = canvas.open((6, 2.6), (1, 2), sharex=True)
    panels = {"cosine": "cosine", "relative_norm": "‖change‖ ÷ residual norm"}
    for index, (ax, (name, label)) in enumerate(zip(axes, panels.items(), strict=True)):
        banded(ax, reached, "layer", name, series(index))
        zero_line(ax)
        ax.set(xlabel="block", ylabel=label)
        canvas.ticks(ax, "x", reached["layer"], reached["layer"])
    axes[0].set_ylim(-1.05 if (reached["cosine"] < 0).any() else -0.03, 1.05)
    return canvas.finish()


def matrix_figure(matrix: pd.DataFrame, cells: pd.DataFrame, label: str, canvas: Canvas) -> Figure:
    """Cosines or shares, with `cells` written in if there is room."""
    side = min(2.4 + 0.35 * len(matrix), 9)
    (ax,) = canvas.open((side + 1.4, side))
    canvas.heatmap(ax, matrix, label, 1, signed=label == "cosine")
    canvas.ticks(ax, "x", matrix.columns, rotation=90)
    canvas.ticks(ax, "y", matrix.index)
    ax.set(xlabel=matrix.columns.name or "", ylabel=matrix.index.name or "")
    canvas.write_in(ax, cells)
    return canvas.finish()


def projection_figure(
    table: pd.DataFrame, scales: pd.DataFrame, total: int, canvas: Canvas
) -> Figure:
    """A panel for each `line` of `total`: tokens across, and blocks down, each on its own scale."""
    shown = table[table["position"] < _MAX_DRAWN]
    lines, longest = [rows for _, rows in shown.groupby("line")], shown["position"].max() + 1
    size = max(5.0, 2.2 + 0.24 * longest), 0.6 + len(lines) * (1.1 + 0.22 * len(scales))
    for ax, rows in zip(canvas.open(size, [len(lines)]), lines, strict=True):
        values = rows.pivot(index="layer", columns="position", values="projection")
        scaled = values.sub(scales["centre"], axis="index").div(scales["reach"], axis="index")
        canvas.heatmap(ax, scaled, "", 1).set_ticks([-1, 0, 1], labels=["low", "median", "high"])
        tokens = rows.drop_duplicates("position")["token"]
        canvas.ticks(ax, "x", [token.strip() or token for token in tokens], rotation=90)
        canvas.ticks(ax, "y", scaled.index)
        ax.set(ylabel="block", xlim=(-0.5, longest - 0.5))
    notes = ["Each block's projections have their own scale, centred on their median."]
    if len(canvas.axes) < total:
        notes.append(f"{len(canvas.axes)} of {total:,} texts.")
    if len(shown) < len(table):
        notes.append(f"The first {_MAX_DRAWN} tokens are drawn.")
    return canvas.finish(" ".join(notes))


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
