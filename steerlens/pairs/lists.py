"""Files that hold one list of texts: prompts, or one side of a concept."""

import warnings

from steerlens.errors import FileError, InputError, SteerlensWarning
from steerlens.files import PathLike
from steerlens.pairs.formats import read_table
from steerlens.pairs.table import Names, Table, brief, column_key, option, report_invisible

PROMPT = ("prompt", "prompts", "question", "questions", "instruction")
TEXT = ("text", "texts", "statement", "sentence", "review", "response", "completion", "answer")


def read_prompts(
    path: PathLike, *, column: str | None = None, encoding: str = "utf-8"
) -> list[str]:
    """Read prompts from a text file (one a line), a JSON list, or a column of a table.

    Without `column`, it is the one called prompt or question, or else text.
    """
    flag = option("column", "prompt-column")
    table, index = open_list(path, column, (PROMPT, TEXT), flag, encoding)
    cells = [table.cell(row, index) for row in table.rows]
    report_invisible(cells)
    return [cell.text for cell in cells]


def open_list(
    path: PathLike, column: str | None, usual: tuple[Names, ...], flag: str, encoding: str
) -> tuple[Table, int]:
    """A table, and the index of `column` or else of the first of the `usual` columns it has."""
    check_column_name(flag, column)
    choices = usual if column is None else ((column,),)
    names = tuple(name for choice in choices for name in choice)
    table = read_table(path, [(names,)], encoding, lines=column is None)
    obvious = column is None and len(table.columns) == 1 and not table.header_in_doubt
    index = 0 if obvious else _choose(table, choices, flag)
    first = table.cell(table.rows[0], index)
    if column_key(first.text) in names:
        warnings.warn(
            f"{first.place}: {brief(first.text)} looks like a header but is read as a text. "
            f"If it is one, delete it or name it with {flag}.",
            SteerlensWarning,
            stacklevel=3,
        )
    return table, index


def check_column_name(flag: str, name: object) -> None:
    """Raise unless `name` is absent or could be the name of a column."""
    if name is not None and not (isinstance(name, str) and name.strip()):
        raise InputError(f"{flag} must be the name of a column, not {brief(name)}.")


def _choose(table: Table, choices: tuple[Names, ...], flag: str) -> int:
    remedy = f"Name the column of texts with {flag}."
    for names in choices:
        index = table.find(names, remedy)
        if index is not None:
            return index
    if table.header_in_doubt:
        remedy += f" If the file has no header, add a first row that says {choices[0][0]!r}."
    raise FileError(f"{table.file} has no column {choices[0][0]!r}; {table.describe()}. {remedy}")
