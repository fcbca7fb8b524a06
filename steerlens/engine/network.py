"""A model's own layers, run on a flat list of tokens with an attention that the engine supplies."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from steerlens.engine.requests import Index
from steerlens.models import Adapter
from steerlens.models.adapter import Logits, Resid, Taps, tapped
from steerlens.models.products import quick_products
from steerlens.sites import Place

Heads = Float[Tensor, "token head d_head"]


class Scoring(NamedTuple):
    """How one layer turns queries and keys into attention scores."""

    scale: float
    window: int | None = None
    cap: float | None = None


Attend = Callable[[int, Heads, Heads, Heads, Scoring], Heads]
"""From a block's number and its queries, keys and values, to what each query reads."""


class Unfit(Exception):
    """Why a model cannot take the fast path."""


@dataclass(frozen=True)
class Run:
    """One pass. From block `first` on, `resid` stands for the output of the block below."""

    tokens: Index
    positions: Index
    attend: Attend
    taps: Taps
    first: int = 0
    resid: Resid | None = None


class Network(ABC):
    """Built on a private copy of the model, which shares its weights. One thread may use it."""

    longest: int | None = None
    """The longest sequence that it gets right, if there is such a limit."""
    linear_head = False
    """Whether a vector added to the last block's output only adds a bias to the logits."""
    kv_bytes = 0
    """What one token's keys and values take in one block, once that has been measured."""

    def __init__(self, adapter: Adapter) -> None:
        self.n_layers, self.d_model = adapter.n_layers, adapter.d_model
        self.device, self.dtype = adapter.device, adapter.dtype
        self._adapter, self._copy = adapter, adapter.plain_copy()
        self._run: Any = None

    def run(self, run: Run) -> Resid:
        """Return the last block's output for each token."""
        self._run = run
        try:
            with quick_products(self.device, self.dtype):
                return self._blocks(run)
        finally:
            self._run = None

    def logits(self, resid: Resid, *, precise: bool = False) -> Logits:
        """Pass the last block's output through the model's own head, with its scale and cap.

        The quick products round twice as much, which shows in logits near 800, as Pythia's are.
        """
        with nullcontext() if precise else quick_products(self.device, self.dtype):
            return self._head(resid)

    @abstractmethod
    def narrow(self, vocabulary: Int[Tensor, " token"]) -> None:
        """From now on, give the logits of these tokens only."""

    @abstractmethod
    def listen(self, place: Place) -> None:
        """Have taps apply at a place inside a block."""

    @abstractmethod
    def _blocks(self, run: Run) -> Resid: ...

    @abstractmethod
    def _head(self, resid: Resid) -> Logits: ...

    def _tap(self, place: Place, resid: Resid) -> Resid:
        tap = self._run.taps.get(place)
        return resid if tap is None else tapped(place, tap, resid)

    def _tap_output(self, module: nn.Module, place: Place) -> None:
        def hook(_module: nn.Module, _args: object, output: Any) -> Any:
            if isinstance(output, Tensor):
                return self._tap(place, output)
            return type(output)([self._tap(place, output[0]), *output[1:]])

        module.register_forward_hook(hook)


def as_linear(module: Any, weight: Float[Tensor, "d_out d_in"], bias: Tensor | None) -> None:
    """Make a copied module the plain linear map of these weights."""
    useful = bias if bias is not None and bool(bias.any().cpu()) else None
    module.forward = partial(_linear, weight, useful)


def _linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return F.linear(x, weight, bias)


def capped(scores: Tensor, cap: float | None) -> Tensor:
    return scores if cap is None else torch.tanh(scores / cap) * cap
