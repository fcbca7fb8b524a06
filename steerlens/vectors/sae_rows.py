"""One feature's row of a decoder, read without the rest of the matrix."""

import json
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.torch
from torch import Tensor

from steerlens.errors import FileError, InputError, check_count, listing
from steerlens.vectors.formats.tensor_files import load_torch

MAX_BYTES = 2**38
_MAX_HEADER_BYTES = 2**24
_BY_ROW = ("W_dec", "w_dec")
_BY_COLUMN = "decoder.weight"  # as a torch Linear has it


def decoder_row(file: Path, feature: int) -> Any:
    if file.suffix == ".npz":
        return _numpy_row(file, feature)
    if file.suffix == ".pt":
        return _torch_row(file, feature)
    with file.open("rb") as stream:
        return safetensors_row(stream, feature)


def safetensors_row(stream: IO[bytes], feature: int) -> Tensor:
    """Read from a local or remote file. The library's own slices need the whole file on disk."""
    header_size = int.from_bytes(_bytes_at(stream, 0, 8), "little")
    if header_size > _MAX_HEADER_BYTES:
        raise ValueError("This is no safetensors header.")
    header = json.loads(_bytes_at(stream, 8, header_size))
    decoder = header[_decoder_name(header, _BY_ROW)]
    (count, width), (start, stop) = decoder["shape"], decoder["data_offsets"]
    row_size = (stop - start) // count
    offset = 8 + header_size + start + row_size * check_count("feature", feature, 0, count - 1)
    # The row goes to the library as a file of its own, so that every dtype is read.
    row = {"dtype": decoder["dtype"], "shape": [width], "data_offsets": [0, row_size]}
    row_header = json.dumps({"row": row}).encode()
    lead = len(row_header).to_bytes(8, "little") + row_header
    return safetensors.torch.load(lead + _bytes_at(stream, offset, row_size))["row"]


def _bytes_at(stream: IO[bytes], offset: int, size: int) -> bytes:
    stream.seek(offset)
    if len(data := stream.read(size)) != size:
        raise EOFError
    return data


def _torch_row(file: Path, feature: int) -> Tensor:
    try:
        tensors = load_torch(file, MAX_BYTES, mapped=True)
    except InputError as error:
        raise FileError(f"Cannot load {file}. {error}") from error
    name = _decoder_name(tensors, (*_BY_ROW, _BY_COLUMN))
    rows = tensors[name].T if name == _BY_COLUMN else tensors[name]
    return rows[check_count("feature", feature, 0, len(rows) - 1)].clone()


def _numpy_row(file: Path, feature: int) -> np.ndarray:
    """`numpy.load` would read the whole matrix."""
    with zipfile.ZipFile(file) as archive:
        name = _decoder_name([n.removesuffix(".npy") for n in archive.namelist()], _BY_ROW)
        with archive.open(f"{name}.npy") as stream:
            if np.lib.format.read_magic(stream) == (1, 0):
                (count, width), by_column, dtype = np.lib.format.read_array_header_1_0(stream)
            else:
                (count, width), by_column, dtype = np.lib.format.read_array_header_2_0(stream)
            row, start = check_count("feature", feature, 0, count - 1), stream.tell()
            cells = []
            for column in range(width):
                index = column * count + row if by_column else row * width + column
                cells.append(_bytes_at(stream, start + index * dtype.itemsize, dtype.itemsize))
    return np.frombuffer(b"".join(cells), dtype)


def _decoder_name(names: Collection[str], known: tuple[str, ...]) -> str:
    for name in known:
        if name in names:
            return name
    raise FileError(
        f"The file holds {listing(names)}, and no decoder called {' or '.join(known)}. "
        "Take the feature's row yourself, and call SteeringVector(values, layer)."
    )
