"""Which texts are not independent of each other, and how to divide them without a leak."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np
from jaxtyping import Bool, Int, Shaped
from scipy.cluster.hierarchy import DisjointSet

from steerlens.data.texts import Text

Codes = Int[np.ndarray, " text"]
Flags = Bool[np.ndarray, " text"]

_FEW_QUESTIONS = 4  # Fewer questions than this are a setting, such as "Tell me something."
_COMMON_WORD = 50  # A word in more texts than this says nothing of a text's twin.
_TWINS = 0.3  # the least cosine between the rare words of twins
_COMPARED_AT_ONCE = 2000  # texts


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

    def divide(self, fraction: float, rng: np.random.Generator) -> tuple[Flags, Flags] | None:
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
