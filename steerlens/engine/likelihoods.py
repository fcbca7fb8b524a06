"""The reads of given continuations: their likelihood, its cost and its gradient."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from steerlens.data.tokenizing import Ids
from steerlens.devices import to_device
from steerlens.engine.batch import Batch, Spots
from steerlens.engine.completions import Completion
from steerlens.engine.engine import in_order, run
from steerlens.engine.pooling import Features
from steerlens.engine.requests import Read, Request, Unedited, Workspace
from steerlens.engine.sampling import HELD, not_finite, surprise_and_kl, tiles
from steerlens.models import Adapter, abilities
from steerlens.sites import Place

_IGNORED = -100

_RESCALINGS, _TOLERANCE = 8, 0.15
_REACH = 100  # the largest factor in KL that one rescaling tries to make up
_STEEPEST = 8  # the highest power of the scale that a KL is taken to follow


class Likelihood(NamedTuple):
    """Each given token's log-probability."""

    log_probs: list[float]

    @property
    def nll(self) -> float:
        return -float(np.mean(self.log_probs))


def likelihoods(*, precise: bool = False) -> Read[list[Likelihood]]:
    """`precise` is for differences between log-probabilities, as in `Batch.logits`."""
    return Read(partial(_likelihoods, precise), logits=True, last_token=False)


def costs() -> Read[list[Completion]]:
    """What `completions` would have reported, had it drawn each request's continuation."""
    return Read(_costs, logits=True, unsteered=True, last_token=False)


def mean_nll(adapter: Adapter, prompts: Sequence[Ids], continuations: Sequence[Ids]) -> list[float]:
    """Each continuation's mean negative log-likelihood per token, unsteered, in nats."""
    both = zip(prompts, continuations, strict=True)
    requests = [Request(prompt, continuation=ids) for prompt, ids in both]
    return [found.nll for found in in_order(run(adapter, requests, likelihoods()))]


def _likelihoods(precise: bool, batch: Batch) -> list[Likelihood]:
    return [Likelihood((-each[:, 0]).tolist()) for each in _measure(batch, precise)]


def _costs(batch: Batch) -> list[Completion]:
    both = zip(batch.requests, _measure(batch), strict=True)
    return [Completion(request.continuation, *each.mean(0).tolist()) for request, each in both]


def _measure(batch: Batch, precise: bool = False) -> list[Float[np.ndarray, "token 2"]]:
    """Each continuation's `surprise_and_kl`, as the unsteered model scores it if that is read."""
    device, d_vocab = batch.adapter.device, abilities(batch.adapter).d_vocab
    rows, positions = batch.spots(
        [range(len(r.prompt) - 1, len(r.ids) - 1) for r in batch.requests]
    )
    targets = np.concatenate([request.continuation for request in batch.requests])
    # Sorting brings together the conditions that share an unsteered text, and its logits with it.
    prompts = {prompt: n for n, prompt in enumerate({r.prompt: 0 for r in batch.requests})}
    order = np.lexsort((positions, np.array([prompts[r.prompt] for r in batch.requests])[rows]))
    parts = []
    for tile in tiles(len(order), d_vocab, device, HELD):
        chosen = order[tile]
        logits = batch.logits((rows[chosen], positions[chosen]), precise=precise)
        scorer, *other = reversed(logits)
        tokens = to_device(targets[chosen], device)
        parts.append(surprise_and_kl(tokens, scorer, other[0] if other else None))
    found = torch.cat(parts).cpu().numpy()[order.argsort()]
    if not np.isfinite(found).all():
        raise not_finite()
    return np.split(found, np.flatnonzero(np.diff(rows)) + 1)


def likelihood_slopes(
    places: Sequence[Place], workspace: Workspace | None = None
) -> Read[Features]:
    """d log p(continuation) / d vector, for a vector added at every position of each place.

    Where the workspace narrows the vocabulary, only the tokens in it count.
    """

    def take(batch: Batch) -> Features:
        spots, by_place = _gradients(batch)
        return _by_request(spots, torch.stack(by_place, 1))

    return Read(take, tuple(places), True, last_token=False, gradients=True, workspace=workspace)


def holding_slopes(places: Sequence[Place]) -> Read[list[dict[Place, Tensor]]]:
    """To first order, the log p(continuation) lost if a channel kept its unsteered value."""

    def take(batch: Batch) -> list[dict[Place, Tensor]]:
        (spots, by_place), sums = _gradients(batch), []
        for place, gradient in zip(places, by_place, strict=True):
            steered = batch.activations(Unedited(place), spots).values()
            moved = steered.float() - batch.activations(place, spots, unsteered=True).values()
            sums.append(_by_request(spots, moved.detach().to(gradient.device) * gradient))
        return [dict(zip(places, own, strict=True)) for own in zip(*sums, strict=True)]

    read = Read(take, tuple(places), True, unsteered=True, last_token=False, gradients=True)
    return replace(read, unedited=read.places)


def _gradients(batch: Batch) -> tuple[Spots, list[Float[Tensor, "token width"]]]:
    """Every token that runs, and the gradient of its continuation's log p at each place."""
    requests, workspace = batch.requests, batch.read.workspace
    # A text of one token predicts nothing, and its only position stands in with no target.
    targets = [token for request in requests for token in request.continuation or [_IGNORED]]
    if workspace is not None and workspace.vocabulary is not None:
        columns = {token: n for n, token in enumerate(workspace.vocabulary.tolist())}
        targets = [columns.get(token, _IGNORED) for token in targets]
    runs = [range(len(batch.read.given(request))) for request in requests]
    drawing = [run[len(r.prompt) - 1 :] for run, r in zip(runs, requests, strict=True)]
    ((logits, rows, _),) = batch.logits(batch.spots(drawing), unsteered=False)
    wanted = to_device(np.array(targets), logits.device)
    # With gradients no texts share a row, so the targets can go to the rows.
    by_row = wanted.new_full((len(logits),), _IGNORED).index_copy(0, rows, wanted)
    loss = F.cross_entropy(logits.float(), by_row, reduction="sum")
    return (spots := batch.spots(runs)), batch.gradients(-loss, spots)


def _by_request(spots: Spots, by_token: Tensor) -> Tensor:
    each = by_token.float().split(np.bincount(spots[0]).tolist())
    return torch.stack([tokens.sum(0) for tokens in each]).cpu()


def scale_for(kl: float, kl_at: Callable[[float], float]) -> float:
    """The scale at which something has this KL, by the secant method on logarithms."""
    log_scale, power, last = 0.0, 2.0, None  # At first, a KL grows as the scale's square.
    for _ in range(_RESCALINGS):
        # A KL that is NaN counts as far too large.
        excess = math.log(max(1 / _REACH, min(_REACH, kl_at(math.exp(log_scale)) / kl)))
        if last is not None and excess != last[1]:
            power = min(max((excess - last[1]) / (log_scale - last[0]), 1), _STEEPEST)
        last = log_scale, excess
        log_scale -= excess / power
        if abs(excess) < _TOLERANCE:  # That last step closes most of what is left.
            break
    return math.exp(log_scale)
