"""What a vector gains and costs on fixed samples: exact, differentiable, and without sampling."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from steerlens.engine import Sampling
from steerlens.engine.shifting import Padded, Sample, Shifting
from steerlens.fitting.search.signs import Matrix, Vector

PerToken = Float[Tensor, "position token"]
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
    gradient: Vector
    """That of gain − price × cost, or zero if no price was given."""


class Objective:
    """Measures vectors by a score for each of the tokens to which `model` has been narrowed."""

    def __init__(self, model: Shifting, scores: Shares) -> None:
        self._model, self._scores = model, scores
        self._plain: dict[tuple[Sample, ...], PerToken] = {}

    def outcome(
        self, samples: Sequence[Sample], values: Vector, price: float | None = None
    ) -> Outcome:
        def measure(batch: Padded) -> Tensor:
            if (key := tuple(samples[index] for index in batch.indices)) not in self._plain:
                self._plain[key] = log_probs(self._model, batch, None).detach()
            plain, shift = self._plain[key], values.clone().requires_grad_()
            usual, sums = _sampled(plain), []
            with torch.set_grad_enabled(price is not None):
                for sign in (1, -1):
                    steered = log_probs(self._model, batch, sign * shift)
                    probs = _sampled(steered)
                    gain = sign * len(plain) * self._worth(probs.mean(0))
                    divergence = (steered.exp() * (steered - plain)).sum()
                    sums.append(torch.stack([gain, divergence, ((usual - probs) * plain).sum()]))
                gain, divergence, rise = totals = torch.stack(sums).mean(0).cpu()
                if price is None:
                    return torch.cat([totals, torch.zeros_like(values)])
                aim = gain - price * _cost(divergence, rise)
                return torch.cat([totals.detach(), *torch.autograd.grad(aim, shift)])

        means = torch.stack(list(self._model.over(samples, measure))).sum(0) / positions(samples)
        gain, divergence, rise = means[:3]
        return Outcome(float(gain), float(_cost(divergence, rise)), float(rise), means[3:])

    @torch.enable_grad()
    def slope(self, samples: Sequence[Sample], width: int) -> Vector:
        """The gradient of the gain at zero."""

        def measure(batch: Padded) -> Vector:
            shift = torch.zeros(width, requires_grad=True)
            probs = _sampled(log_probs(self._model, batch, shift))
            return torch.autograd.grad(len(probs) * self._worth(probs.mean(0)), shift)[0]

        return torch.stack(list(self._model.over(samples, measure))).sum(0) / positions(samples)

    def _worth(self, shares: Shares) -> Float[Tensor, ""]:
        return PLENTY * ((shares / PLENTY).log1p() * self._scores).sum()


@torch.enable_grad()
def fisher_matrix(model: Shifting, samples: Sequence[Sample], width: int, seed: int) -> Matrix:
    """F, such that a small vector v costs about vᵀFv / 2, from the gradients of drawn tokens.

    Gradients summed over a whole sample give F without bias, but are few. Each position's own
    are many, but leave out what positions do together. Half of each does better than either.
    """
    rng = torch.Generator().manual_seed(seed)

    def measure(batch: Padded) -> Float[Tensor, "2 d_model d_model"]:
        shifts = torch.zeros(*batch.tokens.shape, width, device=batch.tokens.device)
        found = log_probs(model, batch, shifts.requires_grad_())
        luck = torch.rand(len(found), _DRAWS, generator=rng).to(found.device)
        draws = torch.searchsorted(found.detach().exp().cumsum(-1)[:, :-1].contiguous(), luck)
        sums = shifts.new_zeros(2, width, width)
        for chosen in found.gather(1, draws).sum(0):
            (rows,) = torch.autograd.grad(chosen, shifts, retain_graph=True)
            for total, own in zip(sums, (rows.sum(1), rows.flatten(0, 1)), strict=True):
                total.addmm_(own.T, own)
        return sums.cpu()

    whole, apart = sum(model.over(samples, measure), torch.zeros(2, 1, 1))
    fisher = (whole + apart * whole.trace() / apart.trace()) / (2 * _DRAWS * positions(samples))
    diagonal = fisher.diagonal()
    return fisher + (_RIDGE * diagonal.median() + 1e-6 * diagonal.max()) * torch.eye(width)


@torch.no_grad()
def shares(model: Shifting, samples: Sequence[Sample], values: Vector) -> Shares:
    """Each token's mean probability under a vector."""
    totals = model.over(samples, lambda batch: log_probs(model, batch, values).exp_().sum(0))
    return torch.stack(list(totals)).sum(0) / positions(samples)


def log_probs(model: Shifting, batch: Padded, shift: Tensor | None) -> PerToken:
    return model.logits(batch, shift).log_softmax(-1, dtype=torch.float32)


def positions(samples: Sequence[Sample]) -> int:
    return sum(len(own.ids) + 1 - own.start for own in samples)


def _cost(divergence: Tensor, rise: Tensor) -> Tensor:
    return (divergence + torch.maximum(rise, divergence / 2)) / 2


def _sampled(log_probs: PerToken) -> PerToken:
    return (log_probs / Sampling.temperature).softmax(-1)
