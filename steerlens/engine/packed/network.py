"""A model's own layers, run on a flat list of tokens with an attention that the engine supplies."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from steerlens.devices import to_device
from steerlens.engine.packed.attention import Attention, Cache, Heads, Paths, ScoreRule
from steerlens.engine.packed.tree import Nodes
from steerlens.engine.products import quicken
from steerlens.models import Adapter
from steerlens.models.adapter import Enough, Logits, Resid, Tap, Taps, tapped
from steerlens.models.layout import Socket
from steerlens.models.precision import float32_linear
from steerlens.sites import Place

_AROUND_BLOCKS = ("resid_pre", "resid_post")
# cuDNN's kernel makes a plan for each new shape, which takes as long as many steps.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Unfit(Exception):
    """Why a model cannot take the fast path."""


@dataclass
class Wave:
    """Tokens that go through the network together. The later ones may skip the first blocks.

    Such a token joins through the tap on the block below, which returns more rows than it got.
    """

    tokens: Int[Tensor, " token"]
    positions: Int[Tensor, " token"]
    counts: Sequence[int]
    """How many of the tokens each block runs."""
    taps: Taps
    attention: Callable[[int, torch.device], Attention] | None = None
    """For that many tokens, on a block's device."""
    length: int = 0
    """That of the longest sequence that it reaches."""
    normed: Tap | None = None
    """For what the final norm gives."""
    precise: bool = False
    """Whether to do without the quick products, which round twice as much."""
    layer: int = 0
    """The block that it has reached."""
    stops: bool = False
    """Whether it ends before the head."""
    output: Any = None

    @classmethod
    def of(
        cls,
        tokens: Int[Tensor, " token"],
        nodes: Nodes,
        counts: Sequence[int],
        taps: Taps,
        cache: Cache,
        paths: Paths,
    ) -> Self:
        @functools.cache
        def attention(count: int, device: torch.device) -> Attention:
            return Attention(cache, paths, nodes.part(slice(count)), device)

        positions = to_device(nodes.positions, tokens.device)
        return cls(tokens, positions, counts, taps, attention, int(nodes.positions.max()) + 1)

    def attend(self, q: Heads, k: Heads, v: Heads, rule: ScoreRule) -> Heads:
        return self.attention(len(q), q.device)(self.layer, q, k, v, rule)  # type: ignore[misc]

    def through(self, layer: int, x: Resid, block: Callable[[Resid], Resid]) -> Resid:
        """One block's output, with its taps. Until a token runs, `x` is only passed along."""
        self.layer, count = layer, self.counts[layer]
        if count:
            x = x if count == x.shape[1] else x[:, :count]
            return tap(Place(layer), block(tap(Place(layer, "resid_pre"), x)))
        joined_next = layer + 1 == len(self.counts) or self.counts[layer + 1]
        return tap(Place(layer), x[:, :0]) if joined_next else x


running: ContextVar[Wave] = ContextVar("running")
"""The wave that this thread is in, since threads share a network."""


class Network(ABC):
    """Built on a private copy of the model's modules, which shares its weights.

    It holds nothing of the model itself, so keeping it does not keep the model alive.
    """

    linear_head = False
    """Whether a vector added to the last block's output only adds a bias to the logits."""
    joins = False
    """Whether a wave's tokens may begin at different blocks, as a trial shows."""
    direct_head = False
    """Whether the final norm and the head are all that follows the blocks, as a trial shows."""
    kv_bytes = 0
    """What one token's keys and values take in one block, once that has been measured."""

    def __init__(self, adapter: Adapter, frozen: bool) -> None:
        self.n_layers, self.d_model = adapter.n_layers, adapter.d_model
        self.device, self.dtype = adapter.device, adapter.dtype
        self._copy, self._heard = adapter.plain_copy(frozen), set[Place]()
        self._final_norm = (
            None if adapter.final_norm is None else self._copy.get(adapter.final_norm)
        )
        if self._final_norm is not None:
            Socket(self._final_norm, is_input=False).listen(_after_final_norm)

    def _quicken(self, root: nn.Module) -> None:
        quicken(root, lambda: not running.get().precise)

    def run(self, wave: Wave) -> Resid | None:
        """Return the last block's output for each token, unless a tap has ended the pass."""
        kernels = sdpa_kernel(_KERNELS) if self.device.type == "cuda" else nullcontext()
        with _running(wave), kernels, suppress(Enough):
            self._blocks(wave)
        return wave.output

    def logits(self, resid: Resid, *, precise: bool = False, normed: Tap | None = None) -> Logits:
        """Pass the last block's output through the model's own head, with its scale and cap."""
        if normed is not None and self._final_norm is None:
            resid = normed(resid)
        blank = torch.zeros(len(resid), dtype=torch.long, device=self.device)
        taps = {Place(self.n_layers - 1): lambda _: resid[None]}
        wave = Wave(blank, blank, [0] * self.n_layers, taps, normed=normed, precise=precise)
        with _running(wave):
            return self._head(wave, resid).to(self.device)

    def _set_head(
        self, head: Any, weight: Float[Tensor, "d_vocab d_model"], bias: Tensor | None
    ) -> None:
        """Make a copied head the plain linear map of these weights, with logits in float32."""
        head.forward = partial(
            _linear if weight.itemsize >= 4 else float32_linear, weight=weight, bias=bias
        )
        self._quicken(head)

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
        twin.joins, twin.direct_head, twin.kv_bytes = self.joins, self.direct_head, self.kv_bytes
        for place in self._heard:
            twin.listen(adapter, place)
        return twin

    @abstractmethod
    def narrow(self, vocabulary: Int[Tensor, " token"]) -> None:
        """From now on, give the logits of these tokens only."""

    @abstractmethod
    def _listen(self, adapter: Adapter, place: Place) -> None: ...

    @abstractmethod
    def _blocks(self, wave: Wave) -> None:
        """Leave the last block's output in `wave.output`."""

    @abstractmethod
    def _head(self, wave: Wave, resid: Resid) -> Logits: ...


def tap(place: Place, resid: Resid) -> Resid:
    found = running.get().taps.get(place)
    return resid if found is None else tapped(place, found, resid)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x.to(weight.device), weight, bias)


def _after_final_norm(output: Resid) -> Resid:
    normed = running.get().normed
    return output if normed is None else normed(output)


@contextmanager
def _running(wave: Wave) -> Iterator[None]:
    token = running.set(wave)
    try:
        yield
    finally:
        running.reset(token)
