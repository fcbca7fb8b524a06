"""Which texts are not independent of each other, and how to divide them without a leak."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Bool, Int
from scipy.cluster.hierarchy import DisjointSet

from steerlens.data.texts import Text

Codes = Int[np.ndarray, " text"]
Flags = Bool[np.ndarray, " text"]

_FEW_QUESTIONS = 4  # Fewer questions than this are a setting, such as "Tell me something."
_COMMON_WORD = 50  # A word in more texts than this says nothing of a text's twin.
_TWINS = 0.3  # the least cosine between the rare words of twins


@dataclass(frozen=True)
class Relations:
    """Labels for each text, the positive ones first.

    A unit joins the halves of a pair, duplicates, answers to one question and, among unpaired
    texts, twins. A factor is one column of `Pairs.groups`.
    """

    positive: Flags
    units: Codes
    factors: tuple[Codes, ...]

    @classmethod
    def of(
        cls,
        positive: Sequence[str],
        negative: Sequence[str],
        paired: bool,
        groups: Sequence[tuple[Hashable, ...]] | None,
        identities: Sequence[Hashable] | None = None,
    ) -> Self:
        """Texts with equal `identities`, by default their strings, are duplicates."""
        texts, count = [Text.of(text) for text in (*positive, *negative)], len(positive)
        linked = DisjointSet(range(len(texts)))
        questions = [text.question for text in texts]
        for keys in (identities or texts, questions * (len({*questions}) >= _FEW_QUESTIONS)):
            first: dict[Hashable, int] = {}
            for index, key in enumerate(keys):
                linked.merge(index, first.setdefault(key, index) if key else index)
        for a, b in enumerate(range(count, 2 * count)) if paired else _twins(texts, count):
            linked.merge(a, b)
        factors = tuple(codes(labels * (1 + paired)) for labels in zip(*groups or (), strict=True))
        units = codes(linked[index] for index in range(len(texts)))
        return cls(np.arange(len(texts)) < count, units, factors)

    def divide(self, fraction: float, rng: np.random.Generator) -> tuple[Flags, Flags] | None:
        """Two parts with no unit or group in common, the second being about `fraction` of both.

        With crossed factors, a text that has a label from each part is in neither. None means
        that a part would lack a side.
        """
        factors = self.factors if len(self.factors) > 1 else (self.independent,)
        odds = (fraction / (1 - fraction)) ** (1 / len(factors))
        drawn = np.stack([self._draw(own, odds / (1 + odds), rng) for own in factors])
        second = np.asarray(drawn.all(0))
        first = ~drawn.any(0) & ~np.isin(self.units, self.units[second])
        whole = all(len({*self.positive[part]}) == 2 for part in (first, second))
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
        """A random `share` of the labels that are on each side, and of those on both."""
        sides = np.sign(np.bincount(labels, self.positive) / np.bincount(labels) - 0.5)
        chosen = []
        for side in np.unique(sides):
            own = rng.permutation(np.flatnonzero(sides == side))
            chosen += [*own[: min(max(round(share * len(own)), 1), len(own) - 1)]]
        return np.isin(labels, chosen)


def codes(labels: Iterable[Hashable]) -> Codes:
    """Number labels in the order of their first use."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(label, len(numbers)) for label in labels])


def _twins(texts: Sequence[Text], count: int) -> Iterator[tuple[int, int]]:
    """Texts on opposite sides that are each other's closest match in their rare words."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    words = [f"{text.question} {text.response}" for text in texts]
    try:
        rows = TfidfVectorizer(max_df=_COMMON_WORD).fit_transform(words)
    except ValueError:  # No text has a rare word.
        return
    cosines = (rows[:count] @ rows[count:].T).tocsr()
    nearest, back = (np.asarray(cosines.argmax(axis)).ravel() for axis in (1, 0))
    close = cosines.max(1).toarray().ravel() >= _TWINS
    for index in np.flatnonzero(close & (back[nearest] == np.arange(count))):
        yield int(index), count + int(nearest[index])
