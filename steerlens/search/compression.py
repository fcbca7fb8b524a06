"""`compress`: the k signs that do most of what a vector does, for the same disturbance."""

import math
from collections.abc import Iterator
from itertools import islice

import torch

from steerlens.errors import InputError, check_count
from steerlens.models import Model, adapt
from steerlens.pairs import Pairs, check_pairs
from steerlens.progress import progress
from steerlens.search.objective import Objective, Outcome
from steerlens.search.samples import own_samples
from steerlens.search.signs import Vector, fitted_values, greedy_signs, swap_signs
from steerlens.vectors import SteeringVector
from steerlens.vectors.fitting import fitted

_SHRINK = 0.2  # F rests on few samples, so its off-diagonal entries are trusted this much less.
_RESCALINGS = 4
_LEEWAY = 1.3  # the factor by which the result's cost may differ from the dense vector's


@torch.inference_mode(False)
def compress(
    model: Model,
    vec: SteeringVector,
    pairs: Pairs,
    k: int,
    *,
    one_bit: bool = True,
    steps: int = 8,
    seed: int = 0,
) -> SteeringVector:
    """Return a vector with exactly `k` non-zero coordinates that steers as `vec` does.

    It is scaled to disturb the model as much as `vec`, so give `vec` at the strength you mean to
    use. Only `pairs` and the model's own samples are used: no scorer, and no prompts of yours.

    Args:
        one_bit: Give the coordinates equal magnitudes. If False, their values are fitted too.
        steps: How many times the choice is tried at its real strength, and revised.
    """
    adapter = adapt(model)
    if not isinstance(vec, SteeringVector) or vec.norm == 0:
        raise InputError("compress takes one non-zero SteeringVector, such as vectors[9].")
    check_pairs(pairs)
    if vec.concept and pairs.concept and vec.concept != pairs.concept:
        raise InputError(
            f"The vector is for {vec.concept}, not {pairs.concept}. Give its own pairs."
        )
    vec, k = fitted(adapter, vec), check_count("k", k, 1, adapter.d_model)
    tries, seed = check_count("steps", steps, 0) + 1, check_count("seed", seed, 0)
    dense = vec.values.to(adapter.device)
    with progress(tries + 2, "Compressing") as bar:
        bench = Objective(adapter, vec.place, own_samples(adapter, pairs, seed), dense)
        target = bench.outcome(dense)
        if not (target.gain > 0 and 1e-5 < target.cost < math.inf):
            raise InputError(
                "This vector has no measurable effect to keep. Give it at a strength that steers, "
                "as in vec.with_strength(0.25)."
            )
        bar.update()
        tried = []
        for candidate in islice(_candidates(bench, dense, target.cost, k, one_bit, seed), tries):
            tried.append(candidate)
            bar.update()
        values = _scaled_like(bench, max(tried, key=lambda found: found[0])[1], target)
        bar.update()
    return vec.replace(values=values.cpu(), kind="compressed", split_half=None)


def _candidates(
    bench: Objective, dense: Vector, budget: float, k: int, one_bit: bool, seed: int
) -> Iterator[tuple[float, Vector]]:
    """Yield vectors that cost about `budget`, each with its gain at that cost.

    Each is the best by g·s / √(sᵀFs), and its trial at full size corrects g for the next.
    """
    gradient, fisher = bench.linearise(seed)
    diagonal = fisher.diagonal()
    fisher = (1 - _SHRINK) * fisher + (_SHRINK * diagonal + 1e-4 * diagonal.mean()).diag()
    signs, size, total = greedy_signs(gradient, fisher, k), dense @ fisher @ dense, gradient
    price = None
    while True:
        signs = swap_signs(signs, total, fisher)
        values = signs if one_bit else fitted_values(signs, total, fisher)
        values = values * (size / (values @ fisher @ values)).sqrt()
        # Gain grows as the scale and cost as its square, which sets what a unit of cost is worth.
        price = float(gradient @ values) / (2 * budget) if price is None else price
        outcome = bench.outcome(values, price)
        rescale = math.sqrt(budget / max(outcome.cost, budget / 100))
        yield rescale * outcome.gain, rescale * values
        # The g under which the model has this trial's gain and, across `values`, its gradient.
        # Summing them, and not keeping the last, stops the choice from swinging back and forth.
        unexplained = outcome.gain - outcome.gradient @ values
        total = total + outcome.gradient + unexplained * (fisher @ values) / size
        size, price = size * rescale**2, max(rescale * outcome.gain, 0) / (2 * budget)


def _scaled_like(bench: Objective, values: Vector, target: Outcome) -> Vector:
    """Rescale to the target's rise in NLL, which is what a sweep reports, but stay near its cost.

    Both are only roughly quadratic in the scale, so this repeats until it is within 2 %.
    """
    for _ in range(_RESCALINGS):
        outcome = bench.outcome(values)
        excess = max(outcome.cost / target.cost, 0.01)
        if target.rise > 0:
            excess = min(max(outcome.rise / target.rise, excess / _LEEWAY), excess * _LEEWAY)
        values = values / math.sqrt(excess)
        if abs(excess - 1) < 0.02:
            break
    return values
