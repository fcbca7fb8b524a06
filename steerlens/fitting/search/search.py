"""The search that `compress` and `train` share: samples, scores, ascent, and a held-out choice."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import torch

from steerlens.data import Pairs
from steerlens.engine import Tick
from steerlens.errors import NoEffectError
from steerlens.fitting.search import token_scores
from steerlens.fitting.search.objective import Objective, Outcome, fisher_matrix, shares
from steerlens.fitting.search.optimiser import ascend, chooser
from steerlens.fitting.search.samples import Sample, examples, own_samples
from steerlens.fitting.search.signs import Vector
from steerlens.fitting.search.trials import Trials
from steerlens.models import Adapter
from steerlens.vectors import SteeringVector

PREPARATION = 6
"""The ticks that a search takes besides its steps. Each takes about as long as a step."""

_VOCABULARY = 6144
_HELD_OUT = 3 / 11  # of the samples
_BATCHES = 8  # in one step
_FINALISTS = 6
_TEACHER_COST = 0.15
_RESCALINGS = 5


class Search:
    """Looks for vectors at `start`'s place that do what it does, and what the pairs say.

    With `follow`, the pairs' two witnesses together count for no more than `start`'s one, and
    only as far as they agree with it.
    """

    def __init__(
        self,
        adapter: Adapter,
        pairs: Pairs,
        start: SteeringVector,
        seed: int,
        tick: Tick,
        *,
        follow: bool,
    ) -> None:
        self._start, self._tick = start, tick
        self.samples = own_samples(adapter, pairs, seed)
        count = math.ceil(_HELD_OUT * len(self.samples))
        self._held_out, self._searched = self.samples[:count], self.samples[count:]
        tick(1.5)
        self.examples = texts = examples(adapter, pairs, seed)
        trials = Trials.at(adapter, start.place)
        plus, minus = (shares(trials, self._searched, s * start.values).cpu() for s in (1, -1))
        contrast = token_scores.word_contrast(texts, len(plus))
        self.vocabulary = kept = (
            (plus + minus + contrast.abs()).topk(min(_VOCABULARY, len(plus))).indices
        )
        trials = trials.narrowed(kept)
        tick(1.5)
        self.fisher = fisher_matrix(trials, self._searched, seed)
        tick(1)

        self.slopes = trials.likelihood_slopes(texts.positive + texts.negative)
        positive, negative = self.slopes.split([len(texts.positive), len(texts.negative)])
        teacher = self._sized(positive.mean(0) - negative.mean(0), _TEACHER_COST)
        readers = adapter.model.W_U.detach()
        readers = readers.index_select(1, kept.to(readers.device)).T.cpu().float()
        of_vector = token_scores.promotion(plus[kept], minus[kept])
        of_pairs = token_scores.resemblance(readers, contrast[kept]) + token_scores.promotion(
            *(shares(trials, self._searched, sign * teacher) for sign in (1, -1))
        )
        weight = token_scores.relatedness(of_vector, of_pairs) / 2 if follow else 1
        self.scores = token_scores.centred(of_vector + weight * of_pairs, (plus + minus)[kept] / 2)
        self.objective = Objective(trials, self.scores.to(adapter.device))
        tick(1)

    def best(self, budget: float, k: int | None, one_bit: bool, steps: int) -> Vector:
        """The vector with the most held-out gain at this cost. The start's k largest compete."""
        finalists, start = self._finalists(budget, k, one_bit, steps), self._start
        if k is None or k <= start.values.count_nonzero():
            plain = start if k is None else start.one_bit(k) if one_bit else start.top_k(k)
            finalists.append(self._sized(plain.values, budget))
        merits = []
        for values in finalists:
            values, outcome = self.scaled(
                values, self._held_out, lambda found: found.worse_cost / budget, 0.1
            )
            merits.append(
                (outcome.gain * math.sqrt(budget / max(outcome.worse_cost, 1e-30)), values)
            )
        self._tick(1)
        gain, values = max(
            merits, key=lambda merit: merit[0] if math.isfinite(merit[0]) else -math.inf
        )
        if not gain > 0:
            raise NoEffectError(
                "No vector that was found steers on held-out text. Try another block, or more "
                "coordinates."
            )
        return values

    def scaled(
        self,
        values: Vector,
        samples: Sequence[Sample],
        excess: Callable[[Outcome], float],
        tolerance: float,
    ) -> tuple[Vector, Outcome]:
        """Rescale until `excess`, which is roughly quadratic in the scale, is near 1."""
        outcome = self.objective.outcome(samples, values)
        for _ in range(_RESCALINGS):
            if abs(excess(outcome) - 1) <= tolerance:
                break
            values = values / math.sqrt(max(excess(outcome), 0.01))
            outcome = self.objective.outcome(samples, values)
        return values, outcome

    def _finalists(self, budget: float, k: int | None, one_bit: bool, steps: int) -> list[Vector]:
        """The last few choices of coordinates, each with the mean of its last few values."""
        recent: dict[bytes, list[Vector]] = {}
        for values in self._ascent(budget, k, one_bit, steps):
            key = (values.sign() if one_bit else values != 0).numpy().tobytes()
            recent[key] = [*recent.pop(key, [])[1 - _BATCHES :], values]
        means = [last[-1] if one_bit else torch.stack(last).mean(0) for last in recent.values()]
        return means[-_FINALISTS:]

    def _ascent(self, budget: float, k: int | None, one_bit: bool, steps: int) -> Iterator[Vector]:
        count = min(_BATCHES, len(self._searched))
        batches = [self._searched[first::count] for first in range(count)]
        choose = chooser(self.fisher, k, one_bit)
        found = ascend(self.objective, batches, self.fisher, choose, budget)
        for number, values in enumerate(islice(found, steps * count + 1)):
            self._tick(bool(number) / count)
            yield values

    def _sized(self, values: Vector, cost: float) -> Vector:
        return values * (2 * cost / (values @ self.fisher @ values).clamp(min=1e-30)).sqrt()
