"""Recover the template behind pairs that cross contexts with contrasts."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

_WORD = re.compile(r"\w+(?:['’]\w+)*|\S")


def template_groups(
    positive: Sequence[str], negative: Sequence[str]
) -> tuple[tuple[str, str], ...] | None:
    """Each pair's context and contrast, or None unless they form a grid.

    In a grid, every context meets at least two contrasts, every contrast meets at least two
    contexts, and at least half of all combinations occur.
    """
    groups = tuple(map(_split, positive, negative))
    cells = set(groups)
    contexts = Counter(context for context, _ in cells)
    contrasts = Counter(contrast for _, contrast in cells)
    crossed = min(*contexts.values(), *contrasts.values()) >= 2
    return groups if crossed and 2 * len(cells) >= len(contexts) * len(contrasts) else None


def _split(positive: str, negative: str) -> tuple[str, str]:
    first, second = _WORD.findall(positive), _WORD.findall(negative)
    before = _shared_start(first, second)
    first, second = first[len(before) :], second[len(before) :]
    after = _shared_start(first[::-1], second[::-1])[::-1]
    middles = (" ".join(words[: len(words) - len(after)]) for words in (first, second))
    return " ".join([*before, "{}", *after]), " / ".join(middles)


def _shared_start(first: list[str], second: list[str]) -> list[str]:
    both = zip(first, second, strict=False)
    return [word for word, _ in takewhile(lambda words: words[0] == words[1], both)]
