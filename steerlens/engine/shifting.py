"""Logits on fixed texts as a differentiable function of a vector that is added at one place."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from steerlens.data.tokenizing import Ids, pad
from steerlens.engine.attention import causal
from steerlens.engine.network import Run
from steerlens.engine.paths import choose_network
from steerlens.models import Adapter
from steerlens.models.adapter import Logits, Mask, Resid, Tokens
from steerlens.models.batching import Batch, padded_batches, pass_bytes
from steerlens.models.products import quick_products
from steerlens.sites import Place

Result = TypeVar("Result")
Shift = Float[Tensor, "text #pos d_model"] | Float[Tensor, " d_model"]


class Sample(NamedTuple):
    """A text whose next-token logits count from position `start` − 1 on."""

    ids: Ids
    start: int


@dataclass(frozen=True)
class Padded:
    """Some samples, with the unsteered output of the block below those that a shift reaches."""

    indices: Batch
    tokens: Tokens
    mask: Mask
    picked: Int[Tensor, " position"]
    """Where the measured positions are, in the flattened batch."""
    below: Resid | None


class Shifting:
    """On the fast path, the blocks below the place run once for each sample."""

    def __init__(self, adapter: Adapter, place: Place, longest: int) -> None:
        self._adapter, self._place = adapter, place
        self._network, _ = choose_network(adapter, [place], longest)
        self._vocabulary: Int[Tensor, " token"] | None = None
        self._below: dict[Ids, Resid] = {}

    def narrow(self, vocabulary: Int[Tensor, " token"]) -> None:
        """From now on, give the logits of these tokens only."""
        if self._network is None:
            self._vocabulary = vocabulary
        else:
            self._network.narrow(vocabulary)

    def over(self, samples: Sequence[Sample], work: Callable[[Padded], Result]) -> Iterator[Result]:
        """Do `work`, which may keep gradients, on batches that fit in memory."""
        adapter = self._adapter
        blocks = adapter.n_layers - self._place.layer * (self._network is not None)
        size = partial(pass_bytes, adapter, blocks=blocks, logits=True)
        lengths = [len(sample.ids) for sample in samples]
        batches = padded_batches(
            lambda own: work(self._pad(samples, own)), lengths, size, adapter.devices
        )
        return (found for _, found in batches)

    def logits(self, batch: Padded, shift: Shift | None = None) -> Logits:
        """The logits at the measured positions, with `shift` added at every position."""

        def add(resid: Resid) -> Resid:
            rows = resid.reshape(*batch.tokens.shape, -1)
            return resid if shift is None else (rows + shift.to(rows)).view_as(resid)

        taps = {self._place: add}
        if self._network is None:
            logits = self._adapter.logits(
                batch.tokens, batch.mask, keep=batch.tokens.shape[1], taps=taps
            )
            logits = logits.flatten(0, 1)[batch.picked]
            return logits if self._vocabulary is None else logits[:, self._vocabulary]
        count, width = batch.tokens.shape
        positions = torch.arange(width, device=batch.tokens.device).repeat(count)
        attend, first = partial(causal, count), self._place.first_block
        run = Run(batch.tokens.flatten(), positions, attend, taps, first, batch.below)
        return self._network.logits(self._network.run(run)[batch.picked])

    def _pad(self, samples: Sequence[Sample], indices: Batch) -> Padded:
        rows, device = [samples[index].ids for index in indices], self._adapter.device
        tokens, mask = pad(self._adapter, rows)
        ends, starts = torch.tensor([[len(samples[i].ids), samples[i].start] for i in indices]).T
        counts = torch.arange(1, tokens.shape[1] + 1)
        measured = (counts >= starts[:, None]) & (counts <= ends[:, None])
        below = None
        if self._network is not None and self._place.first_block:
            self._remember([ids for ids in rows if ids not in self._below])
            below = pad_sequence([self._below[ids] for ids in rows], batch_first=True).flatten(0, 1)
        return Padded(indices, tokens, mask, measured.flatten().nonzero()[:, 0].to(device), below)

    @torch.no_grad()
    def _remember(self, rows: Sequence[Ids]) -> None:
        if rows:
            place = Place(self._place.first_block - 1)
            with quick_products(self._adapter.device, self._adapter.dtype):
                found = self._adapter.activations(*pad(self._adapter, rows), [place])[place]
            self._below |= {ids: own[: len(ids)] for ids, own in zip(rows, found, strict=True)}
