"""`run`: the one way in which steerlens runs a model."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import groupby

import numpy as np
import torch

from steerlens.engine.batch import Batch, Runner
from steerlens.engine.batching import in_batches
from steerlens.engine.packed.choosing import choose_network
from steerlens.engine.packed.network import Unfit
from steerlens.engine.packed.runner import PackedRunner
from steerlens.engine.padded import PaddedRunner
from steerlens.engine.requests import Read, Request, Taken
from steerlens.engine.watch import admitted, watches, watching
from steerlens.models import Adapter
from steerlens.sites import Place
from steerlens.steering.intervention import gated


def run(
    adapter: Adapter,
    requests: Sequence[Request],
    read: Read[Taken],
    batch_size: int | None = None,
    *,
    also_edited: Iterable[Place] = (),
) -> Iterator[tuple[Sequence[int], Taken]]:
    """Yield each batch's indices in `requests`, and what `read` takes from it.

    The model runs as it stands, but for its attachments. Requests with the same prompt stay in
    their order, and share most if those with the same key are neighbours. `also_edited` names the
    places at which `Batch.under` will edit.
    """
    requests = _gated(adapter, requests)
    steerings = {id(request.steering): request.steering for request in requests}.values()
    if (alarms := [steering.alarm for steering in steerings if steering.alarm]) and read.new_tokens:
        read = watching(read, alarms)
    elif alarms:
        requests = in_order(_batches(adapter, requests, watching(Read(_heard_out), alarms)))
    yield from _batches(adapter, requests, read, batch_size, also_edited)


def _heard_out(batch: Batch) -> list[Request]:
    """Where nothing is written, one pass ahead shows where each alarm fires."""
    fired = admitted(batch.requests, watches(batch), np.arange(len(batch.requests)))
    return [fired.get(row, request) for row, request in enumerate(batch.requests)]


def _batches(
    adapter: Adapter,
    requests: Sequence[Request],
    read: Read[Taken],
    batch_size: int | None = None,
    also_edited: Iterable[Place] = (),
) -> Iterator[tuple[Sequence[int], Taken]]:
    if not requests:
        return
    runner = _runner_for(adapter, requests, read, set(also_edited))

    def take(indices: Sequence[int]) -> Taken:
        with ExitStack() as modes:
            if read.gradients or read.workspace:
                modes.enter_context(torch.inference_mode(False))
            modes.enter_context(torch.set_grad_enabled(read.gradients))
            return read.take(Batch(runner, indices, [requests[index] for index in indices]))

    def size(indices: Sequence[int]) -> int:
        return runner.size([requests[index] for index in indices])

    kinds = [runner.kind(request) for request in requests]
    order = sorted(range(len(requests)), key=lambda index: (kinds[index], requests[index].prompt))
    for _, alike in groupby(order, kinds.__getitem__):
        yield from in_batches(take, list(alike), size, adapter.devices, batch_size, read.most)


def in_order(batches: Iterable[tuple[Sequence[int], Iterable[Taken]]]) -> list[Taken]:
    """From a result for each request of each batch, to a list in the order of the requests."""
    found: dict[int, Taken] = {}
    for indices, results in batches:
        found.update(zip(indices, results, strict=True))
    return [found[index] for index in range(len(found))]


def _runner_for(
    adapter: Adapter, requests: Sequence[Request], read: Read, places: set[Place]
) -> Runner:
    steerings = {id(request.steering): request.steering for request in requests}.values()
    places = places.union(read.places, *(steering.places for steering in steerings))
    longest = max(len(read.given(request)) for request in requests) + read.new_tokens
    try:
        network = choose_network(adapter, places, longest, read)
    except Unfit:
        return PaddedRunner(adapter, read)
    return PackedRunner(adapter, read, network, several=len(steerings) > 1)


def _gated(adapter: Adapter, requests: Sequence[Request]) -> Sequence[Request]:
    steerings = [request.steering for request in requests]
    prompts, texts = [r.prompt for r in requests], [r.text for r in requests]
    if (passed := gated(adapter, steerings, prompts, texts)) is steerings:
        return requests
    return [replace(r, steering=steering) for r, steering in zip(requests, passed, strict=True)]
