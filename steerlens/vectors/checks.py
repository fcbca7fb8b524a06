"""Checks on the fields of a vector."""

import json
import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from steerlens.errors import InputError, check_choice, check_count

MAX_WIDTH = 2**20
MAX_BLOCKS = 10_000
FULL_WIDTH_KINDS = ("dense", "random", "shuffled", "unrelated")
KINDS = (*FULL_WIDTH_KINDS, "top_k", "one_bit", "random_k", "compressed", "trained", "mixed")
MODULE_OUTPUT = "module output"
"""In a vector's `method`: it is from what the MLP or attention module itself returns. Some models
norm or scale that before it joins the stream, which is where `mlp_out` and `attn_out` lie."""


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
