"""The formats that vectors are saved in, which their file's ending chooses.

Safetensors files extend the study's released layout. GGUF files are control vectors, as llama.cpp
and repeng use them, in which `direction.N` is block N's vector.
"""

import json
import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from steerlens.errors import FileError, InputError, check_version
from steerlens.files import PathLike, atomic_path
from steerlens.sites import DEFAULT_SITE, Place

# Version 2 added site, pool, chat and fingerprint, whose defaults are true of version 1. In
# version 3, a header lists each fingerprint once, `pool` may be an object, and `site` may be "z",
# with `n_heads`.
VERSION = 3
MAX_BYTES = 256 * 2**20
_READ_ONLY = (".pt", ".pth", ".svec", ".npy", ".npz")
SUFFIXES = (".safetensors", ".gguf", *_READ_ONLY)
"""The endings by which a vector file is found among others."""
_STUDY_MODEL = "openai-gpt (GPT-1, 2018)"
_STUDY_METHOD = "mean difference, last token"
_STUDY_TENSOR = re.compile(r"layer_(0|[1-9]\d*)(_std)?|resid_norm_(0|[1-9]\d*)")
_ARCHITECTURE = "controlvector"
_MODEL_HINT = "controlvector.model_hint"
_HEADER = "steerlens.header"
_STD = "steerlens.std.{layer}"
# repeng's importer needs some model hint.
_NO_HINT = "unknown"
_DIRECTION = re.compile(r"direction\.(\d+)")
_FLOATS = ("F16", "F32", "F64")


@dataclass(frozen=True)
class Contents:
    """Vectors as dicts of SteeringVector's fields, and the model's depth if it is known."""

    vectors: list[dict[str, Any]]
    n_layers: int | None = None

    def header(self) -> str:
        """Everything but the tensors, as the JSON that safetensors and GGUF files both carry."""
        skipped = ("values", "std", "version")
        vectors = [{k: v for k, v in fields.items() if k not in skipped} for fields in self.vectors]
        # The vectors of one extraction share a fingerprint, which can outweigh all their values.
        fingerprints = list(dict.fromkeys(fields["fingerprint"] for fields in vectors))
        for fields in vectors:
            fields["fingerprint"] = fingerprints.index(fields["fingerprint"])
        header = {"version": VERSION, "n_layers": self.n_layers, "vectors": vectors}
        return json.dumps(header | {"fingerprints": fingerprints})

    @classmethod
    def from_header(cls, header: str) -> "Contents":
        """The fields that `header` wrote. The caller adds the tensors."""
        data = json.loads(header)
        check_version("It", data["version"], VERSION)
        if data["version"] >= 3:
            for fields in data["vectors"]:
                fields["fingerprint"] = data["fingerprints"][fields["fingerprint"]]
        return cls([{"site": DEFAULT_SITE} | each for each in data["vectors"]], data["n_layers"])


def check_writable(path: PathLike, places: Sequence[Place], drop_block_0: bool) -> None:
    """Raise unless vectors for these places can be saved under this name."""
    suffix = Path(path).suffix.lower()
    if suffix == ".gguf":
        _check_exportable(places, drop_block_0)
    elif suffix in _READ_ONLY:
        raise FileError(
            f"A {suffix} file would lose the block and the model. End the path in .safetensors or "
            ".gguf, or save vec.values yourself."
        )
    elif drop_block_0:
        raise InputError("drop_block_0 is only for .gguf files. Leave it out to keep every block.")
    if Path(path).expanduser().is_dir():
        raise FileError(f"{path} is a folder. Give a file name, such as vectors.safetensors.")


def write(path: PathLike, contents: Contents, drop_block_0: bool) -> None:
    """Write GGUF if `path` ends in .gguf, and otherwise safetensors."""
    check_writable(path, [Place(v["layer"], v["site"]) for v in contents.vectors], drop_block_0)
    kept = [fields for fields in contents.vectors if fields["layer"] or not drop_block_0]
    writer = _write_gguf if Path(path).suffix.lower() == ".gguf" else _write_safetensors
    with atomic_path(path) as scratch:
        writer(scratch, Contents(kept, contents.n_layers))


def _write_safetensors(file: Path, contents: Contents) -> None:
    """Write `layer_N` and `layer_N_std` tensors, with every other field in the metadata."""
    tensors = {
        f"layer_{fields['layer']}{suffix}": torch.tensor(data, dtype=torch.float32, device="cpu")
        for fields in contents.vectors
        for suffix, data in (("", fields["values"]), ("_std", fields["std"]))
        if data is not None
    }
    # Not save_file: it reports a full disk as a SafetensorError and ignores the umask.
    file.write_bytes(safetensors.torch.save(tensors, {"steerlens": contents.header()}))


def load_safetensors(file: Path) -> Contents | dict[str, Tensor]:
    """Either layout's vectors, or else the tensors by name."""
    with safetensors.safe_open(file, framework="pt") as stored:
        metadata = stored.metadata() or {}
    tensors = safetensors.torch.load_file(file)
    if "steerlens" not in metadata:
        if kinds := [key.split(".")[1] for key in metadata if key.startswith("steerlens.")]:
            raise InputError(f"It holds a saved {kinds[0]}. Open it with load_{kinds[0]}.")
        in_layout = all(map(_STUDY_TENSOR.fullmatch, tensors))
        return _read_study_layout(tensors, metadata) if in_layout else tensors
    contents = Contents.from_header(metadata["steerlens"])
    for fields in contents.vectors:
        fields["values"] = tensors.pop(f"layer_{fields['layer']}")
        fields["std"] = tensors.pop(f"layer_{fields['layer']}_std", None)
    if tensors:
        raise InputError(f"Its header does not list the tensor {min(tensors)!r}. Save it again.")
    return contents


def _read_study_layout(tensors: dict[str, Tensor], metadata: dict[str, str]) -> Contents:
    layers = sorted({int(number) for name in tensors for number in re.findall(r"\d+", name)})
    labels: dict[str, Any] = {"model": metadata.get("model"), "method": metadata.get("method")}
    if labels["method"] == _STUDY_METHOD:
        labels |= {"method": "mean_diff", "read_at": "last token"}
    if is_gpt1 := labels["model"] == _STUDY_MODEL:
        labels |= {"model": "gpt1", "architecture": "openai-gpt", "concept": "sentiment"}
    norms = {name: t.item() for name, t in tensors.items() if name.startswith("resid_norm")}
    vectors = []
    for n in layers:
        sizes = {"std": tensors.get(f"layer_{n}_std"), "resid_norm": norms.get(f"resid_norm_{n}")}
        vectors.append({"values": tensors[f"layer_{n}"], "layer": n} | sizes | labels)
    return Contents(vectors, 12 if is_gpt1 else None)


class _BoundedReader(gguf.GGUFReader):
    """GGUFReader reads nothing past the file's end, so a damaged array length loops forever."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        data = super()._get(offset, dtype, count, override_order)
        if len(data) != count:
            raise EOFError
        return data


def _check_exportable(places: Sequence[Place], drop_block_0: bool) -> None:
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


def _write_gguf(file: Path, contents: Contents) -> None:
    """Write one float32 tensor a block. steerlens's fields go in keys that other tools skip."""
    hints = (fields["architecture"] for fields in contents.vectors)
    with closing(gguf.GGUFWriter(file, _ARCHITECTURE)) as writer:
        writer.add_string(_MODEL_HINT, next(filter(None, hints), _NO_HINT))
        writer.add_uint32("controlvector.layer_count", len(contents.vectors))
        writer.add_string(_HEADER, contents.header())
        for fields in contents.vectors:
            writer.add_tensor(f"direction.{fields['layer']}", np.array(fields["values"], "f4"))
            if fields["std"] is not None:
                # Not a tensor, since llama.cpp accepts only directions. Not an array, since
                # GGUFReader builds an object for each element.
                std = np.array(fields["std"], "<f4")
                writer.add_string(_STD.format(**fields), std.tobytes().hex())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def load_gguf(file: Path) -> Contents:
    """Read a control vector from any tool."""
    reader = _BoundedReader(file)
    if (architecture := _text(reader, "general.architecture")) != _ARCHITECTURE:
        raise InputError(
            f"Its architecture is {architecture!r}, not {_ARCHITECTURE!r}. "
            "Give a control vector, not a model."
        )
    directions = [_direction(tensor) for tensor in reader.tensors]
    if (header := _text(reader, _HEADER)) is None:
        hint, method = _text(reader, _MODEL_HINT), _text(reader, "controlvector.method")
        labels = {"architecture": None if hint == _NO_HINT else hint, "method": method}
        return Contents([direction | labels for direction in directions])
    contents = Contents.from_header(header)
    for fields, direction in zip(contents.vectors, directions, strict=True):
        if fields["layer"] != direction["layer"]:
            raise InputError("Its tensors are not the blocks that its header lists. Save it again.")
        fields["values"] = direction["values"]
        if std := _text(reader, _STD.format(**fields)):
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
