"""What the engine is asked: tokens and edits in a `Request`, and what to take out in a `Read`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from steerlens.data.tokenizing import Ids
from steerlens.models import Adapter
from steerlens.sites import Place
from steerlens.steering import UNSTEERED, Intervention
from steerlens.steering.tokens import Tokenized

if TYPE_CHECKING:
    from steerlens.engine.batch import Batch

Taken = TypeVar("Taken")
Indices = Int[np.ndarray, " n"]
Tick = Callable[[float], object]
"""Hears of progress, in requests."""


@dataclass(frozen=True)
class Request:
    """A text to run, under an intervention that is fitted to the model."""

    prompt: Ids
    steering: Intervention = UNSTEERED
    key: int = 0
    """Its `noise_key`, if a continuation is to be sampled."""
    continuation: Ids = ()
    text: str | None = None
    """What the tokens spell, for messages and for finding a chat's turns."""
    plain_prompt: Ids | None = None
    """What the unsteered model gets instead, where a prompt is itself the steering."""

    @property
    def ids(self) -> Ids:
        return self.prompt + self.continuation

    def tokenized(self, adapter: Adapter) -> Tokenized:
        return Tokenized(adapter, self.ids, len(self.prompt), self.text)


@dataclass(eq=False)
class Workspace:
    """What a search keeps between its many passes over the same texts, while nothing changes."""

    first_block: int
    """No edit lies below it, so the blocks there run once for each text."""
    vocabulary: Int[Tensor, " token"] | None = None
    """The only tokens whose logits are wanted."""
    below: dict[Ids, Float[Tensor, "token d_model"]] = field(default_factory=dict)
    network: Any = None

    def narrowed(self, vocabulary: Int[Tensor, " token"]) -> "Workspace":
        return Workspace(self.first_block, vocabulary, self.below)


@dataclass(frozen=True)
class Read(Generic[Taken]):
    """`take` gets each batch of requests. The other fields say what it will ask of the batch."""

    take: Callable[["Batch"], Taken]
    places: tuple[Place, ...] = ()
    """Activations there. Without `logits`, no later block runs."""
    logits: bool = False
    """Logits, from each prompt's last position on."""
    unsteered: bool = False
    """The same of the unsteered model, beside them."""
    last_token: bool = True
    """False if the last token of a continuation is only predicted, and need not run."""
    new_tokens: int = 0
    """How many tokens it may append to each request."""
    gradients: bool = False
    """Gradients at `places`, or of live edits."""
    workspace: Workspace | None = None
    unedited: tuple[Place, ...] = ()
    """Those of `places` that are also read before the edits there."""
    most: int | None = None
    """How many requests' results the host should hold at once."""

    @property
    def gradients_by_token(self) -> bool:
        """Whether each text needs its own gradients, so that no two may share a token."""
        return self.gradients and bool(self.places)

    def given(self, request: Request) -> Ids:
        """The tokens that run before any is appended."""
        return request.ids if self.last_token else request.prompt + request.continuation[:-1]


class Unedited(NamedTuple):
    """What arrives at a place, before the edits there."""

    place: Place


class Picked(NamedTuple):
    """A table in which tokens that share their history share a row, and each token's row."""

    table: Float[Tensor, "row width"]
    rows: Int[Tensor, " token"]
    in_order: bool = False
    """Whether each token has its own row, in turn."""

    def values(self, tokens: slice = slice(None)) -> Float[Tensor, "token width"]:
        if self.in_order:
            return self.table[tokens]
        return self.table.index_select(0, self.rows[tokens])
