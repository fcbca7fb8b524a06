"""Rows of named cells that remember where they came from."""

import re
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from steerlens.data.texts import check_whole
from steerlens.errors import FileError, InputError, brief, listing

MAX_ROWS = 1_000_000
_MAX_FIELDS, _MAX_DEPTH = 1000, 50
_FIELD = re.compile(r"\{([^{}]+)\}")

Names = tuple[str, ...]
"""The names that one column may go by."""
Header = tuple[Names, ...]
"""The columns that a layout needs."""


class Row(NamedTuple):
    place: str  # "row 7" or "line 7", as the user's spreadsheet or editor counts
    cells: Sequence[Any]


@dataclass(frozen=True)
class UnreadableCell:
    """A cell that is an error only if its column is used."""

    reason: str


@dataclass(frozen=True)
class Table:
    """Columns and non-blank rows. A bare list has one column, without a name."""

    source: str
    columns: Sequence[str]
    rows: Sequence[Row]
    header_in_doubt: bool = False  # The first row has no known name, so it may be data.

    @classmethod
    def of(cls, data: Any) -> "Table":
        """A DataFrame, a `datasets.Dataset`, a dict of columns or a list of dicts."""
        if hasattr(data, "features") and hasattr(data, "to_pandas"):
            data = with_class_names(data.to_pandas(), data.features.to_dict())
        elif isinstance(data, Mapping) and all(isinstance(c, list | tuple) for c in data.values()):
            data = pd.DataFrame({name: pd.Series(c, dtype=object) for name, c in data.items()})
        if isinstance(data, pd.DataFrame):
            rows = zip(data.index, data.itertuples(index=False), strict=True)
            data = tabulate("The table", data.columns, ((f"index {i}", r) for i, r in rows))
        elif isinstance(data, Iterable) and not isinstance(data, str | Mapping):
            data = from_records("The table", [(f"index {i}", item) for i, item in enumerate(data)])
        if not isinstance(data, Table):
            raise InputError(
                f"Give a DataFrame, one split of a Dataset, or a list of dicts, not {brief(data)}. "
                "Open a file with Pairs.read or Labelled.read."
            )
        if not data.rows:
            raise InputError("The table has no rows. Give at least one.")
        check_rows(data.source, len(data.rows))
        return data

    def with_templates(self, *names: object) -> "Table":
        """With a column for each of `names` that is a template, such as "{premise} {question}"."""
        table = self
        for name in names:
            if isinstance(name, str) and _FIELD.search(name) and name not in table.columns:
                rows = [Row(row.place, [*row.cells, self._filled(name, row)]) for row in table.rows]
                table = replace(table, columns=[*table.columns, name], rows=rows)
        return table

    def _filled(self, template: str, row: Row) -> str:
        def cell(field: re.Match[str]) -> str:
            column = self.require((field[1],), "Check the template.")
            return "" if is_blank(row.cells[column]) else self.text(row, column)

        return _FIELD.sub(cell, template).strip()

    def flattened(self) -> "Table":
        """With the fields of the objects in its cells as columns of their own."""

        def fields(row: Row) -> Mapping[str, Any]:
            each = zip(self.columns, row.cells, strict=True)
            return ChainMap(*(c if isinstance(c, dict) else {name: c} for name, c in each))

        if not any(isinstance(cell, dict) for row in self.rows for cell in row.cells):
            return self
        return from_records(self.source, [(row.place, fields(row)) for row in self.rows])

    def find(self, names: Iterable[str], remedy: str) -> int | None:
        """The index of the one column that goes by any of `names`."""
        wanted = set(map(column_key, names))
        found = [i for i, column in enumerate(self.columns) if column_key(column) in wanted]
        if len(rivals := [self.columns[i] for i in found]) > 1:
            remedy = remedy if len(set(map(column_key, rivals))) > 1 else "Rename all but one."
            raise FileError(f"{self.source} has rival columns {listing(rivals)}. {remedy}")
        return found[0] if found else None

    def require(self, names: Names, remedy: str) -> int:
        """Like `find`, but a missing column is an error."""
        if (index := self.find(names, remedy)) is None:
            raise FileError(f"{self.source} has no column {names[0]!r}; {self}. {remedy}")
        return index

    def values(self, column: int) -> list[tuple[Row, int, Any]]:
        return [(row, column, row.cells[column]) for row in self.rows]

    def text(self, row: Row, column: int, value: object = ...) -> str:
        """A cell, or a `value` within it, once it is known to be a text."""
        value = row.cells[column] if value is ... else value
        where = f"{self.source}, {row.place}: {brief(self.columns[column] or 'the value')}"
        if isinstance(value, UnreadableCell):
            raise FileError(f"{where} {value.reason}")
        if is_blank(value):
            raise FileError(f"{where} is empty. Fill it in or delete the entry.")
        if not isinstance(value, str | Real | np.bool_):
            raise FileError(f"{where} is {brief(value)}. Make it one text.")
        check_whole(str(value), where, FileError)
        return str(value)

    def __str__(self) -> str:
        named = [column for column in self.columns if column]
        return f"its columns are {listing(named)}" if named else "its values have no names"


def with_class_names(table: pd.DataFrame, features: Mapping[str, Any]) -> pd.DataFrame:
    """A `datasets` class's number says nothing of its side, and its name may."""
    unlabelled = UnreadableCell("is -1, which marks a text as unlabelled. Leave such rows out.")
    for column, feature in features.items():
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and column in table:
            table[column] = table[column].map(dict(enumerate(feature["names"])) | {-1: unlabelled})
    return table


def tabulate(source: str, columns: Iterable[Any], rows: Iterable[tuple[str, Iterable]]) -> Table:
    """A table of the rows that are not blank."""
    listed = (Row(place, [*map(_without_arrays, cells)]) for place, cells in rows)
    filled = [row for row in listed if not all(map(is_blank, row.cells))]
    return Table(source, [*map(str, columns)], filled)


def _without_arrays(cell: Any, depth: int = 0) -> Any:
    """pandas holds the lists of a `datasets` table as arrays, at every depth."""
    if depth > _MAX_DEPTH:
        raise FileError(f"A value is nested over {_MAX_DEPTH} deep. Give texts or messages.")
    if isinstance(cell, dict):
        return {name: _without_arrays(value, depth + 1) for name, value in cell.items()}
    if isinstance(cell, np.ndarray):
        cell = cell.tolist()
    return [_without_arrays(item, depth + 1) for item in cell] if isinstance(cell, list) else cell


def from_records(source: str, records: Sequence[tuple[str, Any]]) -> Table:
    """A table of dicts, or a bare list of anything else. Each comes with its place."""
    if not any(isinstance(value, Mapping) for _, value in records):
        return tabulate(source, [""], ((place, [value]) for place, value in records))
    columns: dict[str, str] = {}
    keyed = []
    for place, value in (record for record in records if not is_blank(record[1])):
        if not isinstance(value, Mapping):
            raise FileError(
                f"{source}, {place}: {brief(value)} is not an object like the other records. "
                "Give it the same fields, or delete it."
            )
        keys = [column_key(name) for name in value]
        columns.update(zip(keys, value, strict=True))
        if len(set(keys)) < len(keys) or len(columns) > _MAX_FIELDS:
            raise FileError(
                f"{source}, {place}: two keys differ only in case or spacing, or there are over "
                f"{_MAX_FIELDS:,} in all. Give every record the same few keys."
            )
        keyed.append((place, dict(zip(keys, value.values(), strict=True))))
    rows = ((place, map(record.get, columns)) for place, record in keyed)
    return tabulate(source, columns.values(), rows)


def check_rows(source: object, count: int) -> None:
    if count > MAX_ROWS:
        raise FileError(f"{source} is past the limit of {MAX_ROWS:,} rows or lines. Use a part.")


def column_key(name: object) -> str:
    """A column's name without its case and spacing."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def has_header(columns: Iterable[object], *headers: Header) -> bool:
    """Whether `columns` include every column of one of `headers`."""
    keys = set(map(column_key, columns))
    return any(all(keys & set(map(column_key, names)) for names in header) for header in headers)


def is_blank(value: object) -> bool:
    if isinstance(value, str | list | Mapping):
        return not (value.strip() if isinstance(value, str) else value)
    return pd.isna(value) is True


def named(name: object, flag: str, usual: Names = ()) -> Names:
    """The name that the user gave for a column, or else its usual ones."""
    if name is not None and not (isinstance(name, str) and name.strip()):
        raise InputError(f"{option(flag)} must be the name of a column, not {brief(name)}.")
    return usual if name is None else (name,)


def option(name: str) -> str:
    """An option as Python and the command line spell it."""
    flag = "prompt-column" if name == "column" else name.replace("_", "-")
    return f"{name}= (--{flag})"
