"""Projections token by token: as coloured text for a notebook, and as a figure."""

from typing import TYPE_CHECKING

import jinja2
import numpy as np
import pandas as pd

from steerlens.drawing import style
from steerlens.drawing.canvas import NEW, Canvas

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_TOKENS, _MAX_DRAWN = 5000, 80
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
{% for line in block.lines -%}
<p style="margin:.25em 0;line-height:1.8;white-space:pre-wrap;font-family:monospace">
{%- for token, value, colour in line -%}
<span title="{{ value }}" style="padding:.15em 0;margin-right:1px;background:{{ colour }}">\
{{ token }}</span>
{%- endfor %}</p>
{% endfor %}{% endfor -%}
<p style="opacity:.75;font-size:.9em;margin:.5em 0 0">{{ note }}</p>
</div>"""
)


def tokens_html(table: pd.DataFrame, scales: pd.DataFrame) -> str:
    """A paragraph for each block and `line`. `scales` has each block's `centre` and `reach`."""
    blocks, share = [], _MAX_TOKENS // len(scales)
    for layer, rows in table.groupby("layer"):
        centre, reach = scales.loc[layer, ["centre", "reach"]]
        marks = centre + reach * np.linspace(-1, 1, 5)
        lines = [
            [
                (_visible(token), f"{value:.3g}", _colour((value - centre) / reach))
                for token, value in zip(line["token"], line["projection"], strict=True)
            ]
            for _, line in rows.head(share).groupby("line")
        ]
        legend = [(f"{mark:.3g}", _colour((mark - centre) / reach)) for mark in marks]
        blocks.append({"title": f"Block {layer}", "legend": legend, "lines": lines})
    cut = f" Only the first {share:,} tokens are shown." if len(table) > share * len(scales) else ""
    note = "Colour is the projection, centred on its median. Point at a token for its value."
    return _TOKENS.render(blocks=blocks, note=note + cut)


def projection_figure(table: pd.DataFrame, scales: pd.DataFrame, canvas: Canvas = NEW) -> "Figure":
    """One text's tokens across, and blocks down, each on its own scale."""
    style.check_table(table, ["layer", "position", "token", "projection"])
    shown = table[table["position"] < _MAX_DRAWN]
    values = shown.pivot(index="layer", columns="position", values="projection")
    scaled = values.sub(scales["centre"], axis="index").div(scales["reach"], axis="index")
    size = (max(5.0, 2.2 + 0.22 * scaled.shape[1]), 2.3 + 0.25 * len(scaled))
    figure, (ax,) = canvas.open(size=size)
    image = ax.imshow(scaled, style.DIVERGING, vmin=-1, vmax=1, aspect="auto")
    tokens = shown.drop_duplicates("position")["token"]
    ax.set_xticks(
        range(len(tokens)), [style.plain(token.strip() or token) for token in tokens], rotation=90
    )
    ax.set_yticks(range(len(scaled)), scaled.index)
    ax.set_ylabel("block")
    ax.grid(False)
    figure.colorbar(image, ax=ax, label="projection", ticks=[-1, 0, 1]).set_ticklabels(
        ["low", "median", "high"]
    )
    cut = f" The first {_MAX_DRAWN} tokens are drawn." if len(shown) < len(table) else ""
    canvas.note(figure, f"Each block has its own scale, centred on its median.{cut}")
    return figure


def _colour(scaled: float) -> str:
    opacity = round(255 * _STRONGEST * min(abs(scaled), 1))
    return f"{style.POSITIVE if scaled > 0 else style.NEGATIVE}{opacity:02x}"


def _visible(token: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in token)
