"""Where a figure is drawn: on a new figure, or on the user's own axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from steerlens.drawing.style import MUTED, plain
from steerlens.errors import InputError

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Canvas:
    """`ax` is None, one Axes, or one for each panel. Panels beyond those given are left out."""

    ax: Any = None
    caption: bool = True

    @property
    def given(self) -> list["Axes"]:
        return [] if self.ax is None else list(np.ravel(self.ax))

    def open(
        self, rows: int = 1, columns: int = 1, *, size: tuple[float, float], **shared: bool
    ) -> tuple["Figure", list["Axes"]]:
        """The figure, of `size` inches if it is new, and its axes, row by row."""
        from matplotlib.axes import Axes

        from steerlens.drawing.notebook_figure import NotebookFigure

        if not all(isinstance(ax, Axes) for ax in self.given):
            raise InputError("ax must be a matplotlib Axes, or one for each panel.")
        figure: Any = NotebookFigure(figsize=size, dpi=110, layout="constrained")
        axes = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
        for ax in axes:
            ax.spines[["top", "right"]].set_visible(False)
            ax.grid(color=MUTED, alpha=0.15, linewidth=0.8)
            ax.set_axisbelow(True)
        if not self.given:
            return figure, axes
        figure = self.given[0].figure
        return figure.figure, (self.given + axes[len(self.given) :])[: len(axes)]

    def legend(self, figure: "Figure", entries: Sequence[tuple["Artist", object]]) -> None:
        """List (artist, name) pairs: beside a new figure, which widens to make room."""
        labels = [plain(name, 32) for _, name in entries]
        lines = sum(label.count("\n") + 1 for label in labels)
        # Some matplotlib versions drop labels that start with "_", so the real ones are set below.
        handles = [artist for artist, _ in entries], ["-"] * len(entries)
        if self.given:
            legend = self.given[0].legend(*handles, frameon=False, fontsize="small")
        else:
            columns = 1 + lines // int(4.5 * figure.get_figheight())
            legend = figure.legend(
                *handles, loc="outside right center", frameon=False, fontsize="small", ncols=columns
            )
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set_text(label)
        if not self.given:
            figure.set_figwidth(
                figure.get_figwidth() + legend.get_window_extent().width / figure.dpi
            )

    def note(self, figure: "Figure", note: str) -> None:
        """Put the caption in small print under the axes, unless it is to be left out."""
        if self.caption and self.given:
            ax = self.given[0]
            text = plain(note, max(30, int(16 * ax.bbox.width / figure.dpi)))
            place: dict[str, Any] = {"xycoords": ax.xaxis.label, "textcoords": "offset points"}
            ax.annotate(
                text, (0.5, 0), (0, -6), ha="center", va="top", size="small", color=MUTED, **place
            )
        elif self.caption:
            figure.supxlabel(
                plain(note, int(14.5 * figure.get_figwidth())), fontsize="small", color=MUTED
            )


NEW = Canvas()
