"""Texts that carry more than one label."""

import warnings
from collections.abc import Hashable, Sequence

from steerlens.errors import SteerlensWarning, brief

_SHOWN = 3


def report_conflicts(
    texts: Sequence[str], labels: Sequence[Hashable], places: Sequence[str], stacklevel: int
) -> None:
    """Warn of such texts, with the places of two copies of each."""
    firsts: dict[str, int] = {}
    conflicts: dict[str, str] = {}
    for row, text in enumerate(texts):
        first = firsts.setdefault(text, row)
        if labels[first] != labels[row]:
            conflicts.setdefault(text, " and ".join(dict.fromkeys([places[first], places[row]])))
    if not conflicts:
        return
    examples = [f"{brief(text)} ({where})" for text, where in list(conflicts.items())[:_SHOWN]]
    if len(conflicts) > _SHOWN:
        examples.append("…")
    subject = "1 text carries" if len(conflicts) == 1 else f"{len(conflicts):,} texts carry"
    warnings.warn(
        f"{subject} two labels: {'; '.join(examples)}. Both copies are kept. Remove the wrong one "
        "if it is a mistake.",
        SteerlensWarning,
        stacklevel=stacklevel + 1,
    )
