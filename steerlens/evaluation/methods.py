"""`Method`: a way of fitting, measured so that its intervals cover the draw of the pairs too.

The pairs are split into halves several times, and each half is fitted. Half the gap between two
halves' effects varies as the whole fit's effect does from one draw of pairs to the next
(McCarthy, 1969). Each split is measured on a few prompts of its own, which keeps the cost low.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from steerlens.data import Pairs, check_pairs
from steerlens.errors import InputError
from steerlens.steering import Intervention, Steering
from steerlens.storage.conditions import name_interventions

SPLITS, _FEWEST = 6, 6
_MEASURED = 3 / 4  # of the prompts, each under one split's two halves

Named = dict[str, Intervention]


@dataclass(frozen=True, eq=False)
class Method:
    """`fit(pairs)` gives a steering. Give this to `sweep` or `evaluate` in that steering's place.

    `fit` is called on the pairs, and on 12 halves of them.
    """

    fit: Callable[[Pairs], Steering]
    pairs: Pairs

    def __post_init__(self) -> None:
        check_pairs(self.pairs)
        if not callable(self.fit):
            raise InputError("fit must be a function, such as lambda p: sl.extract(model, p)[9].")

    @cached_property
    def fits(self) -> list[Steering]:
        """That of all the pairs, and then those of each split's two halves."""
        splits = [self.pairs.divide(0.5, seed) for seed in range(SPLITS)]
        if not all(splits):
            raise InputError("A Method needs pairs that can be split in half. Give more of them.")
        halves = [self.pairs.select(half) for split in splits for half in split or ()]
        return list(map(self.fit, [self.pairs, *halves]))


def with_halves(given: Any, *how: Any) -> tuple[Named, dict[str, list[Intervention]]]:
    """`name_interventions`, with each method's own fit in its place. Also give its halves."""
    given = [given] if isinstance(given, Method) else given
    items = given.values() if isinstance(given, dict) else given
    if not (isinstance(given, dict | list | tuple) and any(isinstance(i, Method) for i in items)):
        return name_interventions(given, *how), {}

    def named(number: int) -> Named:
        fitted: Any = [item.fits[number] if isinstance(item, Method) else item for item in items]
        as_given = dict(zip(given, fitted, strict=True)) if isinstance(given, dict) else fitted
        return name_interventions(as_given, *how)

    whole, *others = map(named, range(1 + 2 * SPLITS))
    halves = zip(whole, zip(*(each.values() for each in others), strict=True), strict=True)
    return whole, {name: list(own) for name, own in halves if set(own) != {whole[name]}}


def dealt(keys: Sequence[str], facts: Mapping[str, Mapping[str, Any]]) -> list[list[str]]:
    """The prompts on which each split is measured. A question's pairs stay together."""
    hands: list[list[str]] = [[] for _ in range(SPLITS)]
    questions = {key: facts.get(key, {}).get("question_key") for key in keys}
    pairs = {key: question for key, question in questions.items() if question}
    others = {key: key for key in keys if key not in pairs}  # prompts, or neutral texts
    if (count := len(set((pairs or others).values()))) < _FEWEST:
        raise InputError(f"A Method needs at least {_FEWEST} prompts or test pairs, not {count}.")
    for units in (pairs, others):
        order = np.random.default_rng(0).permutation(sorted(set(units.values()))).tolist()
        used = order[: int(_MEASURED * len(order))]
        splits = {unit: n % np.clip(len(used) // 2, 1, SPLITS) for n, unit in enumerate(used)}
        for key, unit in units.items():
            if unit in splits:
                hands[splits[unit]].append(key)
    return hands
