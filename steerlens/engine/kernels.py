"""Transformer arithmetic over the nodes of a tree, without hook points."""

import math
import warnings
from collections.abc import Callable

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from steerlens.models.weights import Angles, Block, Rows, Weights

Queries = Float[Tensor, "row head d_head"]
Store = Float[Tensor, "node kv_head d_head"]
Paths = Int[Tensor, "row width"]
Attention = Callable[[Queries, Store, Store], Rows]

_GELU = 2 * math.sqrt(2 / math.pi)


def sparse_attention(paths: Paths, padding: int, weights: Weights, capacity: int) -> Attention:
    """Attend along each path by reading the stores in place: twice SDPA's speed on a CPU."""
    heads, kv_heads, width = weights.n_heads, weights.n_kv_heads, paths.shape[1]
    kv_head = torch.arange(heads, device=paths.device)[:, None] // (heads // kv_heads)
    columns = (paths[:, None] * kv_heads + kv_head).flatten(0, 1)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # "CSR is in beta"
        bias = torch.sparse_csr_tensor(
            torch.arange(len(columns) + 1, device=paths.device) * width,
            columns.flatten(),
            torch.where(columns < padding * kv_heads, -math.inf, 0.0).flatten(),
            size=(len(columns), capacity * kv_heads),
            check_invariants=False,
        )

    def attend(queries: Queries, keys: Store, values: Store) -> Rows:
        scores = torch.sparse.sampled_addmm(
            bias, queries.flatten(0, 1), keys.flatten(0, 1).T, alpha=weights.d_head**-0.5
        )
        pattern = scores.values().view(-1, width).softmax(-1)
        mixed = F.embedding_bag(
            columns, values.flatten(0, 1), mode="sum", per_sample_weights=pattern
        )
        return mixed.view(len(queries), -1)

    return attend


def gathered_attention(paths: Paths, padding: int) -> Attention:
    """Attend along each path by gathering it for SDPA: any device and any dtype."""
    visible = (paths >= padding)[:, None, None]

    def attend(queries: Queries, keys: Store, values: Store) -> Rows:
        keys, values = keys[paths].transpose(1, 2), values[paths].transpose(1, 2)
        mixed = F.scaled_dot_product_attention(
            queries[:, :, None], keys, values, visible, enable_gqa=True
        )
        return mixed.flatten(1)

    return attend


def run_block(
    weights: Weights, layer: int, x: Rows, attend: Attention, angles: tuple[Angles, Angles] | None
) -> Rows:
    """Run one block. `attend` gets the queries, keys and values of these rows."""
    block = weights.blocks[layer]
    qkv = block.qkv(x if weights.post_norm else block.norm1(x)).unflatten(1, (-1, weights.d_head))
    q, k, v = qkv.split([weights.n_heads, weights.n_kv_heads, weights.n_kv_heads], 1)
    if angles is not None:
        q, k = _rotate(q, *angles), _rotate(k, *angles)
    x = block.out(attend(q, k, v)).add_(x)
    if weights.post_norm:
        x = block.norm1(x)
        return block.norm2(_mlp(block, x).add_(x))
    return _mlp(block, block.norm2(x)).add_(x)


def _rotate(x: Queries, cos: Angles, sin: Angles) -> Queries:
    """Apply Llama's rotary position embedding."""
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


def _mlp(block: Block, x: Rows) -> Rows:
    hidden = block.up(x)
    if block.gate is not None:
        return block.down(hidden.mul_(F.silu(block.gate(x), inplace=True)))
    if hidden.dtype != torch.float32 or not hidden.is_cpu or hidden.requires_grad:
        return block.down(F.gelu(hidden, approximate="tanh"))
    # The same tanh GELU through (1 + tanh u) / 2 = sigmoid 2u, which a CPU does much faster.
    gate = torch.addcmul(hidden.new_tensor(_GELU), hidden, hidden, value=_GELU * 0.044715)
    return block.down(hidden.mul_(gate.mul_(hidden).sigmoid_()))
