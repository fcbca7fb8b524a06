"""Tables for notebooks. Every value is escaped, so text from users and models stays text."""

from numbers import Integral, Real

import jinja2
import pandas as pd

from steerlens.drawing.style import MUTED, NEGATIVE, POSITIVE, check_table

# Inline styles and inherited text colour suit light and dark themes, and leak into neither.
# The two classes stop a notebook's MathJax from typesetting what lies between dollar signs.
_TABLE = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(
    """\
<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto">
{% if title %}<p style="font-weight:600;margin:0 0 .4em">{{ title }}</p>{% endif %}
<table style="border-collapse:collapse;table-layout:auto;margin:0;\
font-variant-numeric:tabular-nums">
<thead><tr>{% for column in columns -%}
<th style="padding:.3em .7em;text-align:{{ column.align }};\
border-bottom:2px solid {{ column.colour }}">{{ column.name }}</th>
{%- endfor %}</tr></thead>
<tbody>{% for row in rows %}
<tr>{% for cell in row -%}
<td style="padding:.3em .7em;text-align:{{ columns[loop.index0].align }};vertical-align:top;\
white-space:pre-wrap;overflow-wrap:break-word;max-width:40em">{{ cell }}</td>
{%- endfor %}</tr>{% endfor %}
</tbody></table>
{% if note %}<p style="opacity:.75;font-size:.9em;margin:.4em 0 0">{{ note }}</p>{% endif %}
</div>"""
)
_SAMPLE_COLUMNS = ["prompt", "negative", "unsteered", "positive"]


def table_html(table: pd.DataFrame, title: str | None = None, note: str | None = None) -> str:
    """Every row of `table`, between an optional title and note. Only a named index is shown."""
    if any(name is not None for name in table.index.names):
        table = table.reset_index(allow_duplicates=True)
    return _render(table, title, note, {})


def samples_html(samples: pd.DataFrame, title: str | None = None, note: str | None = None) -> str:
    """Each prompt beside its negative, unsteered and positive continuations."""
    check_table(samples, _SAMPLE_COLUMNS)
    colours = {"negative": NEGATIVE, "positive": POSITIVE}
    return _render(samples[_SAMPLE_COLUMNS], title, note, colours)


def _render(
    table: pd.DataFrame, title: str | None, note: str | None, colours: dict[str, str]
) -> str:
    columns = [
        {
            "name": _cell(name),
            "align": "right" if pd.api.types.is_numeric_dtype(dtype) else "left",
            "colour": colours.get(name, MUTED),
        }
        for name, dtype in table.dtypes.items()
    ]
    rows = [[_cell(value) for value in row] for row in table.itertuples(index=False, name=None)]
    return _TABLE.render(columns=columns, rows=rows, title=title, note=note)


def _cell(value: object) -> str:
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return "–"
    if isinstance(value, Real) and not isinstance(value, Integral):
        # A column of counts turns to floats once it has a gap; 12345 must not become 1.234e+04.
        number = float(value)
        return f"{number:.0f}" if 1000 <= abs(number) < 1e12 else f"{number:.4g}"
    return str(value)
