"""The general path: the model's own forward pass on padded rows, with every hook that is on it."""

from collections.abc import Sequence
from contextlib import suppress
from weakref import ref

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from steerlens.devices import to_device
from steerlens.engine.batch import Direction, Keeper, Runner, Spots, along, chained
from steerlens.engine.batching import padded_token_bytes, token_bytes
from steerlens.engine.lanes import Lanes
from steerlens.engine.products import quick_products
from steerlens.engine.requests import Indices, Picked, Read, Request, Unedited
from steerlens.models import Adapter, abilities
from steerlens.models.adapter import Enough, Logits, Resid, Tap
from steerlens.models.layout import Socket
from steerlens.models.passes import Forward, Prompts, own_pass
from steerlens.sites import Place


class PaddedRunner(Runner):
    """Rows that will grow are padded on the left and cached, if the model allows that."""

    def __init__(self, adapter: Adapter, read: Read) -> None:
        super().__init__(adapter, read, twins=read.unsteered)
        self._pads = abilities(adapter).pads_left or not read.new_tokens
        self._batch_limit = adapter.batch_limit

    def kind(self, request: Request) -> int:
        """Keep very unequal lengths apart, and all unequal ones where padding would show."""
        length = len(self.read.given(request))
        past_limit = self._batch_limit and length + self.read.new_tokens > self._batch_limit
        return 64 + length if past_limit or not self._pads else (length // 32).bit_length()

    def size(self, requests: Sequence[Request]) -> int:
        adapter, read = self.adapter, self.read
        given = max(len(read.given(request)) for request in requests)
        length = given + read.new_tokens
        kv_bytes = 2 * adapter.n_layers * adapter.d_model * adapter.dtype.itemsize
        cache = kv_bytes if read.new_tokens else 0
        work = token_bytes(adapter, read, blocks=adapter.n_layers) + 10 * adapter.n_heads * length
        kept = 1 if read.new_tokens else given + 1 - min(len(r.prompt) for r in requests)
        logits = 8 * kept * abilities(adapter).d_vocab if read.logits else 0
        lanes = sum(len(self.chain(request)) for request in requests)
        if not read.logits:
            work = padded_token_bytes(work, adapter.device)
        return lanes * (length * (cache + work) + logits)

    def _begin(self, lanes: Lanes) -> None:
        adapter, self._lanes = self.adapter, lanes
        alike = len(set(lanes.lengths.tolist())) == 1
        grows = bool(self.read.new_tokens) and (self._pads or alike)
        self._gaps = lanes.lengths.max() - lanes.lengths if grows else np.zeros(len(lanes), int)
        """How much padding stands before each lane."""
        cached = grows and abilities(adapter).no_cache is None
        self._cache = adapter.new_cache(len(lanes)) if cached else None
        self._live = self._rows = np.arange(len(lanes))
        self._first = self._width = 0
        self._prompts: Prompts | None = None
        self.probes = {}

    def advance(self, lanes: Indices) -> None:
        if len(lanes) < len(self._live):
            self._keep_only(lanes)
        self._first = 0 if self._cache is None else self._width
        self._width = int((self._gaps + self._lanes.lengths)[lanes].max())
        self._keeper = Keeper(self.read, stop=not self.read.logits)
        self.probes = self._keeper.probes
        with suppress(Enough):
            self._logits = self._forward(self._keeper.taps())

    def activations(self, place: Place | Unedited, spots: Spots) -> Picked:
        return self._picked(self._keeper.kept[place], spots, self._width - self._first)

    def logits(self, spots: Sequence[Spots], precise: bool) -> list[Picked]:
        table, workspace = self._logits.flatten(0, 1), self.read.workspace
        if workspace is not None and workspace.vocabulary is not None:
            table = table[:, workspace.vocabulary]
        return [self._picked(table, each, self._logits.shape[1]) for each in spots]

    def slopes(self, spots: Spots, direction: Direction) -> Logits:
        def hook(x: Resid) -> Resid:
            return along(direction, x) if own_pass.get() else x

        normed = self.adapter.final_norm or self.adapter.blocks[-1]
        listening = Socket(normed, is_input=False).listen
        with (
            self.adapter.lock,
            forward_ad.dual_level(),
            listening(hook),
            sdpa_kernel(SDPBackend.MATH),
        ):
            slopes = forward_ad.unpack_dual(self._forward({}, quick=False)).tangent
        return self._picked(slopes.flatten(0, 1), spots, slopes.shape[1]).values()

    def _forward(self, readers: dict[Place, Tap], quick: bool = True) -> Logits:
        adapter, lanes, live = self.adapter, self._lanes, self._live[:, None]
        positions = np.arange(self._width) - self._gaps[live]
        real = (positions >= 0) & (positions < lanes.lengths[live])
        asked = real & (positions < lanes.prompt_lengths[live])
        table = np.stack([lanes.tokens[live, positions] * real, real, asked])
        tokens, mask, prompt_mask = to_device(table, adapter.device)
        labels = (lanes.labels[live, positions] * real)[:, self._first :]
        edits = lanes.schedule.taps(labels.ravel(), adapter.device, self._unsteered)
        edits = chained(self._keeper.early_taps(), edits) if readers else edits
        # The user's own steering hooks, if there are any, must know where the prompts end.
        self._prompts = self._prompts or Prompts(prompt_mask)
        told = Forward(ref(adapter.model), self._prompts, mask, tokens)
        if not self._gaps.any():  # No token sees padding on its right, and kernels gain by no mask.
            mask = torch.ones_like(mask)
        with quick_products(adapter.device, adapter.dtype, quick):
            fresh, keep = tokens[:, self._first :], self._kept_logits()
            return adapter.logits(
                fresh, mask, keep=keep, cache=self._cache, taps=edits, readers=readers, forward=told
            )

    def _kept_logits(self) -> int:
        if not self.read.logits:
            return 1
        lanes = self._lanes
        ends = self._gaps + (lanes.lengths if self.read.new_tokens else lanes.prompt_lengths)
        return self._width + 1 - int(ends[self._live].min())

    def _unsteered(self, _place: Place, x: Resid) -> Resid:
        plain = self._lanes.roots(self._live)
        by_row = x.unflatten(0, (len(self._live), -1))
        return by_row[to_device(self._rows[plain], x.device)].flatten(0, 1)

    def _picked(self, table: Tensor, spots: Spots, columns: int) -> Picked:
        """`table` holds the last `columns` positions of each row."""
        lanes, positions = spots
        column = self._gaps[lanes] + positions - (self._width - columns)
        return Picked(table, to_device(self._rows[lanes] * columns + column, table.device))

    def _keep_only(self, lanes: Indices) -> None:
        if self._cache is not None:
            self.adapter.keep_rows(self._cache, to_device(self._rows[lanes], self.adapter.device))
        self._live, self._rows, self._prompts = lanes, np.full(len(self._lanes), -1), None
        self._rows[lanes] = np.arange(len(lanes))
