"""`train`: the vector with the most effect within a fluency budget, dense or as k signs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from steerlens.data import Pairs, check_pairs
from steerlens.errors import InputError, NoEffectError, check_count, check_nats
from steerlens.fitting.extraction import extract
from steerlens.fitting.search.rehearsal import Rehearsal, rehearse
from steerlens.fitting.search.search import PREPARATION, Search
from steerlens.fitting.search.token_scores import chance_of_difference
from steerlens.models import Model, adapt
from steerlens.progress import progress
from steerlens.sites import DEFAULT_SITE, Site
from steerlens.vectors import SteeringVector

_STRENGTH = 0.25  # at which the mean difference shows what it promotes
_SEEN = 0.8  # About this much of a real NLL cost shows on fixed samples.
_ROUNDS, _MOST_ROUNDS = 2, 6
_NEAR = 1.2  # Rounds within this factor of a scale say what it costs.
_REACH = 1.3  # how far past a scale that has been tried the next may go
_REPETITION = 0.05  # the most that it may rise
_MOST_LUCK = 0.02  # the chance that pairs of noise may have of passing for a concept
_FEWEST = 7  # Fewer pairs cannot agree better than that by any test.


@torch.inference_mode(False)
def train(
    model: Model,
    pairs: Pairs,
    layer: int,
    *,
    max_nll_cost: float,
    k: int | None = None,
    site: Site = DEFAULT_SITE,
    steps: int = 4,
    seed: int = 0,
) -> SteeringVector:
    """Return the vector for `layer` that steers most for an NLL cost of `max_nll_cost` nats.

    That budget holds for each of its two signs.

    It is dense, or has `k` signs of equal magnitude, and comes at its own scale. Only `pairs` and
    the model's own samples are used: no scorer, and no prompts of yours. `steps` is how many times
    the search goes over its samples. Raises `NoEffectError` if nothing steers.
    """
    adapter = adapt(model)
    check_pairs(pairs)
    if len(pairs) < _FEWEST:
        raise InputError(
            f"train needs at least {_FEWEST} pairs to tell a concept from noise, not {len(pairs)}. "
            "Give a dozen or more, or use extract."
        )
    check_nats("max_nll_cost", max_nll_cost)
    k = None if k is None else check_count("k", k, 1, adapter.width(site))
    steps, seed = check_count("steps", steps, 0), check_count("seed", seed, 0)
    layer = adapter.resolve_layer(layer)
    answered = all(text.prompt and text.response for text in pairs.texts)
    start = extract(model, pairs, layers=layer, site=site, pool="response" if answered else "last")
    if start[layer].norm == 0:
        raise NoEffectError(f"The two sides do not differ at block {layer}. Check the pairs.")
    mean = start[layer].with_strength(_STRENGTH)
    with progress(PREPARATION + steps + 2 * _ROUNDS, "Training") as bar:
        search = Search(adapter, pairs, mean, seed, bar.update, follow=False)
        _check_agreement(search, seed)
        values = search.best(_SEEN * max_nll_cost, k, k is not None, steps)
        kind = "dense" if k is None else "trained"
        vec = mean.replace(values=values, kind=kind, method="trained", split_half=None)
        prompts = [sample.ids[: sample.start] for sample in search.samples]
        scores = dict(zip(search.vocabulary.tolist(), search.scores.tolist(), strict=True))

        def trial(scale: float, number: int) -> Rehearsal:
            order = prompts[:: (-1) ** number]
            found = rehearse(adapter, scale * vec, order, scores, seed * _MOST_ROUNDS + number)
            bar.update(2 * (number < _ROUNDS))
            return found

        return _scale(trial, max_nll_cost) * vec


def _check_agreement(search: Search, seed: int) -> None:
    # Whitened by the Fisher matrix, a few loud channels cannot drown the others.
    root = torch.linalg.cholesky(search.fisher)
    whitened = torch.linalg.solve_triangular(root, search.slopes.T, upper=False).T
    if chance_of_difference(whitened, search.examples, seed) > _MOST_LUCK:
        raise NoEffectError(
            "These pairs differ no more than they do with their labels shuffled, so there is "
            "nothing to steer toward. Check the labels, or give pairs that differ in one way."
        )


def _scale(trial: Callable[[float, int], Rehearsal], budget: float) -> float:
    """The scale at which real generations cost the worse sign its budget, and do not loop."""
    scale, ceiling, fluent = 1.0, math.inf, []
    for number in range(_MOST_ROUNDS):
        found = trial(scale, number)
        if found.repetition > _REPETITION:
            scale = ceiling = scale / _REACH
            continue
        fluent.append((scale, found))
        near = [(tried, each) for tried, each in fluent if 1 / _NEAR < tried / scale < _NEAR]
        wanted = min(_within(near, budget), ceiling)
        if len(near) >= _ROUNDS and 1 / _NEAR < wanted / scale < _NEAR:
            scales = [tried for tried, _ in near]
            # Never go above what was tried, and below it count only on a linear fall in cost.
            scale = min(wanted, max(scales), wanted**2 / min(scales))
            break
        scale = min(wanted, scale * _REACH)
    else:  # The rounds did not settle, so take only what has been seen to be affordable.
        affordable = [tried for tried, each in fluent if max(each.costs) <= budget]
        scale = max(affordable, default=scale / _REACH)
    if not sum(found.effect for _, found in fluent) > 0:
        raise NoEffectError(
            "The best vector does not steer real generations without making them loop. Try "
            "another block, more coordinates, or another budget."
        )
    return scale


def _within(rounds: Sequence[tuple[float, Rehearsal]], budget: float) -> float:
    """Fit cost = a × scale² to each sign. Over a short range, the true power hardly matters."""
    squares = np.array([scale**2 for scale, _ in rounds])
    worse = (squares @ np.array([found.costs for _, found in rounds])).max() / (squares @ squares)
    return math.sqrt(budget / worse) if worse > 0 else math.inf
