from xml.etree import ElementTree

import pandas as pd
import pytest

from steerlens.drawing import samples_html, table_html
from steerlens.errors import InputError

MARKUP = '</td><script>alert("x")</script> &amp; {{ 1 + 1 }} $x$\nnext'


def cells(html):
    return [[cell.text or "" for cell in row] for row in ElementTree.fromstring(html).iter("tr")]


def test_text_stays_text_everywhere():
    html = table_html(pd.DataFrame({MARKUP: [MARKUP]}), title=MARKUP, note=MARKUP)
    page = ElementTree.fromstring(html)
    assert [e.text for e in page.iter() if e.tag in ("p", "th", "td")] == [MARKUP] * 4
    assert "mathjax_ignore" in page.get("class")


def test_numbers_and_gaps():
    table = pd.DataFrame({"k": [12288, None], "n": [3, 4], "x": [0.123456, -2e-7], "t": ["NA", ""]})
    assert cells(table_html(table))[1:] == [
        ["12288", "3", "0.1235", "NA"],
        ["–", "4", "-2e-07", ""],
    ]


def test_a_named_index_and_every_row_are_shown():
    rows = cells(table_html(pd.DataFrame({"x": range(200)}).rename_axis("layer")))
    assert (rows[0], rows[-1], len(rows)) == (["layer", "x"], ["199", "199"], 201)


def test_samples_run_from_negative_to_positive():
    samples = pd.DataFrame([{"positive": MARKUP, "negative": "n", "unsteered": "u", "prompt": "p"}])
    assert cells(samples_html(samples)) == [
        ["prompt", "negative", "unsteered", "positive"],
        ["p", "n", "u", MARKUP],
    ]
    with pytest.raises(InputError, match="unsteered"):
        samples_html(samples.drop(columns="unsteered"))
