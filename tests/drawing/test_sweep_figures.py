from io import BytesIO

import matplotlib.text
import numpy as np
import pandas as pd
import pytest

from steerlens.drawing import Canvas, sweeps
from steerlens.errors import InputError

VIEWS = ["strength", "grid", "k", "cost", "bars", "block"]


def row(vector="dense", layer=9, kind="dense", k=768, strength=0.25, effect=0.5, cost=0.2):
    return {
        "vector": vector,
        "layer": layer,
        "kind": kind,
        "k": k,
        "strength": strength,
        "effect": effect,
        "effect_low": effect - 0.125,
        "effect_high": effect + 0.25,
        "nll_cost": cost,
        "nll_cost_low": cost - 0.125,
        "nll_cost_high": cost + 0.125,
        "repetitive": False,
        "scorer": "vader",
    }


PREFIX = row("my prefix", None, "prefix", None, None, effect=0.375)
STRENGTHS = [row(strength=0.5, effect=1.0, cost=0.4), row(strength=0.25, effect=0.5)]
KS = [row(f"top {k}", kind="top_k", k=k, effect=k / 64) for k in (16, 1, 4)]
GRID = [row(f"b{n}", n, strength=s, effect=n * s) for n in (11, 1, 5) for s in (0.5, 0.25)]


def sweep_figure(summary, view):
    return sweeps.sweep_figure(summary, view, "effect (vader)", Canvas())


def draw(rows, view="auto"):
    return sweep_figure(pd.DataFrame(rows), view)


def texts(figure):
    return [text.get_text() for text in figure.findobj(matplotlib.text.Text)]


def marked_lines(ax):
    return [line.get_xydata().tolist() for line in ax.lines if line.get_marker() != "None"]


@pytest.mark.parametrize(
    ("rows", "labels"),
    [
        (STRENGTHS, ("strength", "effect (vader)")),
        (GRID, ("strength", "block")),
        (KS, ("non-zero coordinates, k", "effect (vader)")),
        ([row()], ("effect (vader)", "")),
        ([], ("effect (vader)", "")),
    ],
)
def test_auto_picks_the_view_that_fits(rows, labels):
    ax = draw([*rows, PREFIX]).axes[0]
    assert (ax.get_xlabel(), ax.get_ylabel()) == labels


def test_strength_view_draws_effects_bands_and_controls():
    ax = draw([*STRENGTHS, PREFIX], "strength").axes[0]
    assert marked_lines(ax) == [[[0.25, 0.5], [0.5, 1.0]]]
    band = set(map(tuple, ax.collections[0].get_paths()[0].vertices))
    assert band == {(0.25, 0.375), (0.25, 0.75), (0.5, 0.875), (0.5, 1.25)}
    assert [line.get_ydata()[0] for line in ax.lines if line.get_linestyle() == "--"] == [0.375]


def test_grid_cells_sit_under_their_labels_despite_rounding():
    rows = [cell | {"strength": cell["strength"] + 1e-8 * cell["layer"]} for cell in GRID[:-1]]
    ax = draw(rows, "grid").axes[0]
    assert [label.get_text() for label in ax.get_yticklabels()] == ["1", "5", "11"]
    assert [label.get_text() for label in ax.get_xticklabels()] == ["0.25", "0.5"]
    assert ax.images[0].get_array().tolist() == [[0.25, 0.5], [None, 2.5], [2.75, 5.5]]
    assert {text.get_position(): text.get_text() for text in ax.texts}[0, 2] == "2.75\n(0.20)"


def test_k_view_joins_only_comparable_vectors():
    repeats = [row(f"r{n}", 11, "random_k", 4, effect=n) for n in (1, 2)]
    first, second = draw(KS + repeats, "k").axes
    assert marked_lines(first) == [[[1, 1 / 64], [4, 1 / 16], [16, 1 / 4]]]
    assert second.get_title("left") == "block 11, strength 0.25"
    assert marked_lines(second) == [[[4, 1], [4, 2]]]
    assert second.lines[0].get_linestyle() == "None"


def test_cost_view():
    assert marked_lines(draw(STRENGTHS, "cost").axes[0]) == [[[0.2, 0.5], [0.4, 1.0]]]
    costs = draw([row(cost=0.25)], "cost").axes[0].collections[1].get_segments()[0]
    assert costs.tolist() == [[0.125, 0.5], [0.375, 0.5]]


def test_block_view_has_a_line_for_each_strength():
    assert marked_lines(draw(GRID, "block").axes[0]) == [
        [[n, n * s] for n in (1, 5, 11)] for s in (0.5, 0.25)
    ]


def test_dose_view_runs_through_the_origin():
    shifts = pd.DataFrame([row(effect=-0.25) | {"sign": -1}, row() | {"sign": 1}])
    figure = sweep_figure(shifts.rename(columns=lambda own: own.replace("effect", "shift")), "dose")
    assert marked_lines(figure.axes[0]) == [[[-0.25, -0.25], [0, 0], [0.25, 0.5]]]


@pytest.mark.parametrize("view", VIEWS)
def test_repetitive_rows_are_marked_and_labels_are_short(view):
    found = " ".join(texts(draw([row(strength=0.065436) | {"repetitive": True}], view)))
    assert ("× marks repetitive" in found.replace("\n", " "), "0.065436" in found) == (True, False)


def test_a_pdf_embeds_real_fonts():
    draw(STRENGTHS).savefig(pdf := BytesIO(), format="pdf")
    assert (b"/Type3" in pdf.getvalue(), b"/FontFile2" in pdf.getvalue()) == (False, True)


def test_bars_pair_each_name_with_its_interval():
    ax = draw([row(), PREFIX], "bars").axes[0]
    assert [label.get_text() for label in ax.get_yticklabels()] == ["dense @ 0.25", "my prefix"]
    assert [segment.tolist() for segment in ax.collections[0].get_segments()] == [
        [[0.375, 0], [0.75, 0]],
        [[0.25, 1], [0.625, 1]],
    ]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("view", VIEWS)
def test_every_view_renders_awkward_rows_and_accounts_for_controls(view):
    no_interval = {"effect_low": np.nan, "effect_high": np.nan}
    name = r"_$\nocommand$" + "\x1b"
    summary = pd.DataFrame([row(name) | no_interval, PREFIX]).assign(scorer=name).convert_dtypes()
    summary.index = [0, 0]
    before, settings = summary.copy(), dict(dict.items(matplotlib.rcParams))
    figure = sweeps.sweep_figure(summary, view, name, Canvas())
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert any("my prefix" in text for text in texts(figure))
    assert any(r"_\$\nocommand\$\x1b" in text.replace("\n", "") for text in texts(figure))
    assert summary.equals(before)
    assert dict.items(matplotlib.rcParams) == settings.items()


@pytest.mark.parametrize(
    ("rows", "view", "message"),
    [
        ([row(), row("other")], "grid", "Several vectors"),
        ([PREFIX], "k", "no row has"),
        ([PREFIX], "strength", "no row has"),
        ([row()], "pie", "view must be"),
        (pd.DataFrame([row()])[:0], "auto", "no rows"),
    ],
)
def test_views_that_cannot_be_drawn(rows, view, message):
    with pytest.raises(InputError, match=message):
        draw(rows, view)
