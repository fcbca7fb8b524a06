"""A versioned record in a safetensors file: JSON in its header, and long lists as its tensors."""

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import safetensors
import safetensors.numpy

from steerlens.errors import FileError, check_version
from steerlens.files import PathLike, atomic_path, readable_file, reported_as_damage

Loaded = TypeVar("Loaded")

_MAX_BYTES = 2**28
_TENSOR = "$tensor"


def write_document(path: PathLike, kind: str, version: int, fields: Mapping[str, Any]) -> None:
    tensors: dict[str, np.ndarray] = {}

    def hoisted(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: hoisted(own) for name, own in value.items()}
        if not isinstance(value, list | tuple):
            return value
        if value and all(isinstance(own, float) for own in value):
            tensors[name := str(len(tensors))] = np.array(value)
            return {_TENSOR: name}
        return [hoisted(own) for own in value]

    header = json.dumps({"version": version, **hoisted(fields)})
    with atomic_path(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save(tensors, {f"steerlens.{kind}": header}))


def read_document(
    path: PathLike, kind: str, version: int, build: Callable[[dict[str, Any]], Loaded]
) -> Loaded:
    file = readable_file(path, _MAX_BYTES)
    with reported_as_damage(file, f"a saved {kind}"), safetensors.safe_open(file, "np") as stored:
        if (header := (stored.metadata() or {}).get(f"steerlens.{kind}")) is None:
            raise FileError(f"{file} holds no {kind}. Open a file of vectors with load_vectors.")

        def filled(own: dict[str, Any]) -> Any:
            return stored.get_tensor(own[_TENSOR]).tolist() if _TENSOR in own else own

        fields = json.loads(header, object_hook=filled)
        check_version(str(file), fields.pop("version"), version)
        return build(fields)
