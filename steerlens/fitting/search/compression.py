"""`compress`: the k signs that do most of what a vector does, for the same disturbance."""

from __future__ import annotations

import math

import torch

from steerlens.data import Pairs, check_pairs
from steerlens.errors import InputError, check_count
from steerlens.fitting.search.objective import Outcome
from steerlens.fitting.search.search import PREPARATION, Search
from steerlens.models import Model, adapt
from steerlens.progress import progress
from steerlens.vectors import SteeringVector
from steerlens.vectors.fitting import fitted

_LEEWAY = 1.3  # the factor by which the result's cost may differ from the dense vector's


@torch.inference_mode(False)
def compress(
    model: Model,
    vec: SteeringVector,
    pairs: Pairs,
    k: int,
    *,
    one_bit: bool = True,
    steps: int = 6,
    seed: int = 0,
) -> SteeringVector:
    """Return a vector with exactly `k` non-zero coordinates that steers as `vec` does.

    It is scaled so that its worse sign disturbs the model as much as `vec`'s, so give `vec` at
    the strength you mean to use.
    Only `pairs` and the model's own samples are used: no scorer, and no prompts of yours.

    Args:
        one_bit: Give the coordinates equal magnitudes. If False, their values are fitted too.
        steps: How many times the search goes over its samples.
    """
    adapter = adapt(model)
    if not isinstance(vec, SteeringVector) or vec.norm == 0:
        raise InputError("compress takes one non-zero SteeringVector, such as vectors[9].")
    check_pairs(pairs)
    if vec.concept and pairs.concept and vec.concept != pairs.concept:
        raise InputError(
            f"The vector is for {vec.concept}, not {pairs.concept}. Give its own pairs."
        )
    vec, k = fitted(adapter, vec), check_count("k", k, 1, vec.d_model)
    steps, seed = check_count("steps", steps, 0), check_count("seed", seed, 0)
    with progress(PREPARATION + steps + 1, "Compressing") as bar:
        search = Search(adapter, pairs, vec, seed, bar.update, follow=True)
        target = search.objective.outcome(search.samples, vec.values)
        if not (target.gain > 0 and 1e-5 < target.cost < math.inf):
            raise InputError(
                "This vector has no measurable effect to keep. Give it at a strength that steers, "
                "as in vec.with_strength(0.25)."
            )
        values = search.best(target.worse_cost, k, one_bit, steps)
        values, _ = search.scaled(
            values, search.samples, lambda found: _excess(found, target), 0.03
        )
        bar.update()
    return vec.replace(values=values, kind="compressed", split_half=None).having_seen(pairs)


def _excess(outcome: Outcome, target: Outcome) -> float:
    """Aim at the worse sign's rise in NLL, which a sweep reports, but stay near its cost."""
    excess = outcome.worse_cost / target.worse_cost
    if target.worse_rise <= 0:
        return excess
    return min(max(outcome.worse_rise / target.worse_rise, excess / _LEEWAY), excess * _LEEWAY)
