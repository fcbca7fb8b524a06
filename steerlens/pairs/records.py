"""JSON and JSON Lines: records, bare lists, or an object of columns."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from steerlens.errors import FileError
from steerlens.pairs.table import (
    Header,
    Row,
    Table,
    brief,
    check_rows,
    column_key,
    has_header,
    is_blank,
)

_BETWEEN_VALUES = re.compile(r"[\s,]*")
_MAX_FIELDS = 1000

Record = tuple[str, Any]


def parse_json(file: Path, text: str, headers: Sequence[Header]) -> Table:
    """Read one JSON document, or one value after another."""
    values = list(_values(file, text, 0, len(text)))
    if len(values) == 1 and isinstance(values[0][1], list):
        check_rows(file, len(values[0][1]))
        inside = _values(file, text, text.index("[") + 1, text.rindex("]"))
        records = [(f"item {n} (line {line})", v) for n, (line, v) in enumerate(inside, 1)]
        return _tabulate(file, records)
    if len(values) == 1 and isinstance(values[0][1], dict):
        table = _unwrap(file, values[0][1], headers)
        if table is not None:
            return table
    return _tabulate(file, [(f"line {line}", value) for line, value in values])


def _values(file: Path, text: str, start: int, stop: int) -> Iterator[tuple[int, Any]]:
    """Each value from `start` to `stop`, with the line on which it begins."""
    # Numbers stay as written, so that 1.50 is still the text "1.50".
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, object_pairs_hook=_object)
    line, counted = 1, 0
    while (gap := _BETWEEN_VALUES.match(text, start)) and gap.end() < stop:
        line += text.count("\n", counted, gap.end())
        counted = gap.end()
        try:
            value, start = decoder.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            raise FileError(
                f"{file}, line {error.lineno}, column {error.colno}: not valid JSON "
                f"({error.msg}). Correct it there, or save the file again if it was cut short."
            ) from error
        except (ValueError, RecursionError) as error:
            raise FileError(f"{file}, from line {line}: {error}. Correct that value.") from error
        yield line, value


def _object(items: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in items:
        if key in fields:
            raise ValueError(f"an object has the key {brief(key)} twice")
        fields[key] = value
    return fields


def _unwrap(file: Path, document: dict[str, Any], headers: Sequence[Header]) -> Table | None:
    """Read {"positive": [...], ...} or {"data": [...]}. None means it is a single record."""
    columns = {
        name: list(value.values()) if isinstance(value, dict) else value
        for name, value in document.items()
        # pandas writes a column as an object keyed by the row's number.
        if isinstance(value, list) or (isinstance(value, dict) and all(map(str.isdigit, value)))
    }
    check_rows(file, max(map(len, columns.values()), default=0))
    nested = any(isinstance(item, dict) for column in columns.values() for item in column)
    if not nested and any(has_header(columns, header) for header in headers):
        rows = (
            Row(f"item {n}", cells) for n, cells in enumerate(zip_longest(*columns.values()), 1)
        )
        return Table(file, list(columns), [r for r in rows if not all(map(is_blank, r.cells))])
    if len(columns) == 1 and (nested or not any(has_header(document, h) for h in headers)):
        (items,) = columns.values()
        return _tabulate(file, [(f"item {n}", item) for n, item in enumerate(items, 1)])
    return None


def _tabulate(file: Path, records: Sequence[Record]) -> Table:
    records = [(place, value) for place, value in records if not _is_empty(value)]
    if not any(isinstance(value, dict) for _, value in records):
        return Table(file, [""], [Row(place, [value]) for place, value in records])
    columns: dict[str, str] = {}
    keyed = []
    for place, value in records:
        if not isinstance(value, dict):
            raise FileError(
                f"{file}, {place}: {brief(value)} is not an object like the other records. "
                "Give it the same fields, or delete it."
            )
        keys = [column_key(name) for name in value]
        if len(set(keys)) < len(keys):
            raise FileError(
                f"{file}, {place}: two keys differ only in case or spacing. Rename one."
            )
        columns.update(zip(keys, value, strict=True))
        keyed.append((place, dict(zip(keys, value.values(), strict=True))))
        if len(columns) > _MAX_FIELDS:
            raise FileError(
                f"{file} has more than {_MAX_FIELDS:,} different keys. Save it as a list of "
                'records, such as {"positive": ..., "negative": ...}.'
            )
    rows = [Row(place, [fields.get(key) for key in columns]) for place, fields in keyed]
    return Table(file, list(columns.values()), rows)


def _is_empty(value: Any) -> bool:
    return all(map(is_blank, value.values())) if isinstance(value, dict) else is_blank(value)
