"""Tensors that other tools saved: alone, stacked or in a dict. No file may run code."""

import json
import pickle
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from steerlens.errors import InputError, listing
from steerlens.files import check_zip
from steerlens.vectors.formats.contents import MAX_BYTES, Contents

Key = str | int | None
Row = int | Sequence[int] | None

_PICKLED = (
    "It holds pickled Python objects, and loading those could run code. Where the file was made, "
    "save the plain tensor with torch.save(tensor, path) or numpy.save(path, array)."
)
_NEW_ARRAY = np.empty(0).__reduce__()[0]
# What unpickling an array of floats calls, under NumPy 1's and 2's names. Never the object dtype.
_NUMPY: list[Any] = [
    *((_NEW_ARRAY, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    np.ndarray,
    np.dtype,
    *(type(np.dtype(name)) for name in ("f2", "f4", "f8", "i4", "i8")),
]


def load_torch(file: Path) -> Any:
    """What `torch.save` wrote, from any device, on the CPU."""
    check_zip(file, MAX_BYTES)
    try:
        with file.open("rb") as stream, torch.serialization.safe_globals(_NUMPY):
            return torch.load(stream, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        # torch raises the same class for a forbidden object and for bytes that are no pickle.
        if "GLOBAL" in str(error) or "ObjectDType" in str(error) or _is_plain_pickle(file):
            raise InputError(_PICKLED) from error
        raise


def load_numpy(file: Path) -> Any:
    """What `numpy.save` or `numpy.savez` wrote."""
    try:
        if file.suffix.lower() == ".npy":
            # Mapped, so that a damaged header cannot ask for more memory than the file has bytes.
            return np.array(np.lib.format.open_memmap(file, mode="r"))
        check_zip(file, MAX_BYTES)
        with file.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as arrays:
            return dict(arrays)
    except ValueError as error:
        if re.search("Python objects|Object arrays", str(error)):
            raise InputError(_PICKLED) from error
        raise


def load_svec(file: Path) -> Any:
    """JSON that has `directions` by block."""
    directions = json.loads(file.read_bytes())["directions"]
    return {block: np.array(values, float) for block, values in directions.items()}


def contents_of(data: Any, key: Key, row: Row) -> Contents:
    """The vectors in `data`. Only a dict with numbers for keys says which blocks they are for."""
    if key is not None:
        named = {str(name): own for name, own in data.items()} if isinstance(data, Mapping) else {}
        if str(key) not in named:
            raise InputError(f"It has no key {key!r}. Its keys are [{listing(named)}].")
        data = named[str(key)]
    if not isinstance(data, Mapping):
        return Contents([{"values": _one_vector(data, row), "layer": None}])
    if all(re.fullmatch(r"-?\d+", str(name)) for name in data):
        return Contents([{"values": _one_vector(v, row), "layer": int(n)} for n, v in data.items()])
    if len(data) > 1:
        raise InputError(f"It holds {listing(data)}. Choose one with key=.")
    return contents_of(next(iter(data.values())), None, row)


def _one_vector(data: Any, row: Row) -> Any:
    if isinstance(data, list | tuple) and data and hasattr(data[0], "shape"):
        data = torch.stack([torch.as_tensor(item) for item in data])
    if not isinstance(data, torch.Tensor | np.ndarray):
        raise InputError(f"It holds a {type(data).__name__}, not a tensor. Save the tensor alone.")
    shape = list(data.shape)
    for index in () if row is None else row if isinstance(row, Sequence) else [row]:
        if data.ndim < 2 or index not in range(-len(data), len(data)):
            raise InputError(f"Its tensor has the shape {shape}, and so no row {row!r}.")
        data = data[index]
    # A vector is often saved as [1, d_model] or [1, 1, d_model], ready to broadcast.
    if data.ndim == 0 or any(size != 1 for size in data.shape[:-1]):
        raise InputError(
            f"It holds a tensor of shape {shape}, not one [d_model] vector. Choose one with row=, "
            "and give its block with layer=: tools differ in whether row 0 is the embedding."
        )
    return data[(0,) * (data.ndim - 1)]


def _is_plain_pickle(file: Path) -> bool:
    """Whether `pickle.dump` wrote the file: torch.save uses protocol 2, which has no frames."""
    with file.open("rb") as stream:
        head = stream.read(3)
    return head[:1] == pickle.PROTO and head[2:] == pickle.FRAME
