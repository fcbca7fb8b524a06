"""Lanes as a tree of tokens, so that whatever they have in common is computed once.

A node is a token after a history of tokens and edits. It has a slot in the KV cache. A lane uses
its base's nodes until the two part, and from there on has its own.
"""

from typing import NamedTuple

import numpy as np

from steerlens.engine.lanes import NO_BASE, Lanes
from steerlens.engine.requests import Indices


class Nodes(NamedTuple):
    """New nodes, each after its parent."""

    slots: Indices
    lanes: Indices
    """For each, a lane that passes through it."""
    positions: Indices

    def part(self, chosen: slice | Indices) -> "Nodes":
        return Nodes(*(column[chosen] for column in self))


class Tree:
    """`paths[lane, position]` is the slot of a lane's node. Each depth has its own run of slots."""

    def __init__(self, lanes: Lanes, new_tokens: int, shares: bool) -> None:
        self._lanes, self._new_tokens, self._shares = lanes, new_tokens, shares
        self.paths = np.full(lanes.tokens.shape, -1)
        self.ends: list[int] = []
        """Where each depth's slots end, with room for the tokens still to come."""
        self._next: list[int] = []
        self._lengths = np.zeros_like(lanes.lengths)

    def grow(self, depth: int, live: Indices) -> Nodes:
        """Add the new tokens of these lanes of one depth, whose bases have had theirs."""
        lanes, starts = self._lanes, self._lengths[live]
        positions = starts[:, None] + np.arange((lanes.lengths[live] - starts).max())
        real = positions < lanes.lengths[live, None]
        positions = np.where(real, positions, 0)
        symbols = lanes.tokens[live[:, None], positions] + (
            lanes.labels[live[:, None], positions] << 32
        )
        parents = self.paths[live, starts - 1] if starts.any() else np.zeros_like(live)
        roots = [lanes.first_blocks[live], parents if self._shares else live]

        # Once sorted, a lane shares all that it shares with the one before it.
        keys = np.column_stack([*roots, np.where(real, symbols, -1)])
        order = np.lexsort(keys.T[::-1])
        keys, live, positions, real = keys[order], live[order], positions[order], real[order]
        repeats = np.zeros(keys.shape, bool)
        repeats[1:] = np.logical_and.accumulate(keys[1:] == keys[:-1], 1)
        parted = real & (positions >= lanes.partings(live)[:, None])
        fresh = parted & ~repeats[:, len(roots) :]

        first = self._take_slots(depth, int(fresh.sum()), len(live))
        numbered = np.where(fresh, first - 1 + fresh.cumsum().reshape(fresh.shape), -1)
        slots = np.maximum.accumulate(numbered, 0)
        if (bases := lanes.bases[live])[0] != NO_BASE:
            slots = np.where(parted, slots, self.paths[bases[:, None], positions])
        rows = np.broadcast_to(live[:, None], real.shape)
        self.paths[rows[real], positions[real]] = slots[real]
        self._lengths[live] = lanes.lengths[live]
        return Nodes(numbered[fresh], rows[fresh], positions[fresh])

    def _take_slots(self, depth: int, count: int, lanes: int) -> int:
        if depth == len(self.ends):
            self._next.append(self.ends[-1] if self.ends else 0)
            self.ends.append(self._next[-1] + count + lanes * self._new_tokens)
        self._next[depth] += count
        return self._next[depth] - count
