"""Whether stored scores are a scorer's own. The only evidence is that it gives them again."""

import time
from collections.abc import Callable

import numpy as np
from jaxtyping import Int

from steerlens.evaluation.scoring.scorer import Scores

Picks = Int[np.ndarray, " text"]

LEAST_TEXTS, SECONDS = 16, 3.0
# Gaps that are too small to matter, as shares of the stored scores' standard deviation.
_SMALL_TYPICAL_GAP, _SMALL_WORST_GAP = 0.01, 0.05
_SHUFFLES, _MOST_SHUFFLED_TEXTS = 2000, 256
_FALSE_ALARMS = 0.002  # of each of the three tests


def gives_again(score: Callable[[Picks], Scores], stored: Scores) -> bool:
    """Whether `score`, which takes indices of the stored texts, repeats `stored` up to noise.

    A quick scorer is checked on every text, and a slow one, which may cost money, on a few.
    """
    random = np.random.default_rng(0)
    order = _checking_order(stored, random)
    first = _score_for_a_while(score, order)
    checked = order[: len(first)]
    spread = max(stored.std(), 1e-4 * np.abs(stored).max())
    gaps = np.abs(first - stored[checked])
    typical_gap = np.sqrt(np.mean(gaps**2))
    if typical_gap <= _SMALL_TYPICAL_GAP * spread and gaps.max() <= _SMALL_WORST_GAP * spread:
        return True
    # A second try tells a scorer that is noisy from one that has changed.
    second = score(checked[::-1])[::-1]
    return _within_noise(stored[checked], first, second, random)


def _checking_order(stored: Scores, random: np.random.Generator) -> Picks:
    """Random, but led by a text from each part of the range, so that rare scores are seen."""
    shuffled = random.permutation(len(stored))
    _, by_value = np.unique(stored[shuffled], return_index=True)
    leaders = np.unique(by_value[np.linspace(0, len(by_value) - 1, LEAST_TEXTS // 2).astype(int)])
    return np.concatenate([shuffled[leaders], np.delete(shuffled, leaders)])


def _score_for_a_while(score: Callable[[Picks], Scores], order: Picks) -> Scores:
    """The scores of as many of `order` as fit in the time, in batches that at most double."""
    began, found, size = time.monotonic(), np.empty(0), LEAST_TEXTS
    while size > 0 and len(found) < len(order):
        found = np.append(found, score(order[len(found) : len(found) + size]))
        spent = max(time.monotonic() - began, 1e-9)
        size = int(len(found) * min(SECONDS / spent - 1, 1))
    return found


def _within_noise(
    stored: Scores, first: Scores, second: Scores, random: np.random.Generator
) -> bool:
    """Whether the stored scores could be a third try of the scorer that gave the other two."""
    from_both_tries = np.minimum(np.abs(stored - first), np.abs(stored - second))
    if from_both_tries.max() > 3 * np.abs(first - second).max():
        return False
    # A permutation test: with one scorer, any of a text's three scores could be the stored one.
    tries = np.stack([stored, first, second], axis=1)
    tries = tries[np.argsort(-np.ptp(tries, axis=1))[:_MOST_SHUFFLED_TEXTS]]
    means = tries.mean(axis=1)
    deviations = tries - means[:, None]
    chosen = random.integers(3, size=(_SHUFFLES, len(tries)))
    chosen[0] = 0  # the scores that really were stored
    draws = deviations[np.arange(len(tries)), chosen]
    offset = np.abs(draws.sum(axis=1))
    stretch = np.abs(draws @ (means - means.mean()))
    scatter = np.square(draws).sum(axis=1)
    return all(np.mean(sizes >= sizes[0]) > _FALSE_ALARMS for sizes in (offset, stretch, scatter))
