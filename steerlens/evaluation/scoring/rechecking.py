"""Whether stored scores are a scorer's own. The only evidence is that it gives them again."""

import time
from collections.abc import Callable

import numpy as np
from jaxtyping import Int
from scipy import stats

from steerlens.evaluation.scoring.scorer import Scores

Picks = Int[np.ndarray, " text"]

LEAST_TEXTS, SECONDS = 16, 3.0
# Gaps that are too small to matter, as shares of the stored scores' standard deviation.
_SMALL_TYPICAL_GAP, _SMALL_WORST_GAP = 0.01, 0.05
_NOISE = 3  # how many times its own noise a scorer may be off
_MOST_TRIED_TWICE, _FALSE_ALARMS = 256, 0.002


def gives_again(score: Callable[[Picks], Scores], stored: Scores) -> bool:
    """Whether `score`, which takes indices of the stored texts, repeats `stored` up to noise.

    A quick scorer is checked on every text, and a slow one, which may cost money, on a few.
    """
    order = _checking_order(stored, np.random.default_rng(0))
    first = _score_for_a_while(score, order)
    gaps = np.abs(first - stored[order[: len(first)]])
    spread = max(stored.std(), 1e-4 * np.abs(stored).max())
    if _typical(gaps) <= _SMALL_TYPICAL_GAP * spread and gaps.max() <= _SMALL_WORST_GAP * spread:
        return True
    # A second try, a text at a time, tells a scorer that is noisy from one that has changed.
    again = np.union1d(np.arange(min(len(first), _MOST_TRIED_TWICE)), gaps.argmax())
    second = np.concatenate([score(one) for one in order[again, None]])
    return _within_noise(stored[order[again]], first[again], second)


def _within_noise(stored: Scores, first: Scores, second: Scores) -> bool:
    """Whether the stored scores are about as near the tries as those are, and lean no one way."""
    off, level = stored - (first + second) / 2, stored + first + second
    if np.abs(off).max() > _NOISE * np.abs(first - second).max():
        return False
    leanings = stats.ttest_1samp([off, off * (level - level.mean())], 0, axis=1)
    return not (leanings.pvalue < _FALSE_ALARMS).any()


def _typical(gaps: Scores) -> float:
    return float(np.sqrt(np.mean(gaps**2)))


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
