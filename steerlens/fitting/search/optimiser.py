"""Natural-gradient ascent at a fixed cost, over dense vectors or over k coordinates."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle

import torch

from steerlens.fitting.search.objective import Objective
from steerlens.fitting.search.samples import Sample
from steerlens.fitting.search.signs import Matrix, Vector, fitted_values, greedy_signs, swap_signs

Choose = Callable[[Vector], Vector]
"""From a gradient g to the allowed vector v with the highest g·v / √(vᵀFv), at any scale."""

_RATE = 0.1  # how much of the running gradient one step replaces, after the first few


def chooser(fisher: Matrix, k: int | None, one_bit: bool) -> Choose:
    if k is None or (k == len(fisher) and not one_bit):
        root = torch.linalg.cholesky(fisher)
        return lambda gradient: torch.cholesky_solve(gradient[:, None], root)[:, 0]
    signs = None

    def choose(gradient: Vector) -> Vector:
        nonlocal signs
        signs = greedy_signs(gradient, fisher, k) if signs is None else signs
        signs = swap_signs(signs, gradient, fisher)
        return signs if one_bit else fitted_values(signs, gradient, fisher)

    return choose


def ascend(
    objective: Objective,
    batches: Sequence[Sequence[Sample]],
    fisher: Matrix,
    choose: Choose,
    budget: float,
) -> Iterator[Vector]:
    """Yield ever better vectors that cost about `budget`.

    Each is the best in a quadratic model, and its trial at full size on one batch corrects that
    model's gradient. Gain grows as the scale and cost as its square, which sets the first price.
    """
    gradient = objective.slope([sample for batch in batches for sample in batch])
    size, price = 2 * budget, None
    for step, batch in enumerate(cycle(batches)):
        values = choose(gradient)
        values = values * (size / (values @ fisher @ values)).sqrt()
        yield values
        price = float(gradient @ values) / (2 * budget) if price is None else price
        outcome = objective.outcome(batch, values, price)
        # The gradient under which the model has this trial's slope across `values`. Averaging
        # these, and not keeping the last, stops a choice of signs from swinging back and forth.
        along, worth = float(outcome.gradient @ values), 2 * price * budget
        implied = outcome.gradient + (worth - along) * (fisher @ values) / size
        gradient = gradient.lerp(implied, max(1 / (step + 4), _RATE))
        size *= min(max(budget / max(outcome.cost, 1e-30), 0.5), 2) ** 0.3
        price *= math.exp(0.2 * min(max(along / worth, -1), 1))
