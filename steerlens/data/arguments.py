"""From the lists that `Pairs` and `Labelled` are given to checked texts, letters and groups."""

import re
from collections.abc import Hashable, Iterable, Sequence, Set
from typing import Any

from steerlens.data.texts import Text, as_list, check_whole
from steerlens.errors import InputError, brief, warn

Groups = tuple[tuple[Hashable, ...], ...]
"""For each pair or text, one label for each factor."""
_SHOWN = 3
# A bare letter must be the whole answer. One in brackets may follow its question in one string.
_BARE = re.compile(r"\s*(?P<letter>[A-Z])[.)]?\s*")
_BRACKETED = re.compile(r"(?<!\S)\((?P<letter>[A-Za-z])\)\s*\Z")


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
    given: Iterable[str], positive: tuple[str, ...], negative: tuple[str, ...], paired: bool
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Both sides, as texts that know their prompts."""
    prompts, texts, count = checked_texts("prompts", given), positive + negative, len(positive)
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
    if conflicts:
        first_few = list(conflicts.items())[:_SHOWN]
        examples = "; ".join(f"{brief(text)} ({where})" for text, where in first_few)
        subject = "1 text carries" if len(conflicts) == 1 else f"{len(conflicts):,} texts carry"
        kept = "Both copies are kept. Remove the wrong one if it is a mistake."
        warn(f"{subject} two labels: {examples}. {kept}", stacklevel + 1)


def letter_in(response: str) -> tuple[str, str] | None:
    """What comes before an answer such as "(B)" or "B", and its letter."""
    found = _BARE.fullmatch(response) or _BRACKETED.search(response)
    return found and (response[: found.start()].rstrip(), found["letter"])


def right_letters(positive: Sequence[str], negative: Sequence[str]) -> tuple[str, ...] | None:
    """Each pair's positive letter, if the sides of every pair differ in a letter alone."""
    letters = []
    for pair in zip(positive, negative, strict=True):
        right, wrong = (letter_in(Text.of(text).response) for text in pair)
        if not (right and wrong) or right[0] != wrong[0] or right == wrong:
            return None
        letters.append(right[1])
    return tuple(letters)


def read_by_letter(
    positive: tuple[str, ...], negative: tuple[str, ...], paired: bool
) -> tuple[tuple[str, ...], tuple[str, ...], str]:
    """Both sides, and the ending to leave unread: ")", if that only ever closes a letter answer.

    A question and its letter that were typed as one string are parted, as a table has them.
    """
    if paired and right_letters(positive, negative):
        positive, negative = tuple(map(_parted, positive)), tuple(map(_parted, negative))
    responses = (Text.of(text).response for text in positive + negative)
    bracketed = [response for response in responses if response.rstrip().endswith(")")]
    return positive, negative, ")" if bracketed and all(map(letter_in, bracketed)) else ""


def _parted(answered: str) -> Text:
    text = Text.of(answered)
    answer = letter_in(text.response)
    if answer is None or text.chat is not None:
        return text
    return Text(text.rstrip(), text.prompt or answer[0], text.messages)
