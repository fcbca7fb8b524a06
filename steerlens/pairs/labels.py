"""Decide which rows of a two-valued label column are positive."""

import re

from steerlens.errors import FileError
from steerlens.pairs.table import Table, brief, option

_POSITIVE = {"1", "true", "positive", "pos"}
_WHOLE_NUMBER = re.compile(r"(?:\+|(-))?0*(\d+)(?:[.,]0*)?")


def positive_rows(table: Table, column: int, positive_label: object) -> list[bool]:
    """For each row, whether it is on the positive side."""
    labels = []
    first_seen: dict[str, str] = {}
    for row in table.rows:
        value = row.cells[column]
        text = str(value) if isinstance(value, bool) else table.cell(row, column).text
        labels.append(_label_key(text))
        if labels[-1] not in first_seen:
            first_seen[labels[-1]] = f"{brief(text, 30)} (first in {row.place})"

    shown = ", ".join(list(first_seen.values())[:5]) + ", …" * (len(first_seen) > 5)
    found = f"{table.file}: column {brief(table.columns[column])} holds {shown}"
    if len(first_seen) != 2:
        raise FileError(
            f"{found}, but it needs exactly two values, not {len(first_seen):,}. Keep the rows of "
            f"two labels, or name another column with {option('label')}."
        )
    chosen = _choose(set(first_seen), positive_label)
    if chosen is None:
        missing = "" if positive_label is None else f", but not {brief(positive_label)}"
        raise FileError(f"{found}{missing}. Say which is positive with {option('positive_label')}.")
    return [label == chosen for label in labels]


def _choose(labels: set[str], positive_label: object) -> str | None:
    if positive_label is not None:
        wanted = _label_key(str(positive_label))
        return wanted if wanted in labels else None
    # Beside 2 or 5, a 1 is usually the worst rating, so it proves nothing.
    if any(label.isdecimal() and label not in ("0", "1") for label in labels):
        return None
    positive = labels & _POSITIVE
    return positive.pop() if len(positive) == 1 else None


def _label_key(text: str) -> str:
    """One spelling for each label: TRUE and true are the same, as are 1.0 and 1."""
    key = text.strip().casefold().replace("−", "-")
    number = _WHOLE_NUMBER.fullmatch(key)
    return "".join(number.groups("")) if number else key
