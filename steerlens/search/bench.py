"""A differentiable trial of a vector: what it gains and what it costs, on fixed samples."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from steerlens.engine import Sampling
from steerlens.engine.upper import UpperBlocks
from steerlens.models import Adapter
from steerlens.search.samples import Batch
from steerlens.search.signs import Matrix, Vector

Hidden = Float[Tensor, "position d_model"]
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


class Bench:
    """Scores vectors at `layer` by what `dense` does. Keep attachments aside while using it."""

    @torch.no_grad()
    def __init__(
        self, adapter: Adapter, layer: int, batches: Iterable[Batch], dense: Vector
    ) -> None:
        self._upper, self._batches = UpperBlocks(adapter, layer), list(batches)
        self._count = sum(int(batch.measured.sum()) for batch in self._batches)
        self._weight, self._bias = adapter.model.W_U.detach(), adapter.model.b_U.detach()
        plus, minus = self._shares(dense), self._shares(-dense)
        kept = (plus + minus).topk(min(_VOCABULARY, len(plus))).indices
        self._weight, self._bias = self._weight[:, kept], self._bias[kept]
        self._scores = token_scores(plus[kept], minus[kept])
        self._plain = [self._log_probs(self._hidden(batch, 0)) for batch in self._batches]

    @torch.enable_grad()
    def linearise(self, seed: int) -> tuple[Vector, Matrix]:
        """Return the gain's gradient g and the Fisher matrix F: gain ≈ g·v, and KL ≈ ½ vᵀFv.

        F has one term for each sample and draw, not for each position, because positions act
        together. In GPT-1 most of the cost comes through position 0, which all the others read.
        """
        rng, width = torch.Generator().manual_seed(seed), len(self._weight)
        gradient, fisher = self._scores.new_zeros(width), self._scores.new_zeros(width, width)
        for batch in self._batches:
            shifts = gradient.new_zeros(len(batch.tokens), 1, width).requires_grad_()
            hidden = self._hidden(batch, shifts)
            log_probs = self._log_probs(hidden)
            probs = log_probs.detach().exp()
            expected = probs.to(hidden.dtype) @ self._weight.T
            luck = torch.rand(len(probs), _DRAWS, generator=rng).to(probs.device)
            draws = torch.searchsorted(probs.cumsum(-1)[:, :-1].contiguous(), luck)
            for drawn in draws.T:
                slopes = self._weight.T[drawn] - expected  # of log p(drawn) in `hidden`
                rows = torch.autograd.grad(hidden, shifts, slopes, retain_graph=True)[0][:, 0]
                fisher.addmm_(rows.T, rows)
            gain = (_sampled(log_probs) @ self._scores).sum()
            gradient += torch.autograd.grad(gain, shifts)[0].sum((0, 1))
        return gradient / self._count, fisher / (self._count * _DRAWS)

    def outcome(self, values: Vector, price: float | None = None) -> Outcome:
        """Measure `values` at its real size. Only a `price` calls for the backward pass."""
        totals, gradient = values.new_zeros(3), torch.zeros_like(values)
        for batch, plain in zip(self._batches, self._plain, strict=True):
            usual = _sampled(plain)
            for sign in (1, -1):
                with torch.set_grad_enabled(price is not None):
                    shift = values.clone().requires_grad_()
                    steered = self._log_probs(self._hidden(batch, sign * shift))
                    moved = _sampled(steered) - usual
                    gain = sign * (moved @ self._scores).sum()
                    divergence = (steered.exp() * (steered - plain)).sum()
                    rise = -(moved * plain).sum()
                    if price is not None:
                        net = gain - price * (divergence + rise)
                        gradient += torch.autograd.grad(net, shift)[0]
                totals += torch.stack([gain, divergence, rise]).detach()
        gained, diverged, risen = (totals / (2 * self._count)).tolist()
        # A vector that makes text more predictable lowers the NLL, but still disturbs the model.
        cost = max(diverged + risen, diverged / 2)
        return Outcome(gained, cost, risen, gradient / (2 * self._count))

    def _shares(self, values: Vector) -> Shares:
        """Each token's mean probability under `values`."""
        totals = [self._log_probs(self._hidden(b, values)).exp_().sum(0) for b in self._batches]
        return torch.stack(totals).sum(0) / self._count

    def _hidden(self, batch: Batch, shift: Tensor | int) -> Hidden:
        resid = (batch.resid + shift).to(batch.resid.dtype)
        return self._upper(batch.tokens, batch.mask, resid)[batch.measured]

    def _log_probs(self, hidden: Hidden) -> PerToken:
        return torch.addmm(self._bias, hidden, self._weight).log_softmax(-1, dtype=torch.float32)


def _sampled(log_probs: PerToken) -> PerToken:
    return (log_probs / Sampling.temperature).softmax(-1)
