"""The manual's code runs and prints what is shown, and its links lead somewhere.

tests/manual.py has the conventions that a page follows.
"""

import ast
import inspect
import json
import re
from functools import cache, reduce
from importlib import import_module
from urllib.parse import urlsplit

import numpy as np
import pandas as pd
import pytest

import steerlens as sl
from steerlens.cli.arguments import parser
from steerlens.stats.intervals import Resampler
from tests import manual

NOTEBOOKS = sorted((manual.ROOT / "examples").glob("*.ipynb"))
MOST_WORDS = 19_000


def each(paths):
    return pytest.mark.parametrize(
        "page", paths, ids=lambda path: str(path.relative_to(manual.ROOT))
    )


def markdown(path):
    text = path.read_text("utf-8")
    if path.suffix != ".ipynb":
        return text
    cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "markdown"]
    return "\n\n".join("".join(cell["source"]) for cell in cells)


def runs_code(page):
    return any(example.runs for example in manual.examples(markdown(page)))


@pytest.fixture(scope="module")
def load_once():
    return cache(sl.load_model)


@pytest.fixture
def shared_models(load_once, monkeypatch):
    """Pages get the models that earlier pages loaded, without their hooks."""

    def load_model(*args, **options):
        model = load_once(*args, **options)
        model.reset_hooks()
        return model

    monkeypatch.setattr(sl, "load_model", load_model)


@pytest.mark.weights
@pytest.mark.examples
@pytest.mark.usefixtures("shared_models")
@each([page for page in manual.PAGES if runs_code(page)])
def test_the_code_prints_what_is_shown(page, tmp_path):
    for example, printed in manual.run(page, tmp_path):
        if example.shown is not None:
            problem = f"Line {example.line} prints:\n{printed}\nThe page shows:\n{example.shown}"
            assert manual.agree(printed, example.shown), problem


def check_calls(code):
    """Raise unless each `sl.…(…)` exists, and takes the arguments that it is given."""
    for call in ast.walk(ast.parse(code)):
        if isinstance(call, ast.Call) and re.fullmatch(r"sl(\.\w+)+", ast.unparse(call.func)):
            function = reduce(getattr, ast.unparse(call.func).split(".")[1:], sl)
            keywords = {keyword.arg: None for keyword in call.keywords if keyword.arg}
            inspect.signature(function).bind(*call.args, **keywords)


@each(manual.PAGES)
def test_code_that_is_not_run_calls_what_exists(page):
    for example in manual.examples(markdown(page)):
        if not example.runs:
            check_calls(example.code)


def resolves(link, page):
    path, anchor = urlsplit(link).path, urlsplit(link).fragment
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in manual.anchors(markdown(target)))


def broken_links(page):
    relative = [link for link in manual.links(markdown(page)) if not urlsplit(link).scheme]
    return [link for link in relative if not resolves(link, page)]


@each([*manual.PAGES, manual.ROOT / "CHANGELOG.md", *NOTEBOOKS])
def test_links_resolve(page):
    assert broken_links(page) == []


def test_the_tour_of_the_code_names_files_that_exist():
    page = markdown(manual.ROOT / "docs/development.md")
    paths, roots = re.findall(r"`(\w+/[\w/.]*)`", page), (manual.ROOT, manual.ROOT / "steerlens")
    assert "stats/intervals.py" in paths
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []


def test_the_readme_lists_every_page():
    listed = {manual.ROOT / urlsplit(link).path for link in manual.links(markdown(manual.PAGES[0]))}
    assert set(manual.PAGES[1:]) - listed == set()


def test_the_reference_lists_every_public_name_and_command():
    reference = markdown(manual.ROOT / "docs/reference/api.md")
    commands = re.findall(r"^ {4}(\w+)", parser().format_help(), re.MULTILINE)
    assert "sweep" in sl.__all__ and "sweep" in commands
    names = [*sl.__all__, *(f"steerlens {command}" for command in commands)]
    assert [name for name in names if not re.search(rf"`{name}\b", reference)] == []


def test_the_manual_stays_short():
    assert sum(len(markdown(page).split()) for page in manual.PAGES) < MOST_WORDS


@pytest.fixture
def panel(monkeypatch):
    monkeypatch.syspath_prepend(manual.ROOT / "benchmarks")
    return import_module("panel")


def test_pooling_from_intervals_agrees_with_pooling_the_data(panel):
    """The prompts of different cells are made exactly uncorrelated, as pooling takes them to be."""
    noise = np.random.default_rng(0).normal(size=(96, 6))
    shared, own = np.linalg.qr(noise - noise.mean(0)).Q.T.reshape(2, 3, 96)
    references = np.array([[0.5], [0.15], [0.3]]) + 3 * shared
    effects = np.array([[0.4], [0.2], [0.1]]) + 2 * shared + 4 * own
    prompts = Resampler.independent(96)
    cells = [
        panel.compared(effect, reference)
        | prompts.interval(prompts.means(reference)).columns("reference")
        for effect, reference in zip(effects, references, strict=True)
    ]
    expected = prompts.ratio_interval(*(prompts.means(x.sum(0)) for x in (effects, references)))
    assert panel.pooled(pd.DataFrame(cells)) == pytest.approx(expected, abs=0.005)


def test_the_pooled_shares_follow_from_the_panels_table(panel):
    page = markdown(manual.ROOT / "docs/findings.md").replace("−", "-")
    table = page.partition("## Methods at equal KL")[2].partition("- **Pooling")[0]
    found = re.findall(r"(-?[\d.]+)(?: %)? \[(-?[\d.]+), (-?[\d.]+)\]", table)
    cells, shown = np.array(found[:-3], float).reshape(9, 4, 3), np.array(found[-3:], float)
    columns = [name + end for name in ("reference", "share") for end in ("", "_low", "_high")]
    for method, percentages in enumerate(shown, 1):
        rows = pd.DataFrame(np.hstack([cells[:, 0], cells[:, method] / 100]), columns=columns)
        assert panel.pooled(rows) == pytest.approx(percentages / 100, abs=0.005)


@pytest.mark.parametrize(
    ("printed", "same"),
    [
        ("dense  0.80  -0.00 12", True),
        ("dense 0.81 0.0\n12", True),
        ("dense 0.8 0.01 12", True),
        ("dense 0.82 0.00 12", False),
        ("dense -0.80 0.00 12", False),
        ("dense 0.80 0.00 13", False),
        ("sparse 0.80 0.00 12", False),
        ("dense NaN 0.00 12", False),
        ("dense 0.80 0.00", False),
    ],
)
def test_only_spacing_and_rounding_may_differ(printed, same):
    assert manual.agree(printed, "dense 0.80 0.00 12") == same


def test_faults_in_a_page_are_found_and_stale_output_is_refreshed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `title`?\n\n[a](#a-title) [b](#gone) ![c](gone.png)\n\n"
        "| x |\n|---|\n| [d](gone.md) |\n\n"
        "```python\nx = 2\n```\n\n<!-- not run: it fails -->\n```python\n1 / 0\n```\n\n"
        "```python\nprint(x)\n```\n\n```text\nold\noutput\n```\n"
    )
    assert broken_links(page) == ["#gone", "gone.png", "gone.md"]
    manual.refresh(page)
    assert [example.shown for example in manual.examples(markdown(page))] == [None, None, "2\n"]
    with pytest.raises(TypeError, match="layer"):
        check_calls("sl.extract(model, pairs, layer=3)")
    with pytest.raises(AttributeError, match="open"):
        check_calls("sl.Pairs.open('pairs.csv')")
