"""One feature of a sparse autoencoder as a vector, read without the rest of the decoder."""

import json
import re
import zipfile
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.torch
from torch import Tensor

from steerlens.errors import FileError, InputError, check_count, listing
from steerlens.files import PathLike, readable_file, reported_as_damage
from steerlens.sites import SITES, Site
from steerlens.vectors import loading
from steerlens.vectors.checks import MODULE_OUTPUT
from steerlens.vectors.tensor_files import NamedPlace, load_torch, place_named
from steerlens.vectors.vector import SteeringVector

MAX_BYTES = 2**38
_SETTINGS = ("cfg.json", "config.json")
_SAFETENSORS = ("sae_weights.safetensors", "sae.safetensors", "params.safetensors")
_FILES = loading.Wanted((*_SAFETENSORS, "params.npz", "ae.pt"), MAX_BYTES, _SETTINGS)
# A transcoder's decoder writes at its output hook, so those come first.
_HOOK_SETTINGS = ("hook_name_out", "hf_hook_point_out", "hook_name", "hook_point")
_RELEASES = {"res": "resid_post", "mlp": "mlp_out", "att": "z"}  # Gemma Scope's
_MAX_HEADER_BYTES = 2**24
_BY_ROW = ("W_dec", "w_dec")
_BY_COLUMN = "decoder.weight"  # as a torch Linear has it


def load_sae_feature(
    path_or_hub_repo: PathLike,
    feature: int,
    *,
    filename: str | None = None,
    revision: str | None = None,
    layer: int | None = None,
    site: Site | None = None,
) -> SteeringVector:
    """Return one decoder row of a sparse autoencoder, at the hook on which it was trained.

    It reads SAELens, sparsify, Gemma Scope and dictionary_learning. `filename` picks the weights,
    or their folder, where there are several. `layer` and `site` are needed only if the files and
    their path do not say where the autoencoder was trained.
    """
    where = path_or_hub_repo, revision, filename, _FILES
    if found := loading.read_in_place(*where, partial(_safetensors_row, feature=feature)):
        file, values = found
    else:
        file = readable_file(loading.locate(*where), MAX_BYTES)
        with reported_as_damage(file, "a sparse autoencoder"):
            values = _decoder_row(file, feature)
    recorded = _recorded_place(file)
    layer = _agreed(file, "layer", layer, recorded.layer)
    if (at := _agreed(file, "site", site, recorded.site)) not in SITES:
        raise FileError(
            f"{file} was trained on {at!r}, where steerlens cannot steer. "
            f"Use an autoencoder for one of {', '.join(SITES)}."
        )
    method = f"sae, {MODULE_OUTPUT}" if recorded.module_output else "sae"
    return SteeringVector(values, layer, site=at, method=method, read_at=f"feature {feature}")


def _agreed(file: Path, name: str, given: Any, recorded: Any) -> Any:
    if given is None and recorded is None:
        raise FileError(f"{file} does not record its {name}. Give {name}=.")
    if None not in (given, recorded) and given != recorded:
        raise InputError(f"{file} is for the {name} {recorded!r}, not {given!r}. Drop {name}=.")
    return given if recorded is None else recorded


def _recorded_place(file: Path) -> NamedPlace:
    """From the settings beside the weights, or else from their path."""
    settings = _settings(file)
    for name in _HOOK_SETTINGS:
        if isinstance(hook := settings.get(name), str) and hook:
            return place_named(hook) or NamedPlace(0, hook)
    if "submodule_name" in settings:  # Its owner chooses that name, so it may say nothing.
        site = re.match(r"resid_(pre|mid|post)|mlp_out|attn_out", str(settings["submodule_name"]))
        if site is None:
            return NamedPlace(settings.get("layer"), None)
        return NamedPlace(settings.get("layer"), site[0], module_output=site[0].endswith("_out"))
    folder = file.absolute().parent
    if "." in folder.name and (place := place_named(folder.name)):
        return place
    blocks = re.findall(r"(?<![^/])layer_(\d+)(?![^/])", folder.as_posix())
    release = re.search(r"gemma-scope[^/]*?-(res|mlp|att)\b", folder.as_posix())
    return NamedPlace(int(blocks[-1]) if blocks else None, release and _RELEASES[release[1]])


def _settings(weights: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for file in filter(Path.is_file, map(weights.with_name, _SETTINGS)):
        with reported_as_damage(file, "an autoencoder's settings"):
            stored = json.loads(file.read_bytes())
            settings = stored | (stored.get("metadata") or stored.get("trainer") or {}) | settings
    return settings


def _decoder_row(file: Path, feature: int) -> Any:
    if file.suffix == ".npz":
        return _numpy_row(file, feature)
    if file.suffix == ".pt":
        return _torch_row(file, feature)
    with file.open("rb") as stream:
        return _safetensors_row(stream, feature)


def _safetensors_row(stream: IO[bytes], feature: int) -> Tensor:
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
            np.lib.format.read_magic(stream)  # A matrix of floats always has a version 1 header.
            (count, width), by_column, dtype = np.lib.format.read_array_header_1_0(stream)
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
