"""Cross-validation folds. Each text is tested once, by a probe that saw nothing related to it."""

from typing import NamedTuple

import numpy as np

from steerlens.data.relations import Codes, Flags, Relations

# Parts per factor, by the number of factors. Every combination of parts is a fold.
_PARTS = {1: 5, 2: 3}


class Fold(NamedTuple):
    train: Flags
    test: Flags


def make_folds(related: Relations, rng: np.random.Generator) -> list[Fold] | None:
    """Return the folds, or None if one of them would have to train on a single side."""
    factors = related.factors or (related.units,)
    count = _PARTS.get(len(factors), 2)
    parts = np.stack([_deal(codes, related.positive, count, rng) for codes in factors], axis=1)
    folds = []
    for cell in np.unique(parts, axis=0):
        test = (parts == cell).all(1)
        train = (parts != cell).all(1) & ~np.isin(related.units, related.units[test])
        if len(set(related.positive[train])) < 2:
            return None
        folds.append(Fold(train, test))
    return folds


def shuffled(labels: Flags, folds: list[Fold], rng: np.random.Generator) -> Flags:
    """Shuffle labels within each fold's test set, so that every fold keeps its balance."""
    result = labels.copy()
    for fold in folds:
        result[fold.test] = rng.permutation(labels[fold.test])
    return result


def _deal(codes: Codes, positive: Flags, count: int, rng: np.random.Generator) -> Codes:
    """Deal clusters into parts at random. Sorting by side first gives each part its share."""
    sides = np.bincount(codes, weights=positive) / np.bincount(codes)
    order = np.lexsort((rng.random(len(sides)), sides))
    return order.argsort()[codes] % count
