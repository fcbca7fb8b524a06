"""The effect that a vector has when each of its signs is taken to one cost."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.interpolate import PchipInterpolator

from steerlens.evaluation.contrasts import Measurement, SamplingPlan
from steerlens.stats.intervals import UNKNOWN, Interval, Resampler

Points = Float[np.ndarray, "replicate strength"]

_ROUNDING = 1e-9
_ADD = "{}: add the strength {:.2g}"
_PIECES = 16  # into which the curve between two strengths is cut


@dataclass(frozen=True)
class Ladder:
    """One sign of one vector at each strength where its text is fluent, the weakest first.

    `looping` is the next strength, if the text is repetitive there.
    """

    sign: int
    strengths: list[float]
    costs: list[Measurement]
    shifts: list[Measurement]
    looping: float | None

    def lack(self, cost: float) -> str:
        """What to run so that two strengths enclose `cost`, or nothing if two do."""
        spent = [measurement.mean for measurement in self.costs]
        if not spent:
            if self.looping is None:
                return "has no strength with that cost measured: sweep it anew with strengths="
            return _ADD.format(f"is repetitive from {self.looping:g} on", self.looping / 2)
        # A cost grows about as the square of the strength. The advice aims well past the target.
        if spent[0] > cost + _ROUNDING:
            weaker = self.strengths[0] * math.sqrt(cost / spent[0]) / 1.5
            return _ADD.format(f"already costs {spent[0]:.2g} at {self.strengths[0]:g}", weaker)
        if max(spent) >= cost - _ROUNDING:
            return ""
        strongest = self.strengths[-1]
        reached = f"costs only {spent[-1]:.2g} at {strongest:g}"
        if self.looping is not None:
            reached += f", and is repetitive at {self.looping:g}"
            return f"{reached}: add the strength {math.sqrt(strongest * self.looping):.3g}"
        growth = min(math.sqrt(cost / spent[-1]), 2) if spent[-1] > 0 else 2
        return _ADD.format(reached, 1.5 * growth * strongest)

    def strength_at(self, cost: float) -> float:
        return self._estimate_at(cost, self.strengths)

    def shift_at(self, cost: float) -> float:
        return self._estimate_at(cost, [shift.mean for shift in self.shifts])

    def unseen_at(self, cost: float) -> float:
        """The size of an event, if the first strength that reaches `cost` shows none."""
        reached = [measurement.mean >= cost - _ROUNDING for measurement in self.costs]
        return self.shifts[reached.index(True)].unseen

    def _estimate_at(self, cost: float, values: list[float]) -> float:
        if self.lack(cost):
            return math.nan
        spent = [measurement.mean for measurement in self.costs]
        return float(_interpolated(self.strengths, np.array([spent]), np.array([values]), cost)[0])


Signs = Sequence[Ladder]
"""A ladder for each sign of one vector."""


def effect_at(plan: SamplingPlan, vector: Signs, cost: float) -> Interval:
    """The positive sign's shift at `cost`, less the negative sign's at `cost`."""
    if (found := _effects(plan, [vector], cost)) is None:
        return UNKNOWN
    resampler, (effect,) = found
    return resampler.interval(effect, unseen=min(ladder.unseen_at(cost) for ladder in vector))


def compared_at(
    plan: SamplingPlan, vector: Signs, other: Signs, cost: float
) -> tuple[Interval, Interval]:
    """The difference and the ratio of two vectors' effects at `cost`."""
    if (found := _effects(plan, [vector, other], cost)) is None:
        return UNKNOWN, UNKNOWN
    if vector is other:
        return Interval(0.0, 0.0, 0.0), Interval(1.0, 1.0, 1.0)
    resampler, (ours, theirs) = found
    unseen = min(ladder.unseen_at(cost) for ladder in (*vector, *other))
    return resampler.interval(ours - theirs, unseen=unseen), resampler.ratio_interval(ours, theirs)


def _effects(
    plan: SamplingPlan, vectors: Sequence[Signs], cost: float
) -> tuple[Resampler, Float[np.ndarray, "vector replicate"]] | None:
    ladders = [ladder for vector in vectors for ladder in vector]
    if any(ladder.lack(cost) for ladder in ladders):
        return None
    found = plan.means([point for ladder in ladders for point in ladder.costs + ladder.shifts])
    if found is None:
        return None
    resampler, means = found
    effects, start = np.zeros((len(vectors), len(means))), 0
    for effect, vector in zip(effects, vectors, strict=True):
        for ladder in vector:
            end = start + 2 * len(ladder.strengths)
            costs, shifts = np.split(means[:, start:end], 2, axis=1)
            effect += ladder.sign * _interpolated(ladder.strengths, costs, shifts, cost)
            start = end
    return resampler, effects


def _interpolated(
    strengths: Sequence[float], costs: Points, values: Points, cost: float
) -> Float[np.ndarray, " replicate"]:
    """The value where a smooth curve through the points first reaches `cost`.

    The data themselves enclose it. A replicate that just misses it follows the nearest end.
    """
    if len(strengths) == 1:
        return values[:, 0]
    ends = pairwise(strengths)
    fine = np.unique([np.linspace(weaker, stronger, _PIECES + 1) for weaker, stronger in ends])
    values = _from_zero(strengths, values, fine)
    if (costs > 0).all():  # A KL is close to a power of the strength.
        costs = np.exp(PchipInterpolator(np.log(strengths), np.log(costs), axis=1)(np.log(fine)))
    else:
        roots = _from_zero(strengths, np.sign(costs) * np.sqrt(np.abs(costs)), fine)
        costs = roots * np.abs(roots)
    reached = costs >= cost - _ROUNDING
    nearest = np.where(reached.any(1), reached.argmax(1), costs.argmax(1))
    after, rows = nearest.clip(1), np.arange(len(costs))
    cheaper, dearer = costs[rows, after - 1], costs[rows, after]
    along = (cost - cheaper) / np.maximum(dearer - cheaper, _ROUNDING)
    along = along.clip(-_PIECES, _PIECES)
    return (1 - along) * values[rows, after - 1] + along * values[rows, after]


def _from_zero(strengths: Sequence[float], points: Points, wanted: ArrayLike) -> Points:
    """A curve that starts at zero and adds no bump of its own, at the `wanted` strengths."""
    return PchipInterpolator([0, *strengths], np.pad(points, ((0, 0), (1, 0))), axis=1)(wanted)
