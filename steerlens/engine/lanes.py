"""The sequences that a batch of requests runs as.

A request may need up to three: unsteered, steered, and steered with some parts held. Each is a
lane, and has the one before it as its base, whose work it shares until the two part.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from steerlens.data.tokenizing import Ids
from steerlens.engine.requests import Indices, Read, Request
from steerlens.models import Adapter
from steerlens.steering import UNSTEERED, Intervention
from steerlens.steering.operations import Hold
from steerlens.steering.schedule import Schedule
from steerlens.steering.tokens import Tokenized

NO_BASE = -1


class Lane(NamedTuple):
    text: Tokenized
    given: Ids
    """The tokens that run before any is appended."""
    steering: Intervention
    labels: Indices
    request: int
    base: int
    depth: int
    """How many bases it has, one below another."""
    first_block: int
    """The first that it must run itself."""


Chain = list[tuple[Intervention, int]]
"""For each of a request's lanes, its edits and its first block."""


def chain_of(steering: Intervention, twins: bool) -> Chain:
    """With `twins`, it begins with the unsteered model even if nothing is held."""
    holds = Intervention.of(e for e in steering.edits if isinstance(e.operation, Hold))
    others = Intervention.of(e for e in steering.edits if not isinstance(e.operation, Hold))
    if not others.edits:
        return [(UNSTEERED, 0)]
    if not (twins or holds.edits):
        return [(steering, 0)]
    first = min(place.first_block for place in others.places)
    chain = [(UNSTEERED, 0), (others, first)]
    if holds.edits:
        chain.append((steering, max(first, min(place.first_block for place in holds.places))))
    return chain


class Lanes:
    """Arrays with a row for each lane, and for each request the lanes that answer it."""

    def __init__(
        self,
        adapter: Adapter,
        requests: Sequence[Request],
        read: Read,
        chain: Callable[[Request], Chain],
    ) -> None:
        self.schedule, self._adapter, self._read = Schedule(), adapter, read
        self._lanes: list[Lane] = []
        self._numbers: dict[object, int] = {}
        ends = [self._add_request(row, each, chain(each)) for row, each in enumerate(requests)]
        self.steered, self.plain = np.array(ends).T
        """For each request, its own lane and the unsteered one."""

        lanes = self._lanes
        self.requests = np.array([lane.request for lane in lanes])
        self.bases = np.array([lane.base for lane in lanes])
        self.depths = np.array([lane.depth for lane in lanes])
        self.first_blocks = np.array([lane.first_block for lane in lanes])
        self.lengths = np.array([len(lane.given) for lane in lanes])
        self.prompt_lengths = np.array([lane.text.prompt_length for lane in lanes])
        shape = len(lanes), self.lengths.max() + read.new_tokens
        self.tokens, self.labels = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        for number, lane in enumerate(lanes):
            self.tokens[number, : len(lane.given)] = lane.given
            self.labels[number, : len(lane.labels)] = lane.labels
        self._triggers = {
            n: lane.steering.triggers for n, lane in enumerate(lanes) if lane.steering.triggers
        }

    def __len__(self) -> int:
        return len(self.lengths)

    def append(self, requests: Indices, tokens: Indices) -> Indices:
        """Add a token to every lane of these requests, and return those lanes."""
        by_request = np.full(len(self.steered), -1)
        by_request[requests] = tokens
        lanes = np.flatnonzero(by_request[self.requests] >= 0)
        self.tokens[lanes, self.lengths[lanes]] = by_request[self.requests[lanes]]
        self.lengths[lanes] += 1
        for lane in self._triggers.keys() & lanes.tolist():
            self._listen(lane)
        return lanes

    def roots(self, lanes: Indices) -> Indices:
        """The lane at the bottom of each one's chain of bases."""
        for _ in range(self.depths.max()):
            lanes = np.where(self.bases[lanes] == NO_BASE, lanes, self.bases[lanes])
        return lanes

    def partings(self, lanes: Indices) -> Indices:
        """The first position at which each of these lanes, all of one depth, leaves its base."""
        if (bases := self.bases[lanes])[0] == NO_BASE:
            return np.zeros_like(lanes)
        differs = self.labels[lanes] != self.labels[bases]
        first = np.where(differs.any(1), differs.argmax(1), differs.shape[1])
        return np.maximum(first, self.partings(bases))  # Until then, holding changes nothing.

    def _add_request(self, row: int, request: Request, chain: Chain) -> tuple[int, int]:
        numbers = [NO_BASE]
        for steering, first_block in chain:
            numbers.append(self._add(row, request, steering, first_block, numbers[-1]))
        if request.plain_prompt is None or not self._read.unsteered:
            return numbers[-1], numbers[1]
        bare = replace(request, prompt=request.plain_prompt)
        return numbers[-1], self._add(row, bare, UNSTEERED, 0, NO_BASE)

    def _add(
        self, row: int, request: Request, steering: Intervention, first_block: int, base: int
    ) -> int:
        read, text = self._read, request.tokenized(self._adapter)
        given = read.given(request)
        labels = self.schedule.labels(steering, text, len(given) + read.new_tokens)
        # Lanes that will grow, or that each have a gradient, stay apart even if they are alike.
        owner = row if read.new_tokens or read.gradients else None
        key = owner, given, text.prompt_length, base, labels.tobytes()
        if key not in self._numbers:
            depth = 0 if base == NO_BASE else self._lanes[base].depth + 1
            self._numbers[key] = len(self._lanes)
            self._lanes.append(Lane(text, given, steering, labels, row, base, depth, first_block))
        return self._numbers[key]

    def _listen(self, number: int) -> None:
        """Label a lane anew if it has just completed a trigger."""
        lane, ids = self._lanes[number], tuple(self.tokens[number, : self.lengths[number]].tolist())
        if any(trigger.is_near_the_end(self._adapter, ids) for trigger in self._triggers[number]):
            text = replace(lane.text, generated=ids[len(lane.text.ids) :])
            self.labels[number] = self.schedule.labels(lane.steering, text, self.labels.shape[1])
