"""Files that hold one tensor and no block number: .pt and .npy. Neither may run code."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from steerlens.errors import InputError
from steerlens.vectors.formats.contents import MAX_BYTES, Contents

_PICKLED = (
    "It holds pickled Python objects, and loading those could run code. Where the file was made, "
    "save the plain tensor with torch.save(tensor, path) or numpy.save(path, array)."
)


def read_pt(file: Path) -> Contents:
    """Read a tensor that `torch.save` wrote, from any device, onto the CPU."""
    _check_unpacked_size(file)
    try:
        with file.open("rb") as stream:
            data = torch.load(stream, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        # torch raises the same class for a forbidden object and for bytes that are no pickle.
        if "GLOBAL" in str(error) or _is_plain_pickle(file):
            raise InputError(_PICKLED) from error
        raise
    if not isinstance(data, torch.Tensor):
        raise InputError(
            f"It holds a {type(data).__name__}, not one tensor. Load it with torch.load and call "
            "SteeringVector(values, layer) on the tensor you need."
        )
    return _one_vector(data)


def read_npy(file: Path) -> Contents:
    """Read an array that `numpy.save` wrote."""
    try:
        # Mapped, so that a damaged header cannot ask for more memory than the file has bytes.
        data = np.lib.format.open_memmap(file, mode="r")
    except ValueError as error:
        if "Python objects" in str(error):
            raise InputError(_PICKLED) from error
        raise
    return _one_vector(np.array(data))


def _one_vector(data: Any) -> Contents:
    # A vector is often saved as [1, d_model] or [1, 1, d_model], ready to broadcast.
    if data.ndim == 0 or any(size != 1 for size in data.shape[:-1]):
        raise InputError(
            f"It holds a tensor of shape {list(data.shape)}, not one [d_model] vector. Load it "
            "yourself and call SteeringVector(values, layer) on each row you need."
        )
    return Contents([{"values": data[(0,) * (data.ndim - 1)], "layer": None}])


def _is_plain_pickle(file: Path) -> bool:
    """Whether `pickle.dump` wrote the file: torch.save uses protocol 2, which has no frames."""
    with file.open("rb") as stream:
        head = stream.read(3)
    return head[:1] == pickle.PROTO and head[2:] == pickle.FRAME


def _check_unpacked_size(file: Path) -> None:
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise InputError(
                    f"It unpacks to more than {MAX_BYTES // 2**20} MiB. Save only the vector."
                )
