"""Rows of named cells that remember where in a file they came from."""

import re
import warnings
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from steerlens.errors import FileError, SteerlensWarning

MAX_ROWS = 1_000_000

_INVISIBLE = re.compile(r"[\u00a0\u00ad\u200b\ufeff\x00]| \Z")

Names = tuple[str, ...]
"""The names that one column may go by."""

Header = tuple[Names, ...]
"""The columns that a layout needs."""


class Row(NamedTuple):
    place: str  # "row 7" or "line 7", as the user's spreadsheet or editor counts
    cells: Sequence[Any]


class Cell(NamedTuple):
    place: str
    text: str


@dataclass(frozen=True)
class Table:
    """A file's columns and its non-blank rows. A bare list has one column, without a name."""

    file: Path
    columns: Sequence[str]
    rows: Sequence[Row]
    header_in_doubt: bool = False  # The first row has no known name, so it may be data.

    def find(self, names: Names, remedy: str) -> int | None:
        """The index of the one column that goes by any of `names`."""
        wanted = set(map(column_key, names))
        found = [i for i, column in enumerate(self.columns) if column_key(column) in wanted]
        if len(found) > 1:
            rivals = [self.columns[i] for i in found]
            if len(set(map(column_key, rivals))) == 1:
                remedy = "Rename all but one."
            raise FileError(f"{self.file} has rival columns {listing(rivals)}. {remedy}")
        return found[0] if found else None

    def require(self, names: Names, remedy: str) -> int:
        """Like `find`, but a missing column is an error."""
        index = self.find(names, remedy)
        if index is None:
            raise FileError(f"{self.file} has no column {names[0]!r}; {self.describe()}. {remedy}")
        return index

    def describe(self) -> str:
        """A clause that shows which columns there are."""
        named = [column for column in self.columns if column]
        return f"its columns are {listing(named)}" if named else "its values have no names"

    def cell(self, row: Row, column: int) -> Cell:
        """The text in one column of a row."""
        return self.as_text(row, column, row.cells[column])

    def as_text(self, row: Row, column: int, value: object) -> Cell:
        """`value`, from that row and column, once it is known to be a text."""
        place = f"{self.file.name}, {row.place}"
        if isinstance(value, int | float) and not isinstance(value, bool) and not is_blank(value):
            value = str(value)
        if isinstance(value, str) and value.strip():
            return Cell(place, value)
        name = brief(self.columns[column]) if self.columns[column] else "the value"
        if is_blank(value):
            raise FileError(
                f"{self.file}, {row.place}: {name} is empty. Fill it in or delete the entry."
            )
        raise FileError(f"{self.file}, {row.place}: {name} is {brief(value)}. Make it one text.")


def check_rows(file: Path, count: int) -> None:
    """Raise if a file has more rows or lines than any real use needs."""
    if count > MAX_ROWS:
        raise FileError(f"{file} is past the limit of {MAX_ROWS:,} rows or lines. Save part of it.")


def report_invisible(cells: Iterable[Cell]) -> None:
    """Warn of characters that change a text's tokens but that its author cannot see."""
    found = [(cell, match[0]) for cell in cells if (match := _INVISIBLE.search(cell.text))]
    if found:
        cell, character = found[0]
        what = "ends with a space" if character == " " else f"has an invisible {character!r}"
        others = f" (and {len(found) - 1:,} more like it)" if len(found) > 1 else ""
        warnings.warn(
            f"{cell.place}{others}: {brief(cell.text)} {what}, which changes its tokens. "
            "It is kept; edit the file if that is not meant.",
            SteerlensWarning,
            stacklevel=3,
        )


def column_key(name: str) -> str:
    """A column's name without its case and spacing."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def has_header(columns: Iterable[str], header: Header) -> bool:
    """Whether `columns` include every column of `header`."""
    keys = set(map(column_key, columns))
    return all(not keys.isdisjoint(map(column_key, names)) for names in header)


def is_blank(value: object) -> bool:
    """Whether a cell holds nothing. pandas writes a missing value as NaN."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or value != value or value == []


def brief(value: object, width: int = 60) -> str:
    """A short repr for a message, with control characters escaped."""
    if isinstance(value, str):
        half = width // 2
        return repr(value if len(value) <= width else f"{value[:half]}…{value[-half:]}")
    shown = " ".join(repr(value).split())
    return shown if len(shown) <= width else f"{shown[:width]}…"


def listing(values: Collection[str], limit: int = 10) -> str:
    """The first few of `values`, for a message."""
    shown = ", ".join(brief(value, 40) for value in list(values)[:limit])
    return shown if len(values) <= limit else f"{shown} and {len(values) - limit:,} more"


def option(name: str, flag: str | None = None) -> str:
    """An option as Python and the command line spell it."""
    return f"{name}= (--{flag or name.replace('_', '-')})"
