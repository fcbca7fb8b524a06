"""A model's own layers, run on a flat list of tokens with an attention that the engine supplies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from steerlens.engine.packed.attention import Heads, Scoring
from steerlens.engine.products import quicken
from steerlens.models import Adapter
from steerlens.models.adapter import Enough, Logits, Resid, Tap, Taps, tapped
from steerlens.sites import Place

Attend = Callable[[int, Heads, Heads, Heads, Scoring], Heads]
"""From a block's number and its queries, keys and values, to what each query reads."""


_AROUND_BLOCKS = ("resid_pre", "resid_post")


class Unfit(Exception):
    """Why a model cannot take the fast path."""


@dataclass
class Flight:
    """One pass. If there is a `resid`, it stands for the output of the block below `first`."""

    tokens: Int[Tensor, " token"]
    positions: Int[Tensor, " token"]
    attend: Attend
    taps: Taps
    first: int = 0
    resid: Resid | None = None
    length: int = 0
    """That of the longest sequence that it reaches."""
    normed: Tap | None = None
    """For what the final norm gives."""
    precise: bool = False
    """Whether to do without the quick products, which round twice as much."""
    layer: int = 0
    """The block that it has reached."""
    window: int | None = None
    """That block's sliding window."""
    stops: bool = False
    """Whether it ends before the head."""
    output: Any = None


flying: ContextVar[Flight] = ContextVar("flying")
"""The pass that this thread is in, since threads share a network."""


class Network(ABC):
    """Built on a private copy of the model's modules, which shares its weights.

    It holds nothing of the model itself, so keeping it does not keep the model alive.
    """

    linear_head = False
    """Whether a vector added to the last block's output only adds a bias to the logits."""
    kv_bytes = 0
    """What one token's keys and values take in one block, once that has been measured."""

    def __init__(self, adapter: Adapter, frozen: bool) -> None:
        self.n_layers, self.d_model = adapter.n_layers, adapter.d_model
        self.device, self.dtype = adapter.device, adapter.dtype
        self._copy, self._heard = adapter.plain_copy(frozen), set[Place]()
        norm = adapter.final_norm and self._copy.get(adapter.final_norm)
        self._has_final_norm = norm is not None
        if norm is not None:
            norm.register_forward_hook(_after_final_norm)

    def _quicken(self, root: nn.Module) -> None:
        quicken(root, lambda: not flying.get().precise)

    def run(self, flight: Flight) -> Resid | None:
        """Return the last block's output for each token, unless a tap has ended the pass."""
        with _flying(flight), suppress(Enough):
            self._blocks(flight)
        return flight.output

    def logits(self, resid: Resid, *, precise: bool = False, normed: Tap | None = None) -> Logits:
        """Pass the last block's output through the model's own head, with its scale and cap."""
        if normed is not None and not self._has_final_norm:
            resid = normed(resid)
        blank = resid.new_zeros(len(resid), dtype=torch.long)
        flight = Flight(
            blank, blank, _no_attention, {}, self.n_layers, resid, normed=normed, precise=precise
        )
        with _flying(flight):
            return self._head(flight)

    def listen(self, adapter: Adapter, place: Place) -> None:
        """Have taps apply at a place."""
        if not self.hears([place]):
            self._listen(adapter, place)
            self._heard.add(place)

    def hears(self, places: Iterable[Place]) -> bool:
        return all(place in self._heard or place.site in _AROUND_BLOCKS for place in places)

    def twin(self, adapter: Adapter) -> Self:
        """Another like this one, on weights that take no gradients."""
        twin = type(self)(adapter, frozen=True)
        twin.kv_bytes = self.kv_bytes
        for place in self._heard:
            twin.listen(adapter, place)
        return twin

    @abstractmethod
    def narrow(self, vocabulary: Int[Tensor, " token"]) -> None:
        """From now on, give the logits of these tokens only."""

    @abstractmethod
    def _listen(self, adapter: Adapter, place: Place) -> None: ...

    @abstractmethod
    def _blocks(self, flight: Flight) -> None:
        """Leave the last block's output in `flight.output`."""

    @abstractmethod
    def _head(self, flight: Flight) -> Logits: ...


def tap(place: Place, resid: Resid) -> Resid:
    found = flying.get().taps.get(place)
    return resid if found is None else tapped(place, found, resid)


def tap_output(module: nn.Module, place: Place) -> None:
    def hook(_module: nn.Module, _args: object, output: Any) -> Any:
        if isinstance(output, Tensor):
            return tap(place, output)
        return type(output)([tap(place, output[0]), *output[1:]])

    module.register_forward_hook(hook)


def tap_input(module: nn.Module, place: Place) -> None:
    module.register_forward_pre_hook(lambda _, args: (tap(place, args[0]), *args[1:]))


def as_linear(module: Any, weight: Float[Tensor, "d_out d_in"], bias: Tensor | None) -> None:
    """Make a copied module the plain linear map of these weights."""
    module.forward = partial(_linear, weight, bias)


def _linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return F.linear(x, weight, bias)


def _after_final_norm(_module: nn.Module, _args: object, output: Resid) -> Resid:
    normed = flying.get().normed
    return output if normed is None else normed(output)


def _no_attention(*_arguments: object) -> Tensor:
    raise AssertionError("No block runs on the way to the head.")


@contextmanager
def _flying(flight: Flight) -> Iterator[None]:
    token = flying.set(flight)
    try:
        yield
    finally:
        flying.reset(token)
