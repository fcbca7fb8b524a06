"""Tokens in their text, coloured by a number."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from steerlens.drawing.canvas import NEGATIVE, POSITIVE
from steerlens.drawing.views import TEMPLATES, View
from steerlens.errors import inert

_STRONGEST = 0.62  # opacity, at which a theme's own text colour still reads well


class Scale(NamedTuple):
    """The value that has no colour, and how far from it the colours are strongest."""

    centre: float
    reach: float

    @classmethod
    def of(cls, values: np.ndarray) -> "Scale":
        """Their median, and how far from it 98 % of them stay."""
        centre = float(np.quantile(values, 0.5))
        return cls(centre, float(np.quantile(np.abs(values - centre), 0.98)) or 1.0)

    @property
    def marks(self) -> np.ndarray:
        return self.centre + self.reach * np.linspace(-1, 1, 5)

    def colour(self, value: float) -> str:
        scaled = (value - self.centre) / self.reach
        opacity = round(255 * _STRONGEST * min(abs(scaled), 1))
        return f"{POSITIVE if scaled > 0 else NEGATIVE}{opacity:02x}"


class ColouredTable(pd.DataFrame):
    """A table that a notebook shows with its tokens in their context."""

    _metadata = ["_html"]  # noqa: RUF012 (pandas' name for a subclass's attributes)

    @classmethod
    def of(cls, data: Any, html: str) -> "ColouredTable":
        table = cls(data)
        table._html = html
        return table

    def _repr_html_(self) -> str:
        return self._html


def tokens_html(view: View, lines: Sequence[pd.DataFrame], scales: dict[int, Scale]) -> str:
    """Below `view`, a paragraph for each run of one block's tokens. Some may be `chosen`."""
    return render("tokens.html", view=view, lines=lines, scales=scales)


def render(template: str, **values: Any) -> str:
    return TEMPLATES.get_template(template).render(inert=inert, **values)
