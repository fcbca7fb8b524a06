"""What the generation loop asks of a way to run the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from jaxtyping import Float, Int
from torch import Tensor

from steerlens.models.text import Ids


@dataclass(frozen=True)
class Row:
    """One continuation to generate."""

    prompt: Ids
    key: int
    """The row's `noise_key`."""
    condition: int = 0
    """Which row of each edit steers it."""


class Decoder(Protocol):
    """Runs one batch of rows. `live` always lists the rows that have not stopped, in order."""

    def advance(
        self, live: Sequence[int], suffixes: Sequence[Ids]
    ) -> Float[Tensor, "live d_vocab"]:
        """Append the prompts, or one token a row, and return the steered next-token logits."""
        ...

    def record(self, tokens: Int[Tensor, " live"]) -> None:
        """Take note of the tokens drawn from the latest logits."""
        ...

    def nll(self, continuations: Sequence[Ids]) -> list[float]:
        """Return the mean NLL of each finished continuation, without the edits."""
        ...
