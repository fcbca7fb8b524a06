"""CSV, TSV and workbooks, each read in the way under which the wanted columns appear."""

import csv
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from steerlens.data.table import Header, Row, Table, column_key, has_header, is_blank
from steerlens.errors import FileError, SteerlensWarning, brief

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
