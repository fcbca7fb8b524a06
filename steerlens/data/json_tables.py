"""JSON and JSON Lines: records, bare lists, or an object of columns."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

from steerlens.data.table import Header, Table, check_rows, from_records, has_header, tabulate
from steerlens.errors import FileError, brief, listing

_BETWEEN_VALUES = re.compile(r"[\s,]*")


def parse_json(source: str, text: str, headers: Sequence[Header], key: str | None) -> Table:
    """Read one JSON document, or one value after another."""
    records = list(_values(source, text, 0, len(text)))
    document = records[0][1] if len(records) == 1 else None
    lists = _lists_in(document)
    if key is None and isinstance(document, list):
        check_rows(source, len(document))
        inside = _values(source, text, text.index("[") + 1, text.rindex("]"))
        records = [(f"item {n} ({line})", item) for n, (line, item) in enumerate(inside, 1)]
    check_rows(source, max(map(len, lists.values()), default=0))
    if key is None:
        objects = [item for items in lists.values() for item in items if isinstance(item, dict)]
        if not objects and has_header(lists, *headers):  # The lists are columns.
            return tabulate(source, lists, _numbered(zip_longest(*lists.values())))
        only_messages = all({"role", "from"} & item.keys() for item in objects)
        if not lists or (only_messages and has_header(records[0][1], *headers)):
            return from_records(source, records)
        key = next(iter(lists)) if len(lists) == 1 else None
    if key not in lists:
        raise FileError(f"{source} has the lists {listing(lists)}. Pick one with key= (--key).")
    return from_records(source, _numbered(lists[key]))


def _lists_in(document: Any) -> dict[str, list[Any]]:
    """An object's lists, by name. pandas writes one as an object keyed by the row's number."""
    lists = {}
    for name, value in document.items() if isinstance(document, dict) else ():
        if isinstance(value, list):
            lists[name] = value
        elif isinstance(value, dict) and all(map(str.isdigit, value)):
            lists[name] = list(value.values())
    return lists


def _numbered(items: Any) -> list[tuple[str, Any]]:
    return [(f"item {number}", item) for number, item in enumerate(items, 1)]


def _values(source: str, text: str, start: int, stop: int) -> Iterator[tuple[str, Any]]:
    """Each value from `start` to `stop`, with the line on which it begins."""
    # Numbers stay as written, so that 1.50 is still the text "1.50".
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, object_pairs_hook=_object)
    line, counted = 1, 0
    while (gap := _BETWEEN_VALUES.match(text, start)) and gap.end() < stop:
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        try:
            value, start = decoder.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            raise FileError(
                f"{source}, line {error.lineno}, column {error.colno}: not valid JSON "
                f"({error.msg}). Correct it there, or save the file again if it was cut short."
            ) from error
        except (ValueError, RecursionError) as error:
            raise FileError(f"{source}, from line {line}: {error}. Correct that value.") from error
        yield f"line {line}", value


def _object(items: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(items)) < len(items):
        ((twice, _),) = Counter(key for key, _ in items).most_common(1)
        raise ValueError(f"an object has the key {brief(twice)} twice")
    return fields
