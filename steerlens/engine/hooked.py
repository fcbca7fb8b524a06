"""The general decoder: the model's own forward pass, with every hook that is on it."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from steerlens.engine.decoder import Row
from steerlens.engine.likelihood import mean_nll
from steerlens.hooks import Edit
from steerlens.hooks.layout import prompts_of
from steerlens.models import Adapter, abilities
from steerlens.models.adapter import Resid
from steerlens.models.text import Ids, pad


class HookedDecoder:
    """A `Decoder` for any model. Rows that have stopped keep running, and are ignored."""

    def __init__(self, adapter: Adapter, rows: Sequence[Row], edits: Sequence[Edit]) -> None:
        self._adapter = adapter
        self._prompts = [row.prompt for row in rows]
        self._tokens, self._mask = pad(adapter, self._prompts, left=True)
        self._lengths = self._mask.sum(-1, keepdim=True)
        self._cache = adapter.new_cache(len(rows)) if abilities(adapter).caches else None
        self._seen = 0
        conditions = torch.tensor([[row.condition] for row in rows], device=adapter.device)
        self._edits: dict[int, list[Edit]] = defaultdict(list)
        for edit in edits:
            self._edits[edit.layer].append(edit.select(conditions))

    def advance(
        self, live: Sequence[int], suffixes: Sequence[Ids]
    ) -> Float[Tensor, "live d_vocab"]:
        if self._seen:
            column = torch.zeros_like(self._lengths)
            column[list(live)] = torch.tensor(suffixes, device=column.device)
            self._tokens = torch.cat([self._tokens, column], 1)
            self._mask = torch.cat([self._mask, torch.ones_like(column)], 1)
        fresh = self._tokens if self._cache is None else self._tokens[:, self._seen :]
        self._seen = self._tokens.shape[1]
        steer = {layer: partial(self._steer, edits) for layer, edits in self._edits.items()}
        with self._adapter.editing(steer), prompts_of([len(prompt) for prompt in self._prompts]):
            logits = self._adapter.logits(fresh, self._mask, keep=1, cache=self._cache)[:, 0]
        return logits if len(live) == len(logits) else logits[list(live)]

    def record(self, tokens: Int[Tensor, " live"]) -> None:
        """Nothing to note: `nll` makes its own unsteered pass."""

    def nll(self, continuations: Sequence[Ids]) -> list[float]:
        self._cache = None
        return mean_nll(self._adapter, self._prompts, continuations)

    def _steer(self, edits: Sequence[Edit], resid: Resid) -> Resid:
        position = (self._mask.cumsum(-1) - 1)[:, -resid.shape[1] :]
        for edit in edits:
            resid = edit.apply(resid, edit.gate(position, self._lengths))
        return resid
