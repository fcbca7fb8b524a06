"""Whether vectors fit a model."""

from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor

from steerlens.errors import InputError, ModelError, check_type
from steerlens.models import Adapter, check_place
from steerlens.models.adapter import short_name
from steerlens.sites import DEFAULT_SITE, Place
from steerlens.vectors.checks import MODULE_OUTPUT
from steerlens.vectors.vector import SteeringVector
from steerlens.vectors.vector_set import VectorSet

Vectors = SteeringVector | VectorSet | Sequence[SteeringVector]

# transformers' and TransformerLens's names for a norm between a block's MLP and the stream.
# Every such model has one after its attention too.
_OUTPUT_NORMS = ("post_feedforward_layernorm", "post_mlp_layernorm", "ln2_post")


def as_vectors(vectors: Vectors) -> list[SteeringVector]:
    """Return one vector or several as a list."""
    listed = as_items(vectors)
    for vec in listed:
        check_type(vec, SteeringVector, "Wrap a tensor as SteeringVector(values, layer).")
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
    width = adapter.d_model
    if vec.site == "z":
        width = adapter.width(Place(adapter.resolve_layer(vec.layer), "z"))
    if vec.d_model != width:
        where = " at z" if vec.site == "z" else ""
        raise ModelError(
            f"This vector has width {vec.d_model}, but the model's is {width}{where}. "
            "Extract a vector from this model."
        )
    if vec.n_heads not in (None, adapter.n_heads):
        raise ModelError(
            f"This vector is for {vec.n_heads} heads, but the model has {adapter.n_heads}. "
            "Extract a vector from this model."
        )
    if vec.model and adapter.name and short_name(vec.model) != adapter.name:
        raise ModelError(
            f"This vector is from the model {vec.model!r}, not {adapter.name!r}. Extract one from "
            "this model, or transfer it on purpose with steerlens.calibrate(model, vec)."
        )
    from_module = MODULE_OUTPUT in (vec.method or "") and vec.site in ("mlp_out", "attn_out")
    if from_module and any(map(_rescales_output, adapter.modules)):
        raise ModelError(
            "This vector is from the output of an MLP or attention module. This model norms or "
            f"scales that output before {vec.site}, so the vector would act in another space. Use "
            "one for the residual stream, or apply it there on purpose as vec.replace(method=None)."
        )


def check_same_space(
    vec: SteeringVector, layers: Sequence[int] | str, sites: Sequence[str]
) -> None:
    """Raise unless `vec` has a meaning at these blocks and sites. Either may be "all"."""
    in_heads, listed = vec.site == "z", [DEFAULT_SITE] if sites == "all" else sites
    if any((site == "z") != in_heads for site in listed):
        raise InputError(
            f"This vector is for {vec.site}. The heads' outputs (z) and the residual stream are "
            "different spaces, even if they are equally wide. Extract a vector at that site."
        )
    if in_heads and tuple(layers) != (vec.layer,):
        raise InputError(
            f"This vector is for the heads of block {vec.layer}, and another block's heads are "
            'another space. Give each block its own, from extract(model, pairs, site="z").'
        )


def check_in_stream(vec: SteeringVector, user: str) -> None:
    """Raise if `vec` is not one direction of the residual stream, which `user` needs."""
    check_type(vec, SteeringVector, f"{user} takes one SteeringVector, such as vectors[9].")
    if vec.site == "z":
        raise InputError(
            f"{user} needs a direction in the residual stream, and this vector is for the heads' "
            "outputs (z). Extract one at another site."
        )


def _rescales_output(module: object) -> bool:
    scaled = getattr(module, "residual_multiplier", 1) != 1
    return scaled or any(hasattr(module, name) for name in _OUTPUT_NORMS)
