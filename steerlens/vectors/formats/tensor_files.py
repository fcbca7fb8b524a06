"""Open the files in which other tools save tensors. No file may run code."""

import json
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from steerlens.errors import InputError
from steerlens.files import check_zip
from steerlens.vectors.formats.contents import MAX_BYTES, Contents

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


def load_torch(file: Path, max_bytes: int | None = None, mapped: bool = False) -> Any:
    """What `torch.save` wrote, from any device, on the CPU. `mapped` tensors are read when used."""
    check_zip(file, max_bytes or MAX_BYTES)
    try:
        with file.open("rb") as stream, torch.serialization.safe_globals(_NUMPY):
            if mapped and zipfile.is_zipfile(file):
                return torch.load(file, map_location="cpu", weights_only=True, mmap=True)
            return torch.load(stream, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        # torch raises the same class for a forbidden object and for bytes that are no pickle.
        if "GLOBAL" in str(error) or "ObjectDType" in str(error) or _is_plain_pickle(file):
            raise InputError(_PICKLED) from error
        raise


def load_numpy(file: Path) -> Any:
    """What `numpy.save` or `numpy.savez` wrote."""
    try:
        if not zipfile.is_zipfile(file):
            # Mapped, so that a damaged header cannot ask for more memory than the file has bytes.
            return np.array(np.lib.format.open_memmap(file, mode="r"))
        check_zip(file, MAX_BYTES)
        with file.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as arrays:
            return dict(arrays)
    except ValueError as error:
        if re.search("Python objects|Object arrays", str(error)):
            raise InputError(_PICKLED) from error
        raise


def load_json(file: Path) -> Any:
    """Lists of numbers, or what `SteeringVector.to_dict` gave."""
    data = json.loads(file.read_bytes())
    if isinstance(data, dict) and {"version", "values", "layer"} <= data.keys():
        return Contents([data])
    return data


def _is_plain_pickle(file: Path) -> bool:
    """Whether `pickle.dump` wrote the file: torch.save uses protocol 2, which has no frames."""
    with file.open("rb") as stream:
        head = stream.read(3)
    return head[:1] == pickle.PROTO and head[2:] == pickle.FRAME
