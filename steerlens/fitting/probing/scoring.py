"""A probe's row of the table: its scores, beside those of the shuffled labels and the words."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from sklearn.feature_extraction.text import CountVectorizer

from steerlens.data import Labelled
from steerlens.data.relations import Codes
from steerlens.engine.reading import Reading
from steerlens.fitting.probing.linear import USUAL_PENALTIES, Inputs, Recipe
from steerlens.fitting.probing.metrics import (
    FOLDS,
    FOLDS_THAT_SELECT,
    ClassMetrics,
    NumberMetrics,
    contrast,
)
from steerlens.fitting.probing.validation import Validated, Validation


class Scoring:
    """For all the probes of one call. If they choose a penalty, so does the words' probe."""

    def __init__(
        self, data: Labelled, validation: Validation, readings: Sequence[Reading], recipe: Recipe
    ) -> None:
        self._classes, self._targets = data.classes, validation.targets
        self._choosing = len(recipe.penalties) > 1
        kind: Any = NumberMetrics if data.classes is None else ClassMetrics
        ties = FOLDS_THAT_SELECT if any(recipe.sizes) else FOLDS
        self._real = kind(validation.related, validation.targets, ties)
        self._control = kind(validation.related, validation.control_targets)
        on_words = Recipe(recipe.class_count, USUAL_PENALTIES if self._choosing else (1,))
        (scores,) = validation.held_out_scores(on_words, _words(readings))
        self.words = kind(validation.related, validation.targets).intervals(scores)

    def columns(self, validated: Validated) -> dict[str, float]:
        control, columns = self._control.estimates(validated.control_scores), {}
        for name, interval in self._real.intervals(validated.scores).items():
            columns.update(interval.columns(name))
            columns[f"control_{name}"] = control[name]
            columns[f"words_{name}"] = self.words[name].estimate
        if self._choosing:
            columns["penalty"] = validated.linear.penalty
        return columns

    def contrast(self, features: Float[np.ndarray, "text width"]) -> dict[str, float]:
        """More columns, if there are two classes."""
        if len(self._classes or ()) != 2:
            return {}
        return contrast(features, self._targets == 1, self._real.resampler).columns("contrast")

    def confusion(self, validated: Validated) -> Callable[[], pd.DataFrame]:
        """Few of a call's matrices are looked at, so each is worked out when it is asked for."""
        predicted = validated.scores.argmax(1), validated.control_scores.argmax(1)
        return partial(self._confusion, *predicted)

    def _confusion(self, predicted: Codes, control_predicted: Codes) -> pd.DataFrame:
        share, low, high = self._real.confusion(predicted)
        control = self._control.confusion(control_predicted)[0]
        matrices = {"share": share, "low": low, "high": high, "control": control}
        axes = [pd.Index(self._classes, name=name) for name in ("true", "predicted")]
        return pd.concat({name: pd.DataFrame(m, *axes) for name, m in matrices.items()}, axis=1)


def _words(readings: Sequence[Reading]) -> Inputs:
    """Which tokens each text has, up to the last one read.

    A token that no training text has gets no weight, so the vocabulary leaks nothing.
    """
    counter = CountVectorizer(analyzer=list, binary=True, dtype=np.float64)
    return counter.fit_transform([reading.seen for reading in readings])
