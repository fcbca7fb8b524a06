"""`extract` and `calibrate`."""

from collections.abc import Iterable
from typing import get_args, overload

import torch

from steerlens.errors import check_choice
from steerlens.extraction.activations import Layers, pooled_batches, resolve_layers
from steerlens.extraction.directions import Method, MethodName, fit, with_norm_of
from steerlens.extraction.gradients import gradient_batches
from steerlens.extraction.moments import Moments, PerBlock, halves
from steerlens.extraction.reading import Pool, describe, pair_readings, readings
from steerlens.hooks import set_aside
from steerlens.hooks.edits import as_vectors, block_of
from steerlens.models import Model, adapt
from steerlens.models.text import as_texts
from steerlens.pairs import Pairs
from steerlens.vectors import SteeringVector, VectorSet


def extract(
    model: Model,
    pairs: Pairs,
    *,
    layers: Layers = None,
    method: Method = "mean_diff",
    pool: Pool = "last",
    batch_size: int | None = None,
) -> VectorSet:
    """Return a steering vector for each of `layers` (default: all), from one pass over the texts.

    Args:
        method: "mean_diff", "whitened", "pca", "logistic", "gradient", or a function from one
            block's positive and negative activations to a vector. The named methods all have the
            mean difference's norm.
        pool: Read the "last" token, the token at an index, or the mean over the "response".
    """
    adapter = adapt(model)
    if not callable(method):
        check_choice("method", method, get_args(MethodName))
    blocks, read = resolve_layers(adapter, layers), pair_readings(adapter, pairs, pool)
    positive, half = torch.arange(len(read)) < len(pairs.positive), halves(pairs)
    shape = (len(blocks), adapter.d_model)
    moments, gradients = Moments(positive, half, shape), Moments(positive, half, shape)
    kept = None if method in ("mean_diff", "gradient") else torch.empty(len(read), *shape)
    norms = torch.zeros(len(blocks), dtype=torch.float64)
    with set_aside(adapter):
        for indices, pooled, lengths in pooled_batches(adapter, read, blocks, batch_size):
            moments.add(indices, pooled)
            norms += lengths.double().sum(0) / len(read)
            if kept is not None:
                kept[indices] = pooled
        if method == "gradient":
            for indices, features in gradient_batches(adapter, read, blocks, batch_size):
                gradients.add(indices, features)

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

    agreement = [None] * len(blocks)
    if moments.splits:
        cosines = torch.cosine_similarity(directions(0), directions(1), eps=1e-30)
        agreement = cosines.clamp(-1, 1).tolist()
    read_at = describe(adapter, read, pool)
    vectors = (
        SteeringVector(
            values,
            layer,
            resid_norm=norm,
            std=std,
            split_half=split_half,
            model=adapter.name,
            architecture=adapter.architecture,
            method=method if isinstance(method, str) else getattr(method, "__name__", "custom"),
            concept=pairs.concept,
            read_at=read_at,
        )
        for layer, values, norm, std, split_half in zip(
            blocks, directions(None), norms.tolist(), moments.std(), agreement, strict=True
        )
    )
    return VectorSet(vectors, n_layers=adapter.n_layers)


@overload
def calibrate(
    model: Model,
    vec: SteeringVector,
    texts: Pairs | Iterable[str] | None = ...,
    *,
    pool: Pool = ...,
) -> SteeringVector: ...
@overload
def calibrate(
    model: Model, vec: VectorSet, texts: Pairs | Iterable[str] | None = ..., *, pool: Pool = ...
) -> VectorSet: ...
def calibrate(
    model: Model,
    vec: SteeringVector | VectorSet,
    texts: Pairs | Iterable[str] | None = None,
    *,
    pool: Pool = "last",
) -> SteeringVector | VectorSet:
    """Return `vec` with the same values, as a vector of `model` that has a strength.

    The mean residual norm is measured on `texts`; by default, the built-in sentiment sentences.
    """
    adapter = adapt(model)
    vectors = [own.replace(model=adapter.name) for own in as_vectors(vec)]
    blocks = [block_of(adapter, own) for own in vectors]
    source = Pairs.builtin("sentiment") if texts is None else texts
    if isinstance(source, Pairs):
        read = pair_readings(adapter, source, pool)
    else:
        read = readings(adapter, as_texts(source, "text"), pool)
    with set_aside(adapter):
        norms = torch.cat([lengths for *_, lengths in pooled_batches(adapter, read, blocks, None)])
    calibrated = [
        own.replace(layer=block, resid_norm=norm, architecture=adapter.architecture)
        for own, block, norm in zip(vectors, blocks, norms.double().mean(0).tolist(), strict=True)
    ]
    if isinstance(vec, SteeringVector):
        return calibrated[0]
    return VectorSet(calibrated, n_layers=adapter.n_layers)
