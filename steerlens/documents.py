"""A versioned record in a safetensors file: JSON in its header, and long lists as its tensors."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors
import safetensors.numpy

from steerlens.errors import FileError, check_version
from steerlens.files import PathLike, readable_file, reported_as_damage, write_bytes

Loaded = TypeVar("Loaded")

_TENSOR = "$tensor"


def write_document(path: PathLike, kind: str, version: int, fields: Mapping[str, Any]) -> None:
    if str(path).lower().endswith(".gguf"):
        raise FileError(f"GGUF holds only vectors, and no {kind}. End the name in .safetensors.")
    tensors: dict[str, np.ndarray] = {}

    def hoisted(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: hoisted(item) for name, item in value.items()}
        if not isinstance(value, list | tuple):
            return value
        if value and all(isinstance(item, float) for item in value):
            name = str(len(tensors))
            tensors[name] = np.array(value)
            return {_TENSOR: name}
        return [hoisted(item) for item in value]

    header = json.dumps({"version": version, **hoisted(fields)})
    write_bytes(path, safetensors.numpy.save(tensors, {f"steerlens.{kind}": header}))


def holds(path: PathLike, kind: str) -> bool:
    """Whether `path` is a file with such a record. Whatever else it is, its own reader will say."""
    try:
        with safetensors.safe_open(Path(path).expanduser(), "np") as stored:
            return f"steerlens.{kind}" in (stored.metadata() or {})
    except (OSError, safetensors.SafetensorError):
        return False


def read_document(
    path: PathLike, kind: str, version: int, build: Callable[[dict[str, Any]], Loaded]
) -> Loaded:
    file = readable_file(path, max_bytes=None)  # Whatever was written opens.
    with reported_as_damage(file, f"a saved {kind}"), safetensors.safe_open(file, "np") as stored:
        if (header := (stored.metadata() or {}).get(f"steerlens.{kind}")) is None:
            raise FileError(f"{file} holds no {kind}. Open a file of vectors with load_vectors.")

        def filled(entry: dict[str, Any]) -> Any:
            return stored.get_tensor(entry[_TENSOR]).tolist() if _TENSOR in entry else entry

        fields = json.loads(header, object_hook=filled)
        check_version(str(file), fields.pop("version"), version)
        return build(fields)
