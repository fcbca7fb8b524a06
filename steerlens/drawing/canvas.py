"""Where a figure is drawn, and the look that all share. Nothing here touches pyplot or rcParams."""

import math
import textwrap
from collections.abc import Sequence
from io import BytesIO
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps, rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from steerlens.errors import InputError, inert

# Okabe and Ito's colour-blind-safe palette, without its yellow, which is faint on white.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
POSITIVE, NEGATIVE = PALETTE[:2]
MUTED = "#767676"
_MARKERS = "osD^vPX*"  # Eight against seven colours make 56 series.
_NARROW = 3.2  # inches, below which a user's axes get small type

Entries = Sequence[tuple[Artist, object]]
"""A legend's marks, each with its name."""


class NotebookFigure(Figure):
    """A figure that a notebook shows as a cell's value, once, although pyplot does not know it."""

    def savefig(self, *args: Any, **options: Any) -> None:
        """Embed real fonts. Publishers refuse matplotlib's default, Type 3."""
        with rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
            super().savefig(*args, **options)

    def _repr_png_(self) -> bytes:
        self.savefig(image := BytesIO(), format="png")
        return image.getvalue()


class Canvas:
    """`ax` is None, one Axes, or one for each panel. Panels beyond those given are left out."""

    def __init__(self, ax: Any = None, caption: bool = True, note: str = "") -> None:
        self.given: list[Axes] = [] if ax is None else list(np.ravel(ax))
        if not all(isinstance(each, Axes) for each in self.given):
            raise InputError("ax must be a matplotlib Axes, or one for each panel.")
        self._caption, self._note, self._bars = caption, note, list[Axes]()
        self.points = 6.5 if self.given and _inches(self.given[0])[0] < _NARROW else 9.0

    def open(self, size: tuple[float, float], shape: Sequence[int] = (), **shared: bool) -> Any:
        """The axes, row by row, of a figure that has `size` inches if it is new."""
        figure: Any = NotebookFigure(figsize=size, dpi=130, layout="constrained")
        axes = list(figure.subplots(*shape, squeeze=False, **shared).flat)
        for ax in axes:
            ax.spines[["top", "right"]].set_visible(False)
            ax.grid(color=MUTED, alpha=0.15, linewidth=0.8)
            ax.set_axisbelow(True)
        self.axes = (self.given or axes)[: len(axes)]
        return [*self.axes, *axes[len(self.axes) :]]

    def finish(self, note: str = "", entries: Entries = ()) -> Figure:
        """Fit the labels, and put the legend above the axes and the caption below them."""
        first: Any = self.axes[0]
        figure = first.figure.figure
        for ax in (*self.axes, *self._bars):
            self._fit_labels(ax)
        across = _inches(first)[0] if self.given else figure.get_figwidth() - 0.6
        if entries:
            self._legend(first if self.given else figure, entries, across)
        if self._caption and (said := f"{self._note} {note}".strip()):
            text = plain(said, self._letters(across))
            look = {"size": self.points - 0.5, "color": MUTED}
            if self.given:
                below = {"xycoords": first.xaxis.label, "textcoords": "offset points"}
                first.annotate(text, (0.5, 0), (0, -6), ha="center", va="top", **look, **below)
            else:
                figure.set_figheight(figure.get_figheight() + text.count("\n") / 7)
                figure.supxlabel(text, **look)
        return figure

    def ticks(self, ax: Axes, side: str, labels: Any, at: Any = None, rotation: int = 0) -> None:
        """Label the "x" or "y" side, leaving out as many labels as would run together."""
        names = [plain(label, 20) for label in labels]
        longest = max(map(len, names)) + 1 if side == "x" and not rotation else 2
        room = self._letters(_inches(ax)["xy".index(side)] * (0.7 if ax.images else 0.9))
        step = math.ceil(len(names) * longest / room)
        places = np.arange(len(names)) if at is None else np.asarray(at)
        axis = ax.xaxis if side == "x" else ax.yaxis
        axis.set_ticks(places[::step], names[::step], rotation=rotation)
        axis.set_ticks([], minor=True)

    def heatmap(self, ax: Axes, values: Any, label: str, reach: float, signed: bool = True) -> Any:
        """Colours up to `reach`, and if `signed` as far below zero. Returns the colour bar."""
        colours, lowest = ("RdBu", -reach) if signed else ("Blues", 0)
        image = ax.imshow(values, colours, vmin=lowest, vmax=reach, aspect="auto")
        ax.grid(False)
        ax.spines[:].set_visible(False)
        ax.tick_params(length=0)
        return self.colour_bar(ax, image, label)

    def colour_bar(self, ax: Axes, colours: Any, label: str) -> Any:
        bar = ax.figure.colorbar(colours, ax=ax, label=label)
        self._bars.append(bar.ax)
        return bar

    def write_in(self, ax: Axes, cells: pd.DataFrame) -> bool:
        """Write a text in each cell of a heatmap, if there is room."""
        image: Any = ax.images[0]
        lines = [str(cell).split("\n") for cell in cells.to_numpy().flat]
        width, height = 72 * _inches(ax) * [0.7, 0.85] / cells.shape[::-1]
        longest = max(len(line) for cell in lines for line in cell)
        size = min(self.points, 1.6 * width / longest, height / 1.2 / max(map(len, lines)))
        depths = np.ma.getdata(image.get_array()) / image.get_clim()[1]
        for (row, column), text in np.ndenumerate(cells.to_numpy()):
            if size >= 4.5 and isinstance(text, str):
                colour = self.ink(depths[row, column])
                ax.text(column, row, text, color=colour, ha="center", va="center", size=size)
        return size >= 4.5

    @staticmethod
    def ink(depth: float) -> str:
        """What can be read on a heatmap's colour this far toward the end of its scale."""
        return "white" if abs(depth) > 0.6 else "black"

    def rows(self, ax: Axes, names: Sequence[object], remarks: Sequence[object] = ()) -> None:
        """Name the rows of a chart from the top down, with any remarks on its right."""
        width = max(self._letters(_inches(ax)[0] * 0.45), max(len(str(n)) for n in names) // 2 + 4)
        ax.set_yticks(range(len(names)), [plain(name, width) for name in names])
        ax.set_ylim(len(names) - 0.4, -0.6)
        ax.grid(False, axis="y")
        for row, remark in enumerate(remarks):
            at = {"xycoords": ("axes fraction", "data"), "va": "center", "color": MUTED}
            ax.annotate(plain(remark, 13), (1.03, row), size=self.points - 1, **at)  # type: ignore[arg-type]

    def _letters(self, inches: float) -> int:
        return max(int(inches * 72 / (0.56 * self.points)), 8)

    def _fit_labels(self, ax: Axes) -> None:
        across, down = map(self._letters, _inches(ax) * 0.85)
        ax.set(xlabel=plain(ax.get_xlabel(), across), ylabel=plain(ax.get_ylabel(), down))
        ax.set_title(plain(ax.get_title("left"), across), loc="left", size=self.points)
        ax.tick_params(labelsize=self.points)
        for text in (ax.xaxis.label, ax.yaxis.label, ax.xaxis.offsetText, ax.yaxis.offsetText):
            text.set_fontsize(self.points)

    def _legend(self, owner: Any, entries: Entries, across: float) -> None:
        names = [str(name).removesuffix(" dense") for _, name in entries]
        labels = [plain(name, self._letters(across) - 3) for name in names]
        look: dict[str, Any] = {"frameon": False, "fontsize": self.points, "columnspacing": 0.8}
        look |= {"handlelength": 1.3, "handletextpad": 0.4, "labelspacing": 0.2, "borderpad": 0.1}
        look["ncols"] = max(self._letters(across) // (max(map(len, labels)) + 3), 1)
        if self.given:
            look |= {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderaxespad": 0}
            look |= {"title": owner.get_title("left"), "title_fontsize": self.points}
            owner.set_title("", loc="left")
        else:
            look["loc"] = "outside upper center"
            owner.set_figheight(owner.get_figheight() + len(labels) / look["ncols"] / 6)
        # Some matplotlib versions drop labels that start with "_", so the real ones are set after.
        legend = owner.legend([artist for artist, _ in entries], ["-"] * len(labels), **look)
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set_text(label)


def series(index: int, count: int = 0) -> dict[str, Any]:
    """The look of one of `count` series. More than the palette holds read best as a gradient."""
    colour: Any = PALETTE[index % len(PALETTE)]
    if count > len(PALETTE):
        colour = colormaps["viridis"](0.9 * index / (count - 1))
    return {"color": colour, "marker": _MARKERS[index % len(_MARKERS)], "markersize": 4}


def banded(ax: Axes, rows: pd.DataFrame, x: str, y: str, look: dict[str, Any]) -> Artist:
    """A line in its interval's band. Single points, and several at one x, get whiskers instead."""
    rows = rows.sort_values(x)
    xs, ys, low, high = (rows[name].to_numpy(float) for name in (x, y, f"{y}_low", f"{y}_high"))
    if len(rows) > 1 and rows[x].is_unique:
        ax.fill_between(xs, low, high, color=look["color"], alpha=0.15, linewidth=0)
        return ax.plot(xs, ys, **look)[0]
    ax.vlines(xs, low, high, look["color"], alpha=0.5)
    return ax.plot(xs, ys, linestyle="none", **look)[0]


def whiskers(ax: Axes, estimate: Any, low: Any, high: Any, colours: Any = POSITIVE) -> None:
    """A dot within its interval on each row of a chart."""
    ax.hlines(range(len(estimate)), low, high, colours, linewidth=1.8)
    ax.scatter(estimate, range(len(estimate)), 18, colours, zorder=3)


def zero_line(ax: Axes, upright: bool = False) -> None:
    (ax.axvline if upright else ax.axhline)(0, color=MUTED, linewidth=0.8)


def plain(text: object, width: int = 70) -> str:
    """Anyone's text as a label: never mathtext, control characters visible, long lines wrapped."""
    printable = inert(text).replace(r"\$", "$")
    wrapped = textwrap.fill(printable, width) if len(printable) > width else printable
    return wrapped.replace("$", r"\$")


def _inches(ax: Any) -> np.ndarray:
    return ax.bbox.size / ax.figure.dpi
