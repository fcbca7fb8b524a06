"""Open a file of any supported format as a table."""

from collections.abc import Sequence
from pathlib import Path

from steerlens.errors import FileError, InputError
from steerlens.files import PathLike, readable_file
from steerlens.pairs.delimited import parse_delimited
from steerlens.pairs.records import parse_json
from steerlens.pairs.table import Header, Row, Table, brief, check_rows, is_blank, option

MAX_BYTES = 128 * 2**20

_DELIMITED = (".csv", ".tsv", ".tab")
_JSON = (".json", ".jsonl", ".ndjson")
_PARQUET = (".parquet", ".pq")
_PACKED = (".xlsx", ".xls", ".ods", ".numbers", ".docx", ".zip", ".gz", ".zst", ".pkl", ".pt")


def read_table(
    path: PathLike, headers: Sequence[Header], encoding: str, *, lines: bool = False
) -> Table:
    """Read a table that should have one of `headers`.

    With `lines`, a plain text file is a bare list with one text a line.
    """
    if not isinstance(path, str) and not hasattr(path, "__fspath__"):
        raise InputError(f"Expected the path of a file, not {brief(path)}. Save it to one first.")
    file = readable_file(path, MAX_BYTES)
    suffix = file.suffix.lower()
    if suffix in _PACKED:
        raise FileError(
            f"{file} is a {suffix} file. Save or unpack it as CSV, TSV, JSON or Parquet."
        )
    if suffix in _PARQUET:
        table = _read_parquet(file)
    elif suffix in _JSON:
        table = parse_json(file, _read_text(file, encoding), headers)
    elif suffix in _DELIMITED or not lines:
        table = parse_delimited(file, _read_text(file, encoding), headers)
    else:
        numbered = enumerate(map(str.strip, _read_text(file, encoding).split("\n")), 1)
        table = Table(file, [""], [Row(f"line {n}", [line]) for n, line in numbered if line])
    if not table.rows:
        header = f"; {table.describe()}" if any(table.columns) else ""
        raise FileError(f"{file} has no rows of data{header}. Add at least one.")
    return table


def _read_text(file: Path, encoding: str) -> str:
    remedy = (
        f"Save it as UTF-8, or name its encoding with {option('encoding')}: "
        "spreadsheets often write cp1252 or utf-16."
    )
    try:
        text = file.read_text(encoding)
    except LookupError as error:
        raise InputError(f"{encoding!r} is not a text encoding. Try utf-8 or cp1252.") from error
    except UnicodeError as error:
        raise FileError(f"{file} is not {encoding} text{_where(error)}. {remedy}") from error
    if "\0" in text:
        raise FileError(f"{file} is not {encoding} text: it has zero bytes. {remedy}")
    check_rows(file, text.count("\n"))
    # Joining files leaves a byte order mark at the start of a later line.
    return text.removeprefix("\ufeff").replace("\n\ufeff", "\n")


def _where(error: UnicodeError) -> str:
    if not isinstance(error, UnicodeDecodeError):
        return ""
    line = len((error.object[: error.start] + b".").splitlines())
    return f" (byte 0x{error.object[error.start]:02x} on line {line})"


def _read_parquet(file: Path) -> Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(file) as source:
            meta = source.metadata
            check_rows(file, meta.num_rows)
            size = sum(meta.row_group(i).total_byte_size for i in range(meta.num_row_groups))
            if size > MAX_BYTES:
                raise FileError(
                    f"{file} unpacks to {size / 2**20:,.0f} MiB, past the limit of "
                    f"{MAX_BYTES // 2**20} MiB. Save a part of it."
                )
            table = source.read()
        columns = [column.to_pylist() for column in table.columns]
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise FileError(
            f"{file} is damaged or is not Parquet. Save or download it again."
        ) from error
    rows = (Row(f"row {n}", cells) for n, cells in enumerate(zip(*columns, strict=True), 1))
    return Table(file, table.column_names, [r for r in rows if not all(map(is_blank, r.cells))])
