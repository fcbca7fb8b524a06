"""The general path: the model's own forward pass, with every hook that is on it."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F

from steerlens.data.tokenizing import Ids, pad
from steerlens.engine.requests import Choose, Likelihood, Request, Schedule
from steerlens.engine.vocabulary import divergences, log_probs
from steerlens.models import Adapter, abilities
from steerlens.models.adapter import Logits, Mask, Tokens
from steerlens.models.batching import in_batches, pass_bytes
from steerlens.models.products import quick_products
from steerlens.steering.tracking import Prompts, declared


class GeneralPath:
    """Runs batches of requests that are `new_tokens` longer than what they give."""

    def __init__(self, adapter: Adapter, new_tokens: int) -> None:
        self.adapter, self.new_tokens, self.schedule = adapter, new_tokens, Schedule()

    def size(self, requests: Sequence[Request]) -> int:
        adapter, cfg = self.adapter, self.adapter.model.cfg
        length = max(len(own.given) for own in requests) + self.new_tokens
        kv_width = (getattr(cfg, "n_key_value_heads", None) or cfg.n_heads) * cfg.d_head
        cache = 2 * adapter.n_layers * kv_width * adapter.dtype.itemsize * bool(self.new_tokens)
        kept = length + 1 - self.new_tokens - min(len(own.prompt) for own in requests)
        logits = (1 if self.new_tokens else 2 * kept) * abilities(adapter).d_vocab * 4
        return len(requests) * (length * (cache + pass_bytes(adapter, length)) + logits)

    def decoder(self, requests: Sequence[Request]) -> "PaddedDecoder":
        return PaddedDecoder(self, requests)

    def likelihoods(
        self, requests: Sequence[Request], divergence: bool, swapped: bool = False
    ) -> list[Likelihood]:
        """If `swapped`, the steered and the unsteered model change roles."""
        tokens, mask = pad(self.adapter, [own.given for own in requests])
        lengths = [len(own.prompt) for own in requests]
        width, keep = tokens.shape[1], tokens.shape[1] + 1 - min(lengths)
        asked = torch.arange(width, device=mask.device) < mask.new_tensor(lengths)[:, None]
        prompts = Prompts(tokens, asked.long())
        labels = [label for own in requests for label in self.schedule.labels(own, width)]
        labels, other = ([], labels) if swapped else (labels, [])
        logits = self.logits(tokens, mask, prompts, labels, keep).flatten(0, 1)
        starts = [row * keep + length - min(lengths) for row, length in enumerate(lengths)]
        counts = [len(own.continuation) for own in requests]
        rows = tokens.new_tensor(
            [s + i for s, n in zip(starts, counts, strict=True) for i in range(n)]
        )
        targets = tokens.new_tensor([token for own in requests for token in own.continuation])
        found = log_probs(logits, rows, targets).cpu().split(counts)
        if not divergence:
            return [Likelihood(own.tolist(), None) for own in found]
        plain = self.logits(tokens, mask, prompts, other, keep).flatten(0, 1)
        apart = divergences(plain, rows, logits, rows).cpu().split(counts)
        return [Likelihood(a.tolist(), float(b.mean())) for a, b in zip(found, apart, strict=True)]

    def logits(
        self,
        tokens: Tokens,
        mask: Mask,
        prompts: Prompts,
        labels: Sequence[int],
        keep: int,
        cache: object = None,
    ) -> Logits:
        adapter = self.adapter
        taps = self.schedule.taps(labels, adapter.device)
        # The user's own steering hooks, if there are any, must know where the prompts end.
        with declared(prompts, mask), quick_products(adapter.device, adapter.dtype):
            return adapter.logits(tokens, mask, keep=keep, cache=cache, taps=taps)


class PaddedDecoder:
    """A `Decoder` whose rows are padded on the left. Those that stop leave the batch."""

    def __init__(self, path: GeneralPath, requests: Sequence[Request]) -> None:
        self._path, self._adapter, self._requests = path, path.adapter, requests
        self._tokens, self._mask = pad(self._adapter, [own.prompt for own in requests], left=True)
        self._prompts = Prompts(self._tokens, self._mask)
        width = self._tokens.shape[1]
        self._labels = [
            [0] * (width - len(own.prompt))
            + path.schedule.labels(own, len(own.prompt) + path.new_tokens)
            for own in requests
        ]
        self._rows, self._seen = list(range(len(requests))), 0
        cached = abilities(self._adapter).no_cache is None
        self._cache = self._adapter.new_cache(len(requests)) if cached else None

    def step(self, live: Sequence[int], suffixes: Sequence[Ids], choose: Choose) -> list[int]:
        if len(live) < len(self._rows):
            self._keep_only(live)
        if self._seen:
            self._tokens = torch.cat([self._tokens, self._tokens.new_tensor(suffixes)], 1)
            self._mask = F.pad(self._mask, (0, 1), value=1)
        start, self._seen = 0 if self._cache is None else self._seen, self._tokens.shape[1]
        labels = [label for row in live for label in self._labels[row][start : self._seen]]
        fresh = self._tokens[:, start:]
        logits = self._path.logits(fresh, self._mask, self._prompts, labels, 1, self._cache)[:, 0]
        return choose(live, logits, torch.arange(len(live), device=logits.device)).cpu().tolist()

    def costs(self, continuations: Sequence[Ids]) -> list[tuple[float, float]]:
        self._cache, path = None, GeneralPath(self._adapter, 0)
        asked = [
            replace(own, continuation=ids)
            for own, ids in zip(self._requests, continuations, strict=True)
        ]
        batches = in_batches(
            lambda rows: path.likelihoods([asked[row] for row in rows], True, swapped=True),
            range(len(asked)),
            lambda rows: path.size([asked[row] for row in rows]),
            self._adapter.devices,
        )
        return [(own.nll, own.divergence or 0) for _, found in batches for own in found]

    def _keep_only(self, live: Sequence[int]) -> None:
        places = {row: place for place, row in enumerate(self._rows)}
        kept = self._tokens.new_tensor([places[row] for row in live])
        self._rows, self._tokens, self._mask = list(live), self._tokens[kept], self._mask[kept]
        asked = self._prompts.mask[kept]
        self._prompts = Prompts(self._tokens[:, : asked.shape[1]], asked)
        if self._cache is not None:
            self._adapter.keep_rows(self._cache, kept)
