"""What a vector gains and costs on fixed samples: exact, differentiable, and without sampling."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from steerlens.engine import Batch, Request, Sampling
from steerlens.fitting.search.samples import Sample
from steerlens.fitting.search.signs import Matrix, Vector
from steerlens.fitting.search.trials import PerToken, Trials

Shares = Float[Tensor, " token"]

PLENTY = 0.005
"""At this share of all text, more of a token is worth half as much. Common tokens say little of
any concept, and a vector should not win by stuffing one word in."""
_DRAWS = 8  # next tokens drawn at each position, for the Fisher matrix
_RIDGE = 0.05  # of its median diagonal entry


@dataclass(frozen=True)
class Outcome:
    """What a vector does per position, as a mean over both signs."""

    gain: float
    """How far each sign moves the worth of the sampled tokens in its own direction."""
    cost: float
    """The mean of `rise` and the KL divergence from the unsteered model. A rise below half the
    divergence counts as half, or else sharpening the model into loops would pay for any change."""
    rise: float
    """The rise in the sampled token's expected NLL under the unsteered model."""
    worse_cost: float
    worse_rise: float
    """These two are the worse sign's, for which a budget must hold too."""
    gradient: Vector
    """That of gain − price × cost, or zero if no price was given."""


class Objective:
    """Measures vectors by a score for each of the tokens to which `trials` have been narrowed."""

    def __init__(self, trials: Trials, scores: Shares) -> None:
        self._trials, self._scores = trials, scores
        self._plain: dict[tuple[Request, ...], PerToken] = {}

    def outcome(
        self, samples: Sequence[Sample], values: Vector, price: float | None = None
    ) -> Outcome:
        def measure(batch: Batch) -> Tensor:
            plain, shift = self._unsteered(batch), values.clone().requires_grad_()
            usual, by_sign = _sampled(plain), []
            for sign in (1, -1):
                steered = self._trials.log_probs(batch, sign * shift)
                probs = _sampled(steered)
                gain = sign * len(plain) * self._worth(probs.mean(0))
                divergence = (steered.exp() * (steered - plain)).sum()
                by_sign.append(torch.stack([gain, divergence, ((usual - probs) * plain).sum()]))
            sums, gradient = torch.stack(by_sign).cpu(), torch.zeros_like(values)
            if price is not None:
                gain, divergence, rise = sums.mean(0)
                (gradient,) = torch.autograd.grad(gain - price * _cost(divergence, rise), shift)
            return torch.cat([sums.detach().flatten(), gradient])

        means = self._trials.mean(samples, measure, gradients=price is not None)
        gains, divergences, rises = means[:6].view(2, 3).T
        return Outcome(
            gain=float(gains.mean()),
            cost=float(_cost(divergences.mean(), rises.mean())),
            rise=float(rises.mean()),
            worse_cost=float(_cost(divergences, rises).max()),
            worse_rise=float(rises.max()),
            gradient=means[6:],
        )

    def slope(self, samples: Sequence[Sample]) -> Vector:
        """The gradient of the gain at zero."""

        def measure(batch: Batch) -> Vector:
            shift = torch.zeros(self._trials.width, dtype=torch.float32, requires_grad=True)
            probs = _sampled(self._trials.log_probs(batch, shift))
            return torch.autograd.grad(len(probs) * self._worth(probs.mean(0)), shift)[0]

        return self._trials.mean(samples, measure, gradients=True)

    @torch.no_grad()
    def _unsteered(self, batch: Batch) -> PerToken:
        if (key := tuple(batch.requests)) not in self._plain:
            self._plain[key] = self._trials.log_probs(batch, None)
        return self._plain[key]

    def _worth(self, shares: Shares) -> Float[Tensor, ""]:
        return PLENTY * ((shares / PLENTY).log1p() * self._scores).sum()


def fisher_matrix(trials: Trials, samples: Sequence[Sample], seed: int) -> Matrix:
    """F, such that a small vector v costs about vᵀFv / 2, from the gradients of drawn tokens.

    Gradients summed over a whole sample give F without bias, but are few. Each position's own
    are many, but leave out what positions do together. Half of each does better than either.
    """
    rng = torch.Generator().manual_seed(seed)

    def measure(batch: Batch) -> Float[Tensor, "2 width width"]:
        found, lengths = trials.log_probs(batch, None), [len(r.ids) for r in batch.requests]
        every_token = batch.spots([range(length) for length in lengths])
        texts = torch.from_numpy(every_token[0]).to(found.device)
        luck = torch.rand(len(found), _DRAWS, generator=rng, dtype=found.dtype).to(found.device)
        draws = torch.searchsorted(found.detach().exp().cumsum(-1)[:, :-1].contiguous(), luck)
        sums = found.new_zeros(2, trials.width, trials.width)
        for chosen in found.gather(1, draws).sum(0):
            by_token = batch.gradients(chosen, every_token)[:, 0].float()
            by_text = by_token.new_zeros(len(lengths), trials.width).index_add_(0, texts, by_token)
            for total, rows in zip(sums, (by_text, by_token), strict=True):
                total.addmm_(rows.T, rows)
        return sums.cpu()

    whole, apart = trials.mean(samples, measure, gradients=True, by_token=True)
    fisher = (whole + apart * whole.trace() / apart.trace()) / (2 * _DRAWS)
    diagonal = fisher.diagonal()
    diagonal += _RIDGE * diagonal.median() + 1e-6 * diagonal.max()
    return fisher


def shares(trials: Trials, samples: Sequence[Sample], values: Vector) -> Shares:
    """Each token's mean probability under a vector."""
    return trials.mean(samples, lambda batch: trials.log_probs(batch, values).exp_().sum(0))


def _cost(divergence: Tensor, rise: Tensor) -> Tensor:
    return (divergence + torch.maximum(rise, divergence / 2)) / 2


def _sampled(log_probs: PerToken) -> PerToken:
    return (log_probs / Sampling.temperature).softmax(-1)
