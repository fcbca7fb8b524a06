"""The pooled activations of labelled texts, with all that a fit needs to label what it makes."""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from steerlens.data import Labelled, Pairs
from steerlens.engine.pooling import Features, Layers, block_norms, pooled_batches, resolve_places
from steerlens.engine.reading import Pool, Reading, labelled_readings, origin
from steerlens.models import Model, adapt
from steerlens.sites import DEFAULT_SITE, Place, Site
from steerlens.steering import UNSTEERED, Intervention


@dataclass(frozen=True)
class LabelledActivations:
    """Every text's pooled activation. Of pairs, the positive texts come first."""

    data: Labelled
    places: list[Place]
    values: Features
    block_norms: list[float]
    read_norms: Float[Tensor, " place"]
    """The residual stream's mean norm at the tokens read, which is the study's block norm."""
    readings: list[Reading]
    origin: dict[str, Any]
    """The fields for a vector that is made from these."""
    n_layers: int

    @property
    def layers(self) -> list[int]:
        return [place.layer for place in self.places]

    @property
    def positive(self) -> Bool[Tensor, " text"]:
        """Where there are two classes, which texts are of the second."""
        return torch.from_numpy(self.data.targets == 1)


def labelled_activations(
    model: Model,
    data: Labelled | Pairs,
    *,
    layers: Layers = None,
    site: Site = DEFAULT_SITE,
    pool: Pool = "last",
    steering: Intervention = UNSTEERED,
    batch_size: int | None = None,
) -> LabelledActivations:
    """Return the activations that `extract` averages and `probe` fits. Attachments are ignored."""
    adapter, data = adapt(model), Labelled.of(data)
    places, read = resolve_places(adapter, layers, site), labelled_readings(adapter, data, pool)
    values = torch.empty(len(read), len(places), adapter.width(places[0]), dtype=torch.float32)
    norms: dict[int, Tensor] = {}
    for batch in pooled_batches(adapter, read, places, batch_size, steering=steering, norms=True):
        values[batch.indices] = batch.values
        norms.update(zip(batch.indices, batch.token_norms, strict=True))
        for index, reading in zip(batch.indices, batch.readings, strict=True):
            read[index] = reading
    at_tokens_read = [text[list(read[index].span)].mean(0) for index, text in norms.items()]
    return LabelledActivations(
        data,
        places,
        values,
        block_norms(list(norms.values())),
        torch.stack(at_tokens_read).double().mean(0),
        read,
        origin(adapter, data, read, pool),
        adapter.n_layers,
    )
