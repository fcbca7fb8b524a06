"""Which texts are not independent of each other, and how to divide them without a leak."""

import re
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, takewhile
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Int, Shaped
from scipy.cluster.hierarchy import DisjointSet

from steerlens.data.fingerprints import Fingerprint
from steerlens.data.texts import Text
from steerlens.errors import InputError, check_count, warn

Codes = Int[np.ndarray, " text"]
Flags = Bool[np.ndarray, " text"]
Parts = tuple[Flags, Flags]

_FEW_QUESTIONS = 4  # Fewer questions than this are a setting, such as "Tell me something."
_COMMON_WORD = 50  # A word in more texts than this says nothing of a text's twin.
_TWINS = 0.3  # the least cosine between the rare words of twins
_COMPARED_AT_ONCE = 2000  # texts
SplitBy = int | str | None
"""A column of `groups`: its index, or "context" or "contrast" for a template's two."""

_TEMPLATE_FACTORS = ("context", "contrast")
_WORD = re.compile(r"\w+(?:['’]\w+)*|\S")


@dataclass(frozen=True)
class Relations:
    """Codes for each text.

    `classes` counts from 0: for pairs, 1 is the positive side, and numbers are all of class 0.
    A unit joins the halves of a pair, duplicates, answers to one question and, among unpaired
    texts, twins. A factor is one column of the groups.
    """

    classes: Codes
    units: Codes
    factors: tuple[Codes, ...]

    @classmethod
    def of(
        cls,
        texts: Sequence[Text],
        targets: Shaped[np.ndarray, " text"],
        paired: bool,
        groups: Sequence[tuple[Hashable, ...]] | None,
        identities: Sequence[Hashable] | None = None,
        numbers: bool = False,
    ) -> Self:
        """`targets` are class codes or `numbers`. If `paired`, each half of `texts` is a side.

        Texts with equal `identities`, by default their strings, are duplicates.
        """
        links = [_repeats(identities or texts)]
        questions = [text.question for text in texts]
        if len(set(questions)) >= _FEW_QUESTIONS:
            links.append(_repeats(questions))
        half = len(texts) // 2
        links.append(enumerate(range(half, len(texts))) if paired else _twins(texts, targets))
        linked = DisjointSet(range(len(texts)))
        for a, b in chain(*links):
            linked.merge(a, b)
        return cls(
            classes=np.zeros(len(texts), int) if numbers else targets,
            units=codes(linked[index] for index in range(len(texts))),
            factors=tuple(codes(labels) for labels in zip(*groups or (), strict=True)),
        )

    @property
    def positive(self) -> Flags:
        """Where there are two classes, which texts are of the second."""
        return self.classes == 1

    def divide(self, fraction: float, rng: np.random.Generator) -> Parts | None:
        """Two parts with no unit or group in common, the second being about `fraction` of both.

        With crossed factors, a text that has a label from each part is in neither. None means
        that a part would lack a class.
        """
        factors = self.factors if len(self.factors) > 1 else (self.independent,)
        odds = (fraction / (1 - fraction)) ** (1 / len(factors))
        drawn = np.stack([self._draw(labels, odds / (1 + odds), rng) for labels in factors])
        second = np.asarray(drawn.all(0))
        first = ~drawn.any(0) & ~np.isin(self.units, self.units[second])
        whole = all({*self.classes[part]} == {*self.classes} for part in (first, second))
        return (first, second) if whole else None

    @property
    def independent(self) -> Codes:
        """Units, joined by the factor that has the fewest labels."""
        if not self.factors:
            return self.units
        labels = ~min(self.factors, key=np.max)  # negative, and so apart from the units
        linked = DisjointSet([*self.units, *labels])
        for unit, label in zip(self.units, labels, strict=True):
            linked.merge(unit, label)
        return codes(linked[unit] for unit in self.units)

    def _draw(self, labels: Codes, share: float, rng: np.random.Generator) -> Flags:
        """A random `share` of the labels that are mostly of each class, and of those tied."""
        counts = np.zeros((labels.max() + 1, self.classes.max() + 1), np.int32)
        np.add.at(counts, (labels, self.classes.astype(int)), 1)
        tied = (counts == counts.max(1, keepdims=True)).sum(1) > 1
        strata = np.where(tied, 0.5, counts.argmax(1))
        chosen: list[int] = []
        for stratum in np.unique(strata):
            members = rng.permutation(np.flatnonzero(strata == stratum))
            wanted = max(round(share * len(members)), 1)
            chosen.extend(members[: min(wanted, len(members) - 1)])
        return np.isin(labels, chosen)


def codes(labels: Iterable[Hashable]) -> Codes:
    """Number labels in the order of their first use."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(label, len(numbers)) for label in labels])


def _repeats(keys: Iterable[Hashable]) -> Iterator[tuple[int, int]]:
    """Each index whose key is not empty, with the first index that has the same key."""
    firsts: dict[Hashable, int] = {}
    for index, key in enumerate(keys):
        if key:
            yield index, firsts.setdefault(key, index)


def _twins(
    texts: Sequence[Text], targets: Shaped[np.ndarray, " text"]
) -> Iterator[tuple[int, int]]:
    """Texts that are each other's closest match in their rare words, among other labels' texts."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    words = [f"{text.question} {text.response}" for text in texts]
    try:
        rows = TfidfVectorizer(max_df=_COMMON_WORD).fit_transform(words)
    except ValueError:  # No text has a rare word.
        return
    columns = rows.T.tocsr()
    nearest: dict[int, int] = {}
    for start in range(0, len(texts), _COMPARED_AT_ONCE):
        cosines = (rows[start : start + _COMPARED_AT_ONCE] @ columns).tocoo()
        ours, theirs = start + cosines.row, cosines.col
        close = (cosines.data >= _TWINS) & (targets[ours] != targets[theirs])
        ours, theirs = ours[close], theirs[close]
        # The last entry for a text stays: its closest match, and of equals the first.
        order = np.lexsort((-theirs, cosines.data[close]))
        nearest.update(zip(ours[order].tolist(), theirs[order].tolist(), strict=True))
    yield from ((a, b) for a, b in nearest.items() if a < b and nearest.get(b) == a)


class Splittable(ABC):
    """What `Pairs` and `Labelled` share: texts that can be recognised, and parted safely."""

    @abstractmethod
    def with_template_groups(self) -> Self: ...
    @abstractmethod
    def relations(self) -> Relations: ...
    @abstractmethod
    def select(self, chosen: Flags) -> Self: ...

    @cached_property
    def fingerprint(self: Any) -> str | None:
        """The record of these texts that a vector from them keeps."""
        return Fingerprint.of(self.texts).stored()

    def split(self, fraction: float, seed: int = 0, *, by: SplitBy = None) -> tuple[Self, Self]:
        """Return (train, test), with about `fraction` in test, and nothing related on both sides.

        Pairs, duplicates, twins, groups and answers to one question stay together, and each part
        has every class. Where factors cross, a text that would share a label with both parts is
        left out. `by` holds out one factor alone, and loses none: "context", "contrast", or its
        index in `groups`.
        """
        if not (isinstance(fraction, Real) and 0 < fraction < 1):
            raise InputError(f"fraction is the test part's share, from 0 to 1, not {fraction!r}.")
        if (parts := self.divide(fraction, check_count("seed", seed, 0), by)) is None:
            raise InputError(
                "These texts cannot be split, because a part would be empty or lack a class. Give "
                "more texts, in more groups, or pass paired=False if texts recur from pair to pair."
            )
        train, test = parts
        if left_out := int((~train & ~test).sum()):
            warn(
                f"{left_out:,} of {len(train):,} texts share a group with both parts, and are in "
                "neither. To lose none, hold out one factor alone: by='context' or by='contrast' "
                "for a template, or its index in the groups."
            )
        # A part is too small to show its template again.
        data = self.with_template_groups() if left_out or by is not None else self
        return data.select(train), data.select(test)

    def divide(self, fraction: float, seed: int = 0, by: SplitBy = None) -> Parts | None:
        """Which of `texts` are in each part of `split`, or None if it cannot be done."""
        grouped = self.with_template_groups()
        related = grouped.relations() if by is None else _by_one_factor(grouped.relations(), by)
        parts = related.divide(fraction, np.random.default_rng(seed))
        if parts or by is not None or grouped is self:
            return parts
        # A recovered template may be too sparse to hold out. Groups that the caller gave must hold.
        return self.relations().divide(fraction, np.random.default_rng(seed))


def _by_one_factor(related: Relations, by: int | str) -> Relations:
    count = len(related.factors)
    if not count:
        raise InputError(
            "by= names a factor of the groups, and these texts have none and form no grid. "
            "Leave it out, or give groups."
        )
    if count == len(_TEMPLATE_FACTORS) and by in _TEMPLATE_FACTORS:
        index = _TEMPLATE_FACTORS.index(str(by))
    else:
        index = check_count("by, unless it is a grid's 'context' or 'contrast',", by, 0, count - 1)
    return replace(related, factors=(related.factors[index],))


class _Filled(NamedTuple):
    before: list[str]
    contrast: tuple[str, str]
    after: list[str]

    def group(self) -> tuple[str, str]:
        return " ".join([*self.before, "{}", *self.after]), " / ".join(self.contrast)


def template_groups(
    positive: Sequence[str], negative: Sequence[str]
) -> tuple[tuple[str, str], ...] | None:
    """Each pair's context and contrast, or None unless they form a grid."""
    pairs = list(map(_split, positive, negative))
    plus, minus = zip(*(pair.contrast for pair in pairs), strict=True)
    if {*plus} <= {*minus}:  # Words that change sides, such as yes and no, are no contrasts.
        return None
    grids = filter(_is_grid, (tuple(map(_Filled.group, each)) for each in (pairs, _widen(pairs))))
    return min(grids, key=lambda grid: len({context for context, _ in grid}), default=None)


def _is_grid(groups: Sequence[tuple[str, str]]) -> bool:
    """Each context meets two contrasts and the reverse, and half of all combinations occur."""
    cells = set(groups)
    contexts = Counter(context for context, _ in cells)
    contrasts = Counter(contrast for _, contrast in cells)
    crossed = min(*contexts.values(), *contrasts.values()) >= 2
    return crossed and 2 * len(cells) >= len(contexts) * len(contrasts)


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
