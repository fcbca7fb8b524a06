"""`calibrate`: measure the norm that gives a vector a strength."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from steerlens.data import Pairs
from steerlens.data.texts import as_texts
from steerlens.data.tokenizing import encode
from steerlens.engine.pooling import block_norms, pooled_batches
from steerlens.engine.reading import Reading
from steerlens.models import Model, adapt
from steerlens.vectors import SteeringVector, VectorSet
from steerlens.vectors.fitting import as_vectors, fitted

Calibrated = TypeVar("Calibrated", SteeringVector, VectorSet)


def calibrate(
    model: Model, vec: Calibrated, texts: Pairs | Iterable[str] | None = None
) -> Calibrated:
    """Return `vec` with the same values, as a vector of `model` that has a strength.

    The block's norm is measured on `texts`; by default, the built-in sentiment sentences.
    """
    adapter = adapt(model)
    vectors = [fitted(adapter, vector.replace(model=adapter.name)) for vector in as_vectors(vec)]
    source = Pairs.builtin("sentiment") if texts is None else texts
    if isinstance(source, Pairs):
        source = [text.without(source.unread_suffix) for text in source.texts]
    read = [Reading(ids, range(1), len(ids)) for ids in encode(adapter, as_texts(source, "text"))]
    batches = pooled_batches(adapter, read, [vector.place for vector in vectors], norms=True)
    norms = block_norms([text for batch in batches for text in batch.token_norms])
    calibrated = [
        vector.replace(resid_norm=norm, architecture=adapter.architecture, n_heads=adapter.n_heads)
        for vector, norm in zip(vectors, norms, strict=True)
    ]
    if isinstance(vec, SteeringVector):
        return calibrated[0]
    return VectorSet(calibrated, n_layers=adapter.n_layers)
