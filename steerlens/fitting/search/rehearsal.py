"""Real generations under a vector, which cost more than fixed samples show: steering compounds."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from steerlens.data.tokenizing import Ids, decode
from steerlens.engine import Request, Sampling, Tick, completions, in_order, noise_key, run
from steerlens.errors import NoEffectError
from steerlens.evaluation.generating import repetition
from steerlens.evaluation.scoring import Scorer
from steerlens.fitting.search.samples import Settings
from steerlens.fitting.search.trials import BOTH_SIGNS, Trials, Values
from steerlens.steering import UNSTEERED, Intervention

_MOST_ROUNDS = 7
_NEAR = 1.2  # Rounds within this factor of a scale say what it costs.
_REACH = 1.3  # how far past a scale that has been tried the next may go
_REPETITION = 0.05  # the most that it may rise


@dataclass(frozen=True)
class Budget:
    """What each sign may cost. A limit that was not given is infinite."""

    nll_cost: float
    kl: float

    @property
    def likely_kl(self) -> float:
        """A first guess at the KL on fixed samples that will use it up."""
        return min(1.1 * self.kl, 0.5 * self.nll_cost)

    @property
    def rounds(self) -> int:
        """How many it takes to know what is spent. An NLL is far noisier than a KL."""
        return 1 if math.isinf(self.nll_cost) else 3


class Rehearsal(NamedTuple):
    effect: float
    """The score that +v adds and −v takes away, with each sign brought to a KL of 1."""
    spent: Sequence[float]
    """The share of the budget that +v takes, and that −v does."""
    loops: bool


class Stage:
    """Tries vectors in rounds. Each round has its own noise, which all the vectors in it share."""

    def __init__(
        self,
        trials: Trials,
        prompts: Sequence[Ids],
        judge: Scorer | None,
        budget: Budget,
        settings: Settings,
        tick: Tick,
    ) -> None:
        self._trials, self._prompts, self._judge = trials, prompts, judge
        self._budget, self._settings, self._tick = budget, settings, tick
        self._unsteered: dict[int, Float[np.ndarray, "1 measure"]] = {}

    def decide(self, finalists: Mapping[str, Values]) -> tuple[str, Values]:
        """The finalist that steers most at equal KL without looping, at the scale it can afford."""
        first = {name: self.rehearse(values, 0) for name, values in finalists.items()}
        winner = max(first, key=lambda name: (not first[name].loops, first[name].effect))

        def trial(scale: float, number: int) -> Rehearsal:
            return self.rehearse(scale * finalists[winner], number) if number else first[winner]

        return winner, affordable_scale(trial, self._budget.rounds) * finalists[winner]

    def rehearse(self, values: Values, number: int) -> Rehearsal:
        """Round `number` under both signs. Without a judge, the effect is NaN."""
        if number not in self._unsteered:
            self._unsteered[number] = self._means([UNSTEERED], number)
        signed = [self._trials.steering(sign * values) for sign in BOTH_SIGNS]
        self._tick(2 * (number < self._budget.rounds))
        scores, nll_costs, kls, repeats = (self._means(signed, number) - self._unsteered[number]).T
        plus, minus = scores / np.sqrt(kls.clip(1e-12))
        spent = np.maximum(nll_costs / self._budget.nll_cost, kls / self._budget.kl)
        return Rehearsal(float(plus - minus), spent.tolist(), bool(repeats.max() > _REPETITION))

    def _means(
        self, steerings: Sequence[Intervention], number: int
    ) -> Float[np.ndarray, "steering measure"]:
        adapter, count = self._trials.adapter, self._settings.rehearsals
        prompts = islice(enumerate(cycle(self._prompts)), number * count, (number + 1) * count)
        requests = [
            Request(ids, steering, noise_key(self._settings.seed, "rehearsal", place))
            for place, ids in prompts
            for steering in steerings
        ]
        found = in_order(run(adapter, requests, completions(Sampling(), costs=True)))
        scores = np.full(len(found), math.nan)
        if self._judge is not None:
            asked = [adapter.tokenizer.decode(r.prompt, skip_special_tokens=True) for r in requests]
            scores = self._judge([decode(adapter, each.tokens) for each in found], asked)
        measures = [
            (score, each.nll, each.kl, repetition(each.tokens))
            for score, each in zip(scores, found, strict=True)
        ]
        return np.array(measures).reshape(count, len(steerings), -1).mean(0)


def affordable_scale(trial: Callable[[float, int], Rehearsal], rounds: int) -> float:
    """The scale at which real generations cost the worse sign its budget, and do not loop.

    `trial(scale, number)` is a round, and it takes `rounds` of them near a scale to know its cost.
    """
    scale, ceiling, fluent = 1.0, math.inf, []
    for number in range(_MOST_ROUNDS):
        found = trial(scale, number)
        if found.loops:
            scale = ceiling = scale / _REACH
            continue
        fluent.append((scale, found))
        near = [(tried, each) for tried, each in fluent if 1 / _NEAR < tried / scale < _NEAR]
        wanted = min(_within(near), ceiling)
        if len(near) >= rounds and 1 / _NEAR < wanted / scale < _NEAR:
            scales = [tried for tried, _ in near]
            # Never go above what was tried, and below it count only on a linear fall in cost.
            scale = min(wanted, max(scales), wanted**2 / min(scales))
            break
        scale = min(wanted, scale * _REACH)
    else:  # The rounds did not settle, so take only what has been seen to be affordable.
        affordable = [tried for tried, each in fluent if max(each.spent) <= 1]
        scale = max(affordable, default=scale / _REACH)
    if sum(found.effect for _, found in fluent) <= 0:
        raise NoEffectError(
            "The best vector does not steer real generations without making them loop. Try "
            "other blocks, more coordinates, or another budget."
        )
    return scale


def _within(rounds: Sequence[tuple[float, Rehearsal]]) -> float:
    """Fit cost = a × scale² to each sign. Over a short range, the true power hardly matters."""
    squares = np.array([scale**2 for scale, _ in rounds])
    worse = (squares @ np.array([found.spent for _, found in rounds])).max() / (squares @ squares)
    return math.sqrt(1 / worse) if worse > 0 else math.inf
