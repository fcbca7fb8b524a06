"""Fitting probes, and scoring every text by those that saw nothing related to it."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy import sparse, special
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from steerlens.data import Labelled, Pairs
from steerlens.data.relations import Flags, Relations
from steerlens.engine.batching import memory_budget
from steerlens.engine.gates import Scores
from steerlens.engine.reading import Reading
from steerlens.errors import InputError
from steerlens.stats.folds import Fold, Targets, inner_folds, make_folds, shuffled

Inputs = Any
"""A row for each text: activations, or a sparse array of the words in it."""
Columns = Int[np.ndarray, " column"] | slice
Coefficients = tuple[Float[np.ndarray, "output column"], Float[np.ndarray, " output"]]

USUAL_PENALTIES = tuple(10.0**power for power in range(-1, 6))

_LARGE = 500_000  # inputs, above which several classes are worth fitting in float32, once scaled
_NEVER = -1e6  # the score of a class that a shuffle left out of a very small training set
Mapper = Callable[..., Iterator[Any]]
"""`map`, or one that works on several items at once."""

_SMALL_FIT = 200_000  # activations, below which threads only slow the fits down
_BYTES_IN_A_FIT = 32  # for each activation, with the copies that scaling makes


class Linear(NamedTuple):
    """It has a score for each class, or one for the number."""

    scaler: StandardScaler
    columns: Columns
    weights: Float[np.ndarray, "output column"]
    intercepts: Float[np.ndarray, " output"]
    penalty: float

    def scores(self, inputs: Inputs) -> Scores:
        return self.scaler.transform(inputs)[:, self.columns] @ self.weights.T + self.intercepts

    @property
    def unscaled_weights(self) -> Float[np.ndarray, "output width"]:
        """The weights of the inputs as they come, with zeros for those that are left out."""
        weights = np.zeros((len(self.weights), len(self.scaler.scale_)))
        weights[:, self.columns] = self.weights
        return weights / self.scaler.scale_


@dataclass(frozen=True)
class Recipe:
    """Logistic regression with balanced classes or, without a `class_count`, ridge regression.

    Attributes:
        penalties: The L2 penalties to choose from: scikit-learn's 1 / C, or its alpha.
        sizes: There is one probe for each of these numbers of coordinates. None is all of them.
    """

    class_count: int | None
    penalties: tuple[float, ...]
    sizes: tuple[int | None, ...] = (None,)

    def fit(self, inputs: Inputs, targets: Targets, inner: Sequence[Fold]) -> list[Linear]:
        """A probe of each size, with the penalty that does best on the `inner` folds."""
        chosen = self._chosen_penalties(inputs, targets, inner)
        return [path[0] for path in self._paths(inputs, targets, [[each] for each in chosen])]

    def _chosen_penalties(
        self, inputs: Inputs, targets: Targets, inner: Sequence[Fold]
    ) -> list[float]:
        if len(self.penalties) == 1:
            return [self.penalties[0]] * len(self.sizes)
        descending = sorted(self.penalties, reverse=True)
        losses = np.zeros((len(self.sizes), len(descending)))
        for train, test in inner:
            paths = self._paths(inputs[train], targets[train], [descending] * len(self.sizes))
            tested = inputs[test]
            for of_size, path in zip(losses, paths, strict=True):
                of_size += [self._loss(linear.scores(tested), targets, test) for linear in path]
        return [descending[best] for best in losses.argmin(1)]

    def _loss(self, scores: Scores, targets: Targets, test: np.ndarray) -> float:
        """The squared error, or the log loss with every class weighing the same."""
        wanted = targets[test]
        if self.class_count is None:
            return float(np.square(scores[:, 0] - wanted).sum())
        log_probabilities = special.log_softmax(scores, axis=1)[np.arange(len(wanted)), wanted]
        return float(-(log_probabilities / np.bincount(targets)[wanted]).sum())

    def _paths(
        self, inputs: Inputs, targets: Targets, penalties: Sequence[Sequence[float]]
    ) -> list[list[Linear]]:
        """For each size, a probe with each of that size's `penalties`."""
        dense = not sparse.issparse(inputs)
        scaler = StandardScaler(with_mean=dense, with_std=dense)
        scaled = scaler.fit_transform(inputs)
        ranking = self._ranking(scaled, targets) if any(self.sizes) else None
        regress = _ridge if self.class_count is None else self._logistic
        paths = []
        for size, wanted in zip(self.sizes, penalties, strict=True):
            columns = slice(None) if ranking is None else np.sort(ranking[:size])
            fits = zip(regress(scaled[:, columns], targets, wanted), wanted, strict=True)
            paths.append([Linear(scaler, columns, *fit, penalty) for fit, penalty in fits])
        return paths

    def _ranking(self, scaled: Inputs, targets: Targets) -> Int[np.ndarray, " width"]:
        """By the variance that the label explains, which is the order of the F statistic."""
        if self.class_count is None:
            explained = np.square((targets - targets.mean()) @ scaled)
        else:
            members = (targets == np.unique(targets)[:, None]).astype(scaled.dtype)
            explained = (np.square(members @ scaled) / members.sum(1, keepdims=True)).sum(0)
        return np.argsort(-explained, kind="stable")

    def _logistic(
        self, scaled: Inputs, targets: Targets, penalties: Sequence[float]
    ) -> list[Coefficients]:
        """Each fit starts from the one before. Of two classes, the first has the score 0."""
        classifier = LogisticRegression(class_weight="balanced", max_iter=2000, warm_start=True)
        present, count, fits = np.unique(targets), self.class_count or 0, []
        if count > 2 and scaled.size > _LARGE:
            scaled = scaled.astype(np.float32)
        for penalty in penalties:
            weights, intercepts = np.zeros((count, scaled.shape[1])), np.full(count, _NEVER)
            intercepts[present] = 0
            if len(present) > 1:
                classifier.set_params(C=1 / penalty).fit(scaled, targets)
                scored = present[-len(classifier.coef_) :]
                weights[scored], intercepts[scored] = classifier.coef_, classifier.intercept_
            fits.append((weights, intercepts))
        return fits


def _ridge(scaled: Inputs, targets: Targets, penalties: Sequence[float]) -> list[Coefficients]:
    """With a copy of the targets for each penalty, the fits share their costly product."""
    copies = np.tile(targets[:, None], len(penalties))
    ridge = Ridge(np.array(penalties)).fit(scaled, copies)
    weights = ridge.coef_.reshape(len(penalties), 1, -1)
    return list(zip(weights, np.reshape(ridge.intercept_, (-1, 1)), strict=True))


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
