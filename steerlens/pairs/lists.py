"""Files that hold one list of texts: prompts, or one side of a concept."""

import warnings

from steerlens.errors import FileError, InputError, SteerlensWarning
from steerlens.files import PathLike
from steerlens.pairs.formats import read_table
from steerlens.pairs.table import Cell, Names, Table, brief, column_key, option

PROMPT = ("prompt", "prompts", "question", "questions", "instruction")
TEXT = ("text", "texts", "statement", "sentence", "review", "content", "response", "completion")


def read_prompts(
    path: PathLike, *, column: str | None = None, encoding: str = "utf-8"
) -> list[str]:
    """Read prompts from a text file (one a line), a JSON list, or a column of a table.

    Without `column`, it is the one called prompt or question, or else text.
    """
    flag = option("column", "prompt-column")
    return [cell.text for cell in read_list(path, column, (PROMPT, TEXT), flag, encoding)]


def read_list(
    path: PathLike, column: str | None, usual: tuple[Names, ...], flag: str, encoding: str
) -> list[Cell]:
    """The texts in `column`, or else in the first of the `usual` columns that the file has."""
    check_column_name(flag, column)
    choices = usual if column is None else ((column,),)
    table = read_table(path, [(names,) for names in choices], encoding, lines=column is None)
    index = _choose(table, choices, flag) if any(table.columns) or column else 0
    cells = [table.cell(row, index) for row in table.rows]
    if not any(table.columns) and any(column_key(cells[0].text) in names for names in choices):
        warnings.warn(
            f"{cells[0].place}: {brief(cells[0].text)} looks like a header but is read as a text. "
            f"If it is one, delete it or name it with {flag}.",
            SteerlensWarning,
            stacklevel=3,
        )
    return cells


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
    raise FileError(
        f"{table.file} has no column {choices[0][0]!r}; {table.describe()}. {remedy} "
        f"If the file has no header, add a first row that says {choices[0][0]!r}."
    )
