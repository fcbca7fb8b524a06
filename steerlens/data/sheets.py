"""CSV, TSV and workbooks, each read in the way under which the wanted columns appear."""

import csv
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from steerlens.data.table import (
    Header,
    Row,
    Table,
    UnreadableCell,
    column_key,
    has_header,
    is_blank,
    option,
)
from steerlens.errors import FileError, SteerlensWarning, brief, listing
from steerlens.files import check_zip, reported_as_damage

# Tab comes first to win a tie: in a file of one column, commas belong to the text.
_SEPARATORS = "\t,;|"
_HEADER_WITHIN = 20


def find_header(readings: Mapping[str, list[Row]], headers: Sequence[Header]) -> tuple[str, int]:
    """The reading and row with the wanted columns: wider than a title, and then the earliest."""
    ranks = {
        (name, index): (has_header(row.cells, *headers), _filled(row) > 1, -index, _filled(row))
        for name, rows in readings.items()
        for index, row in enumerate(rows[:_HEADER_WITHIN])
    }
    return max(ranks, key=ranks.__getitem__, default=(next(iter(readings)), 0))


def parse_separated(source: str, text: str, headers: Sequence[Header]) -> Table:
    heads = {mark: _head(source, text, mark) for mark in _SEPARATORS}
    mark, start = find_header(heads, headers)
    strict = any(has_header(row.cells, *headers) for row in heads[mark])
    quoted = _rows(source, text, delimiter=mark, strict=strict)
    if mark == "\t" and not source.lower().endswith(".csv"):
        # Spreadsheets quote TSV cells. Data sets do not, and there a quotation mark is text.
        plain = list(_rows(source, text, delimiter=mark, quoting=csv.QUOTE_NONE))
        if len({len(row.cells) for row in plain[start:]}) == 1:
            with suppress(FileError):
                rows = list(quoted)
                plain = plain if any("\t" in "".join(row.cells) for row in rows) else rows
            return below_header(source, plain, start, headers)
    return below_header(source, list(quoted), start, headers)


def below_header(source: str, rows: Sequence[Row], start: int, headers: Sequence[Header]) -> Table:
    if not rows:
        return Table(source, [], [])
    header, body = rows[start], rows[start + 1 :]
    width, keys = len(header.cells), [*map(column_key, header.cells)]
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
        if known and [*map(column_key, cells)] == keys:
            message = f"{source}, {row.place} repeats the header and is skipped."
            warnings.warn(message, SteerlensWarning, stacklevel=2)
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
        warnings.warn(
            f"{source}: the header is in {header.place}, so everything above it is skipped, "
            f"including {full[0].place}. If that is data, move the header to the top.",
            SteerlensWarning,
            stacklevel=2,
        )


def _head(source: str, text: str, mark: str) -> list[Row]:
    rows: list[Row] = []
    with suppress(FileError):  # A wrong separator may break; the right one is parsed again.
        rows.extend(islice(_rows(source, text, delimiter=mark), _HEADER_WITHIN))
    return rows


def _filled(row: Row) -> int:
    return sum(not is_blank(cell) for cell in row.cells)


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


def read_workbook(file: Path, headers: Sequence[Header], key: str | None, max_bytes: int) -> Table:
    """The sheet that `key` names, or else the only one with the wanted columns."""
    with reported_as_damage(file, "a workbook"):
        check_zip(file, max_bytes)
        # openpyxl gives either a cell's stored value or its formula, so both are read.
        with (
            closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as values,
            closing(openpyxl.load_workbook(file, read_only=True)) as formulas,
        ):
            sheets = {s.title: list(_sheet_rows(s, formulas[s.title])) for s in values.worksheets}
    fitting = [rows for rows in sheets.values() if any(has_header(r.cells, *headers) for r in rows)]
    if len(fitting) > 1 if key is None else key not in sheets:
        raise FileError(f"{file} has the sheets {listing(sheets)}. Pick one with {option('key')}.")
    name, start = find_header(sheets if key is None else {key: sheets[key]}, headers)
    width = max((len(row.cells) for row in sheets[name]), default=0)
    padded = [Row(place, [*cells, *[""] * (width - len(cells))]) for place, cells in sheets[name]]
    return below_header(str(file), padded, start, headers)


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
        return UnreadableCell(
            f"(cell {cell.coordinate}) is the error {value!r}. Correct that cell."
        )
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
