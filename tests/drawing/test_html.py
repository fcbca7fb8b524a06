"""A result says the same in a terminal and a notebook, and text stays text in both."""

from xml.etree import ElementTree

import pandas as pd
import pytest

from steerlens.drawing import View
from steerlens.drawing.views import page_html
from tests.drawing.test_own_axes import RESULTS

MARKUP = '</td><script>alert("x")</script> &amp; {{ 1 + 1 }} $x$\nnext'


def cells(view):
    page = ElementTree.fromstring(view.html())
    return [[cell.text or "" for cell in row] for row in page.iter("tr")]


def test_text_stays_text_everywhere():
    view = View(MARKUP, pd.DataFrame({MARKUP: [MARKUP]}), note=MARKUP)
    page = ElementTree.fromstring(view.html())
    assert [e.text for e in page.iter() if e.tag in ("p", "th", "td")] == [MARKUP] * 4
    assert "mathjax_ignore" in page.get("class")
    assert "<script" not in page_html(MARKUP, {MARKUP: [view]})
    assert "\x1b" not in str(View("\x1b", pd.DataFrame({"\x1b": ["\x1b"]}), "", "\x1b", ["\x1b"]))


def test_numbers_gaps_and_intervals():
    table = pd.DataFrame({"k": [12288, None], "x": [0.123456, -2e-7], "t": ["NA", ""]})
    table = table.assign(y=[0.5, 0.03141], y_low=[0.25, 0.0302], y_high=[1, 0.0333])
    assert cells(View("", table))[1:] == [
        ["12288", "0.123", "NA", "0.50 [0.25, 1.00]"],
        ["–", "-2e-07", "", "0.0314 [0.0302, 0.0333]"],
    ]


def test_a_long_table_says_that_it_is_cut():
    view = View("", pd.DataFrame({"x": range(200)}).rename_axis("layer"))
    assert cells(view)[0] == ["layer", "x"] and "first 40 of 200 rows" in str(view)


@pytest.mark.filterwarnings("ignore::steerlens.SteerlensWarning")
@pytest.mark.parametrize("name", sorted(RESULTS.keys() - {"vector", "set", "projection"}))
def test_every_result_opens_with_a_sentence_and_says_the_same_everywhere(
    tiny_model, few_pairs, name
):
    result = RESULTS[name](tiny_model(), few_pairs)
    view, printed = result.view(), "".join(repr(result).split())
    assert view.finding.endswith(".") and len(view.cells.columns) <= 7
    assert "layer" not in view.cells
    page = ElementTree.fromstring(result._repr_html_())
    for part in page.iter("p"):
        assert "".join("".join(part.itertext()).split()) in printed
    assert all("".join(cell.split()) in printed for cell in view.cells.to_numpy().flat)
