"""The read of samples: the loop that draws each request's continuation."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from steerlens.data.tokenizing import Ids
from steerlens.devices import to_device
from steerlens.engine.batch import Batch
from steerlens.engine.engine import in_order, run
from steerlens.engine.requests import Indices, Read, Request, Tick
from steerlens.engine.sampling import NOT_FINITE, Sampling, noise_key, sample
from steerlens.engine.vocabulary import HELD, not_finite, surprise_and_kl, tiles
from steerlens.errors import InputError
from steerlens.models import Adapter, abilities
from steerlens.steering.tokens import After


class Completion(NamedTuple):
    """The tokens drawn, with the one that ended them, and their costs if those were asked for.

    `nll` is the mean under the unsteered model, and `kl` the mean KL(steered ‖ unsteered).
    """

    tokens: Ids
    nll: float = 0.0
    kl: float = 0.0


def completions(
    how: Sampling, *, costs: bool = False, tick: Tick = lambda _: None
) -> Read[list[Completion]]:
    take = partial(_complete, how, tick)
    return Read(take, logits=True, unsteered=costs, new_tokens=how.max_new_tokens - 1)


def growing(how: Sampling) -> Read[Iterator[Ids]]:
    """The first request's continuation, each time that it grows."""

    def take(batch: Batch) -> Iterator[Ids]:
        drawing = _Drawing(batch, how)
        while len(drawing.live):
            drawing.step()
            yield drawing.tokens(0)

    return Read(take, logits=True, new_tokens=how.max_new_tokens - 1)


def own_texts(adapter: Adapter, prompts: Sequence[Ids], how: Sampling, seed: int) -> list[Request]:
    """Each prompt, with a continuation by the unsteered model."""
    requests = [Request(ids, key=noise_key(seed, "", number)) for number, ids in enumerate(prompts)]
    written = zip(prompts, in_order(run(adapter, requests, completions(how))), strict=True)
    return [Request(prompt, continuation=found.tokens) for prompt, found in written]


def check_reached(adapter: Adapter, requests: Sequence[Request], read: Read) -> None:
    """Raise if a request asks for a position that it cannot reach, or for tokens that it lacks."""
    seen = set()
    for request in requests:
        steering, length = request.steering, len(read.given(request)) + read.new_tokens
        text = (len(request.prompt), length) if steering.counts_only else request.ids
        if (case := (id(steering), text)) not in seen:
            seen.add(case)
            steering.check_reached(request.tokenized(adapter), length)
    if not read.new_tokens:
        _check_triggers(adapter, requests)


def _check_triggers(adapter: Adapter, requests: Sequence[Request]) -> None:
    """Where the model writes nothing, a trigger that no text has would leave all unsteered."""
    awaited: dict[After, list[Request]] = defaultdict(list)
    for request in requests:
        for trigger in request.steering.triggers:
            awaited[trigger].append(request)
    for trigger, waiting in awaited.items():
        if not any(trigger.chosen(r.tokenized(adapter), len(r.ids)).any() for r in waiting):
            raise InputError(f"{trigger!r} is reached in none of these texts. Check its spelling.")


def _complete(how: Sampling, tick: Tick, batch: Batch) -> list[Completion]:
    drawing, count = _Drawing(batch, how), len(batch.requests)
    while len(drawing.live):
        drawing.step()
        tick(count / how.max_new_tokens)
    tick(count * (1 - drawing.lengths.max() / how.max_new_tokens))
    means = (drawing.costs.cpu().numpy() / drawing.lengths[:, None]).tolist()
    return [Completion(drawing.tokens(row), *means[row]) for row in range(count)]


class _Drawing:
    """A step waits for the device only once the model has run, while its tokens are drawn."""

    def __init__(self, batch: Batch, how: Sampling) -> None:
        self._batch, self._how, count = batch, how, len(batch.requests)
        self._device, self._d_vocab = batch.adapter.device, abilities(batch.adapter).d_vocab
        self._stops = np.array(sorted(batch.adapter.stop_ids), np.int64)
        self._keys = np.array([request.key for request in batch.requests])
        self._drawn, self._steps = np.zeros((count, how.max_new_tokens), np.int64), 0
        self.live, self.lengths = np.arange(count), np.zeros(count, np.int64)
        self.costs = torch.zeros(count, 2, dtype=torch.float32, device=self._device)

    def tokens(self, row: int) -> Ids:
        return tuple(self._drawn[row, : self.lengths[row]].tolist())

    @torch.no_grad()
    def step(self) -> None:
        live = self.live
        if self._steps:
            self._batch.append(live, self._drawn[live, self._steps - 1])
        width = self._d_vocab * (1 + self._batch.read.unsteered)
        parts = [self._draw(live[tile]) for tile in tiles(len(live), width, self._device, HELD)]
        tokens = torch.cat(parts).cpu().numpy()
        if (tokens == NOT_FINITE).any():
            raise not_finite()
        self._drawn[live, self._steps] = tokens
        self.lengths[live] = self._steps = self._steps + 1
        done = np.isin(tokens, self._stops) | (self._steps == self._how.max_new_tokens)
        self.live = live[~done]

    def _draw(self, rows: Indices) -> torch.Tensor:
        batch, how = self._batch, self._how
        steered, *plain = batch.logits(batch.tips(rows))
        seen = [batch.requests[row].prompt + self.tokens(row) for row in rows if how.penalises]
        on_device, keys = to_device(np.stack([rows, self._keys[rows]]), self._device)
        tokens = sample(steered, keys, self._steps, how, seen)
        if plain:
            costs = surprise_and_kl(tokens.clamp(min=0), plain[0], steered)
            self.costs.index_add_(0, on_device, costs)
        return tokens
