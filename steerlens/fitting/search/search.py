"""The search that `distil`, `train` and `compress` share."""

import math
import random
from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from steerlens.engine import Request, Tick
from steerlens.errors import NoEffectError
from steerlens.fitting.search.fisher import Fisher
from steerlens.fitting.search.objective import Objective, Teacher
from steerlens.fitting.search.samples import Samples
from steerlens.fitting.search.settings import Settings
from steerlens.fitting.search.signs import fitted_values, greedy_signs, swap_signs
from steerlens.fitting.search.trials import Trials, Values

PREPARATION = 2
"""The ticks that a search takes besides its steps. Each takes about as long as a step."""

_MOMENTA = (0.8, 0.95)  # Adam's, short because a search has only some dozens of updates
_FIRST_TRY = 0.05  # a strength, shared out among the places


class Search:
    """Looks for vectors at the places of `trials` that act as `teacher` does on `samples`.

    With a `budget`, what it finds has that KL for its worse sign. Without, it has the size that
    matches the teacher best.
    """

    def __init__(
        self,
        trials: Trials,
        teacher: Teacher,
        samples: Samples,
        budget: float | None,
        settings: Settings,
        tick: Tick,
    ) -> None:
        self._trials, self._samples, self._budget = trials, samples, budget
        self._settings, self._tick = settings, tick
        self._per_step = math.ceil(len(samples.searched) / settings.batch)
        tokens = teacher.likeliest(samples.searched, settings.vocabulary)
        every = samples.searched + samples.held_out
        self.objective = Objective(trials.narrowed(tokens), teacher.narrowed(tokens), every)
        tick(PREPARATION)

    def find(self, norms: Float[Tensor, " place"], k: int | None) -> Values:
        """Dense vectors, or k signs in all."""
        return self.dense(norms) if k is None else self.sparse(k, True)

    def dense(self, norms: Float[Tensor, " place"]) -> Values:
        """Adam, in units of each place's norm, with a rate that falls to zero.

        The Fisher matrix is left out on purpose: the directions that it would favour agree with
        the teacher token by token, but do less to what a whole text says.
        """
        unit = norms[:, None] / math.sqrt(self._trials.zeros().shape[1])
        direction, length = self._first_step(unit)
        point = (length * direction).requires_grad_()
        adam = torch.optim.Adam([point], betas=_MOMENTA, eps=1e-20)
        updates = self._settings.steps * self._per_step
        for number, batch in enumerate(self._batches()):
            fading = min(1, 2 * (1 - number / updates))
            adam.param_groups[0]["lr"] = self._settings.learning_rate * length * fading
            point.grad = unit * self.objective.outcome(batch, unit * point.detach(), 1).gradient
            adam.step()
        return self._best([unit * point.detach()])

    def sparse(self, k: int, one_bit: bool, rivals: Sequence[Values] = ()) -> Values:
        """The last few choices of k coordinates compete with `rivals` on the held-out samples."""
        latest: dict[bytes, Values] = {}
        for values in self._choices(k, one_bit):
            choice = values.sign().numpy().tobytes()
            latest.pop(choice, None)
            latest[choice] = values
        return self._best([*list(latest.values())[-self._settings.finalists :], *rivals])

    def _first_step(self, unit: Float[Tensor, "place 1"]) -> tuple[Values, float]:
        """Adam's first direction, and the length along it at which the loss is least."""
        some = self._samples.few
        direction, length = self.objective.slope(some).sign(), _FIRST_TRY / len(unit)
        for _ in range(3):
            # The gain grows as the length, and the cost as its square.
            found = self.objective.outcome(some, length * unit * direction)
            length *= min(max(found.gain / max(2 * found.kl, 1e-30), 0.1), 10)
        return direction, length

    def _choices(self, k: int, one_bit: bool) -> Iterator[Values]:
        """Each is the best under the Fisher matrix and a gradient, which its own trial corrects."""
        budget, searched = self._budget, self._samples.searched
        fisher = Fisher.measured(self.objective.trials, searched, self._settings)
        slope = self.objective.slope(searched)
        gradient, batches = slope.flatten(), self._batches()
        signs = greedy_signs(gradient, fisher, k)
        optimism = 1.0  # how much more a vector costs than the Fisher matrix says
        while True:
            signs = swap_signs(signs, gradient, fisher)
            direction = signs if one_bit else fitted_values(signs, gradient, fisher)
            response = fisher @ direction
            curvature = max(float(direction @ response), 1e-30)
            best_fit = max(float(direction @ gradient), 1e-30) / curvature
            scale = best_fit if budget is None else math.sqrt(2 * budget / optimism / curvature)
            values = (scale * direction).view_as(slope)
            yield values
            if (batch := next(batches, None)) is None:
                return
            # At this pull, a vector of this size would be the best fit.
            found = self.objective.outcome(batch, values, pull := scale / best_fit)
            # The gradient under which the matrix would have foreseen this trial. Averaging these,
            # and not keeping the last, stops a choice of signs from swinging back and forth.
            implied = (scale * response - found.gradient.flatten()) / pull
            gradient = gradient.lerp(implied, 1 / max(self._per_step, 4))
            if budget is not None:
                optimism *= min(max(found.kl / budget, 0.5), 2) ** 0.25

    def _best(self, finalists: Sequence[Values]) -> Values:
        held_out = self._samples.held_out
        found = [self.objective.outcome(held_out, values) for values in finalists]
        merits = [
            -each.loss if self._budget is None else each.gain / math.sqrt(max(each.kl, 1e-30))
            for each in found
        ]
        best = int(torch.tensor(merits).nan_to_num(-math.inf).argmax())
        if not found[best].gain > 0:
            raise NoEffectError(
                "No vector that was found steers on held-out text. Try other blocks, or more "
                "coordinates."
            )
        if self._budget is None:
            return finalists[best]
        at_budget = finalists[best] * math.sqrt(self._budget / max(found[best].kl, 1e-30))
        return self._trials.scaled(held_out, at_budget, self._budget)

    def _batches(self) -> Iterator[Sequence[Request]]:
        rng, searched = random.Random(self._settings.seed), self._samples.searched
        for _ in range(self._settings.steps):
            shuffled = rng.sample(searched, len(searched))
            for first in range(self._per_step):
                yield shuffled[first :: self._per_step]
                self._tick(1 / self._per_step)
