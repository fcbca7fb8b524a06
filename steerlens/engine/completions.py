"""The read of samples: the loop that draws each request's continuation."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch

from steerlens.data.tokenizing import Ids
from steerlens.devices import to_device
from steerlens.engine import sampling
from steerlens.engine.batch import Batch
from steerlens.engine.engine import in_order, run
from steerlens.engine.requests import Indices, Read, Request, Tick
from steerlens.engine.sampling import Sampling, noise_key
from steerlens.engine.watch import Watch, admitted, watches, watching
from steerlens.errors import InputError
from steerlens.models import Adapter, abilities
from steerlens.steering.alarms import Alarm
from steerlens.steering.tokens import After

_OPEN = -2  # a token that has yet to be drawn


class Completion(NamedTuple):
    """The tokens drawn, with the one that ended them, and their costs if those were asked for.

    `nll` is the mean under the unsteered model, and `kl` the mean KL(steered ‖ unsteered).
    """

    tokens: Ids
    nll: float = 0.0
    kl: float = 0.0
    fired: bool = False
    """Whether a `when=` let an edit act."""


def completions(
    how: Sampling, *, costs: bool = False, tick: Tick = lambda _: None
) -> Read[list[Completion]]:
    take = partial(_complete, how, tick)
    return Read(take, logits=True, unsteered=costs, new_tokens=how.max_new_tokens - 1)


def growing(how: Sampling, shown: Alarm | None) -> Read[Iterator[tuple[Ids, float]]]:
    """The first request's continuation each time that it grows, and `shown`'s level at its end."""

    def take(batch: Batch) -> Iterator[tuple[Ids, float]]:
        drawing, said = _Drawing(batch.of(batch.requests), how, shown=shown), 0
        while len(drawing.live):
            drawing.step()
            if drawing.fired:
                drawing = drawing.anew()
            elif len(tokens := drawing.tokens(0)) > said:
                said = len(tokens)
                yield tokens, drawing.level() if shown else math.nan

    read = Read(take, logits=True, new_tokens=how.max_new_tokens - (shown is None))
    return watching(read, [shown] if shown else [])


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
    drawing, count = _Drawing(batch.of(batch.requests), how), len(batch.requests)
    while len(drawing.live):
        drawing.step()
        tick(count / how.max_new_tokens)
    found, rows, steps = drawing.completions(), list(drawing.fired), drawing.lengths.max()
    if rows:
        drawing = drawing.anew()
        while len(drawing.live):
            drawing.step()
        for row, completion in zip(rows, drawing.completions(), strict=True):
            found[row] = completion
    tick(count * (1 - steps / how.max_new_tokens))
    return found


class _Drawing:
    """A step waits for the device only once the model has run, while its tokens are drawn.

    A row whose alarm fires ends there, since its last token ran without the edits that are now due.
    `anew` runs it again with them, and gives it the tokens that it had `begun` with.
    """

    def __init__(
        self, batch: Batch, how: Sampling, begun: Sequence[Ids] = (), shown: Alarm | None = None
    ) -> None:
        self._batch, self._how, self._shown, count = batch, how, shown, len(batch.requests)
        self._device, self._d_vocab = batch.adapter.device, abilities(batch.adapter).d_vocab
        self._stops = np.array(sorted(batch.adapter.stop_ids), np.int64)
        self._keys = np.array([request.key for request in batch.requests])
        self._drawn = np.full((count, how.max_new_tokens), _OPEN)
        for row, tokens in enumerate(begun):
            self._drawn[row, : len(tokens)] = tokens
        self._steps = self._appended = 0
        self.live, self.lengths = np.arange(count), np.zeros(count, np.int64)
        self._costs = torch.zeros(count, 2, dtype=torch.float32, device=self._device)
        self.fired: dict[int, Request] = {}

    def tokens(self, row: int) -> Ids:
        return tuple(self._drawn[row, : self.lengths[row]].tolist())

    def completions(self) -> list[Completion]:
        means = (self._costs.cpu().numpy() / self.lengths[:, None]).tolist()
        return [
            Completion(self.tokens(row), nll, kl, self._batch.requests[row].steering.fired)
            for row, (nll, kl) in enumerate(means)
        ]

    def anew(self) -> "_Drawing":
        begun = [self.tokens(row)[:-1] for row in self.fired]
        return _Drawing(self._batch.of(list(self.fired.values())), self._how, begun, self._shown)

    def level(self) -> float:
        """Of the alarm that is shown, at the first row's last token."""
        self._append(np.arange(1))
        watch, prompt = self._watches[-1], self._batch.requests[0].prompt
        return float(watch.alarm.levels(watch.scores)[0, len(prompt) + self._steps - 1])

    @torch.no_grad()
    def step(self) -> None:
        live = self.live
        self._append(live)
        width = self._d_vocab * (1 + self._batch.read.unsteered)
        parts = [
            self._draw(live[tile])
            for tile in sampling.tiles(len(live), width, self._device, sampling.HELD)
        ]
        tokens = torch.cat(parts).cpu().numpy()
        if (tokens == sampling.NOT_FINITE).any():
            raise sampling.not_finite()
        self._drawn[live, self._steps] = tokens
        self.lengths[live] = self._steps = self._steps + 1
        steering = self._watches[: -1 if self._shown else None]
        self.fired |= admitted(self._batch.requests, steering, live)
        done = np.isin(tokens, self._stops) | np.isin(live, list(self.fired))
        self.live = live[~done & (self._steps < self._how.max_new_tokens)]

    @cached_property
    def _watches(self) -> list[Watch]:
        shown = [Watch(self._shown, self._batch, [0])] if self._shown else []
        return [*watches(self._batch), *shown]

    @torch.no_grad()
    def _append(self, rows: Indices) -> None:
        if self._appended < self._steps:
            self._batch.append(rows, self._drawn[rows, self._appended])
            self._appended += 1
            for watch in self._watches:
                watch.grown(rows, self._drawn[:, : self._appended])

    def _draw(self, rows: Indices) -> torch.Tensor:
        batch, how = self._batch, self._how
        steered, *plain = batch.logits(batch.tips(rows))
        seen = [batch.requests[row].prompt + self.tokens(row) for row in rows if how.penalises]
        facts = np.stack([rows, self._keys[rows], self._drawn[rows, self._steps]])
        on_device, keys, begun = to_device(facts, self._device)
        tokens = sampling.sample(steered, keys, self._steps, how, seen).where(begun == _OPEN, begun)
        if plain:
            costs = sampling.surprise_and_kl(tokens.clamp(min=0), plain[0], steered)
            self._costs.index_add_(0, on_device, costs)
        return tokens
