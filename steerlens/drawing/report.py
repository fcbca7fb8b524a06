"""One self-contained HTML page. It runs no script and loads nothing."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from typing import TYPE_CHECKING, Self

import jinja2

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PAGE = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(
    """\
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" \
content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{{ title }}</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff;
       max-width: 66em; margin: 2em auto; padding: 0 1em }
h2 { margin: 1.8em 0 .4em }
p { max-width: 48em }
img { display: block; max-width: 100%; margin: 1em 0 }
table { font-size: .9em }
td { border-bottom: 1px solid #e6e6e6 }
section > div, details > div { margin: 1em 0 }
summary { cursor: pointer; color: #0072B2 }
</style>
</head>
<body>
<h1>{{ title }}</h1>
<p>{{ lead }}</p>
{% for section in sections -%}
<section>
<h2>{{ section.heading }}</h2>
{% if section.text %}<p>{{ section.text }}</p>{% endif %}
{% for picture in section.pictures -%}
<img alt="{{ picture.description }}" src="data:image/png;base64,{{ encoded(picture.png) }}">
{% endfor -%}
{% for table in section.tables %}{{ table | safe }}{% endfor %}
{% if section.details -%}
<details><summary>The numbers</summary>
{% for table in section.details %}{{ table | safe }}{% endfor %}
</details>
{%- endif %}
</section>
{% endfor -%}
</body>
</html>
"""
)


@dataclass(frozen=True)
class Picture:
    """A rendered figure, with a name for its file and a description for screen readers."""

    name: str
    description: str
    png: bytes

    @classmethod
    def of(cls, name: str, description: str, figure: "Figure") -> Self:
        image = BytesIO()
        figure.savefig(image, format="png")
        return cls(name, description, image.getvalue())


@dataclass(frozen=True)
class Section:
    """`tables` and the folded `details` come from `table_html` or `samples_html`, which escape."""

    heading: str
    text: str = ""
    pictures: Sequence[Picture] = ()
    tables: Sequence[str] = ()
    details: Sequence[str] = ()


def report_html(title: str, lead: str, sections: Sequence[Section]) -> str:
    """The whole page, with its pictures inside it."""
    return _PAGE.render(
        title=title, lead=lead, sections=sections, encoded=lambda png: b64encode(png).decode()
    )
