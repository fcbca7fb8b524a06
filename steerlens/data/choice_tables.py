"""Benchmark records: a question with its choices and a key, or with a score for each answer."""

import re
from collections.abc import Callable, Iterable, Mapping
from string import ascii_uppercase
from typing import Any, NamedTuple

import pandas as pd

from steerlens.data.entries import PROMPT, Entry, check_whole_question, prompt_column, read_entries
from steerlens.data.labels import label_key
from steerlens.data.table import (
    Header,
    Names,
    Row,
    Table,
    column_key,
    has_header,
    is_blank,
    named,
    option,
)
from steerlens.errors import FileError, brief

_CHOICES = ("choices", "options", "endings")
_SCORED = ("targets", "target_scores", "mc1_targets")
_KEY = ("label", "answer", "answerkey", "answer_key", "answer_idx", "gold", "correct", "target")
_OTHER_PROMPTS = ("input", "ctx", "query", "goal", "stem", "sentence")
_GAP = re.compile(r"(?<!\S)_(?!\w)")
_STEMS = ("choice", "option", "answer", "ending", "sol")
_ONE_CHOICE = re.compile(rf"(?:{'|'.join(_STEMS)})_?([0-9a-j])|([a-j])")
_RIGHT, _WRONG = (1.0, "true"), (0.0, "false")


class _Question(NamedTuple):
    row: Row
    column: int
    answers: list[Any]
    names: list[str]  # what the record itself calls each answer, or else A, B, C…


def choice_headers(label: str | None) -> list[Header]:
    """The columns that mark a table as one of questions and their choices."""
    key = named(label, "label", _KEY)
    return [
        (_CHOICES, key),
        (_choice_names("1", "a"), _choice_names("2", "b"), key),
        ((*_SCORED, *_CHOICES), (*PROMPT, *_OTHER_PROMPTS)),
    ]


def read_choices(
    table: Table, label: str | None, prompt: str | None, group: str | None
) -> tuple[list[Entry], list[Entry]]:
    """Each question's right answer, paired with each of its others."""
    listed = table.find((*_SCORED, *_CHOICES), "Keep one column of answers.")
    if listed is not None and all(_has_scores(row.cells[listed]) for row in table.rows):
        marked = [_scored(table, row, listed) for row in table.rows]
    else:
        questions = _spread(table) if listed is None else _listed(table, listed)
        marked = [
            (question, {index})
            for question, index in zip(questions, _keyed(table, questions, label), strict=True)
        ]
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
    entries = read_entries(table, asked, group, positives + negatives)
    return entries[: len(positives)], entries[len(positives) :]


def _question_column(table: Table, prompt: str | None) -> int:
    if (asked := prompt_column(table, prompt, ())) is not None:
        return asked
    remedy = f"Name the questions with {option('prompt')}, or texts with {option('text')}."
    if not has_header(table.columns, (_OTHER_PROMPTS,)):
        return table.require(PROMPT, remedy)  # Its first empty cell will be named.
    check_whole_question(table, asked := table.require(_OTHER_PROMPTS, remedy), (), "prompt")
    return asked


def _choice_names(digit: str, letter: str) -> Names:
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
        answers = [answer for answer, score in cell.items() if not is_blank(score)]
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
        if isinstance(answers, list) and all(
            isinstance(a, Mapping) and "text" in a for a in answers
        ):
            answers = pd.DataFrame(answers).to_dict("list")
        if isinstance(answers, Mapping) and _is_lettered(answers):
            answers = [answer for answer in answers.values() if not is_blank(answer)]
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
        while filled and is_blank(row.cells[filled[-1]]):
            filled.pop()
        answers = [table.text(row, column) for column in filled]
        questions.append(_Question(row, columns[0], answers, list(ascii_uppercase)))
    return questions


def _keyed(table: Table, questions: list[_Question], label: str | None) -> list[int]:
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
    return list(next(iter(fitting)))
