"""Projections token by token: as coloured text for a notebook, and as a figure."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import jinja2
import numpy as np
import pandas as pd

from steerlens.drawing import style
from steerlens.drawing.canvas import NEW, Canvas

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_TOKENS, MAX_TEXTS = 5000, 6
"""How many a notebook's view colours, and how many a figure draws unless others are chosen."""
_MAX_DRAWN = 80  # tokens of a text
_STRONGEST = 0.62  # opacity, at which a theme's own text colour still reads well

# Translucent backgrounds under inherited text suit light and dark themes alike.
_TOKENS = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(
    """\
<div class="tex2jax_ignore mathjax_ignore">
{% for block in blocks -%}
<p style="margin:.8em 0 .3em;font-size:.9em"><b>{{ block.title }}</b>
{% for label, colour in block.legend -%}
<span style="padding:.1em .6em;background:{{ colour }}">{{ label }}</span>
{%- endfor %}</p>
{% for label, line in block.lines -%}
<p style="margin:.25em 0;line-height:1.8;white-space:pre-wrap;font-family:monospace">
{%- if label %}<b style="display:inline-block;min-width:5em">{{ label }}</b>{% endif -%}
{%- for token, value, colour, chosen in line -%}
<span title="{{ value }}" style="padding:.15em 0;margin-right:1px;background:{{ colour }}\
{% if chosen %};font-weight:700;outline:1px solid{% endif %}">{{ token }}</span>
{%- endfor %}</p>
{% endfor %}{% endfor -%}
<p style="opacity:.75;font-size:.9em;margin:.5em 0 0">{{ note }}</p>
</div>"""
)
_COLOURS = "Colour is the projection, centred on its median. Point at a token for its value."


def tokens_html(table: pd.DataFrame, scales: pd.DataFrame, total: int) -> str:
    """A paragraph for each block and `line`, which are the first of `total` tokens.

    `scales` has each block's `centre` and `reach`.
    """
    lines = [line.assign(chosen=False) for _, line in table.groupby(["layer", "line"])]
    shown = len(table) // len(scales)
    cut = f" Only the first {shown:,} tokens are shown." if shown < total else ""
    return _coloured(lines, scales, _COLOURS + cut)


def contexts_html(lines: Sequence[pd.DataFrame], scales: pd.DataFrame) -> str:
    """A paragraph for each run of tokens, led by the projection of the one that is `chosen`."""
    return _coloured(lines, scales, _COLOURS)


def projection_figure(
    table: pd.DataFrame, scales: pd.DataFrame, total: int, canvas: Canvas = NEW
) -> "Figure":
    """A panel for each `line` of `total`: tokens across, and blocks down, each on its own scale."""
    style.check_table(table, ["line", "layer", "position", "token", "projection"])
    shown = table[table["position"] < _MAX_DRAWN]
    lines, longest = [rows for _, rows in shown.groupby("line")], shown["position"].max() + 1
    size = max(5.0, 2.2 + 0.22 * longest), 1.4 + len(lines) * (0.9 + 0.25 * len(scales))
    figure, axes = canvas.open(len(lines), size=size)
    for ax, rows in zip(axes, lines, strict=True):
        values = rows.pivot(index="layer", columns="position", values="projection")
        scaled = values.sub(scales["centre"], axis="index").div(scales["reach"], axis="index")
        image = ax.imshow(scaled, style.DIVERGING, vmin=-1, vmax=1, aspect="auto")
        tokens = rows.drop_duplicates("position")["token"]
        labels = [style.plain(token.strip() or token) for token in tokens]
        ax.set_xticks(range(len(tokens)), labels, rotation=90)
        ax.set_yticks(range(len(scaled)), scaled.index)
        ax.set(ylabel="block", xlim=(-0.5, longest - 0.5))
        ax.spines[:].set_visible(False)
        ax.grid(False)
    drawn = canvas.given[: len(lines)] or axes
    bar = figure.colorbar(image, ax=drawn, label="projection", ticks=[-1, 0, 1])
    bar.set_ticklabels(["low", "median", "high"])
    notes = ["Each block has its own scale, centred on its median."]
    if len(drawn) < total:
        notes.append(f"{len(drawn)} of {total:,} texts.")
    if len(shown) < len(table):
        notes.append(f"The first {_MAX_DRAWN} tokens are drawn.")
    canvas.note(figure, " ".join(notes))
    return figure


def _coloured(lines: Sequence[pd.DataFrame], scales: pd.DataFrame, note: str) -> str:
    blocks = []
    for layer, (centre, reach) in scales[["centre", "reach"]].iterrows():
        marks = legend(centre, reach)
        in_block = [_line(line, centre, reach) for line in lines if line["layer"].iat[0] == layer]
        blocks.append({"title": f"Block {layer}", "legend": marks, "lines": in_block})
    return _TOKENS.render(blocks=blocks, note=note)


def _line(rows: pd.DataFrame, centre: float, reach: float) -> tuple[str, list[tuple]]:
    """Its label, and each token with its value, its colour and whether it is the chosen one."""
    label = "".join(f"{value:+.3g}" for value in rows.loc[rows["chosen"], "projection"])
    tokens = rows[["token", "projection", "chosen"]].itertuples(index=False)
    return label, [
        (visible(token), f"{value:.3g}", colour(value, centre, reach), chosen)
        for token, value, chosen in tokens
    ]


def legend(centre: float, reach: float) -> list[tuple[str, str]]:
    """Five projections across the scale, each with its colour."""
    marks = centre + reach * np.linspace(-1, 1, 5)
    return [(f"{mark:.3g}", colour(mark, centre, reach)) for mark in marks]


def colour(projection: float, centre: float, reach: float) -> str:
    scaled = (projection - centre) / reach
    opacity = round(255 * _STRONGEST * min(abs(scaled), 1))
    return f"{style.POSITIVE if scaled > 0 else style.NEGATIVE}{opacity:02x}"


def visible(token: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in token)
