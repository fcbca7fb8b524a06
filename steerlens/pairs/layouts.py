"""Turn the layouts that contrast data comes in into two sides."""

import re
from dataclasses import dataclass

from steerlens.errors import FileError, InputError
from steerlens.files import PathLike
from steerlens.pairs.formats import read_table
from steerlens.pairs.labels import positive_rows
from steerlens.pairs.lists import PROMPT, TEXT, check_column_name, open_list
from steerlens.pairs.responses import find_prompts, full_texts, unread_suffix
from steerlens.pairs.table import Cell, Header, Names, Table, column_key, has_header, option

_POSITIVE = ("positive", "pos", "answer_matching_behavior", "answer_matching_behaviour")
_NEGATIVE = ("negative", "neg", "answer_not_matching_behavior", "answer_not_matching_behaviour")
_LABEL = ("label", "labels", "class", "target", "sentiment", "polarity")
_ROW_NUMBER = re.compile(r"|id|idx|index|unnamed.*|_index_level.*")

_NAME_SIDES = f"{option('positive')} and {option('negative')}"
_NAME_LABELLED = f"{option('text')} and {option('label')}"


@dataclass(frozen=True)
class Columns:
    """What the user said about a file's columns."""

    positive: str | None
    negative: str | None
    text: str | None
    label: str | None
    positive_label: str | int | None

    def __post_init__(self) -> None:
        for name in ("positive", "negative", "text", "label"):
            check_column_name(option(name), getattr(self, name))


@dataclass(frozen=True)
class Sides:
    """What a file holds, with the place of every text."""

    positive: list[Cell]
    negative: list[Cell]
    paired: bool
    prompts: list[str] | None = None
    unread_suffix: str = ""


def read_two_files(positive: PathLike, negative: PathLike, given: Columns, encoding: str) -> Sides:
    """Read one list for each side."""
    if given.label is not None or given.positive_label is not None:
        raise InputError(
            f"With one file per side, the file is the label. Leave out {option('label')} and "
            f"{option('positive_label')}, or give a single file."
        )
    first, prompts = _side(positive, given.positive or given.text, _POSITIVE, encoding)
    second, others = _side(negative, given.negative or given.text, _NEGATIVE, encoding)
    if prompts is not None and prompts == others:
        return _answers(prompts, first, second)
    (first,), (second,) = full_texts(prompts, first), full_texts(others, second)
    return Sides(first, second, paired=len(first) == len(second))


def _side(
    path: PathLike, column: str | None, side: Names, encoding: str
) -> tuple[list[Cell], list[str] | None]:
    table, index = open_list(path, column, (side, TEXT, PROMPT), option("text"), encoding)
    prompts = None if column else find_prompts(table, table.rows, taken=[index])
    return [table.cell(row, index) for row in table.rows], prompts


def read_one_file(path: PathLike, given: Columns, encoding: str) -> Sides:
    """Read a file of pairs or of labelled texts, whichever its columns show it to be."""
    sides = _named(given.positive, _POSITIVE), _named(given.negative, _NEGATIVE)
    labelled = _named(given.text, TEXT), _named(given.label, _LABEL)
    wants_pairs = bool(given.positive or given.negative)
    wants_labels = bool(given.text or given.label) or given.positive_label is not None
    if wants_pairs and wants_labels:
        raise InputError(f"Give either {_NAME_SIDES}, or the options for labelled text, not both.")
    headers: list[Header] = [] if wants_labels else [sides]
    headers += [] if wants_pairs else [labelled[1:]]
    table = read_table(path, headers, encoding)

    has_pairs = wants_pairs or (not wants_labels and has_header(table.columns, sides))
    if has_pairs and not wants_pairs and has_header(table.columns, labelled):
        raise FileError(
            f"{table.file} could hold pairs or labelled texts; {table.describe()}. "
            f"Choose with {_NAME_SIDES}, or with {_NAME_LABELLED}."
        )
    if has_pairs:
        return _pairs(table, *sides)
    if wants_labels or has_header(table.columns, labelled[1:]):
        return _labelled(table, given)
    raise FileError(
        f"{table.file} has neither positive and negative columns nor text and label columns; "
        f"{table.describe()}. Add such a header, or name the columns with {_NAME_SIDES} or with "
        f"{_NAME_LABELLED}. If the file holds one side, give the other side's file too."
    )


def _named(name: str | None, usual: Names) -> Names:
    return usual if name is None else (name,)


def _pairs(table: Table, positive: Names, negative: Names) -> Sides:
    first = table.require(positive, f"Name the positive column with {option('positive')}.")
    second = table.require(negative, f"Name the negative column with {option('negative')}.")
    if first == second:
        raise InputError(f"{_NAME_SIDES} name the same column. Give two different ones.")
    rows, positives, negatives = [], [], []
    for row in table.rows:
        # A multiple-choice record lists its other answers: each one makes a pair.
        value = row.cells[second]
        for other in value if isinstance(value, list) and value else [value]:
            rows.append(row)
            positives.append(table.cell(row, first))
            negatives.append(table.as_text(row, second, other))

    prompts = find_prompts(table, rows, taken=(first, second))
    if prompts is None:
        return Sides(positives, negatives, paired=True)
    return _answers(prompts, positives, negatives)


def _answers(prompts: list[str], positive: list[Cell], negative: list[Cell]) -> Sides:
    suffix = unread_suffix(cell.text for cell in positive + negative)
    positive, negative = full_texts(prompts, positive, negative)
    # The joining whitespace goes with the response, since tokenizers attach it to the next word.
    return Sides(positive, negative, True, [prompt.rstrip() for prompt in prompts], suffix)


def _labelled(table: Table, given: Columns) -> Sides:
    label = table.require(_named(given.label, _LABEL), f"Name the labels with {option('label')}.")
    text = _text_column(table, given.text, label)
    if text == label:
        raise InputError(f"{_NAME_LABELLED} name the same column. Give two different ones.")
    cells = [table.cell(row, text) for row in table.rows]
    prompts = None if given.text else find_prompts(table, table.rows, taken=(text, label))
    (cells,) = full_texts(prompts, cells)
    sides = list(zip(cells, positive_rows(table, label, given.positive_label), strict=True))
    return Sides([c for c, yes in sides if yes], [c for c, yes in sides if not yes], paired=False)


def _text_column(table: Table, name: str | None, label: int) -> int:
    remedy = f"Name the column of texts with {option('text')}."
    if name is not None:
        return table.require((name,), remedy)
    others = [
        index
        for index, column in enumerate(table.columns)
        if index != label and not _ROW_NUMBER.fullmatch(column_key(column))
    ]
    if len(others) == 1:
        return others[0]
    only_prompts = has_header(table.columns, (PROMPT,)) and not has_header(table.columns, (TEXT,))
    return table.require(PROMPT if only_prompts else TEXT, remedy)
