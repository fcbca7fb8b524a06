"""Decide which rows of a two-valued label column are positive."""

import math

from steerlens.data.table import Table, option
from steerlens.errors import FileError, brief

_POSITIVE: set[str | float] = {1.0, "true", "positive", "pos"}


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
