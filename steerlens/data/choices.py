"""Answers that are letters, such as "(B)". `Pairs` builds its notion of multiple choice on this."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from steerlens.data.texts import Text

# A bare letter must be the whole answer. One in brackets may follow its question in one string.
_BARE = re.compile(r"\s*(?P<letter>[A-Z])[.)]?\s*")
_BRACKETED = re.compile(r"(?<!\S)\((?P<letter>[A-Za-z])\)\s*\Z")


class Letter(NamedTuple):
    """An answer such as "(B)" or "B", and whatever the response has before it."""

    letter: str
    lead: str


def letter_in(response: str) -> Letter | None:
    if found := _BARE.fullmatch(response) or _BRACKETED.search(response):
        return Letter(found["letter"], response[: found.start()].rstrip())
    return None


def right_letters(positive: Sequence[str], negative: Sequence[str]) -> tuple[str, ...] | None:
    """Each pair's positive letter, if the sides of every pair differ in a letter alone."""
    letters = []
    for pair in zip(positive, negative, strict=True):
        right, wrong = (letter_in(Text.of(text).response) for text in pair)
        if not (right and wrong) or right.lead != wrong.lead or right.letter == wrong.letter:
            return None
        letters.append(right.letter)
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
    return Text(text.rstrip(), text.prompt or answer.lead, text.messages)
