"""Open a file of any supported format as a table."""

import codecs
import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.parquet as pq
import webencodings

from steerlens.data.sheets import parse_separated, read_workbook
from steerlens.data.table import (
    Header,
    Table,
    check_rows,
    from_records,
    has_header,
    option,
    tabulate,
    with_class_names,
)
from steerlens.errors import FileError, InputError, brief, listing
from steerlens.files import PathLike, check_size, readable_file, reported_as_damage

MAX_BYTES = 128 * 2**20

_JSON = (".json", ".jsonl", ".ndjson")
_UNREAD = re.compile(r"\.(xls|ods|numbers|docx?|rtf|pdf|html?|zip|gz|zst|pkl|pt)")
_FENCED = re.compile(r"\s*```\w*(\n.*\n)```\s*", re.DOTALL)
_ESCAPES = {r"\n": "\n", r"\t": "\t", r"\r": "\r", r"\"": '"', r"\'": "'", "\\\\": "\\"}
_BETWEEN_VALUES = re.compile(r"[\s,]*")


@dataclass(frozen=True)
class FileOptions:
    """What the user said about how to open a file."""

    encoding: str = "utf-8"
    key: str | None = None
    escapes: bool | None = None


def read_table(
    path: PathLike, headers: Sequence[Header], how: FileOptions, *, lines: bool = False
) -> Table:
    """Read a table that should have one of `headers`. With `lines`, plain text is a bare list."""
    if not isinstance(path, str) and not hasattr(path, "__fspath__"):
        raise InputError(f"Expected a file's path, not {brief(path)}. Use from_table.")
    file = readable_file(path, MAX_BYTES)
    suffix = file.suffix.lower()
    if _UNREAD.fullmatch(suffix):
        raise FileError(f"{file} is a {suffix} file. Save or unpack it as CSV, JSON or plain text.")
    if suffix in (".parquet", ".pq"):
        table = _read_parquet(file)
    elif suffix == ".xlsx":
        table = read_workbook(file, headers, how.key, MAX_BYTES)
    elif suffix in _JSON:
        table = parse_json(str(file), _read_text(file, how.encoding), headers, how.key)
    elif suffix in (".csv", ".tsv", ".tab") or not lines:
        table = parse_separated(str(file), _read_text(file, how.encoding), headers)
    else:
        table = _parse_lines(str(file), _read_text(file, how.encoding), headers, how.escapes)
    if not table.rows:
        raise FileError(f"{file} has no rows of data; {table}. Add at least one.")
    return table


def _read_text(file: Path, encoding: str) -> str:
    remedy = f"Save it as UTF-8, or name its encoding, such as cp1252, with {option('encoding')}."
    try:  # A byte order mark overrules the encoding that was named.
        named = webencodings.Encoding(encoding, codecs.lookup(encoding))
        text = io.StringIO(webencodings.decode(file.read_bytes(), named, "strict")[0], None).read()
    except LookupError as error:
        raise InputError(f"{encoding!r} is not a text encoding. Try utf-8 or cp1252.") from error
    except UnicodeDecodeError as error:
        line = len((error.object[: error.start] + b".").splitlines())
        where = f"byte 0x{error.object[error.start]:02x} on line {line}"
        raise FileError(f"{file} is not {error.encoding} text ({where}). {remedy}") from error
    if "\0" in text or text.startswith("{\\rtf"):
        raise FileError(f"{file} is not {encoding} text: it has zero bytes or is RTF. {remedy}")
    check_rows(file, text.count("\n"))
    if fenced := _FENCED.fullmatch(text):  # as a chat assistant hands a file over
        text = fenced[1]
    return text.replace("\n\ufeff", "\n")  # Joining files leaves their marks behind.


def _parse_lines(source: str, text: str, headers: Sequence[Header], escapes: bool | None) -> Table:
    lines = {n: line for n, line in enumerate(map(str.strip, text.split("\n")), 1) if line}
    first = re.split("[,;|]", next(iter(lines.values()), ""))
    tabbed = any(has_header(line.split("\t"), *headers) for line in lines.values() if "\t" in line)
    tabbed = tabbed or all("\t" in line for line in lines.values())
    if tabbed or (first[1:] and has_header(first, *headers)):
        return parse_separated(source, text, headers)
    if escapes is None and (found := [n for n, line in lines.items() if r"\n" in line]):
        raise FileError(
            rf"{source}, line {found[0]} has \n, which could be a line break or two characters. "
            "Say which with escapes=True (--escapes) or escapes=False (--no-escapes)."
        )
    if escapes:
        lines = {number: _unescaped(line) for number, line in lines.items()}
    return tabulate(source, [""], ((f"line {n}", [line]) for n, line in lines.items()))


def _unescaped(line: str) -> str:
    return re.sub(r"\\.", lambda found: _ESCAPES.get(found[0], found[0]), line)


def _read_parquet(file: Path) -> Table:
    with reported_as_damage(file, "Parquet"), pq.ParquetFile(file) as stored:
        groups = map(stored.metadata.row_group, range(stored.num_row_groups))
        check_size(f"{file}, unpacked,", sum(group.total_byte_size for group in groups), MAX_BYTES)
        check_rows(file, stored.metadata.num_rows)
        table = stored.read()
        recorded = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
        columns = pd.DataFrame(table.to_pydict(), dtype=object)
        named = with_class_names(columns, recorded.get("info", {}).get("features", {}))
    rows = enumerate(named.itertuples(index=False), 1)
    return tabulate(str(file), named.columns, ((f"row {n}", cells) for n, cells in rows))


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
