"""Files that hold one list of texts: prompts, or one side of a concept."""

import warnings

from steerlens.data.entries import CONVERSATION, PROMPT, TEXT, read_questions
from steerlens.data.table import Names, Table, column_key, named, option
from steerlens.data.table_files import FileOptions, read_table
from steerlens.errors import FileError, SteerlensWarning, brief
from steerlens.files import PathLike


def read_prompts(
    path: PathLike,
    *,
    column: str | None = None,
    key: str | None = None,
    encoding: str = "utf-8",
    escapes: bool | None = None,
) -> list[str]:
    """Read prompts from a text file (one a line), a JSON list, or a column of a table.

    Without `column`, it is the one called prompt or question, or else messages or text. A
    conversation is kept up to its last answer. The other options are those of `Pairs.read`.
    """
    how = FileOptions(encoding, key, escapes)
    table, index = open_list(path, column, (PROMPT, CONVERSATION, TEXT), "column", how)
    return read_questions(table, index)


def open_list(
    path: PathLike, column: str | None, usual: tuple[Names, ...], flag: str, how: FileOptions
) -> tuple[Table, int]:
    """A table, and the index of `column` or else of the first of the `usual` columns it has."""
    choices = usual if column is None else (named(column, flag),)
    names = sum(choices, ())
    table = read_table(path, [(names,)], how, lines=column is None)
    remedy = f"Name the column of texts with {option(flag)}."
    found = (index for choice in choices if (index := table.find(choice, remedy)) is not None)
    bare = column is None and len(table.columns) == 1 and not table.header_in_doubt
    if (index := 0 if bare else next(found, None)) is None:
        if table.header_in_doubt:
            remedy += f" If the file has no header, add a first row that says {names[0]!r}."
        raise FileError(f"{table.source} has no column {names[0]!r}; {table}. {remedy}")
    if column_key(first := table.rows[0].cells[index]) in names:
        warnings.warn(
            f"{table.source}, {table.rows[0].place}: {brief(first)} looks like a header but is "
            f"read as a text. If it is one, delete it or name it with {option(flag)}.",
            SteerlensWarning,
            stacklevel=3,
        )
    return table, index
