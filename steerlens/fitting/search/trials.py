"""Trying vectors on fixed samples, through the engine and with its gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from steerlens.engine import Batch, Read, Workspace, in_order, run
from steerlens.engine.batch import Spots
from steerlens.engine.slopes import likelihood_slopes
from steerlens.fitting.search.samples import Sample
from steerlens.fitting.search.signs import Vector
from steerlens.models import Adapter
from steerlens.sites import Place
from steerlens.steering import Intervention
from steerlens.steering.edit import Edit
from steerlens.steering.operations import Shift

PerToken = Float[Tensor, "position token"]


@dataclass(frozen=True)
class Trials:
    """For vectors that are added at one place, at every position."""

    adapter: Adapter
    place: Place
    workspace: Workspace

    @classmethod
    def at(cls, adapter: Adapter, place: Place) -> Self:
        return cls(adapter, place, Workspace(place.first_block))

    @property
    def width(self) -> int:
        return self.adapter.width(self.place.site)

    def narrowed(self, vocabulary: Int[Tensor, " token"]) -> Self:
        """With the logits of these tokens only."""
        return replace(self, workspace=self.workspace.narrowed(vocabulary.to(self.adapter.device)))

    def mean(
        self,
        samples: Sequence[Sample],
        measure: Callable[[Batch], Tensor],
        *,
        gradients: bool = False,
        by_token: bool = False,
    ) -> Tensor:
        """What `measure` sums over each batch, for one measured position.

        With `by_token`, it may ask the batch for the gradient at each token.
        """
        places = (self.place,) if by_token else ()
        read = Read(measure, places, logits=True, gradients=gradients, workspace=self.workspace)
        requests = [sample.request for sample in samples]
        sums = [found for _, found in run(self.adapter, requests, read, also_edited=[self.place])]
        return torch.stack(sums).sum(0) / sum(len(r.continuation) + 1 for r in requests)

    def log_probs(self, batch: Batch, values: Vector | None) -> PerToken:
        """At the measured positions, with `values` added. Gradients flow back to them."""
        if values is not None:
            edit = Edit(Shift(values), (self.place.layer,), (self.place.site,))
            batch = batch.under(Intervention.of([edit]))
        (logits,) = batch.logits(_measured(batch))
        return logits.values().log_softmax(-1, dtype=torch.float32)

    def likelihood_slopes(self, samples: Sequence[Sample]) -> Float[Tensor, "text width"]:
        requests, read = (
            [s.request for s in samples],
            likelihood_slopes([self.place], self.workspace),
        )
        return torch.cat(in_order(run(self.adapter, requests, read)))


def _measured(batch: Batch) -> Spots:
    return batch.spots([range(len(r.prompt) - 1, len(r.ids)) for r in batch.requests])
