"""`Alarm`: a score for every token, and the level past which a text is flagged."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.signal import lfilter
from torch import Tensor

from steerlens.errors import ModelError, warn
from steerlens.steering.tokens import Answer, Chosen, Tokenized, Tokens, tokens_from_dict
from steerlens.vectors import SteeringVector

TokenScores = Float[np.ndarray, "text position"]
"""NaN at the tokens that do not count."""
Pooling = Literal["max", "mean"]

NEVER = -1
_NEWEST = 0.5  # the latest token's weight in the moving average


def chosen(tokens: Tokens, text: Tokenized, length: int) -> Chosen:
    """Which of a text's first `length` positions are watched."""
    positions = np.arange(length)
    if isinstance(tokens, Answer):
        return positions >= text.prompt_length
    return tokens.chosen(text, length) & ((positions > 0) | text.adapter.post_norm)


@dataclass(frozen=True, repr=False)
class Alarm:
    """A token's score is its projection on `vector`, less `centre`, over `spread`.

    Attributes:
        ceiling: A token with a greater norm is massive, and does not count.
        length: How many tokens counted in the longer texts that set the threshold.
    """

    vector: SteeringVector
    tokens: Tokens
    pooling: Pooling
    ceiling: float
    centre: float = 0.0
    spread: float = 1.0
    threshold: float = math.inf
    length: float = math.inf

    @property
    def numbers(self) -> list[Any]:
        return [self._unit.numpy(), self.centre / self.spread, self.threshold]

    @cached_property
    def _unit(self) -> Float[Tensor, " width"]:
        return self.vector.unit

    def scores(self, x: Float[Tensor, "*token width"]) -> Float[np.ndarray, "*token"]:
        exact = x.detach().float()
        both = torch.stack([(exact * self._unit.to(x.device)).sum(-1), exact.norm(dim=-1)])
        projections, norms = both.cpu().numpy()
        if not np.isfinite(norms).all():
            raise ModelError("The model's activations are NaN or infinite. Load it in float32.")
        return np.where(norms > self.ceiling, np.nan, (projections - self.centre) / self.spread)

    def levels(self, scores: TokenScores) -> TokenScores:
        """The moving average of each text's tokens, which starts at 0."""
        skipped = np.isnan(scores)
        if (~skipped).sum(1).max() > 2 * self.length:
            warn(
                f"The monitor's threshold was set on texts of up to about {self.length:.0f} "
                "tokens, and some of these are over twice as long. A longer text has more chances "
                "of a false alarm. Give negatives as long as the texts that you watch.",
                stacklevel=1,
            )
        order = skipped.argsort(axis=1, kind="stable")  # The tokens that count come first.
        averages = lfilter([_NEWEST], [1, _NEWEST - 1], np.take_along_axis(scores, order, 1))
        return np.take_along_axis(averages, order.argsort(axis=1), 1)

    def pooled(self, scores: TokenScores) -> Float[np.ndarray, " text"]:
        """Each text's score. It is NaN if no token counts."""
        if self.pooling == "mean":
            return np.ma.masked_invalid(scores).mean(1).filled(np.nan)
        return np.fmax.reduce(self.levels(scores), axis=1)

    def fired(self, scores: TokenScores) -> Int[np.ndarray, " text"]:
        """The first position at which each text passes the threshold, or `NEVER`."""
        passed = self.levels(scores) > self.threshold
        return np.where(passed.any(1), passed.argmax(1), NEVER)

    def to_dict(self) -> dict[str, Any]:
        own = {field.name: getattr(self, field.name) for field in fields(self)}
        return own | {"vector": self.vector.to_dict(), "tokens": self.tokens.to_dict()}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        vector = SteeringVector.from_dict(record["vector"])
        return cls(**{**record, "vector": vector, "tokens": tokens_from_dict(record["tokens"])})

    def __repr__(self) -> str:
        return f"Alarm({self.vector.hook}, threshold={self.threshold:.3g})"
