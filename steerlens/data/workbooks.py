"""Excel workbooks: each sheet's cells as texts."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from steerlens.data.sheets import below_header, find_header
from steerlens.data.table import Header, Row, Table, UnreadableCell, has_header, option
from steerlens.errors import FileError, listing
from steerlens.files import check_zip, reported_as_damage


def read_workbook(file: Path, headers: Sequence[Header], key: str | None, max_bytes: int) -> Table:
    """The sheet that `key` names, or else the only one with the wanted columns."""
    with reported_as_damage(file, "a workbook"):
        check_zip(file, max_bytes)
        # openpyxl gives either a cell's stored value or its formula, so both are read.
        with (
            closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as values,
            closing(openpyxl.load_workbook(file, read_only=True)) as formulas,
        ):
            sheets = {s.title: list(_rows(s, formulas[s.title])) for s in values.worksheets}
    fitting = [rows for rows in sheets.values() if any(has_header(r.cells, *headers) for r in rows)]
    if len(fitting) > 1 if key is None else key not in sheets:
        raise FileError(f"{file} has the sheets {listing(sheets)}. Pick one with {option('key')}.")
    name, start = find_header(sheets if key is None else {key: sheets[key]}, headers)
    width = max((len(row.cells) for row in sheets[name]), default=0)
    padded = [Row(place, [*cells, *[""] * (width - len(cells))]) for place, cells in sheets[name]]
    return below_header(str(file), padded, start, headers)


def _rows(values: Any, formulas: Any) -> Iterator[Row]:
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
