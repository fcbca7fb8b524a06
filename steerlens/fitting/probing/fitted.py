"""`Probe`, a linear model on one block's activations, and the table of those from one call."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, get_args

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.special import softmax

from steerlens import errors
from steerlens.data import Labelled, Pairs
from steerlens.data.labels import Label, find_class
from steerlens.data.texts import Text
from steerlens.documents import read_document, write_document
from steerlens.drawing import Axes, Canvas, Figure, Shown, View, analyses
from steerlens.engine.activations import Texts, text_readings
from steerlens.engine.gates import Gate, Readout, pool_of
from steerlens.engine.reading import Pool, Reading
from steerlens.errors import InputError, MissingBlockError, brief, check_choice, listing
from steerlens.files import PathLike
from steerlens.fitting.probing.metrics import NEW_TEXTS, ClassMetrics, NumberMetrics
from steerlens.fitting.probing.validation import relations_of
from steerlens.models import Adapter, Model, adapt
from steerlens.stats.folds import Targets
from steerlens.stats.intervals import Interval
from steerlens.steering.attachments import standing
from steerlens.steering.tokens import OtherTexts, PerText
from steerlens.vectors import SteeringVector, VectorSet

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


ProbeKey = int | tuple[int, ...]
"""A block. Then a head, at site "z", and a k, if there are several."""
ProbeView = Literal["scores", "confusion"]

_TOKEN_GAP_LIMIT = 0.2
_ERASED = (
    "The eraser was fitted on some of these texts. If it erased these labels, each training fold "
    "misleads about its test fold, and the score falls below chance. Probe other texts, as from "
    "data.split(0.5)."
)


@dataclass(frozen=True, repr=False, eq=False)
class ProbeResult(Shown):
    """`.table` has a row per block, and per head or k where there are several.

    `result[block]` is that block's `Probe`, fitted on all the texts. With heads or several k, it
    is `result[block, head]`, `result[block, k]` or `result[block, head, k]`.

    Attributes:
        words: each score of a probe that sees only which tokens a text has.
        held_out: what the test texts share with no training text.
        token_gap: how far the labels differ in the tokens read, from 0 (not at all) to 1 (wholly).
    """

    table: pd.DataFrame
    words: dict[str, Interval]
    held_out: str
    token_gap: float
    probes: dict[ProbeKey, Probe]
    _confusions: Mapping[ProbeKey, Callable[[], pd.DataFrame]]
    _n_layers: int
    _erased_on_these: bool
    _limits: str

    def __getitem__(self, key: ProbeKey) -> Probe:
        return self.probes[self._found(key)]

    @property
    def classes(self) -> tuple[Label, ...] | None:
        return next(iter(self.probes.values())).classes

    @property
    def vectors(self) -> VectorSet | dict[Label, VectorSet]:
        """Each block's direction. With named classes, there is a set for each class."""
        if self._key_names != ["block"]:
            raise InputError(f"A block has several probes here. Take one, as {self._key_form}.")
        probes = self.probes.values()
        if self.classes is None or has_sides(self.classes):
            return VectorSet([kept.vector for kept in probes], self._n_layers)
        return {
            label: VectorSet([kept.vectors[label] for kept in probes], self._n_layers)
            for label in self.classes
        }

    @property
    def best(self) -> ProbeKey:
        """The key of the best probe that beats chance. Being chosen flatters its score."""
        if not self.table["clear"].any():
            raise errors.NoEffectError(
                "No probe beats chance, so none is the best. Give more texts."
            )
        return self.highest

    @property
    def highest(self) -> ProbeKey:
        """`best` or, if no probe beats chance, the one that luck has favoured."""
        order = self.table.sort_values(["clear", self._headline], ascending=False, kind="stable")
        return list(self.probes)[order.index[0]]

    def describe(self, key: ProbeKey) -> str:
        """A key in words, such as "block 8, head 3"."""
        parts = zip(self._key_names, key if isinstance(key, tuple) else (key,), strict=True)
        return ", ".join(f"{name} {number}" for name, number in parts)

    def confusion(self, key: ProbeKey | None = None) -> pd.DataFrame:
        """Return the held-out confusion matrix of one probe, by default the most accurate.

        Its `["share"]` has a row for each true class, which sums to 1, and a column for each
        predicted one. `["low"]` and `["high"]` are the bounds, and `["control"]` is the same
        matrix with shuffled labels.
        """
        if self.classes is None:
            raise InputError("These labels are numbers, which have no confusion matrix.")
        return self._confusions[self._found(key)]()

    @property
    def tokens_differ(self) -> bool:
        """Whether the tokens that were read may alone account for the score."""
        return self.token_gap > _TOKEN_GAP_LIMIT

    @property
    def cautions(self) -> list[str]:
        cautions = []
        if self.tokens_differ:
            cautions.append(
                f"The {self._labels} already differ at the token read, in {self.token_gap:.0%} of "
                "texts, so the probe may read only that token. End the texts alike, for example "
                "with a period, and read there."
            )
        if self._erased_on_these:
            cautions.append(_ERASED)
        return cautions

    def view(self) -> View:
        score, rows = self._headline, self.table
        name, said = "an R²" if self.classes is None else "an accuracy", "No probe beats chance."
        if rows["clear"].any():
            row = rows.iloc[list(self.probes).index(self.best)]
            best = Interval(*row[[score, f"{score}_low", f"{score}_high"]])
            said = f"The best probe, at {self.describe(self.best)}, has {name} of {best:z.2f}."
        said += f" The words alone give {self.words[score]:z.2f}."
        note = (
            f"Test texts are {self.held_out} that were held out. {self._limits} More is in .table."
        )
        rows = rows.nlargest(12, score) if len(self._key_names) > 1 else rows
        return View(said, rows, "probe", note, self.cautions, most=len(rows))

    def plot(
        self,
        view: ProbeView = "scores",
        key: ProbeKey | None = None,
        *,
        ax: Axes | None = None,
        caption: bool = True,
    ) -> Figure:
        """Draw the "scores" by block, head or k, or the "confusion" matrix of the probe `key`.

        For two classes the contrast is drawn below the scores by block, unless `ax` is given.
        """
        check_choice("view", view, get_args(ProbeView))
        canvas, score = Canvas(ax, caption, self.note), self._headline
        if view == "confusion":
            shares = self.confusion(key)["share"]
            label = f"share, at {self.describe(self._found(key))}"
            return analyses.matrix_figure(shares, shares.map("{:.2f}".format), label, canvas)
        if "head" in self._key_names:
            chance = 0 if self.classes is None else 1 / len(self.classes)
            return analyses.probe_heads_figure(self.table, score, chance, canvas)
        draw = analyses.probe_sizes_figure if "k" in self._key_names else analyses.probe_figure
        return draw(self.table, score, canvas)

    @property
    def _headline(self) -> str:
        return "r2" if self.classes is None else "accuracy"

    @property
    def _labels(self) -> str:
        if self.classes is None:
            return "larger and smaller numbers"
        return "sides" if self.classes == SIDES else "classes"

    @property
    def _key_names(self) -> list[str]:
        names = ["block", "head"] if "head" in self.table else ["block"]
        return [*names, "k"] if "k" in self.table and self.table["k"].nunique() > 1 else names

    @property
    def _key_form(self) -> str:
        return f"result[{', '.join(self._key_names)}]"

    def _found(self, key: ProbeKey | None) -> ProbeKey:
        """The key as `probes` has it. None is the best one."""
        if key is None:
            return self.highest
        block, *rest = key if isinstance(key, tuple) else (key,)
        if block in range(-self._n_layers, 0):
            block += self._n_layers
        if (found := (block, *rest) if rest else block) not in self.probes:
            raise MissingBlockError(
                f"There is no probe for {key!r}. Use {self._key_form}, with one of "
                f"{listing(self.probes, 12)}."
            )
        return found
