"""Token sequences as a tree, so that rows with the same beginning share its computation."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from steerlens.models.text import Ids

Indices = Int[np.ndarray, " n"]


@dataclass(frozen=True)
class Growth:
    """The nodes that one call added, numbered from `first`, parents before children."""

    first: int
    tokens: Indices
    rows: Indices
    """For each new node, the first of the call's rows that passed through it."""
    offsets: Indices
    """For each new node, its index in that row's new tokens."""
    visits: list[list[int]]
    """For each of the call's rows, the node of each of its new tokens, less `first`."""

    @property
    def tips(self) -> Indices:
        return np.array([nodes[-1] for nodes in self.visits])


class Tree:
    """Each node is one token. Nodes below `max_length` are padding and belong to no sequence."""

    def __init__(self, roots: Sequence[Hashable], max_length: int, capacity: int) -> None:
        """Start empty sequences, one a row. Only rows with equal `roots` can share nodes."""
        self.padding = self._size = max_length
        self.capacity = max_length + capacity
        self._roots = roots
        self._tips = [-1] * len(roots)
        # Index -1, the parent of a first token, is a spare last slot: its own parent, at depth -1.
        self._parents = np.full(self.capacity + 1, -1)
        self.depths = np.full(self.capacity + 1, -1)

    def grow(self, rows: Sequence[int], suffixes: Sequence[Ids]) -> Growth:
        """Append a suffix to each of `rows`."""
        first = self._size
        children: dict[tuple[Hashable, int, int], int] = {}
        origins, visits = [], []
        for number, (row, suffix) in enumerate(zip(rows, suffixes, strict=True)):
            node, visited = self._tips[row], []
            for offset, token in enumerate(suffix):
                parent, node = (
                    node,
                    children.setdefault((self._roots[row], node, token), self._size),
                )
                if node == self._size:
                    self._parents[node], self.depths[node] = parent, self.depths[parent] + 1
                    self._size += 1
                    origins.append((token, number, offset))
                visited.append(node - first)
            self._tips[row] = node
            visits.append(visited)
        tokens, numbers, offsets = np.array(origins).T.copy()
        return Growth(first, tokens, numbers, offsets, visits)

    def paths(self, nodes: slice) -> Int[np.ndarray, "node width"]:
        """Each node's ancestors and itself, in rising order, filled up with padding nodes."""

        def climb(level: Indices) -> Iterator[Indices]:
            while level.max() >= 0:
                yield level
                level = self._parents[level]

        paths = np.stack(list(climb(np.arange(nodes.start, nodes.stop)))[::-1], axis=1)
        return np.where(paths < 0, np.arange(paths.shape[1]), paths)
