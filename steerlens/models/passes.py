"""What a steering hook knows of the forward pass that it is in. `watching` finds it out."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, ref

from jaxtyping import Int
from torch import Tensor

TokenIds = Int[Tensor, "batch pos"]
Mask = Int[Tensor, "batch past_and_pos"]


@dataclass
class Prompts:
    """A batch of prompts, which may take many passes to continue."""

    mask: Mask
    alone: bool = False
    """Whether no later pass can continue them."""
    notes: WeakKeyDictionary[Any, Any] = field(default_factory=WeakKeyDictionary)
    """What hooks have worked out about them."""


@dataclass
class Forward:
    """One pass. Its `mask` and `tokens` also cover what is in the cache."""

    model: "ref[Any]"
    prompts: Prompts
    mask: Mask
    tokens: TokenIds | None
    """None if some were given as embeddings, or their rows have changed places."""
    generating: bool = False
    """Whether every position after the prompts is a real token."""
    targets: TokenIds | None = None
    """In training, the label that each position predicts."""
    positions: TokenIds | None = None
    """If several texts may be packed in a row, each token's position in its own."""
    doubt: str | None = None
    """Why it is unknown where its prompts end, and the remedy."""
    fault: str | None = None
    """The same, for why not even its positions are known."""
    depth: int = 0
    """How far into the model's modules it has got."""
    opened_by: int = 0
    notes: WeakKeyDictionary[Any, Any] = field(default_factory=WeakKeyDictionary)


current: ContextVar[Forward | None] = ContextVar("current", default=None)

own_pass: ContextVar[bool] = ContextVar("own_pass", default=False)
"""Whether steerlens itself is running the model in this thread. Attachments then stand aside."""
