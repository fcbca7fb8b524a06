"""Attention for tokens that each see their own path through a shared cache.

Neighbouring tokens have most of their paths in common. So they form groups, and each group
gathers once the keys that any of its tokens sees, with a mask that says which token sees which.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from steerlens.devices import to_device
from steerlens.engine.packed.tree import Nodes
from steerlens.engine.requests import Indices

Heads = Float[Tensor, "token head d_head"]
Store = Float[Tensor, "slot kv_head d_head"]
Grouped = Float[Tensor, "group kv_head token d_head"]
Paths = Int[np.ndarray, "lane position"]

_GATHERING = 12  # Gathering a key costs about as much as this many queries that read it.
_CPU_APART, _DEVICE_APART = 2048, 64  # keys in all, or for each token, that need no groups
_CPU_GATHERED = 2**21  # bytes of keys at once, so that they are read from a CPU's cache


class ScoreRule(NamedTuple):
    """How one layer turns queries and keys into attention scores."""

    scale: float
    window: int | None = None
    cap: float | None = None


class _Groups(NamedTuple):
    paths: Int[Tensor, "tip position"]
    members: Int[Tensor, "group token 1"]
    tips: Int[Tensor, "group token 1"]
    """For each member, its row in `paths`."""
    positions: Int[Tensor, "group token 1"]
    slots: Int[Tensor, "group key"]
    depths: Int[Tensor, "group key"]
    """The position of each key."""


class Cache:
    """Each block's keys and values, by slot. `slots(layer)` says how many a block needs."""

    def __init__(self, slots: Callable[[int], int]) -> None:
        self._slots = slots
        self._stores: dict[int, tuple[Store, Store]] = {}

    def write(
        self, layer: int, slots: Int[Tensor, " token"], keys: Heads, values: Heads
    ) -> tuple[Store, Store]:
        if layer not in self._stores:
            self._stores[layer] = (
                keys.new_empty(self._slots(layer), *keys.shape[1:]),
                values.new_empty(self._slots(layer), *values.shape[1:]),
            )
        key_store, value_store = self._stores[layer]
        return key_store.index_copy_(0, slots, keys), value_store.index_copy_(0, slots, values)

    def is_only_for(self, layer: int, count: int) -> bool:
        """Whether no other token than these will ever read a block's keys."""
        return count == self._slots(layer)


class Attention:
    """For nodes that run together. Each sees the slots of its lane's path, up to its own."""

    def __init__(self, cache: Cache, paths: Paths, nodes: Nodes, device: torch.device) -> None:
        self._cache, self._nodes, self._device, self._count = cache, nodes, device, len(nodes.lanes)
        self._length = int(nodes.positions.max()) + 1
        self._paths, self._slots = paths[:, : self._length], to_device(nodes.slots, device)
        self._in_order = np.array_equal(nodes.slots, np.arange(self._count))
        one_lane = self._count in (1, self._length) and (nodes.lanes == nodes.lanes[0]).all()
        self._straight = one_lane and np.array_equal(
            self._paths[nodes.lanes[0]], np.arange(self._length)
        )
        """Whether it is one text or its last token, with its keys in order at the cache's start."""
        few_keys = self._count * self._length <= _CPU_APART
        short = few_keys if device.type == "cpu" else self._length <= _DEVICE_APART
        self._apart = short and not (np.diff(nodes.lanes) == 0).any()
        """Whether each token gathers its own keys, which needs no planning and fewer operations."""
        self._masks: dict[tuple[object, ...], Tensor] = {}

    def __call__(self, layer: int, q: Heads, keys: Heads, values: Heads, rule: ScoreRule) -> Heads:
        if not (self._in_order and self._cache.is_only_for(layer, self._count)):
            keys, values = self._cache.write(layer, self._slots, keys, values)
        sees_all = rule.window is None or rule.window >= self._length
        if self._straight and sees_all and _has_kernel(q, keys, values, rule):
            heads = (x[None, : self._length].transpose(1, 2) for x in (q, keys, values))
            options = {"is_causal": self._count > 1, "scale": rule.scale, "enable_gqa": True}
            return F.scaled_dot_product_attention(*heads, **options)[0].transpose(0, 1)  # type: ignore[arg-type]
        return (self._by_token if self._apart else self._by_group)(q, keys, values, rule)

    @cached_property
    def _own_keys(self) -> tuple[Int[Tensor, "token key"], Int[Tensor, "token key"]]:
        """The slots on each token's path, and how far back each lies. Past its end, its own."""
        nodes = self._nodes
        width = self._length if self._device.type == "cpu" else -(-self._length // 16) * 16
        back = nodes.positions[:, None] - np.arange(width)
        slots = self._paths[nodes.lanes[:, None], nodes.positions[:, None] - back.clip(0)]
        return tuple(to_device(np.stack([slots, back]), self._device))

    def _by_token(self, q: Heads, keys: Store, values: Store, rule: ScoreRule) -> Heads:
        slots, back = self._own_keys
        if (key := (rule.window, q.dtype)) not in self._masks:
            seen = (back >= 0) & (back < (rule.window or self._length))
            self._masks[key] = _bias(seen, q.dtype)[:, None, None]
        queries = q.unflatten(1, (keys.shape[1], -1))  # Heads that share keys count as queries.
        gathered = _gathered(keys, slots), _gathered(values, slots)
        return _attention(queries, *gathered, self._masks[key], rule).flatten(1, 2)

    @cached_property
    def _groups(self) -> _Groups:
        paths, nodes, device = self._paths, self._nodes, self._device
        size = _group_size(paths, nodes)
        tips, tip_paths = _tips(paths, nodes, size)
        # The last group is filled up with copies of the last node.
        members = np.arange(math.ceil(self._count / size) * size).clip(max=self._count - 1)
        askers = np.stack([members, np.searchsorted(tips, members), nodes.positions[members]])
        return _Groups(
            to_device(tip_paths, device),
            *to_device(askers.reshape(3, -1, size, 1), device),
            *to_device(_seen(tip_paths, tips // size, 1 if device.type == "cpu" else 16), device),
        )

    def _by_group(self, q: Heads, keys: Store, values: Store, rule: ScoreRule) -> Heads:
        (groups, size, _), kv_heads = self._groups.members.shape, keys.shape[1]
        sharing = q.shape[1] // kv_heads
        members = q.index_select(0, self._groups.members.flatten())
        queries = members.view(groups, size, kv_heads, sharing, -1).permute(0, 2, 3, 1, 4)
        mask = self._group_mask(rule.window, sharing, q.dtype)
        parts = [(queries.flatten(2, 3), self._groups.slots, mask)]
        group_bytes = self._groups.slots.shape[1] * keys[0].nbytes
        step = max(_CPU_GATHERED // group_bytes, 1) if q.is_cpu else groups
        if step < groups:
            parts = list(zip(*(whole.split(step) for whole in parts[0]), strict=True))
        reads = [
            _attention(asking, _gathered(keys, slots), _gathered(values, slots), hiding, rule)
            for asking, slots, hiding in parts
        ]
        read = torch.cat(reads) if len(reads) > 1 else reads[0]
        by_token = read.unflatten(2, (sharing, size)).permute(0, 3, 1, 2, 4)
        return by_token.reshape(groups * size, q.shape[1], -1)[: self._count]

    def _group_mask(
        self, window: int | None, sharing: int, dtype: torch.dtype
    ) -> Float[Tensor, "group 1 query key"]:
        if (key := (window, sharing, dtype)) not in self._masks:
            slots, depths = self._groups.slots[:, None], self._groups.depths[:, None]
            positions = self._groups.positions
            seen = (self._groups.paths[self._groups.tips, depths] == slots) & (depths <= positions)
            seen &= depths >= (0 if window is None else (positions + 1 - window).clamp(min=0))
            self._masks[key] = _bias(seen, dtype).repeat(1, sharing, 1)[:, None]
        return self._masks[key]


def _bias(seen: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, -math.inf)


def _gathered(store: Store, slots: Int[Tensor, "group key"]) -> Grouped:
    rows = store.index_select(0, slots.flatten())
    return rows.view(*slots.shape, *store.shape[1:]).transpose(1, 2)


def _has_kernel(q: Tensor, k: Tensor, v: Tensor, rule: ScoreRule) -> bool:
    return rule.cap is None and q.dtype == k.dtype == v.dtype


def _attention(q: Grouped, k: Grouped, v: Grouped, mask: Tensor, rule: ScoreRule) -> Grouped:
    if _has_kernel(q, k, v, rule):
        return F.scaled_dot_product_attention(q, k, v, mask, scale=rule.scale)
    exact = torch.promote_types(q.dtype, torch.float32)
    scores = q.to(exact) @ k.to(exact).mT * rule.scale
    if rule.cap is not None:  # torch's kernels have no cap.
        scores = torch.tanh(scores / rule.cap) * rule.cap
    pattern = (scores + mask).softmax(-1)
    return pattern.to(v.dtype) @ v


def _tips(paths: Paths, nodes: Nodes, size: int) -> tuple[Indices, Paths]:
    """The last node of each lane within each group, and the paths up to those, then −1."""
    numbers = np.arange(1, len(nodes.lanes) + 1)
    tips = np.flatnonzero((np.diff(nodes.lanes, append=-1) != 0) | (numbers % size == 0))
    reached = np.arange(paths.shape[1]) <= nodes.positions[tips, None]
    return tips, np.where(reached, paths[nodes.lanes[tips]], -1)


def _group_size(paths: Paths, nodes: Nodes) -> int:
    """A larger group gathers less for each token, but scores more keys that it cannot see."""
    count = len(nodes.lanes)
    _, walked = _tips(paths, nodes, count)
    novel = ((walked[1:] != walked[:-1]) & (walked[1:] >= 0)).sum() / count
    best = math.sqrt(_GATHERING * (nodes.positions.mean() + 1) / max(novel, 1))
    return -(-count // max(round(count / best), 1))


def _seen(paths: Paths, groups: Indices, multiple: int) -> Int[np.ndarray, "2 group key"]:
    """The distinct slots on each group's paths, and their positions. Position −1 fills a row up."""
    rows, depths = np.nonzero(paths >= 0)
    codes, firsts = np.unique((groups[rows] << 32) + paths[rows, depths], return_index=True)
    owners, slots = codes >> 32, codes & (2**32 - 1)
    starts = np.searchsorted(owners, np.arange(groups[-1] + 1))
    columns = np.arange(len(codes)) - starts[owners]
    table = np.full((2, len(starts), (columns.max() // multiple + 1) * multiple), -1)
    table[0] = slots[starts, None]  # A slot that is masked must still hold finite numbers.
    table[:, owners, columns] = slots, depths[firsts]
    return table
