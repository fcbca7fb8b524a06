"""How large a run would decide an inconclusive check, if its estimate is the true value."""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool
from numpy.typing import ArrayLike
from scipy import special

from steerlens.replication.variance import Variance
from steerlens.replication.verdicts import INCONCLUSIVE, Check

_CHANCE = 0.8
_PRACTICAL = 100  # times what the run has
_QUANTILE = 0.975
FORECAST = (
    "What an inconclusive check needs is the size at which four runs in five would decide it, if "
    "our estimate is the true value. It is a rough guide, and most of all near the end of a range. "
    f"More than {_PRACTICAL} times this run's size counts as not practical."
)


@dataclass(frozen=True)
class Need:
    """The totals that would each do alone: NaN if one does not apply, inf if none is practical."""

    words: str | None = None
    prompts: float = math.nan
    samples: float = math.nan
    supports: float = math.nan


def need_of(check: Check) -> Need:
    if check.verdict != INCONCLUSIVE:
        return Need()
    if math.isnan(check.ours.low):
        return Need("no forecast, since there is no interval")
    if isinstance(check.limited_by, Variance):
        return _in_stage_b(check, check.limited_by)
    if check.limited_by == "rounding":
        return Need("float32, since no number of samples removes rounding")
    return _in_pairs(check)


def _in_stage_b(check: Check, variance: Variance) -> Need:
    prompts, samples, supports = variance.prompts, variance.samples, variance.supports
    draws_supports = supports * variance.ks > 1

    def critical(prompts: ArrayLike, supports: ArrayLike) -> np.ndarray:
        drawn = np.multiply(supports, variance.ks) if draws_supports else math.inf
        return special.stdtrit(np.minimum(prompts, drawn) - 1, _QUANTILE)

    present_error = math.sqrt(variance.with_draws(prompts, supports))
    present_reach = critical(prompts, supports) * present_error

    def decided(variances: np.ndarray, prompts: ArrayLike, supports: ArrayLike) -> np.ndarray:
        errors = np.sqrt(variances)
        # Skew and a noisy denominator stretch an interval, by less as its error falls.
        excess = max(_reach(check) - present_reach, 0) * np.square(errors / present_error)
        return _decided(check, errors, critical(prompts, supports) * errors + excess)

    def decided_by(prompts: ArrayLike, supports: ArrayLike) -> np.ndarray:
        return decided(variance.with_draws(prompts, supports), prompts, supports)

    more = _above(prompts)
    enough_prompts = _first(more, decided_by(more, supports))
    more = _above(samples)
    enough_samples = _first(more, decided(variance.with_samples(more), prompts, supports))
    more = _above(supports)
    enough_supports = _first(more, decided_by(prompts, more)) if draws_supports else math.nan

    ways = [
        _more("about", enough_prompts, prompts, "prompts"),
        _more("about" if samples > 1 else "at least", enough_samples, samples, "samples a prompt"),
        _more("about", enough_supports, supports, "supports for each k"),
    ]
    if draws_supports:
        factors = _above(1)
        factor = _first(factors, decided_by(factors * prompts, factors * supports))
        if factor**2 < enough_prompts / prompts:  # It takes fewer texts than prompts alone.
            ways.append(f"about {factor:.0f} times both the prompts and the supports")
    words = ", or ".join(filter(None, ways)) or _hopeless(check)
    return Need(words, enough_prompts, enough_samples, enough_supports)


def _in_pairs(check: Check) -> Need:
    factors = _above(1)
    reaches = _reach(check) / np.sqrt(factors)
    factor = _first(factors, _decided(check, reaches / special.ndtri(_QUANTILE), reaches))
    if math.isinf(factor):
        return Need(_hopeless(check))
    return Need(f"about {factor:.0f} times the pairs (in a grid, the labels of each factor)")


def _crossed_ends(check: Check) -> list[float]:
    """The range's ends that the interval reaches past, the nearest to its centre first."""
    assert check.accepted is not None
    low, high = check.accepted
    crossed = {low: check.ours.low < low, high: check.ours.high > high}
    return sorted(filter(crossed.get, crossed), key=lambda end: abs(end - check.centre))


def _reach(check: Check) -> float:
    """How far the interval reaches toward the nearest end."""
    upward = _crossed_ends(check)[0] > check.centre
    return check.ours.high - check.centre if upward else check.centre - check.ours.low


def _decided(check: Check, errors: np.ndarray, reaches: np.ndarray) -> Bool[np.ndarray, " size"]:
    """Whether intervals of these standard errors and reaches would cross no end often enough."""
    distances = [abs(end - check.centre) for end in _crossed_ends(check)]
    with np.errstate(divide="ignore", invalid="ignore"):
        crossing = sum(special.ndtr((reaches - distance) / errors) for distance in distances)
    return np.asarray(crossing <= 1 - _CHANCE)


def _above(count: int) -> np.ndarray:
    return np.arange(count + 1, _PRACTICAL * count + 1)


def _first(sizes: np.ndarray, decided: Bool[np.ndarray, " size"]) -> float:
    return float(sizes[decided][0]) if decided.any() else math.inf


def _more(hedge: str, enough: float, present: int, what: str) -> str | None:
    if not math.isfinite(enough):
        return None
    return f"{hedge} {enough - present:,.0f} more {what} ({enough:,.0f} in all)"


def _hopeless(check: Check) -> str:
    end = _crossed_ends(check)[0]
    return f"no practical number would do, since the estimate lies at the range's end, {end:g}"
