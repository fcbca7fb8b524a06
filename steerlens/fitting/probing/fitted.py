"""`Probe`: a linear model on one block's activations, to keep and to apply."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.special import softmax

from steerlens.data import Labelled, Pairs
from steerlens.data.label_values import Label, find_class
from steerlens.data.texts import Text
from steerlens.data.tokenizing import Ids
from steerlens.documents import read_document, write_document
from steerlens.engine.activations import Texts, listed_texts
from steerlens.engine.gates import Gate, Readout, pool_of
from steerlens.engine.reading import Pool, labelled_readings, readings
from steerlens.errors import InputError, brief, listing
from steerlens.files import PathLike
from steerlens.fitting.probing.metrics import NEW_TEXTS, ClassMetrics, NumberMetrics
from steerlens.fitting.probing.validation import relations_of
from steerlens.models import Adapter, Model, adapt
from steerlens.stats.folds import Targets
from steerlens.stats.intervals import Interval
from steerlens.steering.attachments import standing
from steerlens.steering.positions import tied_to
from steerlens.steering.tokens import PerText
from steerlens.vectors import SteeringVector

VERSION = 2

SIDES = ("negative", "positive")


@dataclass(frozen=True, repr=False)
class Probe:
    """`readout` gives each class's logit, or the number. Its weights include the scaling.

    `probe[label]` is the test for one class, to give as `when=`. Of two classes, the probe itself
    tests for the second.

    Attributes:
        classes: In sorted order, or None for numbers.
        directions: One for each row of the readout, at the norm of the mean difference between
            that class and the rest, or the larger numbers and the smaller. They also record the
            model, the place and the tokens that the probe reads.
    """

    classes: tuple[Label, ...] | None
    directions: tuple[SteeringVector, ...]
    readout: Readout

    def __post_init__(self) -> None:
        if not len(self.classes or [None]) == len(self.directions) == len(self.readout.weights):
            raise InputError("A probe needs a direction and weights for each of its classes.")
        self.readout.check_fits(self.directions[0])

    @property
    def layer(self) -> int:
        return self.directions[0].layer

    @property
    def pool(self) -> Pool:
        return pool_of(self.directions[0])

    @property
    def vector(self) -> SteeringVector:
        """The direction toward the second of two classes, or toward larger numbers."""
        if self.classes is not None and len(self.classes) > 2:
            example = brief(self.classes[0])
            raise InputError(
                f"This probe has {len(self.classes)} classes. Choose one: its direction is "
                f"probe.vectors[{example}], and its test is when=probe[{example}]."
            )
        return self.directions[-1]

    @property
    def vectors(self) -> dict[Label, SteeringVector]:
        """Each class's direction."""
        return dict(zip(self._classes(), self.directions, strict=True))

    def predict(
        self, model: Model, texts: Texts, *, pool: Pool | None = None
    ) -> Float[np.ndarray, " text"] | pd.DataFrame:
        """Return each text's number, or its probability of the second of two classes.

        With more classes, it is a table with a column of probabilities for each. The model runs
        under whatever is attached. `pool` is by default the one that the probe was fitted with.
        """
        adapter, listed = adapt(model), listed_texts(texts, whole=False)
        if isinstance(texts, Pairs | Labelled):
            read = labelled_readings(adapter, Labelled.of(texts), self._pool_for(listed, pool))
        else:
            read = readings(adapter, listed, self._pool_for(listed, pool))
        scores = self.readout.scores(adapter, self.directions[0], read, standing(adapter))
        if self.classes is None:
            return scores[:, 0]
        probabilities = softmax(scores, axis=1)
        if len(self.classes) == 2:
            return probabilities[:, 1]
        return pd.DataFrame(probabilities, columns=list(self.classes))

    def score(self, model: Model, data: Labelled | Pairs, *, pool: Pool | None = None) -> Interval:
        """Return the balanced accuracy on `data`, or R² for numbers, with its 95 % interval."""
        adapter, data = adapt(model), Labelled.of(data)
        targets = self._targets(data)
        chosen = self._pool_for(listed_texts(data, whole=False), pool)
        read = labelled_readings(adapter, data, chosen)
        related = relations_of(data.with_template_groups(), read)
        kind = NumberMetrics if self.classes is None else ClassMetrics
        scores = self.readout.scores(adapter, self.directions[0], read)
        return kind(related, targets, NEW_TEXTS).headline(scores)

    def save(self, path: PathLike) -> None:
        """Write a safetensors file for `load_probe`."""
        write_document(path, "probe", VERSION, self.to_dict())

    def __getitem__(self, label: Any) -> Gate:
        """The test that accepts a text if `label` is its most probable class."""
        classes = self._classes()
        if isinstance(self.pool, PerText):
            raise InputError(
                "This probe's tokens were chosen text by text, so it cannot test new prompts. "
                "Fit it with a pool that suits any text, such as 'last' or Tokens.matching(word)."
            )
        row = classes.index(find_class(label, classes))
        weights, intercepts = (
            rows[row] - np.delete(rows, row, axis=0)
            for rows in map(np.array, (self.readout.weights, self.readout.intercepts))
        )
        return Gate(self.directions[row], Readout.of(self.readout.centre, weights, intercepts))

    def as_test(self) -> Gate:
        classes = self._classes()
        if len(classes) > 2:
            raise InputError(
                f"This probe has {len(classes)} classes. Say which one to test for, as in "
                f"when=probe[{brief(classes[0])}]."
            )
        return self[classes[1]]

    @property
    def numbers(self) -> list[Any]:
        return self.as_test().numbers

    def accepts(
        self, adapter: Adapter, prompts: Sequence[Ids], texts: Sequence[str | None]
    ) -> list[bool]:
        return self.as_test().accepts(adapter, prompts, texts)

    def to_dict(self) -> dict[str, Any]:
        directions = [vector.to_dict() for vector in self.directions]
        return {"classes": self.classes, "directions": directions, **self.readout.to_dict()}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        if "classes" not in record:
            return cls._from_version_1(Gate.from_dict(record))
        directions = tuple(map(SteeringVector.from_dict, record["directions"]))
        classes = None if record["classes"] is None else tuple(record["classes"])
        return cls(classes, directions, Readout.from_dict(record))

    @classmethod
    def _from_version_1(cls, gate: Gate) -> Self:
        """It was the test for the positive side."""
        (weights,), (intercept,) = gate.margins.weights, gate.margins.intercepts
        readout = Readout.of(gate.margins.centre, [(0.0,) * len(weights), weights], [0, intercept])
        return cls(SIDES, (-gate.vector, gate.vector), readout)

    def __repr__(self) -> str:
        source = self.directions[0]
        reads = "numbers" if self.classes is None else f"classes {listing(self.classes, 5)}"
        return f"Probe({source.hook}, model={source.model!r}, pool={brief(self.pool)}, {reads})"

    def _classes(self) -> tuple[Label, ...]:
        if self.classes is None:
            raise InputError(
                "This probe predicts numbers, so it has no classes to test for. Its direction is "
                "probe.vector. For when=, fit one on Labelled(data.texts, data.targets > 3)."
            )
        return self.classes

    def _pool_for(self, texts: Sequence[Text], given: Pool | None) -> Pool:
        if given is not None:
            return given
        if isinstance(fitted_with := self.pool, PerText):
            try:
                tied_to(fitted_with, texts)
            except InputError:
                raise InputError(
                    "This probe's tokens were chosen text by text, and these are other texts. "
                    "Give pool= for them."
                ) from None
        return fitted_with

    def _targets(self, data: Labelled) -> Targets:
        """In the terms of this probe's classes."""
        if self.classes is None or data.classes is None:
            if self.classes != data.classes:
                wanted = "numbers" if self.classes is None else "classes"
                raise InputError(
                    f"This probe reads {wanted}, but these labels are {data.kind}. Give it texts "
                    f"with {wanted}."
                )
            return data.targets
        if {self.classes, data.classes} <= {SIDES, (False, True)}:  # which is also (0, 1)
            return data.targets
        codes = [self.classes.index(find_class(label, self.classes)) for label in data.classes]
        return np.array(codes)[data.targets]


def load_probe(path: PathLike) -> Probe:
    """Read what `Probe.save` wrote. No file can run code."""
    return read_document(path, "probe", VERSION, Probe.from_dict)
