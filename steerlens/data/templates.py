"""Recover the template behind pairs that cross contexts with contrasts."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

_WORD = re.compile(r"\w+(?:['’]\w+)*|\S")


class _Filled(NamedTuple):
    before: list[str]
    contrast: tuple[str, str]
    after: list[str]


def template_groups(
    positive: Sequence[str], negative: Sequence[str]
) -> tuple[tuple[str, str], ...] | None:
    """Each pair's context and contrast, or None unless they form a grid."""
    pairs = list(map(_split, positive, negative))
    plus, minus = zip(*(pair.contrast for pair in pairs), strict=True)
    if {*plus} <= {*minus}:  # Words that change sides, such as yes and no, are no contrasts.
        return None
    grids = [grid for grid in (_labels(pairs), _labels(_widen(pairs))) if _is_grid(grid)]
    return min(grids, key=lambda grid: len({context for context, _ in grid}), default=None)


def _is_grid(groups: Sequence[tuple[str, str]]) -> bool:
    """Each context meets two contrasts and the reverse, and half of all combinations occur."""
    cells = set(groups)
    contexts = Counter(context for context, _ in cells)
    contrasts = Counter(contrast for _, contrast in cells)
    crossed = min(*contexts.values(), *contrasts.values()) >= 2
    return crossed and 2 * len(cells) >= len(contexts) * len(contrasts)


def _labels(pairs: Sequence[_Filled]) -> tuple[tuple[str, str], ...]:
    return tuple(
        (" ".join([*pair.before, "{}", *pair.after]), " / ".join(pair.contrast)) for pair in pairs
    )


def _split(positive: str, negative: str) -> _Filled:
    sides = [_WORD.findall(positive), _WORD.findall(negative)]
    start = _shared_start(sides)
    end = _shared_start([words[start:][::-1] for words in sides])
    plus, minus = (" ".join(words[start : len(words) - end]) for words in sides)
    return _Filled(sides[0][:start], (plus, minus), sides[0][len(sides[0]) - end :])


def _widen(pairs: Sequence[_Filled]) -> list[_Filled]:
    """Take out of the contexts the words that always come with a contrast, like "an" or "very"."""
    uses = defaultdict(list)
    for pair in pairs:
        uses[pair.contrast].append(pair)
    left = {key: _shared_start([use.before[::-1] for use in uses[key]]) for key in uses}
    right = {key: _shared_start([use.after for use in uses[key]]) for key in uses}
    return [
        _Filled(before[: len(before) - left[contrast]], contrast, after[right[contrast] :])
        for before, contrast, after in pairs
    ]


def _shared_start(texts: Sequence[list[str]]) -> int:
    """How many opening words all of `texts` share."""
    return len(list(takewhile(lambda words: len(set(words)) == 1, zip(*texts, strict=False))))
