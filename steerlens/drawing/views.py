"""The one way in which a result shows itself: in a terminal, in a notebook and on a page.

Every value is escaped, so text from users and models stays text.
"""

import math
import textwrap
import tomllib
from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from numbers import Integral, Real
from typing import Any, NamedTuple

import jinja2
import numpy as np
import pandas as pd

from steerlens.drawing.canvas import NEGATIVE, POSITIVE
from steerlens.errors import inert

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__), autoescape=True, undefined=jinja2.StrictUndefined
)
_COLUMNS = tomllib.loads((files(__package__) / "columns.toml").read_text("utf-8"))
_HEADINGS = {"layer": "block", "nll_cost": "NLL cost", "kl": "KL", "r2": "R²", "auroc": "AUROC"}
_WIDTH = 100
_STRONGEST = 0.62  # opacity, at which a theme's own text colour still reads well


@dataclass(frozen=True)
class View:
    """A plain sentence of the finding, then a few columns of `table`, each explained.

    Attributes:
        kind: The section of columns.toml that chooses and explains them. Without, all are shown.
        more: Views that follow, such as samples.
        prose: Whether the cells are long texts, which a terminal lists row by row.
    """

    finding: str
    table: pd.DataFrame | None = None
    kind: str = ""
    note: str = ""
    cautions: Sequence[str] = ()
    more: Sequence["View"] = ()
    prose: bool = False
    most: int = 40
    """How many rows are shown."""

    def __str__(self) -> str:
        said = [self.finding, *(f"Caution: {caution}" for caution in self.cautions)]
        blocks, cells = [_wrapped(said)], self.cells.map(inert).rename(columns=inert)
        if self.prose:
            rows = (row[row != _cell(None)].items() for _, row in cells.iterrows())
            blocks += [_wrapped(f"{name}: {cell}" for name, cell in row) for row in rows]
        elif not cells.empty:
            blocks.append(cells.to_string(index=False))
        blocks.append(_wrapped([*map(": ".join, self.meanings.items()), self.small_print]))
        return "\n\n".join(filter(None, [*blocks, *map(str, self.more)]))

    def html(self) -> str:
        return TEMPLATES.get_template("view.html").render(view=self)

    @property
    def cells(self) -> pd.DataFrame:
        """The rows that are shown, as text, with each estimate and its interval in one column."""
        rows = self._rows.head(self.most)
        bounds = {f"{name}_{end}" for name in rows for end in ("low", "high")}
        columns = {}
        for name in (name for name in _COLUMNS.get(self.kind, rows) if name in rows):
            if {f"{name}_low", f"{name}_high"} <= set(rows):
                ends = (rows[name + end] for end in ("", "_low", "_high"))
                columns[self._heading(name)] = list(map(_with_interval, *ends))
            elif name not in bounds:
                columns[self._heading(name)] = list(map(_cell, rows[name]))
        return pd.DataFrame(columns)

    @property
    def meanings(self) -> dict[str, str]:
        explained = _COLUMNS.get(self.kind, {}).items()
        return {self._heading(n): said for n, said in explained if said and n in self._rows}

    @property
    def small_print(self) -> str:
        cut = f"The first {self.most} of {len(self._rows):,} rows are shown. "
        return (cut if len(self._rows) > self.most else "") + self.note

    @property
    def _rows(self) -> pd.DataFrame:
        table = pd.DataFrame() if self.table is None else self.table
        named = table if table.index.name is None else table.reset_index()
        return named.dropna(axis="columns", how="all")

    def _heading(self, name: object) -> str:
        return _HEADINGS.get(str(name), str(name).replace("_", " ")) if self.kind else str(name)


class Shown:
    """A result, which says the same wherever it is shown."""

    def view(self) -> View:
        """What `print` and a notebook show."""
        raise NotImplementedError

    @property
    def note(self) -> str:
        """The finding in words, and any reason for caution."""
        view = self.view()
        return " ".join([view.finding, *view.cautions])

    def __repr__(self) -> str:
        return str(self.view())

    def _repr_html_(self) -> str:
        return self.view().html()


def page_html(title: str, sections: Mapping[str, Sequence[Any]]) -> str:
    """One page, which runs no script and loads nothing, of views, results and figures."""

    def html(part: Any) -> str:
        if hasattr(part, "_repr_png_"):
            png = b64encode(part._repr_png_()).decode()
            return f'<img alt="A figure of the numbers above" src="data:image/png;base64,{png}">'
        return part.html() if isinstance(part, View) else part._repr_html_()

    parts = {heading: list(map(html, parts)) for heading, parts in sections.items()}
    return TEMPLATES.get_template("page.html").render(title=title, sections=parts)


def _wrapped(paragraphs: Any) -> str:
    texts = filter(None, map(inert, paragraphs))
    return "\n".join(textwrap.fill(text, _WIDTH, subsequent_indent="  ") for text in texts)


def _with_interval(estimate: float, low: float, high: float) -> str:
    """To as many places as show the interval's width."""
    if pd.isna(estimate) or not high > low:
        return _cell(estimate)
    style = f"z.{np.clip(1 - math.floor(math.log10(min(high - low, 1e9))), 0, 6)}f"
    return f"{estimate:{style}} [{low:{style}}, {high:{style}}]"


def _cell(value: Any) -> str:
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return "–"
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, Real) and not isinstance(value, Integral):
        # A column of counts turns to floats once it has a gap; 12345 must not become 1.23e+04.
        return f"{value:.0f}" if 1000 <= abs(float(value)) < 1e12 else f"{value:z.3g}"
    return "\n".join(map(inert, str(value).split("\n")))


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
