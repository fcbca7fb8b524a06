"""Requests as a tree of tokens, so that whatever they have in common is computed once.

A plain node is a token after an unsteered history, which all conditions share. From its first
steered position on, a request has steered nodes. Each has a plain twin with the same tokens, which
supplies the blocks below the first edit, and the unsteered likelihood.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from steerlens.data.tokenizing import Ids, shared_start

PLAIN, STEERED = 0, 1


class Lane(NamedTuple):
    """What the tree needs to know of a request."""

    given: Ids
    labels: Sequence[int]
    """A label for every position that it can reach. Equal labels mean equal edits, and 0 none."""
    fork: int
    """The first block that its steered nodes run. At 0 they need no twins for that."""


class Node(NamedTuple):
    token: int
    position: int
    lane: int
    """The row of `Tree.paths` in which to find its ancestors."""
    label: int


class Tree:
    """`paths[2 * request + kind, position]` is the slot of a request's node."""

    def __init__(self, lanes: Sequence[Lane], twins: bool) -> None:
        self._lanes, self._twins = lanes, twins
        self.padding = max(len(lane.labels) for lane in lanes)
        self.paths = np.zeros((2 * len(lanes), self.padding), dtype=np.int64)
        plain, steered = node_counts(lanes, twins)
        self.ends = self.padding + plain, self.padding + plain + steered
        """Where the slots of each kind end. The plain ones follow the padding."""
        self.next = [self.padding, self.ends[PLAIN]]
        self.lengths = [0] * len(lanes)

    def grow(self, live: Sequence[int], suffixes: Sequence[Ids]) -> tuple[list[Node], list[Node]]:
        """Append a suffix to each of `live`. Return the new nodes of each kind, in slot order."""
        children: dict[tuple[int, ...], int] = {}
        added: tuple[list[Node], list[Node]] = [], []

        def child(kind: int, key: tuple[int, ...], node: Node) -> int:
            if key not in children:
                children[key] = self.next[kind]
                self.next[kind] += 1
                added[kind].append(node)
            return children[key]

        for row, suffix in zip(live, suffixes, strict=True):
            (_, labels, fork), start = self._lanes[row], self.lengths[row]
            paths = self.paths[2 * row : 2 * row + 2]
            plain, own = paths[:, start - 1].tolist() if start else (0, 0)
            slots = []
            for position, token in enumerate(suffix, start):
                label = labels[position]
                steered = label or own >= self.ends[PLAIN]
                if self._twins or not steered:
                    plain = child(PLAIN, (plain, token), Node(token, position, 2 * row, 0))
                if steered:
                    node = Node(token, position, 2 * row + 1, label)
                    own = child(STEERED, (own, token, label, fork), node)
                else:
                    own = plain
                slots.append((plain, own))
            paths[:, start : start + len(suffix)] = np.array(slots).T
            self.lengths[row] += len(suffix)
        return added


def node_counts(lanes: Sequence[Lane], twins: bool) -> tuple[int, int]:
    """At most how many plain and steered nodes these lanes will need."""
    plain, steered = [], defaultdict(list)
    plain_later = steered_later = 0
    for given, labels, fork in lanes:
        first = next((position for position, label in enumerate(labels) if label), len(labels))
        plain.append((given if twins else given[:first], 0))
        plain_later += max((len(labels) if twins else first) - len(given), 0)
        if first < len(given):
            steered[fork].append((tuple(zip(given, labels, strict=False)), first))
        steered_later += len(labels) - max(first, len(given))
    return _size(plain) + plain_later, sum(map(_size, steered.values())) + steered_later


def _size(sequences: Iterable[tuple[tuple, int]]) -> int:
    """The nodes in a trie of sequences, leaving out the given number at the start of each."""
    total, before = 0, ()
    for sequence, skipped in sorted(set(sequences)):
        total += len(sequence) - max(shared_start(before, sequence), skipped)
        before = sequence
    return total
