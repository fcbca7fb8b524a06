"""Decide which rows of a two-valued label column are positive."""

import math

from steerlens.errors import FileError
from steerlens.pairs.table import Table, brief, option

_POSITIVE: set[str | float] = {1.0, "true", "positive", "pos"}


def positive_rows(table: Table, column: int, positive_label: object) -> list[bool]:
    """For each row, whether it is on the positive side."""
    labels = []
    first_seen: dict[str | float, str] = {}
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


def _choose(labels: set[str | float], positive_label: object) -> str | float | None:
    if positive_label is not None:
        wanted = _label_key(str(positive_label))
        return wanted if wanted in labels else None
    # Beside 2 or 5, a 1 is usually the worst rating, so it proves nothing.
    if any(isinstance(label, float) and label not in (-1, 0, 1) for label in labels):
        return None
    positive = labels & _POSITIVE
    return positive.pop() if len(positive) == 1 else None


def _label_key(text: str) -> str | float:
    """One value for each label: TRUE and true are the same, as are 1, 1.0 and 1,0."""
    key = text.strip().casefold()
    try:
        number = float(key.replace(",", ".").replace("−", "-"))
    except ValueError:
        return key
    return number if math.isfinite(number) else key
