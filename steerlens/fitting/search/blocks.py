"""Between vectors, and the table of values with a row for each block that a search works on."""

from collections.abc import Iterable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from steerlens.fitting.search.trials import Values
from steerlens.sites import Place
from steerlens.vectors import SteeringVector, VectorSet


def places_of(vectors: VectorSet) -> list[Place]:
    return [vec.place for vec in vectors.values()]


def values_of(vectors: VectorSet) -> Values:
    return torch.stack([vec.values for vec in vectors.values()])


def norms_of(vectors: VectorSet) -> Float[Tensor, " place"]:
    return torch.tensor(
        [vec.resid_norm for vec in vectors.values()], dtype=torch.float32, device="cpu"
    )


def filled(like: VectorSet, values: Values, **fields: Any) -> VectorSet:
    """The vectors of `like` with other values. A block that was given no sign is left out."""
    each = zip(like.values(), values, strict=True)
    vectors = [vec.replace(values=row, **fields) for vec, row in each if row.any()]
    return VectorSet(vectors, like.n_layers)


def as_asked(vectors: VectorSet, layers: object) -> SteeringVector | VectorSet:
    """One vector if one block was named, and a set for any list of blocks."""
    return vectors if isinstance(layers, Iterable) else next(iter(vectors.values()))
