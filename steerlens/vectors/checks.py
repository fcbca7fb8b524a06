"""Checks on the fields of a vector, and on what is still true when several are combined."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from numbers import Integral, Real
from operator import or_
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from steerlens.data import Labelled, Pairs
from steerlens.data.fingerprints import Fingerprint
from steerlens.errors import InputError, check_choice, check_count

if TYPE_CHECKING:
    from steerlens.vectors.vector import SteeringVector

MAX_WIDTH = 2**20
MAX_BLOCKS = 10_000
FULL_WIDTH_KINDS = ("dense", "random", "shuffled", "unrelated")
KINDS = (*FULL_WIDTH_KINDS, "top_k", "one_bit", "random_k", "compressed", "trained", "mixed")
MODULE_OUTPUT = "module output"
"""In a vector's `method`: it is from what the MLP or attention module itself returns. Some models
norm or scale that before it joins the stream, which is where `mlp_out` and `attn_out` lie."""
# Residual norms measured on two sets of texts differ a little. Past this, neither fits a sum.
_RESID_NORM_TOLERANCE = 0.1
# Values are float32, so directions that differ by less than this differ by rounding alone.
_ROUNDING = 1e-6
_REMEDIES = {
    "d_model": "Use vectors from one model.",
    "layer": "To steer at both blocks, attach VectorSet([a, b]).",
    "site": "To steer at both sites, attach [a, b].",
}


def check_coordinates(name: str, data: Any) -> Float[Tensor, "d_model"]:
    """Return `data` as a finite, one-dimensional float32 tensor on the CPU."""
    try:
        if not isinstance(data, Tensor):
            # Through float64, because torch takes neither reversed nor big-endian arrays.
            data = torch.from_numpy(np.asarray(data).astype(np.float64, casting="same_kind"))
        if data.is_complex() or data.is_meta or data.is_quantized:
            raise TypeError("it is complex, quantised or on the meta device")
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{name} must be a tensor, array or list of real numbers ({error})."
        ) from error
    if data.ndim != 1 or not 1 <= len(data) <= MAX_WIDTH:
        raise InputError(
            f"{name} must have the shape [d_model], with 1 to {MAX_WIDTH:,} coordinates, "
            f"not {list(data.shape)}. Select one block's vector."
        )
    tensor = data.detach().to("cpu", torch.float32).to_dense()
    if len(broken := (~tensor.isfinite()).nonzero()):
        raise InputError(
            f"{name} has NaN or infinity at {len(broken):,} of {len(tensor):,} coordinates, first "
            f"at {int(broken[0])}. Look for an overflow or a division by zero where it was made."
        )
    return tensor


def count_coordinates(values: Float[Tensor, "d_model"], kind: str, k: int | None) -> int:
    """The k of a vector of this kind, once `kind` and `k` are known to fit the values."""
    check_choice("kind", kind, KINDS)
    if kind == "one_bit" and not is_one_bit(values):
        raise InputError(
            "kind='one_bit' needs non-zero values of equal magnitude. "
            "Give another kind, or call .one_bit(k)."
        )
    count = len(values) if kind in FULL_WIDTH_KINDS else int(values.count_nonzero())
    if k is not None and check_count("k", k, 0) != count:
        raise InputError(
            f"k={k} does not fit: this {kind} vector has k={count}. "
            "Leave k out, or call .top_k(k) to keep k coordinates."
        )
    return count


def is_one_bit(values: Float[Tensor, "d_model"]) -> bool:
    """Whether all non-zero values have the same magnitude."""
    return len(values[values != 0].abs().unique()) <= 1


def check_layer(layer: object) -> int:
    """Return a block number as an int. A negative one counts from the model's end."""
    if isinstance(layer, Integral) and not isinstance(layer, bool) and abs(int(layer)) < MAX_BLOCKS:
        return int(layer)
    raise InputError(
        f"layer must be a block number below {MAX_BLOCKS:,}, such as 9 or -1, not {layer!r}."
    )


def is_number(value: object) -> bool:
    """Whether `value` is one real number, from Python, NumPy or torch."""
    if isinstance(value, Tensor | np.ndarray) and value.ndim == 0:
        value = value.item()
    return isinstance(value, Real) and not isinstance(value, bool)


def check_number(name: str, value: Any) -> float:
    """Return `value` as a float, or raise if it is not one finite number."""
    if not is_number(value) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, not {value!r}.")
    return float(value)


def check_text(name: str, value: object) -> str | None:
    """Return `value` if it is a string or None."""
    if value is None or isinstance(value, str):
        return value
    raise InputError(f"{name} must be a string or None, not {type(value).__name__}.")


def pool_as_json(value: object) -> str:
    """Return a name, an index or a stored token choice as JSON."""
    if isinstance(value, Mapping):
        return as_json("pool", value)
    return json.dumps(int(value) if isinstance(value, Integral) else check_text("pool", value))


def as_json(name: str, value: Mapping[str, Any] | None) -> str:
    """Return options as JSON, which cannot be edited in place and compares by value."""
    try:
        return json.dumps(None if value is None else dict(value), sort_keys=True)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a dict of values that JSON can hold, or None.") from error


def check_resid_norm(value: object) -> float | None:
    """Return a residual norm as a positive float, or None if it is unknown."""
    if value is None:
        return None
    if (norm := check_number("resid_norm", value)) <= 0:
        raise InputError(f"resid_norm is a norm and must be above 0, not {norm}.")
    return norm


def check_n_heads(value: object, width: int) -> int | None:
    """Return the number of heads that share a vector of this width, or None if it is unknown."""
    if value is None:
        return None
    if width % (count := check_count("n_heads", value)):
        raise InputError(f"{count} heads cannot share {width} coordinates. Check n_heads.")
    return count


def check_split_half(value: object) -> float | None:
    """Return a split-half cosine as a float, or None if it is unknown."""
    if value is None:
        return None
    # A float32 cosine can round to just past 1.
    if abs(cosine := check_number("split_half", value)) > 1.001:
        raise InputError(f"split_half is a cosine and must be from -1 to 1, not {cosine}.")
    return max(-1.0, min(1.0, cosine))


def check_std(data: Any, d_model: int) -> Float[Tensor, "d_model"]:
    """Return per-coordinate standard deviations for a vector of width `d_model`."""
    std = check_coordinates("std", data)
    if len(std) != d_model:
        raise InputError(
            f"std has {len(std)} coordinates but values has {d_model}. Give a matching std or None."
        )
    if (std < 0).any():
        raise InputError("std holds standard deviations, so none of it can be negative.")
    return std


def check_shared(vectors: Sequence["SteeringVector"], name: str, action: str) -> Any:
    """Return the one known value of the field `name`, or raise if the vectors disagree on it."""
    known = sorted({getattr(vector, name) for vector in vectors} - {None})
    if len(known) > 1:
        relabel = f"If they are the same, relabel one with vec.replace({name}=...)."
        noun = "width" if name == "d_model" else name
        raise InputError(
            f"Cannot {action} vectors of different {noun}s "
            f"({' and '.join(map(repr, known))}). {_REMEDIES.get(name, relabel)}"
        )
    return known[0] if known else None


def check_comparable(vectors: Sequence["SteeringVector"], action: str) -> None:
    """Raise unless the vectors lie in one space: a residual stream, or one block's heads."""
    check_shared(vectors, "d_model", action)
    if len({vector.layer if vector.site == "z" else None for vector in vectors}) > 1:
        raise InputError(
            f"Cannot {action} a vector for one block's heads (z) with one for another block's, or "
            "for the residual stream. They are different spaces, so use vectors from one."
        )


def sum_fields(a: "SteeringVector", b: "SteeringVector") -> dict[str, Any]:
    """The fields of a + b."""
    shared = ("d_model", "architecture", "layer", "site", "model", "n_heads")
    fields = {name: check_shared([a, b], name, "add or subtract") for name in shared}
    del fields["d_model"]
    for name in ("method", "concept", "read_at", "pool", "chat"):
        if getattr(a, name) == getattr(b, name):
            fields[name] = getattr(a, name)
    if "method" not in fields and MODULE_OUTPUT in f"{a.method} {b.method}":
        fields["method"] = MODULE_OUTPUT
    if a.std is not None and b.std is not None and torch.equal(a.std, b.std):
        fields["std"] = a.std
    norms = [vec.resid_norm for vec in (a, b) if vec.resid_norm]
    if norms and math.isclose(min(norms), max(norms), rel_tol=_RESID_NORM_TOLERANCE):
        fields["resid_norm"] = sum(norms) / len(norms)
    return fields | {
        "values": a.values + b.values,
        "kind": "dense" if a.kind == b.kind == "dense" else "mixed",
        "fingerprint": joint_record([a, b]).stored(),
    }


def orthogonal_fields(vec: "SteeringVector", others: Sequence["SteeringVector"]) -> dict[str, Any]:
    """The fields of `vec` that change when the span of `others` is taken out of it."""
    check_comparable([vec, *others], "combine")
    check_shared([vec, *others], "model", "combine")
    units = torch.stack([other.unit for other in others]).double()
    _, sizes, directions = torch.linalg.svd(units, full_matrices=False)
    basis = directions[sizes > _ROUNDING * sizes[0]]
    values = vec.values.double()
    rest = values - basis.T @ (basis @ values)
    if rest.norm() <= _ROUNDING * vec.norm:
        raise InputError(
            "This vector lies in the span of the others, so nothing is left of it. "
            "Check that it is not one of them."
        )
    return {
        "values": rest,
        "kind": "dense" if vec.kind == "dense" else "mixed",
        "split_half": None,
        "fingerprint": joint_record([vec, *others]).stored(),
    }


def held_out(
    pairs: Pairs | Labelled | Iterable[Iterable[str]], vectors: Iterable["SteeringVector"]
) -> list[bool | None]:
    """For each pair: True if no vector saw either text, False if one did, None if it is unknown.

    `pairs` may also be its stored `Pairs.digests`. Unpaired and labelled texts get one answer each.
    """
    record = joint_record(vectors)
    digests = pairs.digests if isinstance(pairs, Pairs | Labelled) else pairs
    return [record.lacks(row) for row in digests]


def joint_record(vectors: Iterable["SteeringVector"]) -> Fingerprint:
    """Every text that any of the vectors came from."""
    distinct = {vec.fingerprint for vec in vectors} or {None}
    return reduce(or_, map(Fingerprint.parse, distinct))
