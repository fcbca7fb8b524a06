"""Find the vectors among the tensors that another tool saved: alone, stacked or in a dict."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from steerlens.errors import InputError, brief, listing
from steerlens.sites import SITES
from steerlens.vectors.formats.contents import Contents
from steerlens.vectors.hook_names import MODULE_OUTPUT, place_named

EntryKey = str | int | None
StackRow = int | Sequence[int] | None


class Selection(NamedTuple):
    """What the user said about which tensors to read."""

    key: EntryKey = None
    row: StackRow = None
    first_layer: int | None = None


def contents_of(data: Any, selection: Selection) -> Contents:
    """The vectors in what a file holds. Only a dict's keys can say which blocks they are for."""
    if isinstance(data, Contents):
        if selection != Selection():
            raise InputError(
                "It lists its blocks, so choose with layer=, not key=, row= or first_layer=."
            )
        return data
    key, row, first_layer = selection
    if key is not None:
        data = _entry(data, key)
    if not isinstance(data, Mapping):
        tensor = _indexed(data, row)
        if first_layer is not None:
            return Contents(_stacked(tensor, first_layer))
        return Contents([{"values": _one_vector(tensor), "layer": None}])
    places: list[Any] = [_place_fields(str(name)) for name in data]
    if all(places):
        vectors = [
            {"values": _one_vector(_indexed(entry, row)), **place}
            for entry, place in zip(data.values(), places, strict=True)
        ]
        return contents_of(Contents(vectors), Selection(first_layer=first_layer))
    if len(data) > 1 and "directions" not in data:  # repeng's name for the vectors, beside labels
        raise InputError(f"It holds {listing(data)}. Choose one with key=.")
    name = "directions" if "directions" in data else next(iter(data))
    try:
        return contents_of(data[name], Selection(None, row, first_layer))
    except InputError as error:
        raise InputError(f"Its entry {brief(name)} was read. {error}") from error


def _entry(data: Any, key: EntryKey) -> Any:
    entries = {str(name): data[name] for name in data} if isinstance(data, Mapping) else {}
    if str(key) not in entries:
        raise InputError(f"It has no key {key!r}. Its keys are [{listing(entries)}].")
    return entries[str(key)]


def _place_fields(name: str) -> dict[str, Any] | None:
    """What a key says of its vector: a block's number, or a hook's or module's name."""
    if found := re.fullmatch(r"(?:layer_?|block_?)?(-?\d+)", name):
        return {"layer": int(found[1])}
    if (place := place_named(name)) is None or place.site not in SITES:
        return None
    method = MODULE_OUTPUT if place.module_output else None
    return {"layer": place.layer, "site": place.site, "method": method}


def _indexed(data: Any, row: StackRow) -> Any:
    """`data` as a tensor or array, and within it the `row`."""
    if isinstance(data, list | tuple) and data:
        data = _from_list(data)
    if not isinstance(data, torch.Tensor | np.ndarray):
        raise InputError(f"It holds a {type(data).__name__}, not a tensor. Save the tensor alone.")
    shape = list(data.shape)
    if row is None:
        return data
    for index in row if isinstance(row, Sequence) else [row]:
        if data.ndim < 2 or index not in range(-len(data), len(data)):
            raise InputError(f"Its tensor has the shape {shape}, and so no row {row!r}.")
        data = data[index]
    return data


def _from_list(items: Sequence[Any]) -> Any:
    try:
        if hasattr(items[0], "shape"):
            return torch.stack([torch.as_tensor(item) for item in items])
        return np.array(items, float)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            "It holds a list that is not of numbers, or whose rows differ in length. "
            "Save one tensor, or a dict of them by block."
        ) from error


def _one_vector(tensor: Any) -> Any:
    # A vector is often saved as [1, d_model] or [1, 1, d_model], ready to broadcast.
    if tensor.ndim == 0 or any(size != 1 for size in tensor.shape[:-1]):
        raise InputError(
            f"It holds a tensor of shape {list(tensor.shape)}, not one [d_model] vector. Choose "
            "one with row= and give its block with layer=, or read a row for each block with "
            "first_layer=0. Tools differ in whether row 0 is the embedding: if so, give -1."
        )
    return tensor[(0,) * (tensor.ndim - 1)]


def _stacked(tensor: Any, first_layer: int) -> list[dict[str, Any]]:
    if tensor.ndim < 2 or sum(size != 1 for size in tensor.shape[:-1]) > 1:
        raise InputError(
            f"It holds a tensor of shape {list(tensor.shape)}, not [blocks, d_model]. Give one "
            "vector's block with layer=, or choose one stack with row=."
        )
    rows = enumerate(tensor.reshape(-1, tensor.shape[-1]), first_layer)
    return [{"values": values, "layer": layer} for layer, values in rows if layer >= 0]
