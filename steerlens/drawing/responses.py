"""Figures of how a measure responds to steering, sign by sign."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from steerlens.drawing import style
from steerlens.drawing.canvas import NEW, Canvas

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.figure import Figure

_SHIFT = ["shift", "shift_low", "shift_high"]


def dose_figure(shifts: pd.DataFrame, label: str, note: str = "", canvas: Canvas = NEW) -> "Figure":
    """Each vector's `shift` from the baseline against its signed strength, through the origin."""
    style.check_table(shifts, ["vector", "strength", "sign", *_SHIFT])
    rows = shifts.reset_index(drop=True).astype(dict.fromkeys(["strength", *_SHIFT], float))
    figure, (ax,) = canvas.open(size=(6.0, 4.0))
    entries: list[tuple[Artist, object]] = []
    for index, (name, group) in enumerate(rows.groupby("vector", sort=False)):
        look, x = style.series_style(index), group["strength"] * group["sign"]
        if x.isna().any():  # What has no strength is a level, one for each sign.
            for row in group.itertuples():
                dashes = "--" if row.sign > 0 else ":"
                line = ax.axhline(row.shift, color=look["color"], linestyle=dashes, linewidth=1.2)
                entries.append(
                    (line, f"{name}, {'+' if row.sign > 0 else '−'}" if len(group) > 1 else name)
                )
            continue
        points = pd.concat(
            [group[_SHIFT].set_axis(x), pd.DataFrame(0.0, [0.0], _SHIFT)]
        ).sort_index()
        shift, low, high = (points[column] for column in _SHIFT)
        ax.fill_between(points.index, low, high, color=look["color"], alpha=style.BAND_ALPHA, lw=0)
        entries.append((ax.plot(points.index, shift, markersize=5, **look)[0], name))
        style.mark_repetitive(ax, group, x, group["shift"])
    ax.axhline(0, color=style.MUTED, linewidth=0.8)
    ax.axvline(0, color=style.MUTED, linewidth=0.8)
    ax.set(xlabel="signed strength", ylabel=label)
    canvas.legend(figure, entries)
    canvas.note(figure, f"Bands are 95 % intervals.{style.repetitive_note(rows)} {note}")
    return figure


def slopes_figure(slopes: pd.DataFrame, note: str = "", canvas: Canvas = NEW) -> "Figure":
    """A dot for each pair's `slope`, in a row for each vector and any matching `answer`."""
    style.check_table(slopes, ["vector", "slope"])
    groups = list(
        slopes.groupby([name for name in ("vector", "answer") if name in slopes], sort=False)
    )
    figure, (ax,) = canvas.open(size=(7.0, 1.5 + 0.5 * len(groups)))
    rng, names = np.random.default_rng(0), []
    for place, (key, group) in enumerate(groups):
        colours = np.where(group["slope"] > 0, style.POSITIVE, style.NEGATIVE).tolist()
        heights = place + rng.uniform(-0.25, 0.25, len(group))
        ax.scatter(group["slope"], heights, 14, colours, alpha=0.6, linewidths=0)
        ax.vlines(group["slope"].mean(), place - 0.38, place + 0.38, "black", linewidth=1.8)
        names.append(style.plain(", answer ".join(map(str, key)), 36))
    ax.axvline(0, color=style.MUTED, linewidth=0.8)
    ax.set_yticks(range(len(groups)), names)
    ax.set(xlabel="slope of the margin (nats per unit of strength)", ylim=(len(groups) - 0.5, -0.5))
    ax.grid(False, axis="y")
    canvas.note(figure, f"A dot per pair, and a bar at the mean. Orange goes the wrong way. {note}")
    return figure
