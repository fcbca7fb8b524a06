"""Reading any tool's file of tensors safely, by what it holds, and finding the vectors in it."""

import json
import pickle
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from steerlens.errors import FileError, InputError, brief, listing
from steerlens.files import PathLike, check_zip, readable_file, reported_as_damage
from steerlens.sites import SITES
from steerlens.vectors.checks import MODULE_OUTPUT
from steerlens.vectors.formats import MAX_BYTES, SUFFIXES, Contents, load_gguf, load_safetensors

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
EntryKey = str | int | None
StackRow = int | Sequence[int] | None
_IN_A_BLOCK = re.compile(r"(?:.*\.)?(?:layers?|blocks?|h)[._](\d+)(?:\.(.+))?")
_SITES = {
    **dict.fromkeys(["", "out"], "resid_post"),
    **dict.fromkeys(["in", "input"], "resid_pre"),
    **dict.fromkeys(["attn.z", "self_attn.o_proj.input"], "z"),
    "post_feedforward_layernorm": "mlp_out",
}
_MODULES = {"mlp": "mlp_out", "attn": "attn_out", "self_attn": "attn_out", "attention": "attn_out"}


class Selection(NamedTuple):
    """What the user said about which tensors to read."""

    key: EntryKey = None
    row: StackRow = None
    first_layer: int | None = None


def read(path: PathLike, selection: Selection) -> Contents:
    """Read a vector file with any ending."""
    file = readable_file(path, MAX_BYTES)
    with reported_as_damage(file, "a file of vectors"):
        kind = _format_of(file)
        if kind is None and file.suffix.lower() in SUFFIXES:
            raise ValueError("It does not begin as its format does.")
        if kind is None:
            raise FileError(
                f"{file} is in none of the formats {', '.join(_LOADERS)}. Read its numbers "
                "yourself, and call SteeringVector(values, layer)."
            )
        try:
            return contents_of(_LOADERS[kind](file), selection)
        except InputError as error:
            raise FileError(f"Cannot load {file}. {error}") from error


def _format_of(file: Path) -> str | None:
    with file.open("rb") as stream:
        head = stream.read(64)
    if head[4:9] == b"\0\0\0\0{":  # The header's length comes first, and may look like any mark.
        return "safetensors"
    if head.startswith(b"PK"):
        with zipfile.ZipFile(file) as archive:
            return "torch" if any(n.endswith("data.pkl") for n in archive.namelist()) else "NumPy"
    marks = {b"GGUF": "GGUF", b"\x93NUMPY": "NumPy", b"\x80": "torch", b"{": "JSON", b"[": "JSON"}
    start = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    return next((kind for mark, kind in marks.items() if start.startswith(mark)), None)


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
    is_vector = isinstance(data, dict) and {"version", "values", "layer"} <= data.keys()
    return Contents([data]) if is_vector else data


def _is_plain_pickle(file: Path) -> bool:
    """Whether `pickle.dump` wrote the file: torch.save uses protocol 2, which has no frames."""
    with file.open("rb") as stream:
        head = stream.read(3)
    return head[:1] == pickle.PROTO and head[2:] == pickle.FRAME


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
        entries = {str(name): data[name] for name in data} if isinstance(data, Mapping) else {}
        if str(key) not in entries:
            raise InputError(f"It has no key {key!r}. Its keys are [{listing(entries)}].")
        data = entries[str(key)]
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
            return torch.stack([torch.as_tensor(item, device="cpu") for item in items])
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


class NamedPlace(NamedTuple):
    """What a name says. `site` may be one that steerlens does not have, and None is unknown."""

    layer: int | None
    site: str | None
    module_output: bool = False


def place_named(name: str) -> NamedPlace | None:
    """Read a name such as `blocks.3.hook_resid_pre`, `model.layers.3.mlp` or `layer_3`."""
    if not (found := _IN_A_BLOCK.fullmatch(name)):
        return None
    within = re.sub(r"hook_|(^|\.)output$", "", found[2] or "")
    if site := _MODULES.get(within.removesuffix(".out")):
        return NamedPlace(int(found[1]), site, module_output=True)
    return NamedPlace(int(found[1]), _SITES.get(within, within))


_LOADERS = {
    "safetensors": load_safetensors,
    "GGUF": load_gguf,
    "torch": load_torch,
    "NumPy": load_numpy,
    "JSON": load_json,
}
