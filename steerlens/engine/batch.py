"""`Batch`, which a `Read` sees of some requests, and `Runner`, which runs them."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Self

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.autograd import forward_ad

from steerlens.engine.lanes import Chain, Lanes, chain_of
from steerlens.engine.requests import Indices, Picked, Read, Request, Unedited
from steerlens.models import Adapter
from steerlens.models.adapter import Enough, Logits, Resid, Tap, Taps
from steerlens.sites import Place
from steerlens.steering import Intervention

Spots = tuple[Indices, Indices]
"""Some tokens: the row that each is in, and its position there."""
Direction = Float[Tensor, " d_model"]


class Runner(ABC):
    """One of the two ways to take lanes through the model: packed in a tree, or as padded rows.

    Only the tokens of the last `advance` can be read.
    """

    probes: dict[Place, Tensor]
    """With gradients: a zero that was added at each place read, shaped as its table is."""

    def __init__(self, adapter: Adapter, read: Read, twins: bool) -> None:
        self.adapter, self.read, self._twins = adapter, read, twins
        self._chains: dict[int, tuple[Intervention, Chain]] = {}

    def chain(self, request: Request) -> Chain:
        if request.plain_prompt is not None:
            return [(request.steering, 0)]
        if (key := id(request.steering)) not in self._chains:
            self._chains[key] = request.steering, chain_of(request.steering, self._twins)
        return self._chains[key][1]

    def started(self, lanes: Lanes) -> Self:
        """A copy that has run these lanes' given tokens."""
        running = copy.copy(self)
        running._begin(lanes)
        running.advance(np.arange(len(lanes)))
        return running

    @abstractmethod
    def kind(self, request: Request) -> int:
        """Only requests of one kind share a batch."""

    @abstractmethod
    def size(self, requests: Sequence[Request]) -> int:
        """About how many bytes a batch of these takes."""

    @abstractmethod
    def _begin(self, lanes: Lanes) -> None: ...

    @abstractmethod
    def advance(self, lanes: Indices) -> None:
        """Run the tokens of these lanes that have not run yet. The other lanes have ended."""

    @abstractmethod
    def activations(self, place: Place | Unedited, spots: Spots) -> Picked: ...

    @abstractmethod
    def logits(self, spots: Sequence[Spots], precise: bool) -> list[Picked]: ...

    @abstractmethod
    def slopes(self, spots: Spots, direction: Direction) -> Logits:
        """How the logits change along a direction in what the final norm gives."""


class Batch:
    """A row is a request's index in `requests`. The model runs when something is first asked."""

    def __init__(self, runner: Runner, indices: Sequence[int], requests: Sequence[Request]) -> None:
        self.indices, self.requests, self.adapter = indices, requests, runner.adapter
        self.read, self._runner = runner.read, runner

    def under(self, steering: Intervention) -> "Batch":
        """The same texts under other edits, at places that the engine was told of."""
        return self.of([replace(request, steering=steering) for request in self.requests])

    def of(self, requests: Sequence[Request]) -> "Batch":
        """A batch that has yet to run, of some of these requests or the like."""
        return Batch(self._runner, self.indices, requests)

    def spots(self, positions: Sequence[Sequence[int]]) -> Spots:
        """From each request's positions."""
        rows = np.repeat(np.arange(len(positions)), [len(each) for each in positions])
        return rows, np.concatenate([np.asarray(each, np.int64) for each in positions])

    def tips(self, rows: Indices) -> Spots:
        return rows, self._lanes.lengths[self._lanes.steered[rows]] - 1

    def activations(
        self, place: Place | Unedited, spots: Spots, *, unsteered: bool = False
    ) -> Picked:
        return self._running.activations(place, self._in_lanes(spots, unsteered))

    def logits(
        self, spots: Spots, *, precise: bool = False, unsteered: bool = True
    ) -> list[Picked]:
        """The requests' own and, if the read asked for them, the unsteered ones.

        `precise` halves their rounding error, which shows in logits near 800, at a cost in time.
        """
        wanted = [False, True] if unsteered and self.read.unsteered else [False]
        return self._running.logits([self._in_lanes(spots, plain) for plain in wanted], precise)

    def slopes(self, spots: Spots, direction: Direction) -> Logits:
        """How the unsteered logits change along a direction in what the final norm gives."""
        return self._running.slopes(self._in_lanes(spots, unsteered=True), direction)

    def gradients(self, total: Tensor, spots: Spots) -> list[Float[Tensor, "token width"]]:
        """The gradient of `total` with respect to these tokens' activations, at each place."""
        places = self.read.places
        probes = [self._running.probes[place] for place in places]
        tables = torch.autograd.grad(total, probes, retain_graph=True)
        rows = self.activations(places[0], spots).rows.to(total.device)
        return [table.to(total.device)[rows] for table in tables]

    def append(self, rows: Indices, tokens: Indices) -> None:
        """Add a token to each of these requests. The others have ended."""
        self._running.advance(self._lanes.append(rows, tokens))

    def _in_lanes(self, spots: Spots, unsteered: bool) -> Spots:
        (rows, positions), lanes = spots, self._lanes
        if not unsteered:
            return lanes.steered[rows], positions
        plain = lanes.plain[rows]
        return plain, positions + lanes.lengths[plain] - lanes.lengths[lanes.steered[rows]]

    @cached_property
    def _lanes(self) -> Lanes:
        return Lanes(self.adapter, self.requests, self.read, self._runner.chain)

    @cached_property
    def _running(self) -> Runner:
        return self._runner.started(self._lanes)


class Keeper:
    """For one pass. With `stop`, it ends the pass once it has seen every place."""

    def __init__(self, read: Read, stop: bool) -> None:
        self._read, self._stop = read, stop
        self.kept: dict[Place | Unedited, Tensor] = {}
        self.probes: dict[Place, Tensor] = {}

    def taps(self) -> dict[Place, Tap]:
        return {place: partial(self._keep, place) for place in self._read.places}

    def early_taps(self) -> Taps:
        """Those that go ahead of the edits."""
        return {place: partial(self._keep_unedited, place) for place in self._read.unedited}

    def _keep_unedited(self, place: Place, x: Resid) -> Resid:
        self.kept[Unedited(place)] = x.flatten(0, -2)
        return x

    def _keep(self, place: Place, x: Resid) -> Resid:
        if self._read.gradients:
            self.probes[place] = torch.zeros_like(x.flatten(0, -2), requires_grad=True)
            x = x + self.probes[place].view_as(x)
        self.kept[place] = x.flatten(0, -2).clone()  # A later layer may add to it in place.
        if self._stop and self.kept.keys() >= set(self._read.places):
            raise Enough
        return x


def along(direction: Tensor, x: Resid) -> Resid:
    """`x`, carrying this direction as its forward derivative."""
    return forward_ad.make_dual(x, direction.to(x).expand_as(x))


def chained(*stages: Taps) -> Taps:
    """At each place, the stages' taps one after another."""

    def apply(taps: Sequence[Tap], x: Resid) -> Resid:
        for tap in taps:
            x = tap(x)
        return x

    places = {place for stage in stages for place in stage}
    return {p: partial(apply, [stage[p] for stage in stages if p in stage]) for p in places}
