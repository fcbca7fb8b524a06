"""GGUF control vectors, as llama.cpp and repeng use them. `direction.N` is block N's vector."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from steerlens.errors import InputError
from steerlens.sites import DEFAULT_SITE, Place
from steerlens.vectors.formats.contents import Contents

_ARCHITECTURE = "controlvector"
_MODEL_HINT = "controlvector.model_hint"
_LAYER_COUNT = "controlvector.layer_count"
_HEADER = "steerlens.header"
# repeng's importer needs some model hint.
_NO_HINT = "unknown"
_DIRECTION = re.compile(r"direction\.(\d+)")
_FLOATS = ("F16", "F32", "F64")


class _BoundedReader(gguf.GGUFReader):
    """GGUFReader reads nothing past the file's end, so a damaged array length loops forever."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        data = super()._get(offset, dtype, count, override_order)
        if len(data) != count:
            raise EOFError
        return data


def check_exportable(places: Sequence[Place], drop_block_0: bool) -> None:
    """Raise unless llama.cpp accepts these vectors, or dropping the rest was asked for."""
    layers = [place.layer for place in places]
    if (site := places[0].site) != DEFAULT_SITE:
        raise InputError(
            f"llama.cpp adds a control vector to a block's output, and this one is for {site}. "
            "Save it as .safetensors."
        )
    if min(layers) < 0:
        raise InputError(
            f"GGUF cannot count block {min(layers)} from the end. "
            "Save VectorSet([vec], n_layers=model.cfg.n_layers), which resolves it."
        )
    if layers == [0]:
        raise InputError(
            "llama.cpp rejects a control vector for block 0, and there is no other block to save. "
            "Use a later block, or save as .safetensors."
        )
    if 0 in layers and not drop_block_0:
        raise InputError(
            "llama.cpp rejects a control vector file that has block 0. "
            "Pass drop_block_0=True to leave it out, or save as .safetensors."
        )


def write(file: Path, contents: Contents) -> None:
    """Write one float32 tensor a block. steerlens's fields go in keys that other tools skip."""
    hints = (fields["architecture"] for fields in contents.vectors)
    writer = gguf.GGUFWriter(file, _ARCHITECTURE)
    try:
        writer.add_string(_MODEL_HINT, next(filter(None, hints), _NO_HINT))
        writer.add_uint32(_LAYER_COUNT, len(contents.vectors))
        writer.add_string(_HEADER, contents.header())
        for fields in contents.vectors:
            writer.add_tensor(f"direction.{fields['layer']}", np.array(fields["values"], "f4"))
            if fields["std"] is not None:
                # Not a tensor, since llama.cpp accepts only directions. Not an array, since
                # GGUFReader builds an object for each element.
                writer.add_string(_std_key(fields), np.array(fields["std"], "<f4").tobytes().hex())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def read(file: Path) -> Contents:
    """Read a control vector from any tool."""
    reader = _BoundedReader(file)
    if (architecture := _text(reader, "general.architecture")) != _ARCHITECTURE:
        raise InputError(
            f"Its architecture is {architecture!r}, not {_ARCHITECTURE!r}. "
            "Give a control vector, not a model."
        )
    directions = [_direction(tensor) for tensor in reader.tensors]
    if (header := _text(reader, _HEADER)) is None:
        hint = _text(reader, _MODEL_HINT)
        labels = {
            "architecture": None if hint == _NO_HINT else hint,
            "method": _text(reader, "controlvector.method"),
        }
        return Contents([direction | labels for direction in directions])
    contents = Contents.from_header(header)
    for fields, direction in zip(contents.vectors, directions, strict=True):
        if fields["layer"] != direction["layer"]:
            raise InputError("Its tensors are not the blocks that its header lists. Save it again.")
        fields["values"] = direction["values"]
        if std := _text(reader, _std_key(fields)):
            fields["std"] = np.frombuffer(bytes.fromhex(std), "<f4")
    return contents


def _direction(tensor: gguf.ReaderTensor) -> dict[str, Any]:
    if not (name := _DIRECTION.fullmatch(tensor.name)):
        raise InputError(
            f"It holds the tensor {tensor.name!r}, and a control vector has only direction.N. "
            "Export it again with only those."
        )
    # A quantised tensor's data is raw bytes, which would pass for numbers.
    if tensor.tensor_type.name not in _FLOATS:
        raise InputError(
            f"{tensor.name} is stored as {tensor.tensor_type.name}. Export it again as float32."
        )
    return {"values": np.array(tensor.data), "layer": int(name[1])}


def _text(reader: gguf.GGUFReader, key: str) -> str | None:
    field = reader.get_field(key)
    if field is None or field.types != [gguf.GGUFValueType.STRING]:
        return None
    return bytes(field.parts[-1]).decode()


def _std_key(fields: dict[str, Any]) -> str:
    return f"steerlens.std.{fields['layer']}"
