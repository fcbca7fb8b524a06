"""Cross-validation folds. Each text is tested once, by a probe that saw nothing related to it."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Shaped

from steerlens.data.relations import Codes, Flags, Relations

Targets = Shaped[np.ndarray, " text"]
"""Each text's class, counted from 0, or its number."""

# Parts per factor, by the number of factors. Every combination of parts is a fold.
_PARTS = {1: 5, 2: 3}
_INNER_PARTS = {1: 3}


class Fold(NamedTuple):
    train: Flags
    test: Flags


def make_folds(related: Relations, rng: np.random.Generator) -> list[Fold] | None:
    """Return the folds, or None if one of them would have to train without a class."""
    return _folds(related, _PARTS, rng)


def inner_folds(related: Relations, among: Flags, rng: np.random.Generator) -> list[Fold] | None:
    """Fewer folds, of the texts `among` alone, on which to choose a setting.

    Where those have too few groups to hold any out, their units serve.
    """
    classes, units, *factors = (
        np.unique(codes[among], return_inverse=True)[1]
        for codes in (related.classes, related.units, *related.factors)
    )
    grouped = _folds(Relations(classes, units, tuple(factors)), _INNER_PARTS, rng)
    return grouped or _folds(Relations(classes, units, ()), _INNER_PARTS, rng)


def shuffled(targets: Targets, folds: list[Fold], rng: np.random.Generator) -> Targets:
    """Shuffle labels within each fold's test set, so that every fold keeps its balance."""
    result = targets.copy()
    for fold in folds:
        result[fold.test] = rng.permutation(targets[fold.test])
    return result


def _folds(
    related: Relations, parts_by_factors: dict[int, int], rng: np.random.Generator
) -> list[Fold] | None:
    factors, classes = related.factors or (related.units,), related.classes.astype(int)
    count = parts_by_factors.get(len(factors), 2)
    parts = np.stack([_deal(codes, classes, count, rng) for codes in factors], axis=1)
    folds = []
    for cell in np.unique(parts, axis=0):
        test = (parts == cell).all(1)
        train = (parts != cell).all(1) & ~np.isin(related.units, related.units[test])
        if train.sum() < 2 or len(np.unique(classes[train])) <= classes.max():
            return None
        folds.append(Fold(train, test))
    return folds


def _deal(codes: Codes, classes: Codes, count: int, rng: np.random.Generator) -> Codes:
    """Deal clusters into parts at random. Sorting by class first gives each part its share."""
    sizes = np.bincount(codes)
    shares = [np.bincount(codes, classes == code) / sizes for code in range(1, classes.max() + 1)]
    order = np.lexsort((rng.random(len(sizes)), *shares))
    return order.argsort()[codes] % count
