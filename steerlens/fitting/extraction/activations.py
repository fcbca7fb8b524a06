"""Run texts through a model, and pool what is at one site of each block."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from steerlens.data import Pairs
from steerlens.data.tokenizing import pad
from steerlens.errors import InputError, ModelError, check_choice
from steerlens.fitting.extraction.reading import Pool, Reading, origin, pair_readings
from steerlens.models import Adapter, Model, adapt, check_place
from steerlens.models.batching import Batch, padded_batches, pass_bytes
from steerlens.models.products import quick_products
from steerlens.progress import progress
from steerlens.sites import DEFAULT_SITE, SITES, Place, Site

Features = Float[Tensor, "text place d_model"]
Layers = int | Iterable[int] | None


class Pooled(NamedTuple):
    """What one batch of texts gives, in float32 on the CPU."""

    indices: list[int]
    values: Features
    token_norms: list[Float[Tensor, "token place"]]
    """The residual stream's norm at every token of each text."""


@dataclass(frozen=True)
class Activations:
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


def activations(
    model: Model,
    pairs: Pairs,
    *,
    layers: Layers = None,
    site: Site = DEFAULT_SITE,
    pool: Pool = "last",
    batch_size: int | None = None,
) -> Activations:
    """Return the activations that `extract` averages."""
    adapter = adapt(model)
    places, read = resolve_places(adapter, layers, site), pair_readings(adapter, pairs, pool)
    values = torch.empty(len(read), len(places), adapter.d_model)
    norms: dict[int, Tensor] = {}
    for batch in pooled_batches(adapter, read, places, batch_size):
        values[batch.indices] = batch.values
        norms |= dict(zip(batch.indices, batch.token_norms, strict=True))
    return Activations(
        places,
        values,
        block_norms(list(norms.values())),
        torch.stack([own[read[i].span].mean(0) for i, own in norms.items()]).double().mean(0),
        torch.arange(len(read)) < len(pairs.positive),
        read,
        origin(adapter, pairs, read, pool),
        adapter.n_layers,
    )


def resolve_places(adapter: Adapter, layers: Layers, site: Site) -> list[Place]:
    """Return `site` of the wanted blocks, in order; None means all of them."""
    check_choice("site", site, SITES)
    wanted = range(adapter.n_layers) if layers is None else layers
    listed = wanted if isinstance(wanted, Iterable) else [wanted]
    if not (places := sorted({Place(adapter.resolve_layer(layer), site) for layer in listed})):
        raise InputError("layers is empty. Give at least one block, or None for all.")
    for place in places:
        check_place(adapter, place)
    return places


def block_norms(token_norms: Sequence[Float[Tensor, "token place"]]) -> list[float]:
    """The norm that defines strength: the median over all tokens of the texts but the first.

    Most models park huge activations on the first token, and some on a period or a line break.
    """
    later = torch.cat([own[1:] for own in token_norms])
    return np.median((later if len(later) else torch.cat(list(token_norms))).numpy(), 0).tolist()


def pooled_batches(
    adapter: Adapter, read: Sequence[Reading], places: Sequence[Place], batch_size: int | None
) -> Iterator[Pooled]:
    wanted = {*places, *(place.stream for place in places)}

    @torch.no_grad()
    def pool(indices: Batch) -> Pooled:
        tokens, mask = pad(adapter, [read[i].ids for i in indices])
        with quick_products(adapter.device, adapter.dtype):
            found = adapter.activations(tokens, mask, wanted)
        spans = [read[i].span for i in indices]
        rows = tokens.new_tensor([row for row, span in enumerate(spans) for _ in span])
        columns = tokens.new_tensor([position for span in spans for position in span])
        picked = torch.stack([found[place][rows, columns].float().cpu() for place in places], 1)
        norms = torch.stack([found[p.stream].float().norm(dim=-1) for p in places], -1).cpu()
        own = [row[: len(read[i].ids)] for i, row in zip(indices, norms, strict=True)]
        if not (picked.isfinite().all() and torch.cat(own).isfinite().all()):
            raise ModelError("The model's activations are NaN or infinite. Load it in float32.")
        means = [text.mean(0) for text in picked.split([len(span) for span in spans])]
        return Pooled(list(indices), torch.stack(means), own)

    def token_bytes(length: int) -> int:
        return pass_bytes(adapter, length) + 8 * len(wanted) * adapter.d_model

    lengths = [len(reading.ids) for reading in read]
    with progress(len(read), "Reading") as bar:
        for indices, found in padded_batches(
            pool, lengths, token_bytes, adapter.devices, batch_size
        ):
            yield found
            bar.update(len(indices))
