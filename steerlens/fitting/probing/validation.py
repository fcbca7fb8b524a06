"""Cross-validation: every text's scores, from probes that saw nothing related to it."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from steerlens.data import Labelled, Pairs
from steerlens.data.relations import Flags, Relations
from steerlens.engine.batching import memory_budget
from steerlens.engine.gates import Scores
from steerlens.engine.reading import Reading
from steerlens.errors import InputError
from steerlens.fitting.probing.linear import Inputs, Linear, Recipe
from steerlens.stats.folds import Fold, Targets, inner_folds, make_folds, shuffled

Mapper = Callable[..., Iterator[Any]]
"""`map`, or one that works on several items at once."""

_SMALL_FIT = 200_000  # activations, below which threads only slow the fits down
_BYTES_IN_A_FIT = 32  # for each activation, with the copies that scaling makes


class Validated(NamedTuple):
    """A probe that is fitted on all the texts, and how its like do on held-out ones."""

    linear: Linear
    scores: Scores
    control_scores: Scores
    """From probes that were fitted on the shuffled labels."""


class Validation:
    """The folds and the shuffled labels that all the probes of one call share."""

    def __init__(
        self, data: Labelled, readings: Sequence[Reading], recipe: Recipe, seed: int
    ) -> None:
        rng = np.random.default_rng(seed)
        self.related, self.folds = split(data, readings, rng)
        self.targets = data.targets
        self.control_targets = shuffled(self.targets, self.folds, rng)
        # The last of these trains on every text, and gives the probe that is kept.
        self.training_sets = [fold.train for fold in self.folds] + [np.ones(len(data), bool)]
        self.fit_count = 2 * len(self.folds) + 1
        choosing = len(recipe.penalties) > 1
        self.inner = [self._inner(train, rng) if choosing else [] for train in self.training_sets]

    def run(self, recipe: Recipe, inputs: Inputs, mapper: Mapper = map) -> list[Validated]:
        """One result for each of the recipe's sizes."""
        numbers = range(len(self.folds))
        labellings = [self.control_targets] * len(numbers) + [self.targets] * (len(numbers) + 1)

        def fit(number: int, targets: Targets) -> list[Linear]:
            return self._fit(recipe, inputs, number, targets)

        *by_fold, kept = mapper(fit, [*numbers, *numbers, -1], labellings)
        control, real = by_fold[: len(numbers)], by_fold[len(numbers) :]
        return list(map(Validated, kept, self._scores(inputs, real), self._scores(inputs, control)))

    def held_out_scores(self, recipe: Recipe, inputs: Inputs) -> list[Scores]:
        """`run`, with no control and no probe kept."""
        numbers = range(len(self.folds))
        return self._scores(inputs, [self._fit(recipe, inputs, n, self.targets) for n in numbers])

    def _fit(self, recipe: Recipe, inputs: Inputs, number: int, targets: Targets) -> list[Linear]:
        train = self.training_sets[number]
        return recipe.fit(inputs[train], targets[train], self.inner[number])

    def _scores(self, inputs: Inputs, by_fold: Sequence[Sequence[Linear]]) -> list[Scores]:
        first = by_fold[0]
        scores = np.empty((len(first), len(self.targets), len(first[0].intercepts)))
        for fold, by_size in zip(self.folds, by_fold, strict=True):
            tested = inputs[fold.test]
            scores[:, fold.test] = [linear.scores(tested) for linear in by_size]
        return list(scores)

    def _inner(self, train: Flags, rng: np.random.Generator) -> list[Fold]:
        if not (folds := inner_folds(self.related, train, rng)):
            raise InputError(
                "Too few of these texts are unrelated to choose a penalty on. Add texts, or give "
                "one number as the penalty."
            )
        return folds


def relations_of(data: Labelled | Pairs, readings: Sequence[Reading]) -> Relations:
    """Texts are duplicates if the model sees the same tokens, up to the last one that is read."""
    return data.relations([reading.seen for reading in readings])


def split(
    data: Labelled | Pairs, readings: Sequence[Reading], rng: np.random.Generator
) -> tuple[Relations, list[Fold]]:
    """Return the texts' relations and the folds for a probe, or raise if the data allow none."""
    # A recovered template may be too sparse to hold out. Groups that the caller gave must hold.
    for candidate in (data.with_template_groups(), data):
        related = relations_of(candidate, readings)
        if folds := make_folds(related, rng):
            return related, folds
    if data.groups is not None:
        raise InputError(
            "Holding these groups out leaves nothing to train on, or nothing of one class. Give "
            "each factor at least two labels that cross the classes and the other factors, or "
            "leave the groups out."
        )
    if data.paired:
        raise InputError(
            "A probe needs at least two different texts on each side, in pairs that share no "
            "text. Add some, or pass paired=False to Pairs if texts recur from pair to pair."
        )
    raise InputError(
        "A probe needs at least two different texts of each class, or three with numbers, that "
        "differ by the token that is read. Add some, or read a later token."
    )


@contextmanager
def side_by_side(fits: int, activations: int) -> Iterator[Mapper]:
    """Share torch's threads among whole fits, which gains far more than splitting each one's."""
    threads = 1 if activations < _SMALL_FIT else torch.get_num_threads()
    room = memory_budget(torch.device("cpu")) // (_BYTES_IN_A_FIT * activations)
    workers = max(1, min(threads, fits, room))
    with threadpool_limits(threads // workers), ThreadPoolExecutor(workers) as pool:
        yield pool.map if workers > 1 else map
