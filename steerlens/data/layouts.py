"""From the layouts that tables come in to prompts, labelled texts or two sides."""

import re
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from steerlens.data.choice_tables import choice_headers, read_choices
from steerlens.data.entries import (
    CONVERSATION,
    PROMPT,
    TEXT,
    Entry,
    check_whole_question,
    holds_questions,
    prompt_column,
    read_entries,
    read_questions,
)
from steerlens.data.labels import positive_rows
from steerlens.data.table import Header, Names, Row, Table, column_key, has_header, named, option
from steerlens.data.table_files import FileOptions, read_table
from steerlens.errors import FileError, InputError, SteerlensWarning, brief
from steerlens.files import PathLike

_POSITIVE = ("positive", "pos", "chosen", "answer_matching_behavior", "answer_matching_behaviour")
_NEGATIVE = (
    "negative",
    "neg",
    "rejected",
    "answer_not_matching_behavior",
    "answer_not_matching_behaviour",
)
_LABEL = ("label", "labels", "class", "target", "sentiment", "polarity")
_SCORE = ("score", "rating")
_ROW_NUMBER = re.compile(r"|id|idx|index|unnamed.*|_index_level.*")
_NAME_SIDES = f"{option('positive')} and {option('negative')}"
_NAME_LABELLED = f"{option('text')} and {option('label')}"
_NAME_LABELS = f"Name the labels with {option('label')}."


class ColumnOptions(NamedTuple):
    """What the user said about a table's columns."""

    positive: str | None = None
    negative: str | None = None
    text: str | None = None
    label: str | None = None
    positive_label: str | int | None = None
    prompt: str | None = None
    group: str | None = None

    @property
    def layouts(self) -> dict[str, list[Header]]:
        """The columns that mark each layout, for those that these options allow."""
        plus = named(self.positive, "positive", _POSITIVE)
        minus = named(self.negative, "negative", _NEGATIVE)
        pairs: dict[str, list[Header]] = {"pairs": [(plus, minus)]}
        labelled: dict[str, list[Header]] = {"labelled": [(named(self.label, "label", _LABEL),)]}
        choices = {"choices": choice_headers(self.label)}
        only_labelled = self.text or self.positive_label is not None
        if not (self.positive or self.negative):
            if only_labelled:
                return labelled
            return choices | labelled if self.label else pairs | choices | labelled
        if only_labelled or self.label:
            raise InputError(f"Give either {_NAME_SIDES}, or the options for labels, not both.")
        return pairs

    @property
    def headers(self) -> list[Header]:
        return [header for headers in self.layouts.values() for header in headers]


Sides = tuple[list[Entry], list[Entry], bool]
"""The positive and the negative texts, and whether they are paired."""


def one_table(table: Table, given: ColumnOptions) -> Sides:
    """Pairs, questions with choices, or labelled texts, whichever the columns show."""
    layouts = given.layouts
    if not has_header(table.columns, *given.headers) and any(map(_has_objects, table.rows)):
        table = table.flattened()
    table = table.with_templates(*given)
    found = [name for name, headers in layouts.items() if has_header(table.columns, *headers)]
    if found[:1] == ["choices"]:
        return *read_choices(table, given.label, given.prompt, given.group), True
    if not found and not {"pairs", "labelled"} <= layouts.keys():
        found = [*layouts][-1:]  # The options chose it, and its reader names the missing column.
    if not found:
        raise FileError(
            f"{table.source} has neither positive and negative columns nor text and label columns; "
            f"{table}. Add such a header (for multiple choice: question,A,B,C,D,answer), or name "
            f"the columns with {_NAME_SIDES} or with {_NAME_LABELLED}. If the file holds one side, "
            "give the other side's file too."
        )
    if {"pairs", "labelled"} <= {*found} and has_header(table.columns, (TEXT,)):
        raise FileError(
            f"{table.source} could hold pairs or labelled texts; {table}. "
            f"Choose with {_NAME_SIDES}, or with {_NAME_LABELLED}."
        )
    return (_pairs if found[0] == "pairs" else _labelled)(table, given, layouts[found[0]][0])


def _has_objects(row: Row) -> bool:
    return any(isinstance(cell, dict) for cell in row.cells)


def two_files(paths: Sequence[PathLike], given: ColumnOptions, how: FileOptions) -> Sides:
    """One list for each side. They are paired if they are equally long."""
    if given.label is not None or given.positive_label is not None:
        raise InputError(
            f"With one file per side, the file is the label. Leave out {option('label')} and "
            f"{option('positive_label')}, or give a single file."
        )
    lists = []
    columns = (given.positive, _POSITIVE), (given.negative, _NEGATIVE)
    for path, (name, usual) in zip(paths, columns, strict=True):
        name = name or given.text
        table, column = open_list(path, name, (usual, TEXT, CONVERSATION, PROMPT), "text", how)
        lists.append((table.with_templates(given.prompt), column, bool(name)))
    # Both sides have one speaker, and a column that is named as a side is only a side.
    asks = all(holds_questions(table, column) for table, column, _ in lists)
    asks = asks and not (given.positive or given.negative)
    positive, negative = (
        _column(table, column, given, alone, asks) for table, column, alone in lists
    )
    return positive, negative, len(positive) == len(negative)


def _column(
    table: Table, column: int, given: ColumnOptions, alone: bool, asks: bool
) -> list[Entry]:
    """A column's texts. One that the user named is read `alone`, unless a prompt is named too.

    If it `asks`, texts that follow no prompt are the user's turn.
    """
    unprompted = alone and given.prompt is None
    prompt = None if unprompted else prompt_column(table, given.prompt, [column])
    role = "user" if asks and prompt is None else "assistant"
    return read_entries(table, prompt, given.group, table.values(column), role)


def _pairs(table: Table, given: ColumnOptions, header: Header) -> Sides:
    first = table.require(header[0], f"Name the positive column with {option('positive')}.")
    second = table.require(header[1], f"Name the negative column with {option('negative')}.")
    if first == second:
        raise InputError(f"{_NAME_SIDES} name the same column. Give two different ones.")
    negatives = []
    for row in table.rows:  # A multiple-choice record lists its other answers: each makes a pair.
        value = row.cells[second]
        several = isinstance(value, list) and value and not isinstance(value[0], dict)
        negatives += [(row, second, other) for other in (value if several else [value])]
    positives = [(row, first, row.cells[first]) for row, *_ in negatives]
    prompt = prompt_column(table, given.prompt, (first, second))
    entries = read_entries(table, prompt, given.group, positives + negatives)
    return entries[: len(positives)], entries[len(positives) :], True


def _labelled(table: Table, given: ColumnOptions, header: Header) -> Sides:
    label = table.require(header[0], _NAME_LABELS)
    entries = _texts_beside(table, label, given)
    sides: dict[bool, list[Entry]] = {True: [], False: []}
    for entry, side in zip(entries, positive_rows(table, label, given.positive_label), strict=True):
        sides[side].append(entry)
    return sides[True], sides[False], False


def labelled_headers(given: ColumnOptions) -> list[Header]:
    """The columns that mark a table of texts with any labels."""
    if given.label is not None:
        return [(named(given.label, "label"),)]
    return [(_LABEL + _SCORE,), (named(given.text, "text", (*TEXT, *CONVERSATION, *PROMPT)),)]


def labelled_rows(table: Table, given: ColumnOptions) -> tuple[list[Entry], int]:
    """Each row's text, and the column of labels: by its name, or else the only one left."""
    names, table = named(given.label, "label", _LABEL), table.with_templates(*given)
    if given.label is None and not has_header(table.columns, (names,)):
        spare = _spare_columns(table, given, given.text, *TEXT, *CONVERSATION, *PROMPT)
        if has_header(spare, (_SCORE,)):
            names = _SCORE
        elif len(spare) == 1 and not table.header_in_doubt:
            names = (spare[0],)
    label = table.require(names, _NAME_LABELS)
    return _texts_beside(table, label, given), label


def _texts_beside(table: Table, label: int, given: ColumnOptions) -> list[Entry]:
    spare = _spare_columns(table, given, table.columns[label])
    usual = (names for names in (TEXT, CONVERSATION, PROMPT) if has_header(spare, (names,)))
    names = named(given.text, "text", tuple(spare) if len(spare) == 1 else next(usual, TEXT))
    text = table.require(names, f"Name the column of texts with {option('text')}.")
    if text == label:
        raise InputError(f"{_NAME_LABELLED} name the same column. Give two different ones.")
    return _column(table, text, given, alone=bool(given.text), asks=holds_questions(table, text))


def _spare_columns(table: Table, given: ColumnOptions, *taken: str | None) -> list[str]:
    """The columns that are not `taken`, the prompt, the group or a row's number."""
    used = {column_key(name) for name in (*taken, given.prompt, given.group) if name is not None}
    keys = map(column_key, table.columns)
    return [key for key in keys if key not in used and not _ROW_NUMBER.fullmatch(key)]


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
    if column is None:
        check_whole_question(table, index, (), "column")
    return read_questions(table, index)


def open_list(
    path: PathLike, column: str | None, usual: tuple[Names, ...], flag: str, how: FileOptions
) -> tuple[Table, int]:
    """A table, and the index of `column` or else of the first of the `usual` columns it has."""
    choices = usual if column is None else (named(column, flag),)
    names = sum(choices, ())
    table = read_table(path, [(names,)], how, lines=column is None).with_templates(column)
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
