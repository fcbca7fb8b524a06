"""Attention for tokens that each see their own path through a shared cache."""

import math
import warnings
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from steerlens.engine.network import Heads, Scoring, capped

Indices = Int[np.ndarray, " n"]
Store = Float[Tensor, "slot kv_head d_head"]

_GROUP = 32  # neighbouring tokens, which gather the keys that any of them sees only once
_SCORES = 2**24  # at once
_SHARING = 4  # Below this many readers a key, a CPU does better reading each path in place.


class Cache:
    """Each block's keys and values, by slot. `slots(layer)` says how many a block needs."""

    def __init__(self, slots: Callable[[int], int], padding: int) -> None:
        self._slots, self._padding = slots, padding
        self.stores: dict[int, tuple[Store, Store]] = {}

    def write(self, layer: int, slots: Tensor, keys: Heads, values: Heads) -> tuple[Store, Store]:
        if layer not in self.stores:
            made = [own.new_empty(self._slots(layer), *own.shape[1:]) for own in (keys, values)]
            for store in made:
                store[: self._padding] = 0
            self.stores[layer] = made[0], made[1]
        for store, own in zip(self.stores[layer], (keys, values), strict=True):
            store.index_copy_(0, slots, own)
        return self.stores[layer]


class Wave:
    """Tokens that run together. Token i sees the slots `paths[lanes[i], : positions[i] + 1]`.

    Slots rise along a path, and those below `paths.shape[1]` are padding.
    """

    def __init__(
        self,
        cache: Cache,
        paths: Int[np.ndarray, "lane position"],
        lanes: Indices,
        positions: Indices,
        device: torch.device,
    ) -> None:
        self._cache, self._device = cache, device
        self._paths, self._lanes, self._positions = paths, lanes, positions
        self._slots = torch.from_numpy(paths[lanes, positions]).to(device)
        self._masks: dict[int | None, Tensor] = {}
        self._patterns: dict[tuple[object, ...], tuple[Tensor, Tensor]] = {}

    def attend(self, layer: int, q: Heads, k: Heads, v: Heads, scoring: Scoring) -> Heads:
        keys, values = self._cache.write(layer, self._slots, k, v)
        if q.is_cpu and q.dtype == keys.dtype == torch.float32 and not self._shared:
            return self._by_path(q, keys, values, scoring)
        return self._by_group(q, keys, values, scoring)

    @cached_property
    def _groups(self) -> tuple[Int[np.ndarray, "group key"], Int[np.ndarray, "group key"]]:
        """The slots that each group of tokens sees, and their positions; −1 fills a row up."""
        found = []
        for start in range(0, len(self._lanes), _GROUP):
            lanes, ends = (own[start : start + _GROUP] for own in (self._lanes, self._positions))
            furthest = dict(zip(lanes.tolist(), ends.tolist(), strict=True))
            seen = [self._paths[lane, : end + 1] for lane, end in furthest.items()]
            slots, firsts = np.unique(np.concatenate(seen), return_index=True)
            found.append((slots, np.concatenate([np.arange(len(own)) for own in seen])[firsts]))
        table = np.full((2, len(found), max(len(slots) for slots, _ in found)), -1)
        for group, own in enumerate(found):
            table[:, group, : len(own[0])] = own
        return table[0], table[1]

    @cached_property
    def _shared(self) -> bool:
        return len(self._lanes) * (self._positions.max() + 1) >= _SHARING * self._groups[0].size

    @cached_property
    def _gathered(self) -> Int[Tensor, "group key"]:
        return torch.from_numpy(self._groups[0].clip(0)).to(self._device)

    def _unseen(self, window: int | None) -> Bool[Tensor, "group query key"]:
        if window not in self._masks:
            slots, depths = (own[:, None] for own in self._groups)
            tokens = np.arange(len(slots) * self._size).clip(max=len(self._lanes) - 1)
            lanes, ends = (
                own[tokens].reshape(len(slots), -1, 1) for own in (self._lanes, self._positions)
            )
            seen = (self._paths[lanes, depths] == slots) & (depths <= ends)
            seen &= depths > (-1 if window is None else (ends - window).clip(-1))
            self._masks[window] = torch.from_numpy(~seen).to(self._device)
        return self._masks[window]

    @property
    def _size(self) -> int:
        return min(_GROUP, len(self._lanes))

    def _by_group(self, q: Heads, keys: Store, values: Store, scoring: Scoring) -> Heads:
        """Dense products, rounded as transformers' eager attention rounds them. Any device."""
        (groups, width), count = self._gathered.shape, len(q)
        q = F.pad(q, (0, 0, 0, 0, 0, groups * self._size - count))
        q = rearrange(q, "(g t) (kv r) d -> g kv (r t) d", g=groups, kv=keys.shape[1])
        step = max(1, _SCORES // (width * max(q.shape[1] * q.shape[2], keys[0].numel())))
        parts = zip(
            *(own.split(step) for own in (q, self._gathered, self._unseen(scoring.window))),
            strict=True,
        )
        read = []
        for queries, slots, unseen in parts:
            k, v = (
                own.index_select(0, slots.flatten()).unflatten(0, slots.shape)
                for own in (keys, values)
            )
            scores = capped((queries @ k.permute(0, 2, 3, 1)).mul_(scoring.scale), scoring.cap)
            scores.unflatten(2, (-1, self._size)).masked_fill_(unseen[:, None, None], -math.inf)
            pattern = scores.softmax(-1, dtype=torch.promote_types(q.dtype, torch.float32))
            read.append(pattern.to(v.dtype) @ v.transpose(1, 2))
        return rearrange(torch.cat(read), "g kv (r t) d -> (g t) (kv r) d", t=self._size)[:count]

    def _by_path(self, q: Heads, keys: Store, values: Store, scoring: Scoring) -> Heads:
        """Sparse products that read the cache where it lies."""
        shape = (scoring.window, q.shape[1], len(keys), keys.shape[1])
        if shape not in self._patterns:
            self._patterns[shape] = self._pattern(*shape)
        (links, bias), rows = self._patterns[shape], q.flatten(0, 1)
        products = torch.sparse.sampled_addmm(
            links, rows, keys.flatten(0, 1).T, alpha=scoring.scale
        )
        columns = links.col_indices().view_as(bias)
        pattern = (capped(products.values().view_as(bias), scoring.cap) + bias).softmax(-1)
        read = F.embedding_bag(
            columns, values.flatten(0, 1), mode="sum", per_sample_weights=pattern
        )
        return read.unflatten(0, q.shape[:2])

    def _pattern(
        self, window: int | None, heads: int, slots: int, kv_heads: int
    ) -> tuple[Tensor, Tensor]:
        """For each token and head, its keys' rows in the cache, and a bias that hides padding."""
        width = min(int(self._positions.max()) + 1, window or self._paths.shape[1])
        depths = self._positions[:, None] + np.arange(1 - width, 1)
        paths = np.where(depths < 0, np.arange(width), self._paths[self._lanes[:, None], depths])
        kv_head = torch.arange(heads)[:, None] // (heads // kv_heads)
        columns = (torch.from_numpy(paths)[:, None] * kv_heads + kv_head).flatten(0, 1)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # "CSR is in beta"
            links = torch.sparse_csr_tensor(
                torch.arange(len(columns) + 1) * width,
                columns.flatten(),
                torch.zeros(columns.numel()),
                size=(len(columns), slots * kv_heads),
                check_invariants=False,
            )
        return links, torch.where(columns < self._paths.shape[1] * kv_heads, -math.inf, 0.0)


def causal(batch: int, _layer: int, q: Heads, k: Heads, v: Heads, scoring: Scoring) -> Heads:
    """Plain attention within `batch` sequences of equal length, with gradients and no cache."""
    q, k, v = (rearrange(own, "(b t) h d -> b h t d", b=batch) for own in (q, k, v))
    k, v = (own.repeat_interleave(q.shape[1] // own.shape[1], 1) for own in (k, v))
    steps = torch.arange(q.shape[2], device=q.device)
    back = steps[:, None] - steps
    unseen = (back < 0) | (back >= (scoring.window or len(steps)))
    scores = capped(q @ k.mT * scoring.scale, scoring.cap).masked_fill(unseen, -math.inf)
    pattern = scores.softmax(-1, dtype=torch.promote_types(q.dtype, torch.float32))
    return rearrange(pattern.to(v.dtype) @ v, "b h t d -> (b t) h d")
