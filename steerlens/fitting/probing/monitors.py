"""`monitor`: a probe on single tokens, with a threshold that keeps a false-alarm rate."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate, compress
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from sklearn.preprocessing import OneHotEncoder

from steerlens.data import Labelled, Pairs
from steerlens.data.fingerprints import Fingerprint, digests_to_look_up
from steerlens.data.labels import find_class
from steerlens.data.relations import Codes, Flags
from steerlens.data.texts import Text, as_continuations
from steerlens.data.tokenizing import spell_each
from steerlens.documents import read_document, write_document
from steerlens.drawing.views import ColouredTable, Scale, Shown, View, tokens_html
from steerlens.engine.activations import Texts, corpus_parts, listed_texts, spaces_after
from steerlens.engine.batch import Batch
from steerlens.engine.engine import in_order, run
from steerlens.engine.pooling import block_norms, with_progress
from steerlens.engine.reading import Pool, Reading, as_pool, origin, readings
from steerlens.engine.requests import Read
from steerlens.engine.watch import Watch, watching
from steerlens.errors import InputError, brief, check_choice, listing, warn
from steerlens.files import PathLike
from steerlens.fitting.extraction import with_norm_of
from steerlens.fitting.probing.fitted import has_sides
from steerlens.fitting.probing.metrics import NEW_TEXTS, ClassMetrics
from steerlens.fitting.probing.validation import USUAL_PENALTIES, Recipe, split
from steerlens.models import Adapter, Model, adapt
from steerlens.models.massive import norm_ceiling
from steerlens.progress import progress
from steerlens.sites import Place
from steerlens.stats.folds import Fold
from steerlens.steering import UNSTEERED, Intervention
from steerlens.steering.alarms import NEVER, Alarm, Pooling, TokenScores, chosen
from steerlens.steering.attachments import standing
from steerlens.steering.tokens import ALL, Answer, Last, PerText, Tokens, Where
from steerlens.vectors import SteeringVector, held_out
from steerlens.vectors.checks import check_number
from steerlens.vectors.fitting import fitted

VERSION = 1

_SHOWN_TEXTS, _SHOWN_AROUND = 6, 40  # in a notebook, and the tokens on each side of the peak
_FITTED_TOKENS = 4000  # of each kind. Past this, a random sample of them serves.
_NEGATIVE, _ORDINARY, _POSITIVE = range(3)
_TAUGHT = 4  # One negative in so many goes to the fit, if the threshold can spare it.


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
        positive = positives(data, self.label)
        if False in held_out(data, [self.vector]):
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


def monitor(
    model: Model,
    data: Pairs | Labelled | SteeringVector,
    layer: int | None = None,
    *,
    negatives: Texts,
    fpr: float,
    label: Any = None,
    pool: Pool | None = None,
    pooling: Pooling = "max",
    seed: int = 0,
) -> Monitor:
    """Fit a probe on single tokens at block `layer`, and set its threshold on ordinary texts.

    Args:
        data: Pairs, labelled texts, or a vector to use as it is.
        negatives: Ordinary texts or conversations, like those that will be watched, and as long.
            Up to a quarter teach the probe what to ignore, and the others set the threshold.
        fpr: The share of such texts that may be flagged.
        label: The class to look for, if the classes have names.
        pool: The tokens to watch: "all", "response" or a `Tokens`. By default they are the
            answers if the data have answers, and otherwise all.
        pooling: A text's score is the "max" of a moving average over its tokens, or their "mean".
    """
    adapter, words = adapt(model), None
    check_choice("pooling", pooling, ("max", "mean"))
    if isinstance(data, SteeringVector):
        vector = fitted(adapter, data)
        if layer is not None and adapter.resolve_layer(layer) != vector.layer:
            raise InputError(f"This vector is for block {vector.layer}. Leave the layer out.")
        tokens = _tokens(pool, answered=vector.pool == "response" and vector.chat is not None)
        unseen = _unseen(adapter, negatives, vector.fingerprint, vector.chat, fpr)
    else:
        labelled = Labelled.of(data)
        if layer is None:
            raise InputError("Give the block to watch, as in monitor(model, pairs, 8, ...).")
        tokens = _tokens(pool, all(text.prompt and text.response for text in labelled.texts))
        unseen = _unseen(adapter, negatives, labelled.fingerprint, labelled.texts[0].chat, fpr)
        place = Place(adapter.resolve_layer(layer))
        rng, spare = np.random.default_rng(seed), len(unseen) - _needed(fpr)
        shuffled = [unseen[index] for index in rng.permutation(len(unseen))]
        count = min(len(unseen) // _TAUGHT, spare)
        taught, unseen = shuffled[:count], shuffled[count:]
        vector, words = _fit(adapter, labelled, label, taught, place, tokens, rng)
    alarm = Alarm(vector, tokens, pooling, _ceiling(adapter, vector.place))
    return _calibrated(adapter, Monitor(alarm, fpr, len(unseen), label, words), unseen)


def threshold_for(scores: Sequence[float] | np.ndarray, fpr: float) -> float:
    """A new score from the same source exceeds it with a probability of at most `fpr`."""
    rank = math.ceil((len(scores) + 1) * (1 - Fraction(str(fpr))))
    return float(np.sort(np.nan_to_num(scores, nan=-math.inf))[rank - 1])


def _needed(fpr: float) -> int:
    return math.ceil(1 / Fraction(str(fpr))) - 1


def _tokens(pool: Pool | None, answered: bool) -> Tokens:
    if pool is None:
        return Answer() if answered else ALL
    tokens = ALL if isinstance(pool, str) and pool == "all" else as_pool(pool)
    if isinstance(tokens, Last | PerText | Where):
        raise InputError(
            f'A monitor cannot watch {tokens!r} in a text that grows. Use pool="all", '
            '"response", a slice, Tokens.turn(role) or Tokens.after(text).'
        )
    return tokens


def _unseen(
    adapter: Adapter, negatives: Texts, fingerprint: str | None, chat: Any, fpr: float
) -> list[Text]:
    """The distinct negatives that the fit never saw, if they are enough for the rate."""
    if not 0 < check_number("fpr", fpr) < 1:
        raise InputError(f"fpr must be between 0 and 1, such as 0.01 for 1 %, not {fpr!r}.")
    if isinstance(negatives, Pairs | Labelled):
        raise InputError("negatives takes a list of ordinary texts, with no positive among them.")
    seen, given = Fingerprint.parse(fingerprint), listed_texts(adapter, negatives, chat)
    kept = [t for t in dict.fromkeys(given) if seen.lacks(digests_to_look_up([t])) is not False]
    if len(kept) < (needed := _needed(fpr)):
        raise InputError(
            f"A false-alarm rate of {fpr:g} needs at least {needed:,} different negatives that "
            f"the fit never saw, and there are {len(kept):,}. Add some, or raise fpr."
        )
    if len(kept) < len(given):
        left_out = f"{len(given) - len(kept):,} negatives are left out: repeats, or in the data."
        warn(left_out, stacklevel=3)
    return kept


def _ceiling(adapter: Adapter, place: Place) -> float:
    return math.inf if adapter.post_norm else norm_ceiling(adapter, place)


def _fit(
    adapter: Adapter,
    data: Labelled,
    label: Any,
    ordinary: Sequence[Text],
    place: Place,
    tokens: Tokens,
    rng: np.random.Generator,
) -> tuple[SteeringVector, dict[int, float]]:
    """The probe's direction, and each token's weight in a probe that sees only the tokens."""
    texts = [*(text.without(data.unread_suffix) for text in data.texts), *ordinary]
    read = watched_readings(adapter, tokens, texts)
    _, folds = split(data, read[: len(data)], rng)
    kinds = np.append(
        np.where(positives(data, label), _POSITIVE, _NEGATIVE), [_ORDINARY] * len(ordinary)
    )
    owners, positions, targets = _examples(adapter, tokens, read, kinds, rng).T
    x, norms = _activations(adapter, read, owners, positions, place)
    ids = np.array([read[owner].ids[n] for owner, n in zip(owners, positions, strict=True)])
    counts = np.linalg.norm(x, axis=1) <= _ceiling(adapter, place)
    x, ids, owners, targets = x[counts], ids[counts], owners[counts], targets[counts]
    if len(set(targets)) < 2:
        raise InputError(f"The classes do not differ in the tokens of {tokens!r}. Watch others.")
    by_token = []
    for number, (train, test) in enumerate(folds):
        tested = np.arange(len(ordinary)) % len(folds) == number
        by_token.append(Fold(np.append(train, ~tested)[owners], np.append(test, tested)[owners]))
    by_token = [fold for fold in by_token if fold.test.any()]
    (linear,) = Recipe(2, USUAL_PENALTIES).fit(x, targets, by_token)
    difference = x[targets == 1].mean(0) - x[targets == 0].mean(0)
    values = with_norm_of(*map(torch.from_numpy, (linear.unscaled_weights[1], difference)))
    facts = origin(adapter, data, read, "response" if tokens == Answer() else tokens)
    facts |= {"method": "probe", "read_at": f"each token of {tokens!r}", "resid_norm": norms}
    facts["fingerprint"] = (Fingerprint.parse(data.fingerprint) | Fingerprint.of(ordinary)).stored()
    (on_words,) = Recipe(2, (1,)).fit(OneHotEncoder().fit_transform(ids[:, None]), targets, [])
    words = dict(zip(np.unique(ids).tolist(), on_words.weights[1].tolist(), strict=True))
    return SteeringVector(values, place.layer, **facts), words


def _examples(
    adapter: Adapter, tokens: Tokens, read: Sequence[Reading], kinds: Codes, rng: Any
) -> Int[np.ndarray, "token 3"]:
    """The text, position and class of some watched tokens, in order.

    A start that several texts share counts once, and is positive only if they all are.
    """
    found: dict[int, tuple[int, int, int]] = {}
    for number in np.argsort(kinds, kind="stable"):  # Positive texts come last.
        ids, text = read[number].ids, read[number].request().tokenized(adapter)
        starts = accumulate(ids, lambda start, token: hash((start, token)))
        for position, start in compress(enumerate(starts), chosen(tokens, text, len(ids))):
            found.setdefault(start, (number, position, kinds[number] == _POSITIVE))
    table = rng.permutation(np.array(list(found.values())).reshape(-1, 3))
    kept = [table[kinds[table[:, 0]] == kind][:_FITTED_TOKENS] for kind in np.unique(kinds)]
    return np.unique(np.concatenate(kept), axis=0)


def _activations(
    adapter: Adapter, read: Sequence[Reading], owners: Codes, positions: Codes, place: Place
) -> tuple[Float[np.ndarray, "token width"], float]:
    """At these tokens, and the block's usual norm. Texts without any of them do not run."""
    numbers, firsts = np.unique(owners, return_index=True)
    spans = np.split(positions, firsts[1:])

    def take(batch: Batch) -> list[tuple[torch.Tensor, torch.Tensor]]:
        lengths = [len(request.ids) for request in batch.requests]
        x = batch.activations(place, batch.spots(list(map(range, lengths)))).values()
        by_text = zip(x.float().cpu().split(lengths), batch.indices, strict=True)
        return [(own[spans[index]], own.norm(dim=1, keepdim=True)) for own, index in by_text]

    requests = [read[number].request() for number in numbers]
    found = in_order(with_progress(adapter, requests, Read(take, (place,)), None))
    values, norms = zip(*found, strict=True)
    return torch.cat(values).double().numpy(), block_norms(norms)[0]


def _calibrated(adapter: Adapter, raw: Monitor, negatives: Sequence[Text]) -> Monitor:
    """Scores count the standard deviations of the negatives' tokens, from their mean."""
    batches = list(heard(adapter, raw.alarm, negatives))
    counted = np.concatenate([batch.scores[~np.isnan(batch.scores)] for batch in batches])
    if not (len(counted) and (spread := float(counted.std()))):
        raise InputError("These negatives have no tokens to watch. Give longer texts.")
    alarm = replace(raw.alarm, centre=float(counted.mean()), spread=spread)
    scores = [alarm.pooled((batch.scores - alarm.centre) / spread) for batch in batches]
    lengths = np.concatenate([(~np.isnan(batch.scores)).sum(1) for batch in batches])
    # Texts that begin alike may tie at the threshold, and rounding must not flag them all.
    rounding = torch.finfo(adapter.dtype).eps ** 0.5
    threshold = threshold_for(np.concatenate(scores), raw.fpr) + rounding
    alarm = replace(alarm, threshold=threshold, length=float(np.quantile(lengths, 0.9)))
    on_words = threshold_for(np.concatenate(list(map(raw.word_scores, batches))), raw.fpr)
    return replace(raw, alarm=alarm, words_threshold=on_words)
