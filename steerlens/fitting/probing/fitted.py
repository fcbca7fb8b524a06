"""`Probe`: a linear model on one block's activations, to keep and to apply."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.special import softmax

from steerlens.data import Labelled, Pairs
from steerlens.data.labels import Label, find_class
from steerlens.data.texts import Text
from steerlens.documents import read_document, write_document
from steerlens.engine.activations import Texts, text_readings
from steerlens.engine.gates import Gate, Readout, pool_of
from steerlens.engine.reading import Pool, Reading
from steerlens.errors import InputError, brief, listing
from steerlens.files import PathLike
from steerlens.fitting.probing.metrics import NEW_TEXTS, ClassMetrics, NumberMetrics
from steerlens.fitting.probing.validation import relations_of
from steerlens.models import Adapter, Model, adapt
from steerlens.stats.folds import Targets
from steerlens.stats.intervals import Interval
from steerlens.steering.attachments import standing
from steerlens.steering.positions import OtherTexts
from steerlens.steering.tokens import PerText
from steerlens.vectors import SteeringVector

VERSION = 3

SIDES = ("negative", "positive")


@dataclass(frozen=True, repr=False)
class Probe:
    """`readout` gives each class's logit, or the number. Its weights include the scaling.

    `probe[label]` is the test for one class, to give as `when=`. If the classes are the sides of
    pairs, or false and true, the probe itself tests for the second.

    Attributes:
        classes: In sorted order, or None for numbers.
        directions: One for each row of the readout, at the norm of the mean difference between
            that class and the rest, or the larger numbers and the smaller. They also record the
            model, the place and the tokens that the probe reads.
        on_answers: Whether it was fitted on responses, without the prompts that they follow.
    """

    classes: tuple[Label, ...] | None
    directions: tuple[SteeringVector, ...]
    readout: Readout
    on_answers: bool = False

    def __post_init__(self) -> None:
        if not len(self.classes or [None]) == len(self.directions) == len(self.readout.weights):
            raise InputError("A probe needs a direction and weights for each of its classes.")
        self.readout.check_fits(self.directions[0])

    @property
    def layer(self) -> int:
        return self.directions[0].layer

    @property
    def pool(self) -> Pool:
        stored = self.directions[0].pool
        return stored if isinstance(stored, str | int) else pool_of(self.directions[0])

    @property
    def vector(self) -> SteeringVector:
        """The direction toward the positive side, or toward larger numbers."""
        if self.classes is not None:
            self._check_has_sides(f"probe.vectors[{brief(self.classes[0])}]")
        return self.directions[-1]

    @property
    def vectors(self) -> dict[Label, SteeringVector]:
        """Each class's direction."""
        return dict(zip(self._classes(), self.directions, strict=True))

    def predict(
        self,
        model: Model,
        texts: Texts,
        continuations: str | Iterable[str] | None = None,
        *,
        pool: Pool | None = None,
    ) -> Float[np.ndarray, " text"] | pd.DataFrame:
        """Return each text's number, or its probability of the positive side.

        With named classes, it is a table with a column of probabilities for each. `texts` may be
        conversations, or the prompts of `continuations`. The model runs under whatever is
        attached. `pool` is by default the one that the probe was fitted with.
        """
        adapter = adapt(model)
        read = self._readings(adapter, texts, continuations, pool)
        scores = self.readout.scores(adapter, self.directions[0], read, standing(adapter))
        if self.classes is None:
            return scores[:, 0]
        probabilities = softmax(scores, axis=1)
        if has_sides(self.classes):
            return probabilities[:, 1]
        return pd.DataFrame(probabilities, columns=list(self.classes))

    def score(self, model: Model, data: Labelled | Pairs, *, pool: Pool | None = None) -> Interval:
        """Return the balanced accuracy on `data`, or R² for numbers, with its 95 % interval."""
        adapter, data = adapt(model), Labelled.of(data)
        targets = self._targets(data)
        read = self._readings(adapter, data, None, pool)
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
        if self.on_answers:
            raise InputError(
                "This probe was fitted on answers, and when= tests a prompt before it has one. "
                "Fit it on prompts, as chat_pairs(..., role='user') gives them."
            )
        row = classes.index(find_class(label, classes))
        weights, intercepts = (
            rows[row] - np.delete(rows, row, axis=0)
            for rows in map(np.array, (self.readout.weights, self.readout.intercepts))
        )
        margins = Readout.of(self.readout.centre, weights, intercepts)
        margins = replace(margins, spares_massive=self.readout.spares_massive)
        return Gate(self.directions[row], margins)

    def as_test(self) -> Gate:
        classes = self._classes()
        self._check_has_sides(f"when=probe[{brief(classes[0])}]")
        return self[classes[1]]

    def to_dict(self) -> dict[str, Any]:
        directions = [vector.to_dict() for vector in self.directions]
        fields = {"classes": self.classes, "directions": directions, "on_answers": self.on_answers}
        return {**fields, **self.readout.to_dict()}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        if "classes" not in record:
            return cls._from_version_1(Gate.from_dict(record))
        directions = tuple(map(SteeringVector.from_dict, record["directions"]))
        classes = None if record["classes"] is None else tuple(record["classes"])
        # Version 2 recorded only whether its texts were chats, which always have a prompt.
        on_chat_answers = directions[0].pool == "response" and directions[0].chat is not None
        on_answers = record.get("on_answers", on_chat_answers)
        return cls(classes, directions, Readout.from_dict(record), on_answers)

    @classmethod
    def _from_version_1(cls, gate: Gate) -> Self:
        """It was the test for the positive side."""
        (weights,), (intercept,) = gate.margins.weights, gate.margins.intercepts
        readout = Readout.of(gate.margins.centre, [(0.0,) * len(weights), weights], [0, intercept])
        return cls(SIDES, (-gate.vector, gate.vector), replace(readout, spares_massive=False))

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

    def _check_has_sides(self, example: str) -> None:
        if not has_sides(classes := self._classes()):
            raise InputError(
                f"This probe has {len(classes)} classes, {listing(classes, 5)}, and none is "
                f"plainly the positive one. Name the one that you mean, as in {example}."
            )

    def _readings(
        self, adapter: Adapter, texts: Texts, continuations: Any, pool: Pool | None
    ) -> list[Reading]:
        source, own = self.directions[0], self.pool
        chosen = own if pool is None else pool
        try:
            read = text_readings(adapter, texts, chosen, continuations, source.chat)
        except OtherTexts:
            raise InputError(
                "This probe's tokens were chosen text by text, and these are other texts. "
                "Give pool= for them."
            ) from None
        for text in (Text.of(each.text or "") for each in read if pool is None and self.on_answers):
            if not (text.prompt and text.response):
                raise InputError(
                    f"This probe reads answers, and none is marked in {brief(text)}. "
                    "Give predict(model, prompts, continuations), or conversations."
                )
        return read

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


def has_sides(classes: Sequence[Label]) -> bool:
    """Whether the second of two classes is plainly the positive one."""
    names = tuple(str(label).casefold() for label in classes)
    return tuple(classes) in ((False, True), (-1, 1)) or names in (SIDES, ("neg", "pos"))


def load_probe(path: PathLike) -> Probe:
    """Read what `Probe.save` wrote. No file can run code."""
    return read_document(path, "probe", VERSION, Probe.from_dict)
