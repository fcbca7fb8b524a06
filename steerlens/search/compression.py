"""`compress`: the k signs that do most of what a vector does, for the same disturbance."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from steerlens.errors import InputError, check_count
from steerlens.hooks import set_aside
from steerlens.hooks.edits import block_of
from steerlens.models import Model, adapt
from steerlens.pairs import Pairs
from steerlens.progress import progress
from steerlens.search.bench import Bench, Outcome
from steerlens.search.lexicon import lexicon, word_contrast
from steerlens.search.signs import (
    Matrix,
    Vector,
    greedy_signs,
    newton_on_support,
    secant_update,
    swap_signs,
)
from steerlens.vectors import SteeringVector

Move = Callable[[Vector, Vector, Matrix], Vector]


@torch.inference_mode(False)
def compress(
    model: Model,
    vec: SteeringVector,
    pairs: Pairs,
    k: int,
    *,
    one_bit: bool = True,
    steps: int = 16,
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
    layer, k = block_of(adapter, vec), check_count("k", k, 1, adapter.d_model)
    moves = [swap_signs] * check_count("steps", steps, 0)
    moves += [] if one_bit else [newton_on_support] * max(steps // 2, 1)
    words = word_contrast(adapter, pairs)
    if vec.concept and pairs.concept and vec.concept != pairs.concept:
        raise InputError(
            f"The vector is for {vec.concept}, not {pairs.concept}. Give its own pairs."
        )
    dense = vec.values.to(adapter.device)
    with set_aside(adapter), progress(len(moves) + 6, "Compressing") as bar:
        bench = Bench(adapter, layer, pairs, check_count("seed", seed, 0))
        bench.score_by(lexicon(adapter, bench.mean_shift(dense), words), dense)
        search = _Search(bench, dense, k, bar.update)
        for move in moves:
            search.revise(move)
        values = search.finish()
    return vec.replace(values=values.cpu(), layer=layer, kind="compressed", split_half=None)


@dataclass(frozen=True)
class _Point:
    values: Vector
    outcome: Outcome

    @property
    def power(self) -> float:
        """The exponent with which the cost grows with the vector's size here."""
        growth = float(self.outcome.cost_gradient @ self.values) / self.outcome.cost
        return min(max(growth, 1.0), 4.0)


class _Search:
    """A trust-region search for the most gain at the dense vector's cost."""

    def __init__(self, bench: Bench, dense: Vector, k: int, tick: Callable[[], object]) -> None:
        self._bench, self._tick = bench, tick
        self._target = self._try(dense).outcome
        if not (self._target.gain > 0 and 1e-5 < self._target.cost < math.inf):
            raise InputError(
                "This vector has no measurable effect to keep. Give it at a strength that steers, "
                "as in vec.with_strength(0.25)."
            )
        fisher = bench.fisher(dense)
        fisher.diagonal().add_(0.05 * fisher.diagonal().mean())  # It rests on few samples.
        self._fisher, self._damping = fisher, 1.0
        signs = greedy_signs(self._target.gain_gradient, fisher, k)
        first = self._try(signs * (self._size(dense) / self._size(signs)))
        self._best = self._try(self._on_budget(first))
        self._curvature = fisher / self._size(self._best.values) ** 2

    def revise(self, move: Move) -> None:
        """Try the quadratic model's move, keep it if it is better, and learn from it either way."""
        best, slope = self._best, self._slope(self._best)
        values = move(best.values, slope, self._damping * self._curvature)
        while torch.equal(values, best.values) and self._damping > 1e-3:
            self._damping /= 1.5
            values = move(best.values, slope, self._damping * self._curvature)
        if torch.equal(values, best.values):
            return
        tried = self._try(values * (self._size(self._on_budget(best)) / self._size(values)))
        self._curvature = secant_update(
            self._curvature, tried.values - best.values, slope - self._slope(tried)
        )
        better = self._merit(tried) > self._merit(best)
        if better:
            self._best = tried
        else:  # Take smaller steps, and trust the coordinates that came in less.
            self._damping *= 1.5
            self._curvature.diagonal()[(values != 0) & (best.values == 0)] *= 1.5

    def finish(self) -> Vector:
        """Return the best choice, rescaled a little so that its rise in NLL is the dense one's."""
        point = self._try(self._on_budget(self._best))
        wanted, rise = self._target.nll_rise, point.outcome.nll_rise
        if min(wanted, rise) <= 0:
            return self._on_budget(point)
        return point.values * min(max(math.sqrt(wanted / rise), 0.85), 1.15)

    def _try(self, values: Vector) -> _Point:
        self._tick()
        return _Point(values, self._bench.outcome(values))

    def _size(self, values: Vector) -> Vector:
        return (values @ self._fisher @ values).sqrt()

    def _on_budget(self, point: _Point) -> Vector:
        return point.values * (self._target.cost / point.outcome.cost) ** (1 / point.power)

    def _price(self, point: _Point) -> float:
        """The gain that a unit of cost buys by plain rescaling."""
        return max(float(point.outcome.gain_gradient @ point.values), 0) / (
            point.power * point.outcome.cost
        )

    def _merit(self, point: _Point) -> float:
        """The share of the dense vector's gain that this one would have at the same cost."""
        excess = point.outcome.cost * math.log(point.outcome.cost / self._target.cost)
        return (point.outcome.gain - self._price(point) * excess) / self._target.gain

    def _slope(self, point: _Point) -> Vector:
        outcome = point.outcome
        return (
            outcome.gain_gradient - self._price(point) * outcome.cost_gradient
        ) / self._target.gain
