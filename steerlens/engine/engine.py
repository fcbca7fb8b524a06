"""The generation loop, and batching for either path."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import compress, groupby
from typing import TypeVar

import numpy as np
import torch

from steerlens.data.tokenizing import Ids
from steerlens.engine.fast import FastPath
from steerlens.engine.general import GeneralPath
from steerlens.engine.paths import choose_network
from steerlens.engine.requests import Completion, Decoder, Index, Likelihood, Request
from steerlens.engine.sampling import Sampling, check_finite, sample
from steerlens.errors import check_count
from steerlens.models import Adapter, abilities
from steerlens.models.adapter import Logits
from steerlens.models.batching import Batch, in_batches
from steerlens.steering import Intervention
from steerlens.steering.positions import check_reach

Result = TypeVar("Result")
Tick = Callable[[float], object]
"""Hears of progress, in requests."""


def _unheard(_requests: float) -> None:
    return None


class Engine:
    """Answers a list of requests with the model as it stands now, but for its attachments.

    Neighbours share a batch, so list together the requests that have a prompt and key in common.
    `how` is None if their continuations are given.
    """

    def __init__(
        self,
        adapter: Adapter,
        requests: Sequence[Request],
        how: Sampling | None = None,
        batch_size: int | None = None,
    ) -> None:
        self._adapter, self._how = adapter, how or Sampling()
        self._batch_size = None if batch_size is None else check_count("batch_size", batch_size)
        self._new_tokens = 0 if how is None else how.max_new_tokens - 1  # The last is never read.
        self._requests = settle_gates(adapter, requests)
        steerings = {id(own.steering): own.steering for own in self._requests}.values()
        places = [place for own in steerings for edit in own.edits for place in edit.places]
        longest = max(len(own.given) for own in requests) + self._new_tokens
        self._network, self.path = choose_network(adapter, places, longest)

    def completions(
        self, *, scored: bool = False, tick: Tick = _unheard
    ) -> Iterator[tuple[Batch, list[Completion]]]:
        """Yield batches of indices and their completions, with NLLs if `scored`."""
        check_positions_reached(self._requests, self._how)
        path = self._path(scored)

        def complete(requests: Sequence[Request]) -> list[Completion]:
            decoder = path.decoder(requests)
            outputs: list[Ids] = []
            for outputs in self._steps(decoder, requests):  # noqa: B007
                tick(len(requests) / self._how.max_new_tokens)
            tick(len(requests) * (1 - max(map(len, outputs)) / self._how.max_new_tokens))
            with torch.no_grad():
                costs = decoder.costs(outputs) if scored else [()] * len(requests)
            return [Completion(ids, *cost) for ids, cost in zip(outputs, costs, strict=True)]

        return self._in_batches(complete, path)

    def stream(self) -> Iterator[Ids]:
        """Yield the first request's continuation each time that it grows."""
        check_positions_reached(self._requests, self._how)
        decoder = self._path(scored=False).decoder(self._requests)
        return (outputs[0] for outputs in self._steps(decoder, self._requests))

    def likelihoods(self, *, divergence: bool = False) -> Iterator[tuple[Batch, list[Likelihood]]]:
        """Yield batches of indices and the likelihoods of their given continuations."""
        several = len({id(own.steering) for own in self._requests}) > 1
        path = self._path(scored=divergence or several)

        @torch.no_grad()
        def measure(requests: Sequence[Request]) -> list[Likelihood]:
            found = path.likelihoods(requests, divergence)
            check_finite(torch.tensor([own.nll + (own.divergence or 0) for own in found]))
            return found

        return self._in_batches(measure, path)

    def _path(self, scored: bool) -> FastPath | GeneralPath:
        if self._network is None:
            return GeneralPath(self._adapter, self._new_tokens)
        return FastPath(self._network, abilities(self._adapter).d_vocab, self._new_tokens, scored)

    def _in_batches(
        self, work: Callable[[Sequence[Request]], Result], path: FastPath | GeneralPath
    ) -> Iterator[tuple[Batch, Result]]:
        """Keep very unequal lengths apart, and all unequal ones if the model cannot pad."""
        requests = self._requests
        pads = self.path.fast or abilities(self._adapter).pads_left or not self._new_tokens

        def kind(index: int) -> int:
            length = len(requests[index].prompt)
            return (length // (256 if self.path.fast else 32)).bit_length() if pads else length

        for _, alike in groupby(sorted(range(len(requests)), key=kind), kind):
            yield from in_batches(
                lambda batch: work([requests[index] for index in batch]),
                list(alike),
                lambda batch: path.size([requests[index] for index in batch]),
                self._adapter.devices,
                self._batch_size,
            )

    def _steps(self, decoder: Decoder, requests: Sequence[Request]) -> Iterator[list[Ids]]:
        """Yield every request's continuation after each step."""
        how, stops = self._how, self._adapter.stop_ids
        outputs: list[Ids] = [()] * len(requests)

        def choose(rows: Sequence[int], logits: Logits, which: Index) -> Index:
            keys = torch.tensor([requests[row].key for row in rows]).to(logits.device)
            seen = [requests[row].prompt + outputs[row] for row in rows if how.penalises]
            return sample(logits, which, keys, len(outputs[rows[0]]), how, seen)

        live, suffixes = list(range(len(requests))), [own.prompt for own in requests]
        for _ in range(how.max_new_tokens):
            with torch.no_grad():
                tokens = decoder.step(live, suffixes, choose)
            for row, token in zip(live, tokens, strict=True):
                outputs[row] += (token,)
            yield outputs
            if not (live := [row for row in live if outputs[row][-1] not in stops]):
                return
            suffixes = [outputs[row][-1:] for row in live]


def in_order(batches: Iterator[tuple[Batch, list[Result]]]) -> list[Result]:
    """The results of all batches, in the order of the requests."""
    found = {i: own for batch, results in batches for i, own in zip(batch, results, strict=True)}
    return [found[index] for index in range(len(found))]


def check_positions_reached(requests: Sequence[Request], how: Sampling) -> None:
    chosen = {(id(own.steering), len(own.prompt)): own for own in requests}.values()
    cases = {(edit.positions, len(own.prompt)) for own in chosen for edit in own.steering.edits}
    for positions, length in cases:
        check_reach(positions, length, length + how.max_new_tokens - 1)


def settle_gates(adapter: Adapter, requests: Sequence[Request]) -> Sequence[Request]:
    """Settle every `when=`: drop the edits whose probe rejects a request's prompt."""
    steerings = {id(own.steering): own.steering for own in requests}
    probes = {edit.when for own in steerings.values() for edit in own.edits if edit.when}
    if not probes:
        return requests
    prompts = list(dict.fromkeys(own.prompt for own in requests))
    verdicts = {probe: probe.accepts(adapter, prompts) for probe in probes}
    settled: dict[tuple[int, Ids], Intervention] = {}
    for key, steering in steerings.items():
        gates = [verdicts[e.when] if e.when else [True] * len(prompts) for e in steering.edits]
        patterns = [tuple(own) for own in np.array(gates, bool).reshape(-1, len(prompts)).T]
        kept = {own: Intervention.of(compress(steering.edits, own)) for own in set(patterns)}
        settled |= {(key, ids): kept[own] for ids, own in zip(prompts, patterns, strict=True)}
    return [replace(own, steering=settled[id(own.steering), own.prompt]) for own in requests]
