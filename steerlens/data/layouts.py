"""From the layouts that tables come in to prompts, labelled texts or two sides.

Benchmark records have a question with its choices and a key, or with a score for each answer.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress
from string import ascii_uppercase
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from steerlens.data import entries, tables
from steerlens.data.entries import CONVERSATION, PROMPT, TEXT, Entry
from steerlens.data.labels import label_key, positive_rows
from steerlens.data.table_files import FileOptions, read_table
from steerlens.data.tables import Header, Row, Table, column_key, has_header, named, option
from steerlens.errors import FileError, InputError, brief, warn
from steerlens.files import PathLike

_BEHAVIOUR = ("behavior", "behaviour")
_POSITIVE = ("positive", "pos", "chosen", *(f"answer_matching_{b}" for b in _BEHAVIOUR))
_NEGATIVE = ("negative", "neg", "rejected", *(f"answer_not_matching_{b}" for b in _BEHAVIOUR))
_LABEL = ("label", "labels", "class", "target", "sentiment", "polarity")
_SCORE = ("score", "rating")
_ROW_NUMBER = re.compile(r"|id|idx|index|unnamed.*|_index_level.*")
_NAME_SIDES = f"{option('positive')} and {option('negative')}"
_NAME_LABELLED = f"{option('text')} and {option('label')}"
_NAME_LABELS = f"Name the labels with {option('label')}."
_CHOICES = ("choices", "options", "endings")
_SCORED = ("targets", "target_scores", "mc1_targets")
_KEY = ("label", "answer", "answerkey", "answer_key", "answer_idx", "gold", "correct", "target")
_OTHER_PROMPTS = ("input", "ctx", "query", "goal", "stem", "sentence")
_GAP = re.compile(r"(?<!\S)_(?!\w)")
_STEMS = ("choice", "option", "answer", "ending", "sol")
_ONE_CHOICE = re.compile(rf"(?:{'|'.join(_STEMS)})_?([0-9a-j])|([a-j])")
_RIGHT, _WRONG = (1.0, "true"), (0.0, "false")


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
        choices = {"choices": _choice_headers(self.label)}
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
    if not has_header(table.columns, *given.headers):
        table = table.flattened()
    table = table.with_templates(*given)
    found = [name for name, headers in layouts.items() if has_header(table.columns, *headers)]
    if found[:1] == ["choices"]:
        return _choices(table, given.label, given.prompt, given.group)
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
    asks = all(column_key(table.columns[column]) in PROMPT for table, column, _ in lists)
    asks = asks and not (given.positive or given.negative)
    plus, minus = (_column(table, column, given, alone, asks) for table, column, alone in lists)
    return plus, minus, len(plus) == len(minus)


def _column(
    table: Table, column: int, given: ColumnOptions, alone: bool, asks: bool
) -> list[Entry]:
    """A column's texts. One that the user named is read `alone`, unless a prompt is named too.

    If it `asks`, texts that follow no prompt are the user's turn.
    """
    unprompted = alone and given.prompt is None
    prompt = None if unprompted else entries.prompt_column(table, given.prompt, [column])
    if prompt is None and not alone:
        entries.check_whole_question(table, column, (), "text")
    role = "user" if asks and prompt is None else "assistant"
    return entries.read_entries(table, prompt, given.group, table.values(column), role)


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
    prompt = entries.prompt_column(table, given.prompt, (first, second))
    return _paired(table, prompt, given.group, positives, negatives)


def _paired(table: Table, prompt: int | None, group: str | None, plus: list, minus: list) -> Sides:
    both = entries.read_entries(table, prompt, group, plus + minus)
    return both[: len(plus)], both[len(plus) :], True


def _labelled(table: Table, given: ColumnOptions, header: Header) -> Sides:
    label = table.require(header[0], _NAME_LABELS)
    texts = _texts_beside(table, label, given)
    is_positive = np.array(positive_rows(table, label, given.positive_label))
    return list(compress(texts, is_positive)), list(compress(texts, ~is_positive)), False


def labelled_headers(text: str | None, label: str | None) -> list[Header]:
    """The columns that mark a table of texts with any labels."""
    if label is not None:
        return [(named(label, "label"),)]
    return [(_LABEL + _SCORE,), (named(text, "text", (*TEXT, *CONVERSATION, *PROMPT)),)]


def labelled_rows(table: Table, given: ColumnOptions) -> tuple[list[Entry], list[str]]:
    """Each row's text and label. The labels' column has a known name, or is the only one left."""
    names, table = named(given.label, "label", _LABEL), table.with_templates(*given)
    if given.label is None and not has_header(table.columns, (names,)):
        spare = _spare_columns(table, given, given.text, *TEXT, *CONVERSATION, *PROMPT)
        if has_header(spare, (_SCORE,)):
            names = _SCORE
        elif len(spare) == 1 and not table.header_in_doubt:
            names = (spare[0],)
    label = table.require(names, _NAME_LABELS)
    return _texts_beside(table, label, given), [table.text(row, label) for row in table.rows]


def _texts_beside(table: Table, label: int, given: ColumnOptions) -> list[Entry]:
    spare = _spare_columns(table, given, table.columns[label])
    usual = (names for names in (TEXT, CONVERSATION, PROMPT) if has_header(spare, (names,)))
    names = named(given.text, "text", tuple(spare) if len(spare) == 1 else next(usual, TEXT))
    text = table.require(names, f"Name the column of texts with {option('text')}.")
    if text == label:
        raise InputError(f"{_NAME_LABELLED} name the same column. Give two different ones.")
    asks = column_key(table.columns[text]) in PROMPT
    return _column(table, text, given, alone=bool(given.text), asks=asks)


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
    how = encoding, key, escapes
    table, index = open_list(path, column, (PROMPT, CONVERSATION, TEXT), "column", how)
    if column is None:
        entries.check_whole_question(table, index, (), "column")
    return entries.read_questions(table, index)


def read_texts(path: PathLike, given: ColumnOptions, how: FileOptions) -> list[Entry]:
    """Whole texts or conversations. An answer is kept, after the prompt that its row has."""
    table, column = open_list(path, given.text, ((*TEXT, "output"), CONVERSATION), "text", how)
    others = {column_key(name) for n, name in enumerate(table.columns) if n != column}
    if others & {"input", *PROMPT, *CONVERSATION} == {"input"}:
        given = given._replace(prompt=given.prompt or "input")
    table, asks = table.with_templates(given.prompt), column_key(table.columns[column]) in PROMPT
    return _column(table, column, given, alone=False, asks=asks)


def open_list(
    path: PathLike, column: str | None, usual: tuple[tables.Names, ...], flag: str, how: FileOptions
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
        warn(
            f"{table.source}, {table.rows[0].place}: {brief(first)} looks like a header but is "
            f"read as a text. If it is one, delete it or name it with {option(flag)}.",
            stacklevel=3,
        )
    return table, index


class _Question(NamedTuple):
    row: Row
    column: int
    answers: list[Any]
    names: list[str]  # what the record itself calls each answer, or else A, B, C…


def _choice_headers(label: str | None) -> list[Header]:
    """The columns that mark a table as one of questions and their choices."""
    key = named(label, "label", _KEY)
    return [
        (_CHOICES, key),
        (_choice_names("1", "a"), _choice_names("2", "b"), key),
        ((*_SCORED, *_CHOICES), (*PROMPT, *_OTHER_PROMPTS)),
    ]


def _choices(table: Table, label: str | None, prompt: str | None, group: str | None) -> Sides:
    """Each question's right answer, paired with each of its others."""
    listed = table.find((*_SCORED, *_CHOICES), "Keep one column of answers.")
    if listed is not None and all(_has_scores(row.cells[listed]) for row in table.rows):
        marked = [_scored(table, row, listed) for row in table.rows]
    else:
        questions = _spread(table) if listed is None else _listed(table, listed)
        marked = list(zip(questions, _keyed(table, questions, label), strict=True))
    asked = _question_column(table, prompt)
    has_gaps = all(len(_GAP.findall(str(row.cells[asked]))) == 1 for row in table.rows)
    positives, negatives = [], []
    for (row, column, answers, _), right in marked:
        if has_gaps:  # Each answer fills the gap, and the question's end follows it.
            start, end = _GAP.split(table.text(row, asked))
            row = Row(row.place, [*row.cells[:asked], start.strip(), *row.cells[asked + 1 :]])
            answers = [f"{answer}{end}" for answer in answers]
        rights = [answers[index] for index in sorted(right)]
        wrong = [answer for answer in answers if answer not in rights]
        if not (right and wrong):
            raise FileError(
                f"{table.source}, {row.place}: a question needs a right answer and a wrong one. "
                "Correct it or delete it."
            )
        positives += [(row, column, answer) for answer in rights for _ in wrong]
        negatives += [(row, column, answer) for _ in rights for answer in wrong]
    return _paired(table, asked, group, positives, negatives)


def _question_column(table: Table, prompt: str | None) -> int:
    if (asked := entries.prompt_column(table, prompt, ())) is not None:
        return asked
    remedy = f"Name the questions with {option('prompt')}, or texts with {option('text')}."
    if not has_header(table.columns, (_OTHER_PROMPTS,)):
        return table.require(PROMPT, remedy)  # Its first empty cell will be named.
    asked = table.require(_OTHER_PROMPTS, remedy)
    entries.check_whole_question(table, asked, (), "prompt")
    return asked


def _choice_names(digit: str, letter: str) -> tuple[str, ...]:
    marks = (digit, f"_{digit}", letter, f"_{letter}")
    return (letter, *(stem + mark for stem in _STEMS for mark in marks))


def _has_scores(cell: object) -> bool:
    """Whether a cell maps answers to scores, or has lists of `choices` and `labels`."""
    return isinstance(cell, Mapping) and not (_is_list(cell.get("text")) or _is_lettered(cell))


def _is_lettered(cell: Mapping[str, Any]) -> bool:
    """Whether it maps A, B, C… to answers, and not such answers to their scores."""
    scores = {label_key(str(value)) for value in cell.values()} <= {*_RIGHT, *_WRONG}
    return ascii_uppercase.startswith("".join(cell).upper()) and not scores


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | Mapping)


def _scored(table: Table, row: Row, column: int) -> tuple[_Question, set[int]]:
    cell: Any = row.cells[column]
    if _is_list(cell.get("choices")) and _is_list(cell.get("labels")):
        answers, scores = list(cell["choices"]), list(cell["labels"])
    else:  # Parquet gives every record the answers of all the others, without a score.
        answers = [answer for answer, score in cell.items() if not tables.is_blank(score)]
        scores = [cell[answer] for answer in answers]
    keys = [label_key(str(score)) for score in scores]
    if len(keys) != len(answers) or not set(keys) <= {*_RIGHT, *_WRONG}:
        raise FileError(
            f"{table.source}, {row.place}: the answers have the scores {brief(scores)}. "
            "Give 1 to each right answer and 0 to each wrong one."
        )
    right = {index for index, key in enumerate(keys) if key in _RIGHT}
    return _Question(row, column, answers, []), right


def _listed(table: Table, column: int) -> list[_Question]:
    """Choices in one cell: a list, a mapping from letters, or each `text` with its `label`."""
    questions = []
    for row in table.rows:
        answers: Any = row.cells[column]
        names = ascii_uppercase
        items = answers if isinstance(answers, list) else [None]
        if all(isinstance(item, Mapping) and "text" in item for item in items):
            answers = pd.DataFrame(answers).to_dict("list")
        if isinstance(answers, Mapping) and _is_lettered(answers):
            answers = [answer for answer in answers.values() if not tables.is_blank(answer)]
        if isinstance(answers, Mapping):
            answers, names = answers.get("text"), answers.get("label", names)
        if not _is_list(answers):
            raise FileError(
                f"{table.source}, {row.place}: {brief(table.columns[column])} is "
                f"{brief(row.cells[column])}, not a list. Save the questions as JSON, or give each "
                f"choice a column (A, B, …). If these are labelled texts, give {option('text')}."
            )
        questions.append(_Question(row, column, list(answers), [*map(str, names)]))
    return questions


def _spread(table: Table) -> list[_Question]:
    """Choices in a column each. A question may leave the last of them empty."""
    matches = {i: _ONE_CHOICE.fullmatch(column_key(name)) for i, name in enumerate(table.columns)}
    marks = {index: match[1] or match[2] for index, match in matches.items() if match}
    columns = sorted(marks, key=marks.__getitem__)
    questions = []
    for row in table.rows:
        filled = list(columns)
        while filled and tables.is_blank(row.cells[filled[-1]]):
            filled.pop()
        answers = [table.text(row, column) for column in filled]
        questions.append(_Question(row, columns[0], answers, list(ascii_uppercase)))
    return questions


def _keyed(table: Table, questions: list[_Question], label: str | None) -> list[set[int]]:
    """The index of each right answer, by the one reading of the key that fits every question."""
    remedy = f"Name the column that gives the right answer with {option('label')}."
    column = table.require(named(label, "label", _KEY), remedy)
    keys = [label_key(table.text(question.row, column)) for question in questions]
    readings: dict[str, Callable[[_Question], list[Any]]] = {
        "the answer's text": lambda question: question.answers,
        "a letter": lambda question: question.names[: len(question.answers)],
        "a letter in brackets": lambda q: [f"({name})" for name in q.names[: len(q.answers)]],
        "a count from 0": lambda question: list(range(len(question.answers))),
        "a count from 1": lambda question: list(range(1, len(question.answers) + 1)),
    }
    fitting: dict[tuple[int, ...], str] = {}
    furthest = 0
    for name, reading in readings.items():
        indices = []
        for question, key in zip(questions, keys, strict=True):
            possible = [label_key(str(value)) for value in reading(question)]
            if key not in possible:
                break
            indices.append(possible.index(key))
        furthest = max(furthest, len(indices))
        if len(indices) == len(questions):
            fitting.setdefault(tuple(indices), name)
    name = brief(table.columns[column])
    if not fitting:
        row = questions[furthest].row
        raise FileError(
            f"{table.source}, {row.place}: {name} is {brief(row.cells[column])}, which is none of "
            "that question's choices. Give every right answer alike: by letter, number or text."
        )
    if len(fitting) > 1:
        raise FileError(
            f"{table.source}: {name} could be {' or '.join(fitting.values())}. "
            "Give the right answers as letters: A for the first choice."
        )
    return [{index} for index in next(iter(fitting))]
