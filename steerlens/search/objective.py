"""A differentiable trial of a vector: what it gains and what it costs, on fixed samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from steerlens.engine import Sampling
from steerlens.engine.shifting import Padded, Sample, Shifting
from steerlens.models import Adapter
from steerlens.search.signs import Matrix, Vector
from steerlens.sites import Place

PerToken = Float[Tensor, "position token"]
Shares = Float[Tensor, " token"]

_VOCABULARY = 6144
_COMMON = 0.01  # A token with this share of all text has its score halved.
_DRAWS = 12  # next tokens drawn at each position, for the Fisher matrix


@dataclass(frozen=True)
class Outcome:
    """What a vector does per position, as a mean over both signs."""

    gain: float
    """How far each sign moves the sampled token's expected score in its own direction."""
    cost: float
    """The KL divergence from the unsteered model, plus `rise`."""
    rise: float
    """The rise in the sampled token's expected NLL under the unsteered model."""
    gradient: Vector
    """That of gain − price × cost, or zero if no price was given."""


def token_scores(plus: Shares, minus: Shares) -> Shares:
    """Score tokens by how much more often they come under one sign than under the other.

    Common tokens count for less. They say little of any concept, and are so easy to move that
    a search would otherwise move nothing else.
    """
    share = (plus + minus) / 2
    ratio = plus.clamp(min=1e-30).log() - minus.clamp(min=1e-30).log()
    return (ratio - ratio @ share / share.sum()) / (1 + share / _COMMON)


class Objective:
    """Scores vectors at `place` by what `dense` does."""

    @torch.no_grad()
    def __init__(
        self, adapter: Adapter, place: Place, samples: Sequence[Sample], dense: Vector
    ) -> None:
        self._model = Shifting(adapter, place, max(len(own.ids) for own in samples))
        self._samples, self._width = samples, adapter.d_model
        self._count = sum(len(own.ids) + 1 - own.start for own in samples)
        plus, minus = self._shares(dense), self._shares(-dense)
        kept = (plus + minus).topk(min(_VOCABULARY, len(plus))).indices
        self._model.narrow(kept)
        self._scores = token_scores(plus[kept], minus[kept])
        self._plain: dict[tuple[int, ...], PerToken] = {}

    @torch.enable_grad()
    def linearise(self, seed: int) -> tuple[Vector, Matrix]:
        rng = torch.Generator().manual_seed(seed)

        def measure(batch: Padded) -> tuple[Vector, Matrix]:
            shifts = self._scores.new_zeros(len(batch.tokens), 1, self._width).requires_grad_()
            log_probs = self._log_probs(batch, shifts)
            luck = torch.rand(len(log_probs), _DRAWS, generator=rng).to(log_probs.device)
            draws = torch.searchsorted(
                log_probs.detach().exp().cumsum(-1)[:, :-1].contiguous(), luck
            )
            rows = [
                torch.autograd.grad(
                    log_probs.gather(1, own[:, None]).sum(), shifts, retain_graph=True
                )[0][:, 0]
                for own in draws.T
            ]
            gain = (_sampled(log_probs) @ self._scores).sum()
            return torch.autograd.grad(gain, shifts)[0].sum((0, 1)), torch.cat(rows)

        gradients, rows = zip(*self._model.over(self._samples, measure), strict=True)
        return sum(gradients) / self._count, torch.cat(rows).T @ torch.cat(rows) / (
            self._count * _DRAWS
        )

    def outcome(self, values: Vector, price: float | None = None) -> Outcome:
        def measure(batch: Padded) -> tuple[Tensor, Vector]:
            if (key := tuple(batch.indices)) not in self._plain:
                with torch.no_grad():
                    self._plain[key] = self._log_probs(batch, None)
            plain, totals, gradient = (
                self._plain[key],
                values.new_zeros(3),
                torch.zeros_like(values),
            )
            usual = _sampled(plain)
            for sign in (1, -1):
                with torch.set_grad_enabled(price is not None):
                    shift = values.clone().requires_grad_()
                    steered = self._log_probs(batch, sign * shift)
                    moved = _sampled(steered) - usual
                    gain = sign * (moved @ self._scores).sum()
                    divergence = (steered.exp() * (steered - plain)).sum()
                    rise = -(moved * plain).sum()
                    if price is not None:
                        gradient += torch.autograd.grad(gain - price * (divergence + rise), shift)[
                            0
                        ]
                totals += torch.stack([gain, divergence, rise]).detach()
            return totals, gradient

        totals, gradients = map(sum, zip(*self._model.over(self._samples, measure), strict=True))
        gained, diverged, risen = (totals / (2 * self._count)).tolist()
        cost = max(diverged + risen, diverged / 2)
        return Outcome(gained, cost, risen, gradients / (2 * self._count))

    def _shares(self, values: Vector) -> Shares:
        totals = self._model.over(
            self._samples, lambda own: self._log_probs(own, values).exp_().sum(0)
        )
        return sum(totals) / self._count

    def _log_probs(self, batch: Padded, shift: Tensor | None) -> PerToken:
        return self._model.logits(batch, shift).log_softmax(-1, dtype=torch.float32)


def _sampled(log_probs: PerToken) -> PerToken:
    return (log_probs / Sampling.temperature).softmax(-1)
