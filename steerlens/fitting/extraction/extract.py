"""`extract`: a steering vector for each block, from one pass over the texts."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args

import torch

from steerlens.data import Pairs
from steerlens.engine import Request, run
from steerlens.engine.pooling import Layers, block_norms, pooled_batches, resolve_places
from steerlens.engine.reading import Pool, origin, pair_readings
from steerlens.engine.slopes import likelihood_slopes
from steerlens.errors import check_choice
from steerlens.fitting.extraction.directions import Method, MethodName, fit, with_norm_of
from steerlens.fitting.extraction.labelled_activations import LabelledActivations
from steerlens.fitting.extraction.moments import Moments, PerBlock, halves
from steerlens.models import Model, adapt
from steerlens.progress import progress
from steerlens.sites import DEFAULT_SITE, Place, Site
from steerlens.vectors import SteeringVector, VectorSet


def extract(
    model: Model,
    pairs: Pairs,
    *,
    layers: Layers = None,
    site: Site = DEFAULT_SITE,
    method: Method = "mean_diff",
    pool: Pool = "last",
    batch_size: int | None = None,
) -> VectorSet:
    """Return a steering vector for each of `layers` (default: all), from one pass over the texts.

    Args:
        site: Where in each block to read, and later to steer.
        method: "mean_diff", "whitened", "pca", "logistic", "gradient", or a function from one
            block's positive and negative activations to a vector. The named methods all have the
            mean difference's norm.
        pool: Read the "last" token, the token at an index, or the mean over the "response", a slice
            or some `Tokens`. A list has an index or a mask for each text.
    """
    adapter = adapt(model)
    if not callable(method):
        check_choice("method", method, get_args(MethodName))
    blocks, read = resolve_places(adapter, layers, site), pair_readings(adapter, pairs, pool)
    positive, half = torch.arange(len(read)) < len(pairs.positive), halves(pairs)
    shape = (len(blocks), adapter.width(blocks[0]))
    moments, gradients = Moments(positive, half, shape), Moments(positive, half, shape)
    kept = (
        None
        if method in ("mean_diff", "gradient")
        else torch.empty(len(read), *shape, dtype=torch.float32)
    )
    token_norms: list[torch.Tensor] = []
    as_read = dict(enumerate(read))
    for batch in pooled_batches(adapter, read, blocks, batch_size, norms=True):
        moments.add(batch.indices, batch.values)
        token_norms += batch.token_norms
        as_read.update(zip(batch.indices, batch.readings, strict=True))
        if kept is not None:
            kept[batch.indices] = batch.values
    if method == "gradient":
        requests = [Request(text.ids[:1], continuation=text.ids[1:]) for text in read]
        with progress(len(read), "Gradients") as bar:
            for indices, slopes in run(adapter, requests, likelihood_slopes(blocks), batch_size):
                gradients.add(indices, slopes)
                bar.update(len(indices))

    def directions(part: int | None) -> PerBlock:
        if method == "gradient":
            return with_norm_of(gradients.difference(part), moments.difference(part))
        if kept is None:
            return moments.difference(part)
        chosen = torch.ones_like(positive) if part is None else half == part
        sides = kept[chosen & positive].unbind(1), kept[chosen & ~positive].unbind(1)
        return torch.stack(
            [fit(method, *block, pairs.paired) for block in zip(*sides, strict=True)]
        )

    labels = origin(adapter, pairs, list(as_read.values()), pool)
    labels["method"] = method if isinstance(method, str) else getattr(method, "__name__", "custom")
    vectors = _vectors(blocks, directions, moments, block_norms(token_norms), labels)
    return VectorSet(vectors, adapter.n_layers)


def mean_differences(read: LabelledActivations, pairs: Pairs, norms: Sequence[float]) -> VectorSet:
    """`extract`'s default vectors, from activations that are at hand, with these block norms."""
    moments = Moments(read.positive, halves(pairs), (len(read.places), read.values.shape[-1]))
    moments.add(range(len(read.values)), read.values)
    labels = read.origin | {"method": "mean_diff"}
    return VectorSet(
        _vectors(read.places, moments.difference, moments, norms, labels), read.n_layers
    )


def _vectors(
    places: Sequence[Place],
    directions: Callable[[int | None], PerBlock],
    moments: Moments,
    norms: Sequence[float],
    labels: Mapping[str, Any],
) -> list[SteeringVector]:
    """`directions` gives them for one half of the texts, or for None all of them."""
    agreement = [None] * len(places)
    if moments.splits:
        cosines = torch.cosine_similarity(directions(0), directions(1), eps=1e-30)
        agreement = cosines.clamp(-1, 1).tolist()
    each = zip(places, directions(None), norms, moments.std(), agreement, strict=True)
    return [
        SteeringVector(values, layer, site=site, resid_norm=norm, std=std, split_half=cos, **labels)
        for (layer, site), values, norm, std, cos in each
    ]
