"""Checks on the lists from which `Pairs` and `Labelled` are built."""

import warnings
from collections.abc import Hashable, Iterable, Sequence, Set
from typing import Any

from steerlens.data.texts import Text, as_list, check_whole
from steerlens.errors import InputError, SteerlensWarning, brief

Groups = tuple[tuple[Hashable, ...], ...]
"""For each pair or text, one label for each factor."""
_SHOWN = 3


def ordered_list(name: str, values: Any) -> list[Any]:
    if isinstance(values, Set):
        raise InputError(f"{name} must be a list, not set, which has no order.")
    return as_list(values, name)


def checked_texts(name: str, values: Iterable[str]) -> tuple[str, ...]:
    texts = ordered_list(name, values)
    if not texts:
        raise InputError(f"{name} is empty. Give at least one text.")
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise InputError(f"{name}[{index}] is {brief(text)}, not a string. Give only texts.")
        if not text.strip():
            raise InputError(f"{name}[{index}] is blank. Fill it in or remove it.")
        check_whole(text, f"{name}[{index}]")
    return tuple(text if isinstance(text, Text) else str(text) for text in texts)


def checked_groups(values: Iterable[Any], count: int, unit: str) -> Groups:
    groups = tuple(
        tuple(labels) if isinstance(labels, Iterable) and not isinstance(labels, str) else (labels,)
        for labels in ordered_list("groups", values)
    )
    check_one_each("groups", groups, count, unit)
    for index, labels in enumerate(groups):
        plain = all(isinstance(label, Hashable) for label in labels)
        if not labels or len(labels) != len(groups[0]) or not plain:
            raise InputError(
                f"groups[{index}] is {brief(labels)}. Give every {unit} the same number of "
                "labels, each a string or a number."
            )
    return groups


def check_one_each(name: str, values: Sequence[object], count: int, unit: str) -> None:
    if len(values) != count:
        raise InputError(
            f"There are {len(values):,} {name} for {count:,} {unit}s. Give one per {unit}."
        )


def unzipped(rows: Any) -> tuple[list[str], list[str]]:
    """The two sides of a list of (positive, negative)."""
    listed = ordered_list("The pairs", rows)
    for index, row in enumerate(listed):
        ordered = hasattr(row, "__getitem__") and not isinstance(row, str | dict)
        if not ordered or len(row) != 2:
            raise InputError(
                f"Item {index} is {brief(row)}, not a (positive, negative) pair. Give the negative "
                "texts too, as in Pairs(positive, negative), or records to Pairs.from_table."
            )
    return [positive for positive, _ in listed], [negative for _, negative in listed]


def with_prompts(
    prompts: tuple[str, ...], positive: tuple[str, ...], negative: tuple[str, ...], paired: bool
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Both sides, as texts that know their prompts."""
    texts, count = positive + negative, len(positive)
    one_each = prompts + prompts if paired and len(prompts) == count else prompts
    check_one_each("prompts", one_each, len(texts), "text")
    prompted = []
    for index, (prompt, text) in enumerate(zip(map(Text.of, one_each), texts, strict=True)):
        if not (text.startswith(prompt) and text[len(prompt) :].strip()):
            raise InputError(
                f"prompts[{index % len(prompts)}], {brief(prompt)}, must start both texts of its "
                "pair and leave a response. Give full texts: the prompt followed by the response."
            )
        prompted.append(Text(text, prompt, prompt.messages, prompt.chat))
    return tuple(prompted[:count]), tuple(prompted[count:])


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
