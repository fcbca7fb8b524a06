"""Trying vectors on fixed samples, through the engine and with its gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from steerlens.engine import Batch, Read, Request, Workspace, in_order, run
from steerlens.engine.likelihoods import scale_for
from steerlens.models import Adapter
from steerlens.sites import Place
from steerlens.steering import Intervention
from steerlens.steering.edit import Edit
from steerlens.steering.operations import Shift

Values = Float[Tensor, "place width"]
"""A vector for each place, in float32 on the CPU."""
PerToken = Float[Tensor, "position token"]

BOTH_SIGNS = (1, -1)
LEAST_KL = 1e-5
"""A teacher that changes the model by less gives nothing to match."""


@dataclass(frozen=True)
class Trials:
    """For vectors that are added at some places, at every position."""

    adapter: Adapter
    places: tuple[Place, ...]
    workspace: Workspace

    @classmethod
    def at(cls, adapter: Adapter, places: Sequence[Place]) -> Self:
        return cls(adapter, tuple(places), Workspace(min(place.first_block for place in places)))

    def zeros(self) -> Values:
        width = self.adapter.width(self.places[0])
        return torch.zeros(len(self.places), width, dtype=torch.float32, device="cpu")

    def narrowed(self, vocabulary: Int[Tensor, " token"]) -> Self:
        """With the logits of these tokens only."""
        return replace(self, workspace=self.workspace.narrowed(vocabulary.to(self.adapter.device)))

    def steering(self, values: Values) -> Intervention:
        """Edits through which gradients flow back to `values`."""
        each = zip(self.places, values, strict=True)
        return Intervention.of(Edit(Shift(row), (layer,), (site,)) for (layer, site), row in each)

    def mean(
        self,
        samples: Sequence[Request],
        measure: Callable[[Batch], Tensor],
        *,
        gradients: bool = False,
        by_token: bool = False,
    ) -> Tensor:
        """What `measure` sums over each batch, for one measured position.

        With `by_token`, it may ask the batch for the gradients at each token.
        """
        read = replace(self._read(measure), gradients=gradients)
        if by_token:
            read = replace(read, places=self.places)
        batches = run(self.adapter, samples, read, also_edited=self.places)
        return sum(found for _, found in batches) / positions(samples)  # type: ignore[return-value]

    def log_probs(self, batch: Batch, values: Values | None = None) -> PerToken:
        """At the measured positions, with `values` added."""
        if values is not None:
            batch = batch.under(self.steering(values))
        measured = [range(len(r.prompt) - 1, len(r.ids) - 1) for r in batch.requests]
        (logits,) = batch.logits(batch.spots(measured))
        return logits.values().log_softmax(-1, dtype=torch.float32)

    def log_probs_of_each(
        self, requests: Sequence[Request], values: Values | None = None
    ) -> list[PerToken]:
        def take(batch: Batch) -> Sequence[PerToken]:
            lengths = [len(request.continuation) for request in batch.requests]
            return self.log_probs(batch, values).split(lengths)

        return in_order(run(self.adapter, requests, self._read(take), also_edited=self.places))

    def kl(self, samples: Sequence[Request], values: Values) -> float:
        """KL(steered ‖ unsteered) for one position, under the worse sign."""

        def measure(batch: Batch) -> Float[Tensor, " sign"]:
            plain = self.log_probs(batch)
            each = [divergence(self.log_probs(batch, sign * values), plain) for sign in BOTH_SIGNS]
            return torch.stack(each)

        return float(self.mean(samples, measure).max())

    def scaled(self, samples: Sequence[Request], values: Values, kl: float) -> Values:
        """Rescale until the worse sign has this KL."""
        return values * scale_for(kl, lambda scale: self.kl(samples, scale * values))

    def _read(self, take: Callable[[Batch], object]) -> Read:
        return Read(take, logits=True, last_token=False, workspace=self.workspace)


def divergence(first: PerToken, second: PerToken) -> Float[Tensor, ""]:
    """KL(first ‖ second), summed over positions. A token that both rule out adds nothing."""
    return (first.exp() * difference(first, second)).sum()


def difference(first: PerToken, second: PerToken) -> PerToken:
    """Between two log-probabilities, and zero where the model rules a token out."""
    return torch.where(first == -torch.inf, 0, first - second)


def positions(samples: Sequence[Request]) -> int:
    return sum(len(sample.continuation) for sample in samples)
