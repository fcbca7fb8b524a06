"""`Scorer`: a named function from texts to numbers."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

from steerlens.data.texts import as_texts
from steerlens.errors import InputError, brief

Scores = Float[np.ndarray, " text"]


@dataclass(frozen=True)
class Scorer:
    """A name, for the table's column, and `score(texts)` or `score(prompts, texts)`, on lists."""

    name: str
    score: Callable[..., Iterable[float]] = field(repr=False)
    about: str = field(default="", kw_only=True)
    """What it is, in words, for notes under tables."""
    follow: Callable[[torch.device], object] | None = field(default=None, repr=False, kw_only=True)
    """Called with the steered model's device, so that a network can move there."""

    @property
    def sees_prompt(self) -> bool:
        return takes_two(self.score)

    def __call__(self, texts: Iterable[str], prompts: Sequence[str] | None = None) -> Scores:
        listed = as_texts(texts, "text", allow_blank=True)
        if not self.sees_prompt:
            return checked_scores(self.name, self.score(listed), listed)
        asked = None if prompts is None else as_texts(prompts, "prompt", allow_blank=True)
        if asked is None or len(asked) != len(listed):
            raise InputError(f"The scorer {self.name!r} reads prompts. Give one for each text.")
        return checked_scores(self.name, self.score(asked, listed), listed)


def checked_scores(name: str, returned: Any, texts: Sequence[str]) -> Scores:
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
    if len(bad := np.flatnonzero(~np.isfinite(scores))):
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
