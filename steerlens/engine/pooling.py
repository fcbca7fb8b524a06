"""The reads of activations: the means over chosen tokens, or every token's own values."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from steerlens.devices import to_device
from steerlens.engine.batch import Batch
from steerlens.engine.engine import run
from steerlens.engine.reading import Reading, requests_for
from steerlens.engine.requests import Read, Request, Taken
from steerlens.errors import InputError, ModelError, check_choice
from steerlens.models import Adapter, check_place
from steerlens.models.massive import is_massive, witness
from steerlens.progress import progress
from steerlens.sites import SITES, Place, Site
from steerlens.steering import UNSTEERED, Intervention

Features = Float[Tensor, "text place width"]
TokenNorms = Float[Tensor, "token place"]
Layers = int | Iterable[int] | None
Reduce = Callable[[Place, Float[Tensor, "row width"]], Float[Tensor, "row kept"]]
"""From some tokens' activations in float32 to what is kept of each."""

_POOLED_AT_ONCE = 2**26  # numbers in a batch's result, of which the host makes a few copies


class Pooled(NamedTuple):
    """What one batch of texts gives, in float32 on the CPU."""

    indices: list[int]
    readings: list[Reading]
    """As they were read at the last place, without massive tokens."""
    values: Features
    token_norms: Sequence[TokenNorms]
    """If asked for, the residual stream's norm at every token of each text."""


def resolve_places(adapter: Adapter, layers: Layers, site: Site) -> list[Place]:
    """Return `site` of the wanted blocks, in order; None means all of them."""
    check_choice("site", site, SITES)
    everywhere = layers is None or (isinstance(layers, str) and layers == "all")
    wanted = range(adapter.n_layers) if everywhere else layers
    listed = wanted if isinstance(wanted, Iterable) else [wanted]
    if not (places := sorted({Place(adapter.resolve_layer(layer), site) for layer in listed})):  # type: ignore[arg-type]
        raise InputError("layers is empty. Give at least one block, or None for all.")
    for place in places:
        check_place(adapter, place)
    if others := [p.layer for p in places if adapter.width(p) != adapter.width(places[0])]:
        raise InputError(
            f"The heads of blocks {others} have another size than block {places[0].layer}'s. "
            "Give layers= with blocks of one kind."
        )
    return places


def pooled_batches(
    adapter: Adapter,
    readings: Sequence[Reading],
    places: Sequence[Place],
    batch_size: int | None = None,
    *,
    steering: Intervention = UNSTEERED,
    norms: bool = False,
) -> Iterator[Pooled]:
    """Each text's mean activation over its span, a batch at a time."""

    def take(batch: Batch) -> Pooled:
        found = ordinary_readings(batch, readings, places)
        means = span_means(batch, found)
        token_norms = []
        if norms:
            by_text = _by_token([place.stream for place in places], _norms, batch)
            token_norms = [text[..., 0] for text in by_text]
        return Pooled(list(batch.indices), found[places[-1]], finite(means), token_norms)

    requests = requests_for(readings, steering)
    streams = [place.stream for place in places if norms]
    most = max(_POOLED_AT_ONCE // (len(places) * adapter.width(places[0])), 1)
    read = Read(take, with_witness(adapter, [*places, *streams], readings), most=most)
    return (pooled for _, pooled in with_progress(adapter, requests, read, batch_size))


def with_witness(
    adapter: Adapter, places: Iterable[Place], readings: Sequence[Reading]
) -> tuple[Place, ...]:
    """The places of a read that will call `ordinary_readings`."""
    needed = not adapter.post_norm and any(reading.pool.broad for reading in readings)
    return tuple(dict.fromkeys([*places, *[witness(adapter)] * needed]))


def ordinary_readings(
    batch: Batch, readings: Sequence[Reading], places: Sequence[Place]
) -> dict[Place, list[Reading]]:
    """Those of the batch's texts at each place, less massive tokens that were not asked for.

    A token counts as massive if it is so at that place, or at the witness.
    """
    found = {place: [readings[index] for index in batch.indices] for place in places}
    if batch.adapter.post_norm or not any(readings[index].pool.broad for index in batch.indices):
        return found
    in_stream = [place for place in places if place.site.startswith("resid")]
    for row, norms in enumerate(_by_token([witness(batch.adapter), *in_stream], _norms, batch)):
        reading, massive = readings[batch.indices[row]], is_massive(norms.numpy()[..., 0])
        if not (reading.pool.broad and massive[reading.span].any()):
            continue
        own = dict(zip(in_stream, massive.T[1:], strict=True))
        for place in places:
            skipped = np.flatnonzero(massive[:, 0] | own.get(place, False))
            found[place][row] = reading.without(set(skipped.tolist()))
    return found


def span_means(
    batch: Batch, read: Mapping[Place, Sequence[Reading]], unsteered: bool = False
) -> Features:
    """Each request's mean activation over its span at each place."""
    means, spans = [], None
    for place, readings in read.items():
        if (own := [reading.span for reading in readings]) != spans:
            spans = own
            spots, starts = batch.spots(spans), np.cumsum([0, *map(len, spans[:-1])])
        table, rows, _ = batch.activations(place, spots, unsteered=unsteered)
        means.append(F.embedding_bag(rows, table.float(), to_device(starts, table.device)).cpu())
    return torch.stack(means, 1)


def token_batches(
    adapter: Adapter,
    requests: Sequence[Request],
    places: Sequence[Place],
    reduce: Reduce,
    batch_size: int | None = None,
) -> Iterator[tuple[Sequence[int], Sequence[Float[Tensor, "token place kept"]]]]:
    """Yield the indices of some requests, and what `reduce` keeps of every token of each."""
    read = Read(partial(_by_token, places, reduce), tuple(places))
    return with_progress(adapter, requests, read, batch_size)


def block_norms(token_norms: Sequence[TokenNorms]) -> list[float]:
    """The norm that defines strength: the median over all tokens of the texts but the first.

    Most models park huge activations on the first token, and some on a period or a line break.
    """
    later = torch.cat([norms[1:] for norms in token_norms])
    return np.median((later if len(later) else torch.cat(list(token_norms))).numpy(), 0).tolist()


def _by_token(
    places: Sequence[Place], reduce: Reduce, batch: Batch
) -> Sequence[Float[Tensor, "token place kept"]]:
    lengths = [len(request.ids) for request in batch.requests]
    spots = batch.spots([range(length) for length in lengths])
    picked = [batch.activations(place, spots) for place in places]
    tables = [
        reduce(place, found.table.float()).cpu()
        for place, found in zip(places, picked, strict=True)
    ]
    return finite(torch.stack(tables, 1)[picked[0].rows.cpu()]).split(lengths)


def _norms(_place: Place, rows: Float[Tensor, "row width"]) -> Float[Tensor, "row 1"]:
    return rows.norm(dim=-1, keepdim=True)


def finite(values: Tensor) -> Tensor:
    if not values.sum().isfinite():
        raise ModelError("The model's activations are NaN or infinite. Load it in float32.")
    return values


def with_progress(
    adapter: Adapter, requests: Sequence[Request], read: Read[Taken], batch_size: int | None
) -> Iterator[tuple[Sequence[int], Taken]]:
    with progress(len(requests), "Reading") as bar:
        for indices, found in run(adapter, requests, read, batch_size):
            yield indices, found
            bar.update(len(indices))
