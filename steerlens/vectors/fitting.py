"""Whether vectors fit a model."""

from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor

from steerlens.errors import InputError, ModelError
from steerlens.models import Adapter, check_place
from steerlens.models.adapter import short_name
from steerlens.vectors.vector import SteeringVector
from steerlens.vectors.vector_set import VectorSet

Vectors = SteeringVector | VectorSet | Sequence[SteeringVector]


def as_vectors(vectors: Vectors) -> list[SteeringVector]:
    """Return one vector or several as a list."""
    listed = as_items(vectors)
    for vec in listed:
        if not isinstance(vec, SteeringVector):
            raise InputError(
                f"Expected a SteeringVector, not {type(vec).__name__}. "
                "Wrap a tensor as SteeringVector(values, layer)."
            )
    return listed


def as_items(given: object) -> list:
    """The members of a set, list or dict of vectors, or the one thing that was given."""
    items = given.values() if isinstance(given, Mapping) else given
    if not isinstance(items, Iterable) or isinstance(items, Tensor | str):
        return [items]
    if not (listed := list(items)):
        raise InputError("There are no vectors. Give at least one.")
    return listed


def fitted(adapter: Adapter, vec: SteeringVector) -> SteeringVector:
    """Return `vec` with its block counted from 0, or raise if it does not belong to this model."""
    check_belongs(adapter, vec)
    adapter.resolve_layer(vec.layer)
    vec = vec.counted_from_start(adapter.n_layers)
    check_place(adapter, vec.place)
    return vec


def check_belongs(adapter: Adapter, vec: SteeringVector) -> None:
    if vec.d_model != adapter.d_model:
        raise ModelError(
            f"This vector has width {vec.d_model}, but the model's is {adapter.d_model}. "
            "Extract a vector from this model."
        )
    if vec.model and adapter.name and short_name(vec.model) != adapter.name:
        raise ModelError(
            f"This vector is from the model {vec.model!r}, not {adapter.name!r}. Extract one from "
            "this model, or transfer it on purpose with steerlens.calibrate(model, vec)."
        )
