"""`Scorer`, which gives each text a number, and the test of whether stored scores are its own."""

import inspect
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy import stats

from steerlens.data.texts import as_texts
from steerlens.errors import InputError, brief

Scores = Float[np.ndarray, " text"]
Picks = Int[np.ndarray, " text"]

LEAST_TEXTS, SECONDS = 16, 3.0
# Gaps that are too small to matter, as shares of the stored scores' standard deviation.
_SMALL_TYPICAL_GAP, _SMALL_WORST_GAP = 0.01, 0.05
_NOISE = 3  # how many times its own noise a scorer may be off
_MOST_TRIED_TWICE, _FALSE_ALARMS = 256, 0.002


@dataclass(frozen=True)
class Scorer:
    """A name, for the table's column, and `score(texts)` or `score(prompts, texts)`, on lists."""

    name: str
    score: Callable[..., Iterable[float]] = field(repr=False)
    about: str = field(default="", kw_only=True)
    """What it is, in words, for notes under tables."""
    follow: Callable[[torch.device], object] | None = field(default=None, repr=False, kw_only=True)
    """Called with the steered model's device, so that a network can move there."""
    may_abstain: bool = field(default=False, kw_only=True)
    """Whether a score may be NaN, which leaves that text out."""

    @property
    def sees_prompt(self) -> bool:
        return takes_two(self.score)

    def __call__(self, texts: Iterable[str], prompts: Sequence[str] | None = None) -> Scores:
        listed = as_texts(texts, "text", allow_blank=True)
        if not self.sees_prompt:
            return checked_scores(self.name, self.score(listed), listed, self.may_abstain)
        asked = None if prompts is None else as_texts(prompts, "prompt", allow_blank=True)
        if asked is None or len(asked) != len(listed):
            raise InputError(f"The scorer {self.name!r} reads prompts. Give one for each text.")
        return checked_scores(self.name, self.score(asked, listed), listed, self.may_abstain)


def checked_scores(name: str, returned: Any, texts: Sequence[str], nan: bool = False) -> Scores:
    try:
        scores = np.array([float(score) for score in returned])
    except (TypeError, ValueError):
        scores = np.empty(0)
    if len(scores) != len(texts):
        raise InputError(
            f"The scorer {name!r} must give one number for each of the {len(texts):,} texts. A "
            "plain function gets one text at a time; wrap one that takes a list as "
            "Scorer(name, function)."
        )
    if len(bad := np.flatnonzero(np.isinf(scores) if nan else ~np.isfinite(scores))):
        raise InputError(
            f"The scorer {name!r} gave {scores[bad[0]]} for {brief(texts[bad[0]])}. "
            "Make it give a finite number for every text, empty ones included."
        )
    return scores


def takes_two(function: Callable[..., Any]) -> bool:
    """Whether a function needs two arguments, which are then a prompt and a text."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Some built-in functions have no signature.
        return False
    required = [parameter for parameter in parameters if parameter.default is parameter.empty]
    return sum(parameter.kind <= parameter.POSITIONAL_OR_KEYWORD for parameter in required) == 2


def gives_again(score: Callable[[Picks], Scores], stored: Scores) -> bool:
    """Whether `score`, which takes indices of the stored texts, repeats `stored` up to noise.

    A quick scorer is checked on every text, and a slow one, which may cost money, on a few.
    """
    order = _checking_order(stored)
    first = _score_for_a_while(score, order)
    first = np.where(np.isnan(first), stored[order[: len(first)]], first)  # It abstained this time.
    gaps = np.abs(first - stored[order[: len(first)]])
    spread = max(stored.std(), 1e-4 * np.abs(stored).max())
    typical = np.sqrt(np.mean(gaps**2))
    if typical <= _SMALL_TYPICAL_GAP * spread and gaps.max() <= _SMALL_WORST_GAP * spread:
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


def _checking_order(stored: Scores) -> Picks:
    """Random, but led by a text from each part of the range, so that rare scores are seen."""
    shuffled = np.random.default_rng(0).permutation(len(stored))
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
