"""CSV and TSV as spreadsheets save them."""

import csv
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from steerlens.errors import FileError, SteerlensWarning
from steerlens.pairs.table import Header, Row, Table, column_key, has_header

# Tab comes first to win a tie: in a file of one column, commas belong to the text.
_DELIMITERS = "\t,;|"
_HEADER_WITHIN = 20
_PADDING = " \t\N{NO-BREAK SPACE}"


def parse_delimited(file: Path, text: str, headers: Sequence[Header]) -> Table:
    """Find the separator and the row that give one of `headers`, and read the rows below."""
    delimiter = max(_DELIMITERS, key=lambda mark: _best_fit(_head(file, text, mark), headers))
    rows = _all_rows(file, text, delimiter)
    if not rows:
        return Table(file, [], [])
    start = max(range(len(rows[:_HEADER_WITHIN])), key=lambda i: _fit(rows[i], headers))
    header = rows[start]
    if not _fit(header, headers)[0]:
        body = [_padded(row, header) for row in rows[start + 1 :]]
        return Table(file, header.cells, body, header_in_doubt=True)
    _report_rows_above(file, header, rows[:start])
    return Table(file, header.cells, list(_body(file, header, rows[start + 1 :], delimiter)))


def _fit(row: Row, headers: Sequence[Header]) -> tuple[bool, bool]:
    """Whether a row has known names, and whether it goes past the first column, unlike a title."""
    return any(has_header(row.cells, header) for header in headers), any(row.cells[1:])


def _best_fit(rows: Sequence[Row], headers: Sequence[Header]) -> tuple[bool, int]:
    known, wide = max((_fit(row, headers) for row in rows), default=(False, False))
    # With no known header, the separator that splits the last rows gives the clearest message.
    return known, wide if known else min((len(row.cells) for row in rows[-3:]), default=0)


def _filled(row: Row) -> int:
    return sum(map(bool, row.cells))


def _head(file: Path, text: str, delimiter: str) -> list[Row]:
    rows: list[Row] = []
    with suppress(FileError):  # A wrong separator may break; the right one is parsed again.
        rows.extend(islice(_rows(file, text, delimiter=delimiter), _HEADER_WITHIN))
    return rows


def _all_rows(file: Path, text: str, delimiter: str) -> list[Row]:
    quoted = _rows(file, text, delimiter=delimiter, strict=True)
    if delimiter != "\t" or file.suffix.lower() == ".csv" or '"' not in text:
        return list(quoted)
    # Spreadsheets quote TSV cells. Data sets do not, and there a quotation mark is plain text.
    plain = list(_rows(file, text, delimiter=delimiter, quoting=csv.QUOTE_NONE))
    if len({len(row.cells) for row in plain}) > 1:
        return list(quoted)
    with suppress(FileError):
        rows = list(quoted)
        if not any("\t" in cell for row in rows for cell in row.cells):
            return rows
    return plain


def _rows(file: Path, text: str, **dialect: Any) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), skipinitialspace=True, **dialect)
    number = line = 1
    while True:
        place = f"row {number}" if number == line else f"row {number} (line {line})"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise FileError(
                f"{file}, {place}: a quotation mark is unclosed or misplaced, or a cell is too "
                f'long ({error}). Put the whole cell in quotes, and write "" for a quote inside.'
            ) from error
        if cells is None:
            return
        if any(cell.strip() for cell in cells):
            yield Row(place, [cell.strip(_PADDING) for cell in cells])
        number, line = number + 1, reader.line_num + 1


def _report_rows_above(file: Path, header: Row, above: Sequence[Row]) -> None:
    """A title is skipped quietly. Rows as full as the header may be data, sorted above it."""
    full = [row for row in above if _filled(row) >= _filled(header)]
    if sum(map(_filled, full)) > 1:
        warnings.warn(
            f"{file}: the header is in {header.place}, so everything above it is skipped, "
            f"including {full[0].place}. If that is data, move the header to the top.",
            SteerlensWarning,
            stacklevel=2,
        )


def _body(file: Path, header: Row, rows: Sequence[Row], delimiter: str) -> Iterator[Row]:
    named = max(i for i, name in enumerate(header.cells) if name) + 1
    keys = [column_key(name) for name in header.cells]
    for row in rows:
        if len(row.cells) > len(header.cells) and any(row.cells[named:]):
            raise FileError(
                f"{file}, {row.place}: there are {len(row.cells)} cells, but the header has "
                f"{len(header.cells)}. Put double quotes around a text that contains {delimiter!r}."
            )
        row = _padded(row, header)
        if all(column_key(cell) == key for cell, key in zip(row.cells, keys, strict=True)):
            message = f"{file}, {row.place} repeats the header and is skipped."
            warnings.warn(message, SteerlensWarning, stacklevel=2)
        else:
            yield row


def _padded(row: Row, header: Row) -> Row:
    width = len(header.cells)
    return Row(row.place, [*row.cells, *[""] * (width - len(row.cells))][:width])
