"""Updates that add what a steering adds, by least squares, and the search's view of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from steerlens.engine import Batch, Read, Request, Tick, batching, run
from steerlens.engine.products import quick_products
from steerlens.engine.requests import Unedited
from steerlens.fitting.exporting.updates import Update
from steerlens.fitting.search.trials import PerToken, Trials, Values
from steerlens.models import Adapter
from steerlens.sites import Place

Rows = Float[Tensor, "token width"]

_MOST_RANK = 16  # what vLLM accepts by default
_LEAST_SHARE = 0.002  # of what a block adds, for a direction to be kept
_RIDGE = 0.003  # as a share of each input's own sum of squares
_MLP_RESPONSE = 0.1  # what an error before the MLP costs again through it, as a share
_TOKENS = 2048  # in a batch


class Regression:
    """From the inputs of one block's matrices to what the edits at `places` add.

    What attention writes also passes through the MLP. So a second, smaller term asks that
    attention's share be what the edits add before the MLP.
    """

    def __init__(self, updates: list[Update], places: list[Place]) -> None:
        self.updates, self.places, self.output = updates, places, Place(updates[0].layer)
        self._widths = [update.readers.shape[1] for update in updates]
        self._heads = self._widths[0] if updates[0].in_attention else 0
        self._sums: list[Tensor] = []

    @property
    def size(self) -> int:
        """The bytes that it holds while texts run."""
        return 4 * sum(self._widths) * (sum(self._widths) + self._widths[0] + _TOKENS)

    def rows(self, batch: Batch) -> tuple[Rows, Rows, Rows]:
        """The inputs, all that is added and its early part, beside each token's own norm."""
        spots = batch.spots([range(len(request.ids)) for request in batch.requests])
        stream, tokens, _ = batch.activations(self.output, spots)
        added, early = stream.new_zeros(2, *stream.shape, dtype=torch.float32)
        for place in self.places:
            new, old = (batch.activations(each, spots).table for each in (place, Unedited(place)))
            if place.site == "z":
                self.updates[0].inputs = [old]  # Without the hook, the matrix will get this.
                new, old = map(self.updates[0].matrix, (new, old))
            change = (new.float() - old.float()).to(stream.device)
            added += change
            if place.layer == self.output.layer and place.precedes(Place(place.layer, "mlp_out")):
                early += change
        # Padding counts for nothing, and a token that texts share counts for each of them.
        weights = tokens.bincount(minlength=len(stream)).sqrt() / stream.float().norm(dim=1)
        inputs = torch.cat([torch.cat(update.inputs or []) for update in self.updates], 1)
        return inputs * weights[:, None], added * weights[:, None], early * weights[:, None]

    def add(self, inputs: Rows, added: Rows, early: Rows) -> None:
        columns = inputs.T.contiguous()
        with quick_products(columns.device, columns.dtype):
            sums = [F.linear(columns, columns), columns @ added, added.T @ added]
        sums[0][: self._heads, : self._heads] *= 1 + _MLP_RESPONSE
        sums[1][: self._heads] += _MLP_RESPONSE * columns[: self._heads] @ early
        self._sums = [*map(Tensor.add_, self._sums, sums)] or sums

    def solve(self) -> None:
        """Give the updates their values."""
        (gram, cross, spread), self._sums = self._sums, []
        energies, directions = torch.linalg.eigh(spread.cpu().double())
        kept = energies > _LEAST_SHARE * energies.sum()
        writers = directions.T[kept][-_MOST_RANK:].to(gram)
        squares = gram.diagonal()
        squares += _RIDGE * (squares + 0.1 * squares.median()) + 1e-30
        readers = torch.cholesky_solve(cross @ writers.T, torch.linalg.cholesky(gram)).T
        for update, own in zip(self.updates, readers.split(self._widths, 1), strict=True):
            update.readers, update.writers = own, writers


def regress(student: Adapter, blocks: list[Regression], steered: list[Request], tick: Tick) -> None:
    """Solve them all, with a pass over the texts for as many at a time as memory holds."""
    room = min(map(batching.memory_budget, student.devices))
    count = max(room // max(block.size for block in blocks) - 1, 1)  # Adding takes one more.
    most = max(_TOKENS // max(len(request.ids) for request in steered), 1)
    for group in (blocks[first : first + count] for first in range(0, len(blocks), count)):
        edited = tuple(place for block in group for place in block.places)
        places = tuple({*edited, *(block.output for block in group)})
        read = Read(partial(_rows, group), places, unedited=edited, most=most)
        for indices, found in run(student, steered, read):
            for block in group:
                block.add(*found.pop(0))
            tick(len(indices) / len(steered) * len(group) / len(blocks))
        for block in group:
            block.solve()


def _rows(group: Sequence[Regression], batch: Batch) -> list[tuple[Rows, Rows, Rows]]:
    updates = [update for block in group for update in block.updates]
    for update in updates:
        update.inputs = []
    found = [block.rows(batch) for block in group]
    for update in updates:
        update.inputs = None
    return found


@dataclass(frozen=True)
class WriterTrials(Trials):
    """Its values are the updates' writers, one below another, and `places` has their blocks."""

    updates: Sequence[Update]

    def write(self, values: Values) -> None:
        ranks = [len(update.writers) for update in self.updates]
        for update, own in zip(self.updates, values.split(ranks), strict=True):
            update.writers = own.to(update.readers.device)

    def log_probs(self, batch: Batch, values: Values | None = None) -> PerToken:
        self.write(self.zeros() if values is None else values)
        return super().log_probs(batch.of(batch.requests))
