"""`Monitor`: which texts it flags and where, and how well it does on test data."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from jaxtyping import Float

from steerlens.data import Labelled, Pairs
from steerlens.data.fingerprints import Fingerprint, digests_to_look_up
from steerlens.data.labels import find_class
from steerlens.data.relations import Flags
from steerlens.data.texts import Text, as_continuations
from steerlens.data.tokenizing import spell_each
from steerlens.documents import read_document, write_document
from steerlens.drawing.coloured import ColouredTable, Scale, tokens_html
from steerlens.drawing.views import Shown, View
from steerlens.engine.activations import Texts, corpus_parts, listed_texts, spaces_after
from steerlens.engine.batch import Batch
from steerlens.engine.engine import run
from steerlens.engine.reading import Reading, readings
from steerlens.engine.requests import Read
from steerlens.engine.watch import Watch, watching
from steerlens.errors import InputError, brief, listing
from steerlens.files import PathLike
from steerlens.fitting.probing.fitted import has_sides
from steerlens.fitting.probing.metrics import NEW_TEXTS, ClassMetrics
from steerlens.models import Adapter, Model, adapt
from steerlens.progress import progress
from steerlens.steering import UNSTEERED, Intervention
from steerlens.steering.alarms import NEVER, Alarm, TokenScores
from steerlens.steering.attachments import standing
from steerlens.steering.tokens import Answer, Tokens
from steerlens.vectors import SteeringVector
from steerlens.vectors.fitting import fitted

VERSION = 1

_SHOWN_TEXTS, _SHOWN_AROUND = 6, 40  # in a notebook, and the tokens on each side of the peak


class Heard(NamedTuple):
    """One batch of texts."""

    indices: list[int]
    readings: list[Reading]
    scores: TokenScores


@dataclass(frozen=True, repr=False, eq=False)
class Monitor(Shown):
    """Give it as `when=` to steer from the token at which it fires.

    Attributes:
        negatives: How many texts set the threshold.
        words: Each token's weight in the baseline that sees only tokens. None for a plain vector.
    """

    alarm: Alarm
    fpr: float
    negatives: int
    label: Any = None
    words: Mapping[int, float] | None = None
    words_threshold: float = math.inf

    @property
    def vector(self) -> SteeringVector:
        return self.alarm.vector

    @property
    def threshold(self) -> float:
        return self.alarm.threshold

    def score(
        self, model: Model, texts: Texts, continuations: str | Iterable[str] | None = None
    ) -> pd.DataFrame:
        """Return each text's `score`, whether it is `flagged`, and the `position` that fired.

        `texts` may be conversations, or the prompts of `continuations`. The model runs under
        whatever is attached. A notebook also colours the tokens of the highest scores.
        """
        adapter = adapt(model)
        listed = listed_texts(adapter, texts, self.vector.chat)
        endings = None if continuations is None else as_continuations(continuations, len(listed))
        scores, positions = np.empty(len(listed)), np.full(len(listed), NEVER)
        highest: list[tuple[float, Reading, np.ndarray]] = []
        for batch in heard(adapter, self.alarm, listed, endings, standing(adapter)):
            scores[batch.indices] = pooled = self.alarm.pooled(batch.scores)
            if self.alarm.pooling == "max":
                positions[batch.indices] = self.alarm.fired(batch.scores)
            found = [*highest, *zip(pooled, batch.readings, batch.scores, strict=True)]
            scored = (text for text in found if not np.isnan(text[0]))
            highest = sorted(scored, key=lambda text: -text[0])[:_SHOWN_TEXTS]
        fired = pd.Series(positions, dtype="Int64").mask(positions == NEVER)
        columns = {"score": scores, "flagged": scores > self.threshold, "position": fired}
        lines = [self._line(adapter, reading, own) for _, reading, own in highest]
        view = View("The highest scores. The token at which the monitor fired has a frame.")
        colours = tokens_html(view, lines, {self.vector.layer: Scale(0, abs(self.threshold) or 1)})
        return ColouredTable.of(columns, pd.DataFrame(columns)._repr_html_() + colours)

    def test(self, model: Model, data: Pairs | Labelled) -> MonitorReport:
        """Measure its recall, false alarms and AUROC on new data, with 95 % intervals."""
        adapter, data = adapt(model), Labelled.of(data)
        positive, seen = positives(data, self.label), Fingerprint.parse(self.vector.fingerprint)
        if seen.lacks(digests_to_look_up(data.texts)) is False:
            raise InputError(
                "The monitor was fitted on some of these texts. Hold them out with data.split()."
            )
        scores = np.empty((2, len(data)))
        for batch in heard(adapter, self.alarm, data.texts):
            scores[:, batch.indices] = self.alarm.pooled(batch.scores), self.word_scores(batch)
        scores = np.nan_to_num(scores, nan=np.finfo(float).min)
        related = data.with_template_groups().relations()
        metrics = ClassMetrics(related, positive.astype(int), NEW_TEXTS)
        rows = [{"detector": "monitor"} | metrics.at_threshold(scores[0], self.threshold)]
        if self.words is not None:
            on_words = metrics.at_threshold(scores[1], self.words_threshold)
            rows.append({"detector": "words alone"} | on_words)
        highest = [data.texts[index] for index in np.argsort(-scores[0])[:_SHOWN_TEXTS]]
        return MonitorReport(pd.DataFrame(rows), self.fpr, self.score(model, highest))

    def word_scores(self, batch: Heard) -> Float[np.ndarray, " text"]:
        """The baseline's, pooled in the same way over the same tokens."""
        weights, words = np.zeros_like(batch.scores), self.words or {}
        for row, reading in zip(weights, batch.readings, strict=True):
            row[: len(reading.ids)] = [words.get(token, 0) for token in reading.ids]
        return self.alarm.pooled(np.where(np.isnan(batch.scores), np.nan, weights))

    def as_test(self) -> Alarm:
        if self.alarm.pooling == "mean":
            raise InputError(
                "This monitor takes a text's mean, which is known only at its end. To watch a "
                'text as it is written, use pooling="max".'
            )
        return self.alarm

    def save(self, path: PathLike) -> None:
        """Write a safetensors file for `Monitor.load`."""
        words = self.words and [list(map(float, self.words)), list(self.words.values())]
        fields = vars(self) | {"alarm": self.alarm.to_dict(), "words": words}
        write_document(path, "monitor", VERSION, fields)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read what `save` wrote. No file can run code."""
        return read_document(path, "monitor", VERSION, cls._from_dict)

    @classmethod
    def _from_dict(cls, record: dict[str, Any]) -> Self:
        record["alarm"] = Alarm.from_dict(record["alarm"])
        if record["words"]:
            tokens, weights = record["words"]
            record["words"] = dict(zip(map(int, tokens), weights, strict=True))
        return cls(**record)

    def view(self) -> View:
        return View(
            f"It watches {self.alarm.tokens!r} at block {self.vector.layer}, and flags scores "
            f"above {self.threshold:.3g}. Of texts like its {self.negatives:,} negatives, it is "
            f"expected to flag at most {100 * self.fpr:g} %."
        )

    def _line(self, adapter: Adapter, reading: Reading, scores: np.ndarray) -> pd.DataFrame:
        """Some tokens around the one that fired, or else the highest, with their levels."""
        levels = replace(self.alarm, length=math.inf).levels(scores[None, : len(reading.ids)])[0]
        passed = np.flatnonzero((levels > self.threshold) & (self.alarm.pooling == "max"))[:1]
        peak = passed[0] if len(passed) else np.nanargmax(levels)
        spaces = np.where(spaces_after(adapter, reading.ids), " ", "")
        tokens = np.char.add(spell_each(adapter, reading.ids), spaces)
        line = pd.DataFrame({"token": tokens, "projection": np.nan_to_num(levels)})
        line = line.assign(layer=self.vector.layer, chosen=line.index.isin(passed))
        return line[max(peak - _SHOWN_AROUND, 0) : peak + _SHOWN_AROUND]


@dataclass(frozen=True, repr=False, eq=False)
class MonitorReport(Shown):
    """`.table` has a row for the monitor, and one for the words alone."""

    table: pd.DataFrame
    _fpr: float
    _highest: pd.DataFrame

    def view(self) -> View:
        row, cautions = self.table.iloc[0], []
        if row.false_alarms_low > self._fpr:
            cautions.append(
                f"That is above the {100 * self._fpr:g} % of false alarms that was asked for. "
                "These negatives are unlike those that set the threshold."
            )
        finding = (
            f"The monitor flags {row.recall:.0%} [{row.recall_low:.0%}, {row.recall_high:.0%}] of "
            f"the positive texts, and {row.false_alarms:.1%} of the negative ones."
        )
        return View(finding, self.table, "monitor", cautions=cautions)

    def _repr_html_(self) -> str:
        return self.view().html() + self._highest._repr_html_()


def positives(data: Labelled, label: Any) -> Flags:
    """Which texts have the class that is looked for."""
    if data.classes is None:
        raise InputError("A monitor needs classes. Use Labelled(data.texts, data.targets > 3).")
    if label is not None:
        return data.targets == data.classes.index(find_class(label, data.classes))
    if not has_sides(data.classes):
        raise InputError(
            f"None of the classes {listing(data.classes, 5)} is plainly the one to look for. "
            f"Name it, as in monitor(..., label={brief(data.classes[0])})."
        )
    return data.targets == 1


def watched_readings(
    adapter: Adapter, tokens: Tokens, texts: Sequence[Text], endings: Sequence[str] | None = None
) -> list[Reading]:
    if tokens == Answer() and endings is None:
        for text in (text for text in texts if not (text.prompt and text.response)):
            raise InputError(
                f"This monitor watches answers, and none is marked in {brief(text)}. Give "
                'conversations that end in an answer, or make the monitor with pool="all".'
            )
    return readings(adapter, texts, None, endings)


def heard(
    adapter: Adapter,
    alarm: Alarm,
    texts: Sequence[Text],
    endings: Sequence[str] | None = None,
    steering: Intervention = UNSTEERED,
) -> Iterator[Heard]:
    """Every token's score. Only a part of a corpus is held at a time."""

    def take(batch: Batch) -> TokenScores:
        return Watch(alarm, batch, range(len(batch.requests))).scores

    fitted(adapter, alarm.vector)
    steerings = steering.for_each(len(texts))
    with progress(len(texts), "Reading") as bar:
        for part in corpus_parts(texts):
            read = watched_readings(adapter, alarm.tokens, texts[part], endings and endings[part])
            requests = list(map(Reading.request, read, steerings[part]))
            for rows, scores in run(adapter, requests, watching(Read(take), [alarm])):
                yield Heard([part.start + n for n in rows], [read[n] for n in rows], scores)
                bar.update(len(rows))
