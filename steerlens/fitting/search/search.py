"""The search that `distil`, `train` and `compress` share, and the objective that it follows."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from steerlens.data.tokenizing import Ids
from steerlens.engine import Batch, Request, Tick, Workspace
from steerlens.errors import NoEffectError, warn
from steerlens.fitting.search import trials as tried
from steerlens.fitting.search.samples import Pole, Samples, Settings
from steerlens.fitting.search.signs import Fisher, fitted_values, greedy_signs, swap_signs
from steerlens.fitting.search.trials import BOTH_SIGNS, PerToken, Trials, Values
from steerlens.stats.intervals import Interval, Resampler

PREPARATION = 2
"""The ticks that a search takes besides its steps. Each takes about as long as a step."""

_MOMENTA = (0.8, 0.95)  # Adam's, short because a search has only some dozens of updates
_FIRST_TRY = 0.05  # a strength, shared out among the places
_AT_ONCE = 8  # samples whose tables over the whole vocabulary are held


@dataclass(frozen=True)
class Teacher:
    """One pole, which +v should match, or two opposite ones, for +v and −v.

    Of two poles only the difference counts, because no vector and its negative can do what both
    have in common. Half of it goes to each sign, on top of the unsteered log-probabilities.
    """

    poles: Sequence[Pole]
    trials: Trials
    """In which the poles run."""

    @classmethod
    def steered(cls, trials: Trials, values: Values) -> Self:
        def pole(sign: int) -> Pole:
            steering = trials.steering(sign * values)
            return lambda sample: replace(sample, steering=steering)

        return cls([pole(sign) for sign in BOTH_SIGNS], trials)

    @classmethod
    def prompted(cls, trials: Trials, prompts: Sequence[Mapping[Ids, Ids]]) -> Self:
        """For each pole, what it reads in the place of each sample's prompt."""

        def pole(instead: Mapping[Ids, Ids]) -> Pole:
            return lambda sample: replace(sample, prompt=instead[sample.prompt])

        return cls([pole(instead) for instead in prompts], replace(trials, workspace=Workspace(0)))

    @property
    def signs(self) -> Sequence[int]:
        return BOTH_SIGNS[: len(self.poles)]

    def likeliest(self, samples: Sequence[Request], count: int) -> Int[Tensor, " token"]:
        """The samples' own tokens, and those to which the poles give most on a third of them."""

        def mass(batch: Batch) -> Float[Tensor, " token"]:
            return self.trials.log_probs(batch).exp_().sum(0)

        shares = self.trials.mean(
            [pole(s) for pole in self.poles for s in samples[::3]], mass
        ).cpu()
        shares[[token for sample in samples for token in sample.continuation]] += 1
        return shares.topk(min(count, len(shares))).indices

    def narrowed(self, vocabulary: Int[Tensor, " token"]) -> Self:
        return replace(self, trials=self.trials.narrowed(vocabulary))

    def tilts(self, samples: Sequence[Request], plain: Sequence[PerToken]) -> list[PerToken]:
        """What +v should add to each sample's log-probabilities."""
        first, *other = (self.trials.log_probs_of_each(list(map(p, samples))) for p in self.poles)
        each = zip(first, other[0] if other else plain, strict=True)
        return [tried.difference(more, less) / len(self.poles) for more, less in each]


class Outcome(NamedTuple):
    """What some vectors do at one position, as a mean over the teacher's signs."""

    loss: float
    """KL(teacher ‖ steered)."""
    gain: float
    """The part of its fall that comes from agreeing with the teacher, before any cost."""
    kl: float
    """KL(steered ‖ unsteered), of the worse sign."""
    gradient: Values


class Objective:
    """A teacher's log-probabilities on some samples, against which vectors are measured."""

    def __init__(self, trials: Trials, teacher: Teacher, samples: Sequence[Request]) -> None:
        self.trials, self.signs = trials, teacher.signs
        plain = trials.log_probs_of_each(samples)
        self._plain = dict(zip(samples, plain, strict=True))
        self._tilts = dict(zip(samples, teacher.tilts(samples, plain), strict=True))

    def outcome(
        self, samples: Sequence[Request], values: Values, pull: float | None = None
    ) -> Outcome:
        """With a `pull`, the gradient is that of KL(unsteered ‖ steered) − pull × gain.

        At a pull of 1, that is the loss's own gradient.
        """

        def measure(batch: Batch) -> Tensor:
            plain = torch.cat([self._plain[sample] for sample in batch.requests])
            live, sums = values.clone().requires_grad_(), []
            gradient = torch.zeros_like(values)
            for sign in self.signs:
                target = self._target(batch.requests, sign)
                steered = self.trials.log_probs(batch, sign * live)
                change, usual = tried.difference(steered, plain), plain.exp()
                gain = ((target.exp() - usual) * change).sum()
                if pull is not None:
                    gradient -= torch.autograd.grad((usual * change).sum() + pull * gain, live)[0]
                steered = steered.detach()
                sums += [
                    tried.divergence(target, steered),
                    gain.detach(),
                    tried.divergence(steered, plain),
                ]
            return torch.cat([torch.stack(sums).cpu(), gradient.flatten() / len(self.signs)])

        means = self.trials.mean(samples, measure, gradients=pull is not None)
        figures, gradient = means.split([3 * len(self.signs), values.numel()])
        losses, gains, kls = figures.view(-1, 3).T
        loss, gain, kl = float(losses.mean()), float(gains.mean()), float(kls.max())
        return Outcome(loss, gain, kl, gradient.view_as(values))

    def losses(
        self, samples: Sequence[Request], values: Values | None, other: Trials | None = None
    ) -> list[float]:
        """Each sample's loss, summed over its positions. With None, that of the unsteered model.

        With `other`, the values are tried on that model instead.
        """
        totals = [0.0] * len(samples)
        for sign in self.signs:
            found = [self._plain[sample] for sample in samples]
            if values is not None:
                found = (other or self.trials).log_probs_of_each(samples, sign * values)
            for number, sample in enumerate(samples):
                loss = tried.divergence(self._target([sample], sign), found[number])
                totals[number] += float(loss) / len(self.signs)
        return totals

    def slope(self, samples: Sequence[Request]) -> Values:
        """The gradient of the gain at zero."""

        def measure(batch: Batch) -> Values:
            zeros = self.trials.zeros().requires_grad_()
            steered = self.trials.log_probs(batch, zeros)
            # At zero both signs have the same pass, and the unsteered part has no gradient.
            wanted = sum(sign * self._target(batch.requests, sign).exp() for sign in self.signs)
            gain = (wanted * tried.difference(steered, steered.detach())).sum() / len(self.signs)
            return torch.autograd.grad(gain, zeros)[0]

        return self.trials.mean(samples, measure, gradients=True)

    def _target(self, samples: Sequence[Request], sign: int) -> PerToken:
        tilted = [self._plain[sample].add(self._tilts[sample], alpha=sign) for sample in samples]
        return torch.cat(tilted).log_softmax(-1)


def share_matched(
    trials: Trials,
    teacher: Teacher,
    held_out: Sequence[Request],
    values: Values,
    other: Trials | None = None,
) -> tuple[Interval, Interval]:
    """The share of the teacher's KL that is removed, and that KL, over the whole vocabulary."""
    rows: list[tuple[float, float, int]] = []
    for first in range(0, len(held_out), _AT_ONCE):
        some = held_out[first : first + _AT_ONCE]
        objective = Objective(trials, teacher, some)
        before, after = objective.losses(some, None), objective.losses(some, values, other)
        rows += zip(before, after, [len(s.continuation) for s in some], strict=True)
    questions = {sample.prompt: number for number, sample in enumerate(held_out)}
    resampler = Resampler([questions[sample.prompt] for sample in held_out])
    before, after, lengths = resampler.means(np.array(rows)).T
    return resampler.interval(1 - after / before, high=1), resampler.interval(before / lengths, 0)


class Search:
    """Looks for vectors at the places of `trials` that act as `teacher` does on `samples`.

    With a `budget`, what it finds has that KL for its worse sign. Without, it has the size that
    matches the teacher best. Ctrl-C ends it early, with a warning.
    """

    cut_short = False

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
        self._settings, self._tick, self._done = settings, tick, 0
        self._per_step = math.ceil(len(samples.searched) / settings.batch)
        tokens = teacher.likeliest(samples.searched, settings.vocabulary)
        every = samples.searched + samples.held_out
        self.objective = Objective(trials.narrowed(tokens), teacher.narrowed(tokens), every)
        tick(PREPARATION)

    def find(self, norms: Float[Tensor, " place"], k: int | None) -> Values:
        """Dense vectors, or k signs in all."""
        return self.dense(norms) if k is None else self.sparse(k, True)

    def dense(self, norms: Float[Tensor, " place"], rivals: Sequence[Values] = ()) -> Values:
        """Adam, in units of each place's norm, with a rate that falls to zero.

        It starts from the first of any `rivals`, which all compete with what it finds.

        The Fisher matrix is left out on purpose: the directions that it would favour agree with
        the teacher token by token, but do less to what a whole text says.
        """
        unit = norms[:, None] / math.sqrt(self._trials.zeros().shape[1])
        start = rivals[0] / unit if rivals else self._first_step(unit)
        point, length = start.clone().requires_grad_(), float(start.abs().mean())
        adam = torch.optim.Adam([point], betas=_MOMENTA, eps=1e-20)
        updates = self._settings.steps * self._per_step
        with self._until_ctrl_c():
            for batch in self._batches():
                fading = min(1, 2 * (1 - self._done / updates))
                adam.param_groups[0]["lr"] = self._settings.learning_rate * length * fading
                point.grad = unit * self.objective.outcome(batch, unit * point.detach(), 1).gradient
                adam.step()
        # Before the rate has fallen, the last point may be worse than the first.
        return self._best([unit * point.detach(), *rivals, *[unit * start] * self.cut_short])

    def sparse(self, k: int, one_bit: bool, rivals: Sequence[Values] = ()) -> Values:
        """The last few choices of k coordinates compete with `rivals` on the held-out samples."""
        latest: dict[bytes, Values] = {}
        with self._until_ctrl_c():
            for values in self._choices(k, one_bit):
                choice = values.sign().numpy().tobytes()
                latest.pop(choice, None)
                latest[choice] = values
        return self._best([*list(latest.values())[-self._settings.finalists :], *rivals])

    @contextmanager
    def _until_ctrl_c(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            if not self._done:  # There is nothing to keep yet.
                raise
            self.cut_short = True
            message = (
                f"Ctrl-C cut the search short, after {self._done} of "
                f"{self._settings.steps * self._per_step} updates. The best so far is being "
                "measured, and will be returned. Press Ctrl-C again to drop it."
            )
            warn(message)

    def _first_step(self, unit: Float[Tensor, "place 1"]) -> Values:
        """Adam's first direction, at the length at which the loss is least."""
        some = self._samples.few
        direction, length = self.objective.slope(some).sign(), _FIRST_TRY / len(unit)
        for _ in range(3):
            # The gain grows as the length, and the cost as its square.
            found = self.objective.outcome(some, length * unit * direction)
            length *= min(max(found.gain / max(2 * found.kl, 1e-30), 0.1), 10)
        return length * direction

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
        best = int(torch.tensor(merits, device="cpu").nan_to_num(-math.inf).argmax())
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
        self._done = 0
        for _ in range(self._settings.steps):
            shuffled = rng.sample(searched, len(searched))
            for first in range(self._per_step):
                yield shuffled[first :: self._per_step]
                self._done += 1
                self._tick(1 / self._per_step)
