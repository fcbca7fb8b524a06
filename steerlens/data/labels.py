"""What a column of labels holds: classes, numbers, or the two sides of pairs."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from numbers import Real
from typing import Any, Literal, get_args

import numpy as np

from steerlens.data.tables import Table, is_blank, option
from steerlens.errors import FileError, InputError, brief, check_choice, listing, warn

LabelKind = Literal["classes", "numbers"]
Label = Any
"""A string, a bool or a number. The labels of one `Labelled` can be sorted together."""

_MARKS_OF_MISSING = {"na", "n/a", "#n/a", "nan", "null", "?", "-", "–", "—"}
_TOTAL = re.compile(r"((grand )?totals?|sum|average|mean):?")
_TRUTHS = {"true": True, "false": False}
_SPACED_THOUSANDS = re.compile(r"(?<=\d)[\s'’](?=\d{3})")
_PLAIN = re.compile(r"[-−+]?(0|[1-9]\d*)([.,]0+|\.\d*[1-9])?")  # A class 007 keeps its name.
_LISTED = re.compile(r"\d+(, ?[1-9]\d?)+")
_MAX_CLASSES = 1000
_NUMBER = r"[+-]?(?=[.,]?\d)(\d*|[1-9]\d?\d?([{0}]\d\d\d)+)([{1}]\d*)?(e[+-]?\d+)?"
# By the mark that sets off thousands, and then the decimal mark.
_NOTATIONS = {marks: re.compile(_NUMBER.format(*marks)) for marks in (",.", ".,")}
_POSITIVE: set[str | float] = {1.0, "true", "positive", "pos"}


def read_labels(
    given: Sequence[Any], places: Sequence[str], kind: LabelKind | None
) -> tuple[tuple[Label, ...], LabelKind]:
    """Each label's value, and their kind. `places` says where each one came from."""
    if kind is not None:
        check_choice("kind", kind, get_args(LabelKind))
    spelled = [_spelled(label, place, kind) for label, place in zip(given, places, strict=True)]
    if kind != "numbers":
        _check_one_each(spelled, places)
    numbers = _numbers(spelled, places, kind)
    if numbers is not None and kind is None:
        kind = _kind_of(numbers)
    if numbers is None or (kind == "classes" and not all(map(_PLAIN.fullmatch, spelled))):
        values = _names(spelled)
    elif kind == "classes":
        values = [int(number) if number.is_integer() else number for number in numbers]
    else:
        values = numbers
    if len(set(values)) < 2:
        raise InputError(f"Every label is {brief(values[0])}. Give texts with different labels.")
    if kind != "numbers":
        _check_sizes(values, places)
    return tuple(values), kind or "classes"


def find_class(label: Any, classes: Sequence[Label]) -> Label:
    """The class that `label` names, in any letter case."""
    for candidate in classes:
        if candidate == label or _key(str(candidate)) == _key(str(label)):
            return candidate
    raise InputError(f"There is no class {brief(label)}. The classes are {listing(classes)}.")


def check_no_total(texts: Sequence[str], numbers: Sequence[float], places: Sequence[str]) -> None:
    """Raise if the last row is a spreadsheet's sum or mean of the others."""
    if not _TOTAL.fullmatch(_key(texts[-1])):
        return
    *others, last = numbers
    if np.isclose(last, [np.sum(others), np.mean(others)], rtol=0.02).any():
        raise InputError(
            f"{places[-1]}: {brief(texts[-1])} sums up the other rows. Delete that row."
        )


def _key(label: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", label).casefold().split())


def _spelled(label: Any, place: str, kind: LabelKind | None) -> str:
    """A label as a file would have it, so that typed and read labels follow one rule."""
    if getattr(label, "ndim", None) == 0:  # from NumPy or torch
        label = label.item()
    if is_blank(label):
        raise InputError(f"{place}: the label is missing. Fill it in, or leave the text out.")
    if not isinstance(label, str | Real | np.bool_):
        raise InputError(f"{place}: the label is {brief(label)}. Give one class or one number.")
    spelled = str(label).strip()
    if _key(spelled) in _MARKS_OF_MISSING and kind != "classes":
        raise InputError(
            f"{place}: the label {brief(spelled)} seems to be missing. Fill it in, or leave the "
            "text out. If it is the name of a class, give kind='classes'."
        )
    return spelled


def _numbers(
    spelled: Sequence[str], places: Sequence[str], kind: LabelKind | None
) -> list[float] | None:
    """The labels as numbers, in the one notation that fits them all, or None if they are names."""
    plain = [_SPACED_THOUSANDS.sub("", _key(label)).replace("−", "-") for label in spelled]
    readings = [[_number(label, marks) for label in plain] for marks in _NOTATIONS]
    with_point, with_comma = readings
    best: list[Any] = min(readings, key=lambda numbers: numbers.count(None))
    if failed := best.count(None):
        if kind == "classes" or (kind is None and 2 * failed >= len(best)):
            return None
        row = best.index(None)
        raise InputError(
            f"{places[row]}: the label {brief(spelled[row])} is not a finite number, written like "
            "the others. Correct it, or give kind='classes' if the labels are names."
        )
    if None not in with_point + with_comma:
        for label, place, many, few in zip(spelled, places, with_point, with_comma, strict=True):
            if "," in label:
                raise InputError(
                    f"{place}: the label {brief(label)} could be {many:g} or {few:g}. Write the "
                    "numbers with a decimal point, and no mark between thousands."
                )
    return best


def _number(label: str, marks: str) -> float | None:
    if not _NOTATIONS[marks].fullmatch(label):
        return None
    thousands, decimal = marks[0], marks[1]
    number = float(label.replace(thousands, "").replace(decimal, "."))
    return number if math.isfinite(number) else None


def _kind_of(numbers: Sequence[float]) -> LabelKind:
    distinct = sorted(set(numbers))
    if len(distinct) <= 2:
        return "classes"
    if not all(number.is_integer() for number in distinct):
        return "numbers"
    raise InputError(
        f"The labels are the whole numbers {listing([*map(int, distinct)], 5)}, which could name "
        "classes or measure something. Say which with kind='classes' or kind='numbers'."
    )


def _names(spelled: Sequence[str]) -> list[Label]:
    """One name for each class: its most common spelling."""
    keys = [_key(label) for label in spelled]
    if set(keys) <= _TRUTHS.keys():
        return [_TRUTHS[key] for key in keys]
    names: dict[str, str] = {}
    merged = []
    for spelling, _ in Counter(spelled).most_common():
        if names.setdefault(_key(spelling), spelling) != spelling:
            merged.append(spelling)
    if merged:
        warn(
            f"Labels that differ only in case or spacing are one class, so {listing(merged)} joins "
            f"{listing([names[_key(label)] for label in merged])}. Rename any that is its own.",
            stacklevel=4,
        )
    return [names[key] for key in keys]


def _check_one_each(spelled: Sequence[str], places: Sequence[str]) -> None:
    """Beside whole numbers, "15,17" may be two classes, unless another comma is plainly decimal."""
    listed = [row for row, label in enumerate(spelled) if "," in label]
    parts = [spelled[row].split(",") for row in listed if _LISTED.fullmatch(spelled[row])]
    rising = [p for p in parts if p[0] != "0" and all(int(a) < int(b) for a, b in pairwise(p))]
    if 0 < len(listed) == len(rising) < len(spelled):
        raise InputError(
            f"{places[listed[0]]}: the label {brief(spelled[listed[0]])} could be two classes or "
            "one number. Give each text one class, or kind='numbers'."
        )


def _check_sizes(labels: Sequence[Label], places: Sequence[str]) -> None:
    if len(set(labels)) > _MAX_CLASSES:
        raise InputError(
            f"There are over {_MAX_CLASSES:,} classes. Merge some, or check the column."
        )
    if alone := [label for label, count in Counter(labels).items() if count < 2]:
        raise InputError(
            f"A class needs at least 2 texts, and there is only one of {listing(alone, 5)} "
            f"({places[labels.index(alone[0])]}). Correct the label, add texts, or leave it out."
        )


def positive_rows(table: Table, column: int, wanted: object) -> list[bool]:
    """For each row, whether it has the `wanted` label, or by default a plainly positive one."""
    labels = [label_key(table.text(row, column)) for row in table.rows]
    distinct = list(dict.fromkeys(labels))
    firsts = [table.rows[labels.index(label)] for label in distinct[:5]]
    shown = ", ".join(f"{brief(row.cells[column], 30)} (first in {row.place})" for row in firsts)
    found = f"{table.source}: column {brief(table.columns[column])} holds {shown}"
    if len(values := set(labels)) != 2:
        raise FileError(
            f"{found}, but it needs exactly two values, not {len(values):,}. Keep the rows of "
            f"two labels, or name another column with {option('label')}."
        )
    # Beside 2 or 5, a 1 is usually the worst rating, so it proves nothing.
    rated = any(isinstance(label, float) and label not in (-1, 0, 1) for label in values)
    chosen = values & (_POSITIVE if wanted is None else {label_key(str(wanted))})
    if len(chosen) != 1 or (rated and wanted is None):
        missing = "" if wanted is None else f", but not {brief(wanted)}"
        raise FileError(f"{found}{missing}. Say which is positive with {option('positive_label')}.")
    return [label in chosen for label in labels]


def label_key(text: str) -> str | float:
    """One value for each label: TRUE and true are the same, as are 1, 1.0 and 1,0."""
    key = text.strip().casefold()
    try:
        number = float(key.replace(",", ".").replace("−", "-"))
    except ValueError:
        return key
    return number if math.isfinite(number) else key
