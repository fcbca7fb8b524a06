"""The sequences that a batch of requests runs as.

A request may need up to three: unsteered, steered, and steered with some parts held. Each is a
lane, and has the one before it as its base, whose work it shares until the two part.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from steerlens.data.tokenizing import Ids
from steerlens.engine.requests import Indices, Read, Request
from steerlens.models import Adapter
from steerlens.steering import UNSTEERED, Intervention
from steerlens.steering.operations import Hold
from steerlens.steering.schedule import Schedule, triggers
from steerlens.steering.tokens import Tokenized

NO_BASE = -1


class Level(NamedTuple):
    """A request's edits up to some point, and the first block that the latest of them reach."""

    steering: Intervention
    first_block: int


class Levels:
    """Splits interventions into levels. With `twins`, each begins with the unsteered model."""

    def __init__(self, twins: bool) -> None:
        self._twins = twins
        self._known: dict[int, tuple[Intervention, list[Level]]] = {}

    def of(self, request: Request) -> list[Level]:
        steering = request.steering
        if request.plain_prompt is not None:
            return [Level(steering, 0)]
        if id(steering) not in self._known:
            self._known[id(steering)] = steering, self._split(steering)
        return self._known[id(steering)][1]

    def _split(self, steering: Intervention) -> list[Level]:
        holds = Intervention.of(e for e in steering.edits if isinstance(e.operation, Hold))
        others = Intervention.of(e for e in steering.edits if not isinstance(e.operation, Hold))
        if not others.edits:
            return [Level(UNSTEERED, 0)]
        if not (self._twins or holds.edits):
            return [Level(steering, 0)]
        first = min(place.first_block for place in others.places)
        levels = [Level(UNSTEERED, 0), Level(others, first)]
        if holds.edits:
            first_held = min(place.first_block for place in holds.places)
            levels.append(Level(steering, max(first, first_held)))
        return levels


class Lanes:
    """Arrays with a row for each lane, and for each request the lanes that answer it."""

    def __init__(
        self, adapter: Adapter, requests: Sequence[Request], read: Read, levels: Levels
    ) -> None:
        self.schedule, self._adapter, self._read = Schedule(), adapter, read
        self._texts: list[Tokenized] = []
        self._steerings: list[Intervention] = []
        self._numbers: dict[object, int] = {}
        self._made: list[tuple[Ids, Indices, int, int, int, int]] = []
        ends = [self._add_request(row, request, levels) for row, request in enumerate(requests)]
        self.steered, self.plain = np.array(ends).T
        """For each request, its own lane and the unsteered one."""

        given, labels, *columns = zip(*self._made, strict=True)
        self.requests, self.bases, self.levels, self.first_blocks = map(np.array, columns)
        self.lengths = np.array([len(ids) for ids in given])
        self.prompt_lengths = np.array([text.prompt_length for text in self._texts])
        shape = len(given), self.lengths.max() + read.new_tokens
        self.tokens, self.labels = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        for lane, (ids, labelled) in enumerate(zip(given, labels, strict=True)):
            self.tokens[lane, : len(ids)] = ids
            self.labels[lane, : len(labelled)] = labelled
        distinct = {id(steering): steering for steering in self._steerings}
        waiting = {key: triggers(steering) for key, steering in distinct.items()}
        self._triggers = {
            lane: waiting[id(steering)]
            for lane, steering in enumerate(self._steerings)
            if waiting[id(steering)]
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
        for _ in range(self.levels.max()):
            lanes = np.where(self.bases[lanes] == NO_BASE, lanes, self.bases[lanes])
        return lanes

    def partings(self, lanes: Indices) -> Indices:
        """The first position at which each of these lanes, all of one level, leaves its base."""
        if (bases := self.bases[lanes])[0] == NO_BASE:
            return np.zeros_like(lanes)
        differs = self.labels[lanes] != self.labels[bases]
        first = np.where(differs.any(1), differs.argmax(1), differs.shape[1])
        return np.maximum(first, self.partings(bases))  # Until then, holding changes nothing.

    def _add_request(self, row: int, request: Request, levels: Levels) -> tuple[int, int]:
        chain = [NO_BASE]
        for depth, level in enumerate(levels.of(request)):
            chain.append(self._add(row, request, level, depth, chain[-1]))
        if request.plain_prompt is None or not self._read.unsteered:
            return chain[-1], chain[1]
        bare = replace(request, prompt=request.plain_prompt)
        return chain[-1], self._add(row, bare, Level(UNSTEERED, 0), 0, NO_BASE)

    def _add(self, row: int, request: Request, level: Level, depth: int, base: int) -> int:
        read, text = self._read, request.tokenized(self._adapter)
        given = read.given(request)
        labels = self.schedule.labels(level.steering, text, len(given) + read.new_tokens)
        # Lanes that will grow, or that each have a gradient, stay apart even if they are alike.
        owner = row if read.new_tokens or read.gradients else None
        key = owner, given, text.prompt_length, base, labels.tobytes()
        if key not in self._numbers:
            self._numbers[key] = len(self._made)
            self._made.append((given, labels, row, base, depth, level.first_block))
            self._texts.append(text)
            self._steerings.append(level.steering)
        return self._numbers[key]

    def _listen(self, lane: int) -> None:
        """Label a lane anew if it has just completed a trigger."""
        text, ids = self._texts[lane], tuple(self.tokens[lane, : self.lengths[lane]].tolist())
        if any(trigger.is_near_the_end(self._adapter, ids) for trigger in self._triggers[lane]):
            text = replace(text, generated=ids[len(text.ids) :])
            width = self.labels.shape[1]
            self.labels[lane] = self.schedule.labels(self._steerings[lane], text, width)
