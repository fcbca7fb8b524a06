"""A run of blocks with a KV cache over a tree of tokens."""

from collections.abc import Callable, Hashable, Sequence

import torch

from steerlens.engine.kernels import (
    Attention,
    Queries,
    Store,
    gathered_attention,
    run_block,
    sparse_attention,
)
from steerlens.engine.tree import Growth, Tree
from steerlens.models.weights import Angles, Rows, Weights

_WAVE_NODES = 1024
_WAVE_LINKS = 2**16  # nodes times path width: bounds attention's scratch memory on long prompts


class Stream:
    """The residual stream through `layers`, for sequences that may share their beginnings."""

    def __init__(
        self,
        weights: Weights,
        layers: range,
        roots: Sequence[Hashable],
        max_length: int,
        capacity: int,
    ) -> None:
        self.tree = Tree(roots, max_length, capacity)
        self._weights, self._layers = weights, layers
        shape = (len(layers), 2, self.tree.capacity, weights.n_kv_heads, weights.d_head)
        self._cache = weights.embedding.new_empty(shape)
        self._cache[:, :, : self.tree.padding] = 0

    def run(self, growth: Growth, resid: Rows, after: Callable[[int, Rows, slice], Rows]) -> Rows:
        """Run the new nodes. `after(layer, output, which)` may read or replace a block's output."""
        if not self._layers:
            return resid
        width = int(self.tree.depths[growth.first : growth.first + len(resid)].max()) + 1
        wave = max(1, min(_WAVE_NODES, _WAVE_LINKS // width))
        outputs = []
        for start in range(0, len(resid), wave):
            which = slice(start, min(start + wave, len(resid)))
            nodes = slice(growth.first + which.start, growth.first + which.stop)
            attend, angles = self._attention(nodes), self._angles(nodes)
            x = resid[which]
            for layer in self._layers:
                x = after(layer, self._block(layer, x, nodes, attend, angles), which)
            outputs.append(x)
        return torch.cat(outputs)

    def _attention(self, nodes: slice) -> Attention:
        paths = torch.from_numpy(self.tree.paths(nodes)).to(self._cache.device)
        if self._cache.is_cpu and self._cache.dtype == torch.float32:
            return sparse_attention(paths, self.tree.padding, self._weights, self.tree.capacity)
        return gathered_attention(paths, self.tree.padding)

    def _angles(self, nodes: slice) -> tuple[Angles, Angles] | None:
        if self._weights.rotary is None:
            return None
        return self._weights.rotary(
            torch.from_numpy(self.tree.depths[nodes]).to(self._cache.device)
        )

    def _block(
        self,
        layer: int,
        x: Rows,
        nodes: slice,
        attend: Attention,
        angles: tuple[Angles, Angles] | None,
    ) -> Rows:
        keys, values = self._cache[layer - self._layers.start]

        def remember_and_attend(q: Queries, k: Store, v: Store) -> Rows:
            keys[nodes], values[nodes] = k, v
            return attend(q, keys, values)

        return run_block(self._weights, layer, x, remember_and_attend, angles)
