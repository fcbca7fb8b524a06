"""What the explorer shows: coloured texts side by side, or an error in their place."""

from collections.abc import Sequence
from typing import NamedTuple

import jinja2

from steerlens.drawing.projections import colour, legend, visible
from steerlens.drawing.style import MUTED, NEGATIVE, POSITIVE

_PAGES = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
_COLUMNS = _PAGES.from_string(
    """\
<div class="tex2jax_ignore mathjax_ignore" style="line-height:1.4" aria-busy="{{ busy }}">
<div style="display:grid;grid-template-columns:repeat({{ columns | length }},minmax(0,1fr));\
gap:1.2em;min-height:7em;margin-top:.6em">
{% for column, rule, pieces in columns -%}
<section>
<header style="display:flex;flex-wrap:wrap;justify-content:space-between;column-gap:1em;\
padding-bottom:.2em;border-bottom:2px solid {{ rule }}"><b>{{ column.title }}</b>
<span title="KL(steered ‖ unsteered), in nats a token" style="opacity:.75">\
{% if column.kl is not none %}KL {{ "%.3f" | format(column.kl) }}{% endif %}</span></header>
<p style="margin:.4em 0;line-height:1.8;white-space:pre-wrap;overflow-wrap:anywhere">
{%- for text, value, colour in pieces -%}
<span title="{{ value }}" style="padding:.15em 0;background:{{ colour }}">{{ text }}</span>
{%- endfor %}</p>
</section>
{% endfor %}</div>
<footer style="font-size:.9em;margin:.3em 0 .6em">
{%- for label, colour in legend -%}
<span style="padding:.1em .6em;background:{{ colour }}">{{ label }}</span>
{%- endfor %} <span style="opacity:.75;margin-left:.6em">{{ note }}</span></footer>
<pre style="margin:0;padding:.5em .7em;background:#80808020;white-space:pre-wrap;\
word-break:normal;overflow-wrap:anywhere;user-select:all;font-family:monospace">{{ code }}</pre>
</div>"""
)
_ERROR = _PAGES.from_string(
    """\
<p class="tex2jax_ignore mathjax_ignore" role="alert" style="margin:.6em 0;padding:.5em .7em;\
line-height:1.4;white-space:pre-wrap;overflow-wrap:anywhere;background:{{ colour }}20;\
border-left:3px solid {{ colour }}">{{ message }}</p>"""
)


class Column(NamedTuple):
    """A text in pieces. A projection or KL is None until it has been measured."""

    title: str
    pieces: Sequence[tuple[str, float | None]]
    kl: float | None


def columns_html(
    columns: Sequence[Column], scale: tuple[float, float] | None, note: str, code: str, busy: bool
) -> str:
    """The negative, unsteered and positive text. `scale` has the colours' centre and reach."""

    def drawn(text: str, projection: float | None) -> tuple[str, str, str]:
        lines = "\n".join(map(visible, text.split("\n")))
        if projection is None or scale is None:
            return lines, "", "none"
        return lines, f"{projection:.3g}", colour(projection, *scale)

    return _COLUMNS.render(
        columns=[
            (column, rule, [drawn(*piece) for piece in column.pieces])
            for column, rule in zip(columns, (NEGATIVE, MUTED, POSITIVE), strict=True)
        ],
        legend=legend(*scale) if scale else [],
        note=note,
        code=code,
        busy=str(busy).lower(),
    )


def error_html(message: str) -> str:
    return _ERROR.render(message=message, colour=NEGATIVE)
