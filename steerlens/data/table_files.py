"""Open a file of any supported format as a table."""

import codecs
import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import openpyxl
import pandas as pd
import pyarrow.parquet as pq
import webencodings
from openpyxl.utils.escape import unescape

from steerlens.data import tables
from steerlens.data.tables import Header, Row, Table, UnreadableCell, has_header, option, tabulate
from steerlens.errors import FileError, InputError, brief, listing, warn
from steerlens.files import PathLike, check_size, check_zip, readable_file, reported_as_damage

MAX_BYTES = 128 * 2**20

_JSON = (".json", ".jsonl", ".ndjson")
_UNREAD = re.compile(r"\.(xls|ods|numbers|docx?|rtf|pdf|html?|zip|gz|zst|pkl|pt)")
_FENCED = re.compile(r"\s*```\w*(\n.*\n)```\s*", re.DOTALL)
_ESCAPES = {r"\n": "\n", r"\t": "\t", r"\r": "\r", r"\"": '"', r"\'": "'", "\\\\": "\\"}
_ESCAPE = re.compile(r"\\.")
_BETWEEN_VALUES = re.compile(r"[\s,]*")
# Tab comes first to win a tie: in a file of one column, commas belong to the text.
_SEPARATORS = "\t,;|"
_HEADER_WITHIN = 20


FileOptions = tuple[str, str | None, bool | None]
"""What the user said of a file: its encoding, its list or sheet, and whether it has escapes."""


def read_table(
    path: PathLike, headers: Sequence[Header], how: FileOptions, *, lines: bool = False
) -> Table:
    """Read a table that should have one of `headers`. With `lines`, plain text is a bare list."""
    encoding, key, escapes = how
    if not isinstance(path, str) and not hasattr(path, "__fspath__"):
        raise InputError(f"Expected a file's path, not {brief(path)}. Use from_table.")
    file = readable_file(path, MAX_BYTES)
    suffix = file.suffix.lower()
    if _UNREAD.fullmatch(suffix):
        raise FileError(f"{file} is a {suffix} file. Save or unpack it as CSV, JSON or plain text.")
    if suffix in (".parquet", ".pq"):
        table = _read_parquet(file)
    elif suffix == ".xlsx":
        table = _read_workbook(file, headers, key)
    elif suffix in _JSON:
        table = _parse_json(str(file), _read_text(file, encoding), headers, key)
    elif suffix in (".csv", ".tsv", ".tab") or not lines:
        table = _parse_separated(str(file), _read_text(file, encoding), headers)
    else:
        table = _parse_lines(str(file), _read_text(file, encoding), headers, escapes)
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
    tables.check_rows(file, text.count("\n"))
    if fenced := _FENCED.fullmatch(text):  # as a chat assistant hands a file over
        text = fenced[1]
    return text.replace("\n\ufeff", "\n")  # Joining files leaves their marks behind.


def _parse_lines(source: str, text: str, headers: Sequence[Header], escapes: bool | None) -> Table:
    lines = {n: line for n, line in enumerate(map(str.strip, text.split("\n")), 1) if line}
    first = re.split("[,;|]", next(iter(lines.values()), ""))
    tabbed = any(has_header(line.split("\t"), *headers) for line in lines.values() if "\t" in line)
    tabbed = tabbed or all("\t" in line for line in lines.values())
    if tabbed or (first[1:] and has_header(first, *headers)):
        return _parse_separated(source, text, headers)
    if escapes is None and (found := [n for n, line in lines.items() if r"\n" in line]):
        raise FileError(
            rf"{source}, line {found[0]} has \n, which could be a line break or two characters. "
            "Say which with escapes=True (--escapes) or escapes=False (--no-escapes)."
        )
    if escapes:
        lines = {n: _ESCAPE.sub(lambda f: _ESCAPES.get(f[0], f[0]), s) for n, s in lines.items()}
    return tabulate(source, [""], ((f"line {n}", [line]) for n, line in lines.items()))


def _read_parquet(file: Path) -> Table:
    with reported_as_damage(file, "Parquet"), pq.ParquetFile(file) as stored:
        groups = map(stored.metadata.row_group, range(stored.num_row_groups))
        check_size(f"{file}, unpacked,", sum(group.total_byte_size for group in groups), MAX_BYTES)
        tables.check_rows(file, stored.metadata.num_rows)
        table = stored.read()
        recorded = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
        columns = pd.DataFrame(table.to_pydict(), dtype=object)
        named = tables.with_class_names(columns, recorded.get("info", {}).get("features", {}))
    rows = enumerate(named.itertuples(index=False), 1)
    return tabulate(str(file), named.columns, ((f"row {n}", cells) for n, cells in rows))


def _parse_json(source: str, text: str, headers: Sequence[Header], key: str | None) -> Table:
    """Read one JSON document, or one value after another."""
    records = list(_values(source, text, 0, len(text)))
    document = records[0][1] if len(records) == 1 else None
    lists = _lists_in(document)
    if key is None and isinstance(document, list):
        tables.check_rows(source, len(document))
        inside = _values(source, text, text.index("[") + 1, text.rindex("]"))
        records = [(f"item {n} ({line})", item) for n, (line, item) in enumerate(inside, 1)]
    tables.check_rows(source, max(map(len, lists.values()), default=0))
    if key is None:
        objects = [item for items in lists.values() for item in items if isinstance(item, dict)]
        if not objects and has_header(lists, *headers):  # The lists are columns.
            return tabulate(source, lists, _numbered(zip_longest(*lists.values())))
        only_messages = all({"role", "from"} & item.keys() for item in objects)
        if not lists or (only_messages and has_header(records[0][1], *headers)):
            return tables.from_records(source, records)
        key = next(iter(lists)) if len(lists) == 1 else None
    if key not in lists:
        raise FileError(f"{source} has the lists {listing(lists)}. Pick one with key= (--key).")
    return tables.from_records(source, _numbered(lists[key]))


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


def _find_header(readings: Mapping[str, list[Row]], headers: Sequence[Header]) -> tuple[str, int]:
    """The reading and row with the wanted columns: wider than a title, and then the earliest."""
    ranks = {
        (name, index): (has_header(row.cells, *headers), _filled(row) > 1, -index, _filled(row))
        for name, rows in readings.items()
        for index, row in enumerate(rows[:_HEADER_WITHIN])
    }
    return max(ranks, key=ranks.__getitem__, default=(next(iter(readings)), 0))


def _parse_separated(source: str, text: str, headers: Sequence[Header]) -> Table:
    heads = {mark: _head(source, text, mark) for mark in _SEPARATORS}
    mark, start = _find_header(heads, headers)
    strict = any(has_header(row.cells, *headers) for row in heads[mark])
    quoted = _rows(source, text, delimiter=mark, strict=strict)
    if mark == "\t" and not source.lower().endswith(".csv"):
        # Spreadsheets quote TSV cells. Data sets do not, and there a quotation mark is text.
        plain = list(_rows(source, text, delimiter=mark, quoting=csv.QUOTE_NONE))
        if len({len(row.cells) for row in plain[start:]}) == 1:
            with suppress(FileError):
                rows = list(quoted)
                plain = plain if any("\t" in "".join(row.cells) for row in rows) else rows
            return _below_header(source, plain, start, headers)
    return _below_header(source, list(quoted), start, headers)


def _below_header(source: str, rows: Sequence[Row], start: int, headers: Sequence[Header]) -> Table:
    if not rows:
        return Table(source, [], [])
    header, body = rows[start], rows[start + 1 :]
    width, keys = len(header.cells), [*map(tables.column_key, header.cells)]
    if known := has_header(header.cells, *headers):
        _check_above(source, header, rows[:start])
    # Empty cells past the header may be a stray separator's doing, unless they cannot hide one.
    trailing = width <= 2 or (len(body) > 1 and len({len(row.cells) for row in body}) == 1)
    kept = []
    for row in body:
        if known and len(row.cells) > width and (any(row.cells[width:]) or not trailing):
            raise FileError(
                f"{source}, {row.place}: there are {len(row.cells)} cells, too many for a header "
                f"of {width}. Put double quotes around a text that contains the separator."
            )
        cells = [*row.cells, *[""] * width][:width]
        if known and [*map(tables.column_key, cells)] == keys:
            warn(f"{source}, {row.place} repeats the header and is skipped.")
        else:
            kept.append(Row(row.place, cells))
    return Table(source, [*map(str, header.cells)], kept, header_in_doubt=not known)


def _check_above(source: str, header: Row, above: Sequence[Row]) -> None:
    """A title is skipped quietly. Rows as full as the header may be data."""
    full = [row for row in above if _filled(row) >= _filled(header)]
    if full and _filled(header) == 1 and header.place == f"row {len(above) + 1}":
        name = "".join(map(str, header.cells))
        raise FileError(
            f"{source}, {header.place}: {brief(name)} could be a header under a title, or one text "
            "among others. Start the file with its header, or leave an empty row under the title."
        )
    if sum(map(_filled, full)) > 1:
        warn(
            f"{source}: the header is in {header.place}, so everything above it is skipped, "
            f"including {full[0].place}. If that is data, move the header to the top."
        )


def _head(source: str, text: str, mark: str) -> list[Row]:
    rows: list[Row] = []
    with suppress(FileError):  # A wrong separator may break; the right one is parsed again.
        rows.extend(islice(_rows(source, text, delimiter=mark), _HEADER_WITHIN))
    return rows


def _filled(row: Row) -> int:
    return sum(not tables.is_blank(cell) for cell in row.cells)


def _rows(source: str, text: str, **dialect: Any) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), skipinitialspace=True, **dialect)
    place = "row 1"
    try:
        for number, cells in enumerate(reader, 2):
            if any(map(str.strip, cells)):
                yield Row(place, [cell.strip(" \t\N{NO-BREAK SPACE}") for cell in cells])
            line = reader.line_num + 1
            place = f"row {number}" if line == number else f"row {number} (line {line})"
    except csv.Error as error:
        raise FileError(
            f"{source}, {place}: a quotation mark is unclosed or misplaced, or a cell is too "
            f'long ({error}). Put the whole cell in quotes, and write "" for a quote inside.'
        ) from error


def _read_workbook(file: Path, headers: Sequence[Header], key: str | None) -> Table:
    """The sheet that `key` names, or else the only one with the wanted columns."""
    with reported_as_damage(file, "a workbook"):
        check_zip(file, MAX_BYTES)
        # openpyxl gives either a cell's stored value or its formula, so both are read.
        with (
            closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as values,
            closing(openpyxl.load_workbook(file, read_only=True)) as formulas,
        ):
            sheets = {s.title: list(_sheet_rows(s, formulas[s.title])) for s in values.worksheets}
    fitting = [rows for rows in sheets.values() if any(has_header(r.cells, *headers) for r in rows)]
    if len(fitting) > 1 if key is None else key not in sheets:
        raise FileError(f"{file} has the sheets {listing(sheets)}. Pick one with {option('key')}.")
    name, start = _find_header(sheets if key is None else {key: sheets[key]}, headers)
    width = max((len(row.cells) for row in sheets[name]), default=0)
    padded = [Row(place, [*cells, *[""] * (width - len(cells))]) for place, cells in sheets[name]]
    return _below_header(str(file), padded, start, headers)


def _sheet_rows(values: Any, formulas: Any) -> Iterator[Row]:
    for sheet in (values, formulas):
        sheet.reset_dimensions()  # Some programs record a sheet's size wrongly.
    for number, both in enumerate(zip(values.rows, formulas.rows, strict=True), 1):
        cells = list(map(_content, *both))
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Row(f"row {number}", cells)


def _content(cell: Any, written: Any) -> str | UnreadableCell:
    value = cell.value
    if cell.data_type == "e":
        return UnreadableCell(f"(cell {cell.coordinate}) is the error {value!r}. Correct it.")
    if value is None:
        # A formula whose result is the empty text has the type "str".
        if written.data_type == "f" and cell.data_type != "str":
            return UnreadableCell(
                f"(cell {written.coordinate}) is a formula with no stored value. Open the workbook "
                "in a spreadsheet program and save it, so that it is computed."
            )
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return unescape(str(value)).replace("\r\n", "\n").replace("\r", "\n").strip()
