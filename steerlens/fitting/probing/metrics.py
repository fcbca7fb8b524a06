"""How well a probe's scores tell the labels, with intervals, on texts that are not independent."""

import math
from functools import cached_property

import numpy as np
from jaxtyping import Float
from scipy import special

from steerlens.data.relations import Codes, Flags, Relations
from steerlens.engine.gates import Scores
from steerlens.stats.folds import Targets
from steerlens.stats.intervals import Interval, Replicates, Resampler, sampled_factors

Evidence = Float[np.ndarray, " text"]
"""How strongly each text seems to be of one class."""

_FALSE_POSITIVE_RATE = 0.01
_THRESHOLDS_TRIED = 64
# Folds train on each other's texts. That ties their errors together, which resampling cannot see.
# At chance it adds this share to the variance, and it fades as the probe comes to rest on signal.
_TIED_VERDICTS, _TIED_SCORES = 0.5, 1.0
# How many times that share applies. A coordinate that fits the labels by luck is chosen in every
# fold, which ties them much closer. The figure is from simulations on noise.
NEW_TEXTS, FOLDS, FOLDS_THAT_SELECT = 0.0, 1.0, 3.0


class ClassMetrics:
    """`targets` count the classes from 0, and the scores have a column for each class.

    Args:
        ties: `FOLDS` or `FOLDS_THAT_SELECT` if the scores are cross-validated, or else `NEW_TEXTS`.
    """

    def __init__(self, related: Relations, targets: Targets, ties: float = FOLDS) -> None:
        self._factors = sampled_factors(related)
        self.resampler = Resampler(*self._factors)
        self._targets, self._ties = targets, ties
        self._members = {code: targets == code for code in np.unique(targets)}

    def intervals(self, scores: Scores) -> dict[str, Interval]:
        return {
            "accuracy": self.headline(scores),
            "auroc": self._auroc_interval(scores),
            "recall_at_1pct": self._recall_interval(scores),
        }

    def estimates(self, scores: Scores) -> dict[str, float]:
        """`intervals`, without the bounds."""
        alike = np.ones((1, len(scores)))
        recalls = [
            np.mean(evidence[members] > _threshold(evidence[~members]))
            for evidence, members in self._detections(scores)
        ]
        return {
            "accuracy": float(self._accuracy(scores.argmax(1))[0]),
            "auroc": float(self._auroc(scores, alike)[0]),
            "recall_at_1pct": float(np.mean(recalls)),
        }

    def headline(self, scores: Scores) -> Interval:
        """The balanced accuracy."""
        accuracy = self._accuracy(scores.argmax(1))
        return self.resampler.share_interval(_widened(accuracy, self._widening(accuracy[0])))

    def p_value(self, scores: Scores) -> float:
        """Of doing no better than chance, with the variance that the accuracy would have there."""
        accuracy, chance = self._accuracy(scores.argmax(1)), 1 / len(self._members)
        growth = chance * (1 - chance) / max(accuracy[0] * (1 - accuracy[0]), 1e-12)
        skill = _widened(accuracy, self._widening(chance) * math.sqrt(growth)) - chance
        return float(self.resampler.p_values(skill)) if skill[0] > 0 else 1.0

    def confusion(self, predicted: Codes) -> Float[np.ndarray, "3 true predicted"]:
        """The share of each class's texts that is given each class, and its bounds."""
        widening, rows = self._widening(self._accuracy(predicted)[0]), []
        for members in self._members.values():
            resampler = self._among(members)
            shares = resampler.means(predicted[members, None] == list(self._members))
            rows.append(resampler.share_intervals(_widened(shares, widening)))
        return np.stack(rows, axis=1)

    def at_threshold(self, evidence: Evidence, threshold: float) -> dict[str, float]:
        """A detector's columns, where the second of two classes is looked for."""
        false_alarms, recall = self.confusion((evidence > threshold).astype(int))[..., 1].T
        auroc = self._auroc_interval(np.column_stack([np.zeros_like(evidence), evidence]))
        return {
            **Interval(*recall).columns("recall"),
            **Interval(*false_alarms).columns("false_alarms"),
            **auroc.columns("auroc"),
        }

    def _accuracy(self, predicted: Codes) -> Replicates:
        hits = predicted == self._targets
        return np.mean([self.resampler.means(hits, each) for each in self._members.values()], 0)

    def _widening(self, accuracy: float) -> float:
        chance = 1 / len(self._members)
        return _widening(accuracy, chance, self._ties * _TIED_VERDICTS)

    def _detections(self, scores: Scores) -> list[tuple[Evidence, Flags]]:
        """Each class is told from the rest. Of two classes, only the second is."""
        if scores.shape[1] == 2:
            return [(scores[:, 1] - scores[:, 0], self._members[1])]
        log_probabilities = special.log_softmax(scores, axis=1)
        return [(log_probabilities[:, code], members) for code, members in self._members.items()]

    def _auroc(self, scores: Scores, weights: Float[np.ndarray, "replicate text"]) -> Replicates:
        return np.mean([_auroc(*each, weights) for each in self._detections(scores)], axis=0)

    def _auroc_interval(self, scores: Scores) -> Interval:
        auroc = self._auroc(scores, self.resampler.weights)
        widening = _widening(auroc[0], 0.5, self._ties * _TIED_SCORES)
        return self.resampler.share_interval(_widened(auroc, widening))

    def _recall_interval(self, scores: Scores) -> Interval:
        """Two doubts add in quadrature: the recall at a threshold, and where the threshold is."""
        recalls, extremes = [], []
        for (evidence, members), others in zip(self._detections(scores), self._rests, strict=True):
            positives, negatives = evidence[members], evidence[~members]
            recalls.append(self.resampler.means(evidence > _threshold(negatives), members))
            extremes.append([np.mean(positives > t) for t in _threshold_range(negatives, others)])
        recall, low, high = self.resampler.share_interval(np.mean(recalls, axis=0))
        strictest, laxest = np.mean(extremes, axis=0)
        below = math.hypot(recall - low, recall - strictest)
        above = math.hypot(high - recall, laxest - recall)
        return Interval(recall, *np.clip([recall - below, recall + above], 0, 1).tolist())

    @cached_property
    def _rests(self) -> list[Resampler]:
        """For each of `_detections`, a resampler of the texts that are not of its class."""
        detected = list(self._members.values())
        return [self._among(~each) for each in (detected[1:] if len(detected) == 2 else detected)]

    def _among(self, chosen: Flags) -> Resampler:
        return Resampler(*(factor[chosen] for factor in self._factors))


class NumberMetrics:
    """As `ClassMetrics`, for scores whose one column predicts the number."""

    def __init__(self, related: Relations, targets: Targets, ties: float = FOLDS) -> None:
        self.resampler = Resampler.of(related)
        self._targets, self._ties = targets, ties

    def intervals(self, scores: Scores) -> dict[str, Interval]:
        return {"r2": self.headline(scores)}

    def estimates(self, scores: Scores) -> dict[str, float]:
        return {"r2": self.headline(scores).estimate}

    def headline(self, scores: Scores) -> Interval:
        """R²."""
        widened = self._unexplained(scores)
        # The variance is about these texts' own mean, which biases it low.
        share, low, high = self.resampler.interval(widened, 0, unseen=widened[0], biased=True)
        return Interval(1 - share, 1 - high, 1 - low)

    def p_value(self, scores: Scores) -> float:
        r2 = 1 - self._unexplained(scores)
        return float(self.resampler.p_values(r2)) if r2[0] > 0 else 1.0

    def _unexplained(self, scores: Scores) -> Replicates:
        means, centred = self.resampler.means, self._targets - self._targets.mean()
        variance = means(centred**2) - means(centred) ** 2
        unexplained = means((scores[:, 0] - self._targets) ** 2) / variance
        widening = _widening(1 - unexplained[0], 0, self._ties * _TIED_SCORES)
        return _widened(unexplained, widening)


def contrast(
    features: Float[np.ndarray, "text width"], positive: Flags, resampler: Resampler
) -> Interval:
    """The length of the mean difference, as a share of the activations' mean length."""
    difference = resampler.means(features, positive) - resampler.means(features, ~positive)
    typical = resampler.means(np.linalg.norm(features, axis=1))
    return resampler.norm_interval(difference / typical.clip(1e-300)[:, None])


def _widening(estimate: float, chance: float, tied: float) -> float:
    if not tied:
        return 1
    skill = max(estimate - chance, 0) / (1 - chance)
    return math.sqrt(1 + tied * (1 - skill))


def _widened(replicates: Replicates, factor: float) -> Replicates:
    return replicates[0] + factor * (replicates - replicates[0])


def _auroc(
    evidence: Evidence, members: Flags, weights: Float[np.ndarray, "replicate text"]
) -> Replicates:
    """The chance that a member outranks another text. A tie counts half."""
    others = np.flatnonzero(~members)
    others = others[evidence[others].argsort()]
    weight_below = np.zeros((len(weights), len(others) + 1))
    np.cumsum(weights[:, others], axis=1, out=weight_below[:, 1:])
    beaten = evidence[others].searchsorted(evidence[members], "left")
    beaten_or_tied = evidence[others].searchsorted(evidence[members], "right")
    wins = (weight_below[:, beaten] + weight_below[:, beaten_or_tied]) / 2
    return np.average(wins, axis=1, weights=weights[:, members]) / weight_below[:, -1]


def _threshold(negatives: Evidence) -> float:
    """The lowest one that at most 1 % of the negatives exceed."""
    return float(np.sort(negatives)[-1 - int(_FALSE_POSITIVE_RATE * len(negatives))])


def _threshold_range(negatives: Evidence, resampler: Resampler) -> tuple[float, float]:
    """The nearest thresholds whose true rates are surely below 1 %, and surely above it."""
    ranks = np.unique(np.geomspace(1, len(negatives), _THRESHOLDS_TRIED).round().astype(int))
    thresholds = np.sort(negatives)[-ranks]
    _, low, high = resampler.share_intervals(resampler.means(negatives[:, None] > thresholds))
    too_strict = thresholds[high <= _FALSE_POSITIVE_RATE]
    too_lax = thresholds[low >= _FALSE_POSITIVE_RATE]
    return too_strict.min(initial=math.inf), too_lax.max(initial=-math.inf)
