"""Reads the manual's pages, and runs their code as a reader would in the root of a clone.

- A page's `python` blocks run in order, and share their names. No page depends on another.
- A `text` block right after one is what it prints.
- `<!-- not run: the reason -->` right before one leaves it out. Its calls are still checked.

`python -m tests.manual docs/steer.md` writes a page's output and figures anew.
"""

import io
import re
import shutil
import sys
import tempfile
from contextlib import chdir, contextmanager, redirect_stdout
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import pandas as pd
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

_NOT_RUN = re.compile(r"<!-- not run: \S.* -->")
_DECIMAL = re.compile(r"(-?\d+\.\d+)")
# Another CPU rounds otherwise, which shows in a number's last place or its fifth digit.
_RELATIVE = Decimal("1e-4")


@dataclass(frozen=True)
class Example:
    """A block of code that starts on `line`. The page shows its output on `shown_lines`."""

    code: str
    line: int
    runs: bool
    shown: str | None = None
    shown_lines: slice | None = None


def _tokens(markdown):
    return MarkdownIt().enable("table").parse(markdown)


def examples(markdown):
    tokens, found = [None, *_tokens(markdown), None], []
    for before, token, after in zip(tokens, tokens[1:], tokens[2:], strict=False):
        if not _is_fence(token, "python"):
            continue
        runs = before is None or not _NOT_RUN.fullmatch(before.content.strip())
        output = ()
        if _is_fence(after, "text"):
            output = after.content, slice(after.map[0] + 1, after.map[1] - 1)
        found.append(Example(token.content, token.map[0] + 2, runs, *output))
    return found


def _is_fence(token, language):
    return token is not None and token.type == "fence" and token.info == language


def links(markdown):
    """The target of every link and image."""
    parts = [part for token in _tokens(markdown) for part in token.children or ()]
    return [part.attrs[name] for part in parts for name in ("href", "src") if name in part.attrs]


def anchors(markdown):
    """The headings' anchors, as GitHub makes them."""
    tokens = _tokens(markdown)
    titles = [
        tokens[n + 1].content for n, token in enumerate(tokens) if token.type == "heading_open"
    ]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def agree(printed, shown):
    """Whether two outputs are the same, apart from spacing and the rounding of decimals."""
    ours, theirs = _DECIMAL.split(printed), _DECIMAL.split(shown)
    words = [[text.split() for text in parts[::2]] for parts in (ours, theirs)]
    return words[0] == words[1] and all(map(_near, ours[1::2], theirs[1::2]))


def _near(*texts):
    first, second = map(Decimal, texts)
    # Python drops trailing zeros, so the longer number has the precision that was asked for.
    last_place = min(first.as_tuple().exponent, second.as_tuple().exponent)
    return abs(first - second) <= max(Decimal(1).scaleb(last_place), _RELATIVE * abs(second))


def run(page, folder):
    """Run the page's code in `folder`. Return each example that ran, with what it printed."""
    names, printed = {}, []
    with _as_in_a_clone(folder):
        for example in examples(page.read_text("utf-8")):
            if example.runs:
                at_its_line = "\n" * (example.line - 1) + example.code
                with redirect_stdout(io.StringIO()) as output:
                    exec(compile(at_its_line, page, "exec"), names)
                printed.append((example, output.getvalue()))
    return printed


@contextmanager
def _as_in_a_clone(folder):
    shutil.copytree(ROOT / "examples", folder / "examples")
    # Otherwise pandas fits its tables to whatever terminal there is.
    with chdir(folder), pd.option_context("display.width", 100, "display.max_columns", 20):
        yield


def refresh(page):
    """Put what the code prints in the page, and the figures that it saves beside the page."""
    markdown = page.read_text("utf-8")
    lines = markdown.splitlines()
    with tempfile.TemporaryDirectory() as folder:
        for example, printed in reversed(run(page, Path(folder))):
            if example.shown_lines is not None:
                lines[example.shown_lines] = [line.rstrip() for line in printed.splitlines()]
        for figure in Path(folder).glob("*.png"):
            if figure.name in links(markdown):
                shutil.copy(figure, page.parent)
    page.write_text("\n".join(lines) + "\n", "utf-8")


if __name__ == "__main__":
    for path in sys.argv[1:]:
        refresh(Path(path).resolve())
