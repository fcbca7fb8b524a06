"""How well vectors make the model act as a teacher does: exact, differentiable, and unsampled."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from steerlens.data.tokenizing import Ids
from steerlens.engine import Batch, Request, Workspace
from steerlens.fitting.search.trials import (
    BOTH_SIGNS,
    PerToken,
    Trials,
    Values,
    difference,
    divergence,
)

Pole = Callable[[Request], Request]
"""From a sample to the same continuation under a prompt, or under a vector."""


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
        return [difference(more, less) / len(self.poles) for more, less in each]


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
                change, usual = difference(steered, plain), plain.exp()
                gain = ((target.exp() - usual) * change).sum()
                if pull is not None:
                    gradient -= torch.autograd.grad((usual * change).sum() + pull * gain, live)[0]
                steered = steered.detach()
                sums += [divergence(target, steered), gain.detach(), divergence(steered, plain)]
            return torch.cat([torch.stack(sums).cpu(), gradient.flatten() / len(self.signs)])

        means = self.trials.mean(samples, measure, gradients=pull is not None)
        figures, gradient = means.split([3 * len(self.signs), values.numel()])
        losses, gains, kls = figures.view(-1, 3).T
        loss, gain, kl = float(losses.mean()), float(gains.mean()), float(kls.max())
        return Outcome(loss, gain, kl, gradient.view_as(values))

    def losses(self, samples: Sequence[Request], values: Values | None) -> list[float]:
        """Each sample's loss, summed over its positions. With None, that of the unsteered model."""
        totals = [0.0] * len(samples)
        for sign in self.signs:
            found = [self._plain[sample] for sample in samples]
            if values is not None:
                steering = self.trials.steering(sign * values)
                found = self.trials.log_probs_of_each(
                    [replace(s, steering=steering) for s in samples]
                )
            for number, sample in enumerate(samples):
                loss = divergence(self._target([sample], sign), found[number])
                totals[number] += float(loss) / len(self.signs)
        return totals

    def slope(self, samples: Sequence[Request]) -> Values:
        """The gradient of the gain at zero."""

        def measure(batch: Batch) -> Values:
            zeros = self.trials.zeros().requires_grad_()
            steered = self.trials.log_probs(batch, zeros)
            # At zero both signs have the same pass, and the unsteered part has no gradient.
            wanted = sum(sign * self._target(batch.requests, sign).exp() for sign in self.signs)
            gain = (wanted * difference(steered, steered.detach())).sum() / len(self.signs)
            return torch.autograd.grad(gain, zeros)[0]

        return self.trials.mean(samples, measure, gradients=True)

    def _target(self, samples: Sequence[Request], sign: int) -> PerToken:
        tilted = [self._plain[sample].add(self._tilts[sample], alpha=sign) for sample in samples]
        return torch.cat(tilted).log_softmax(-1)
