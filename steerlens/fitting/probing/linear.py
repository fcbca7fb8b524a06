"""Fitting one probe: scaling, coordinates and penalty, all from its training texts alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse, special
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler

from steerlens.engine.gates import Scores
from steerlens.stats.folds import Fold, Targets

Inputs = Any
"""A row for each text: activations, or a sparse array of the words in it."""
Columns = Int[np.ndarray, " column"] | slice
Coefficients = tuple[Float[np.ndarray, "output column"], Float[np.ndarray, " output"]]

USUAL_PENALTIES = tuple(10.0**power for power in range(-1, 6))

_LARGE = 500_000  # inputs, above which several classes are worth fitting in float32, once scaled
_NEVER = -1e6  # the score of a class that a shuffle left out of a very small training set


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
