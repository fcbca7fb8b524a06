"""The pooled activations of pairs, with all that a fit needs to label what it makes."""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from steerlens.data import Pairs
from steerlens.engine.pooling import Features, Layers, block_norms, pooled_batches, resolve_places
from steerlens.engine.reading import Pool, Reading, origin, pair_readings
from steerlens.models import Model, adapt
from steerlens.sites import DEFAULT_SITE, Place, Site


@dataclass(frozen=True)
class PairActivations:
    """Every text's pooled activation: the positive texts first, then the negative."""

    places: list[Place]
    values: Features
    block_norms: list[float]
    read_norms: Float[Tensor, " place"]
    """The residual stream's mean norm at the tokens read, which is the study's block norm."""
    positive: Bool[Tensor, " text"]
    readings: list[Reading]
    origin: dict[str, Any]
    """The fields for a vector that is made from these."""
    n_layers: int

    @property
    def layers(self) -> list[int]:
        return [place.layer for place in self.places]


def pair_activations(
    model: Model,
    pairs: Pairs,
    *,
    layers: Layers = None,
    site: Site = DEFAULT_SITE,
    pool: Pool = "last",
    batch_size: int | None = None,
) -> PairActivations:
    """Return the activations that `extract` averages."""
    adapter = adapt(model)
    places, read = resolve_places(adapter, layers, site), pair_readings(adapter, pairs, pool)
    values = torch.empty(len(read), len(places), adapter.width(site), dtype=torch.float32)
    norms: dict[int, Tensor] = {}
    for batch in pooled_batches(adapter, read, places, batch_size, norms=True):
        values[batch.indices] = batch.values
        norms |= dict(zip(batch.indices, batch.token_norms, strict=True))
    return PairActivations(
        places,
        values,
        block_norms(list(norms.values())),
        torch.stack([text[list(read[i].span)].mean(0) for i, text in norms.items()])
        .double()
        .mean(0),
        torch.arange(len(read)) < len(pairs.positive),
        read,
        origin(adapter, pairs, read, pool),
        adapter.n_layers,
    )
