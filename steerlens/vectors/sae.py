"""One feature of a sparse autoencoder, as a vector."""

import json
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from steerlens.errors import FileError, InputError, check_count
from steerlens.files import PathLike, readable_file, reported_as_damage
from steerlens.sites import SITES, Site
from steerlens.vectors.locating import Wanted, locate
from steerlens.vectors.vector import SteeringVector

_DECODER = "W_dec"
_FILES = Wanted(("sae_weights.safetensors", "sae.safetensors", "params.npz"), 2**38, ("cfg.json",))
_MODULES = {None: "resid_post", "mlp": "mlp_out"}  # sparsify names a folder after a module.
_MODULES |= dict.fromkeys(("attn", "self_attn", "attention"), "attn_out")
_RELEASES = {"res": "resid_post", "mlp": "mlp_out", "att": "attn.hook_z"}  # Gemma Scope's


def load_sae_feature(
    path_or_hub_repo: PathLike,
    feature: int,
    *,
    filename: str | None = None,
    revision: str | None = None,
    layer: int | None = None,
    site: Site | None = None,
) -> SteeringVector:
    """Return one decoder row of a SAELens, sparsify or Gemma Scope autoencoder, at its own hook.

    `filename` picks the weights, or their folder, where there are several. `layer` and `site` are
    needed only if the files and their path do not say where the autoencoder was trained.
    """
    file = readable_file(locate(path_or_hub_repo, revision, filename, _FILES), _FILES.max_bytes)
    with reported_as_damage(file, f"a sparse autoencoder with {_DECODER}"):
        values = (_numpy_row if file.suffix == ".npz" else _safetensors_row)(file, feature)
        recorded = _recorded_place(file)
    place: list[Any] = []
    for name, given, found in zip(("layer", "site"), (layer, site), recorded, strict=True):
        if given is None and found is None:
            raise FileError(f"{file} does not record its {name}. Give {name}=.")
        if None not in (given, found) and given != found:
            raise InputError(f"{file} is for the {name} {found!r}, not {given!r}. Drop {name}=.")
        place.append(given if found is None else found)
    if place[1] not in SITES:
        raise FileError(
            f"{file} was trained on {place[1]!r}, where steerlens cannot steer. "
            f"Use an autoencoder for one of {', '.join(SITES)}."
        )
    return SteeringVector(
        values, place[0], site=place[1], method="sae", read_at=f"feature {feature}"
    )


def _safetensors_row(file: Path, feature: int) -> Any:
    with safetensors.safe_open(file, framework="pt") as stored:
        rows = stored.get_slice(_DECODER)
        return rows[check_count("feature", feature, 0, rows.get_shape()[0] - 1)]


def _numpy_row(file: Path, feature: int) -> Any:
    """`numpy.load` would read the whole matrix."""
    with zipfile.ZipFile(file) as archive, archive.open(f"{_DECODER}.npy") as stream:
        old = np.lib.format.read_magic(stream) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        (count, width), by_column, dtype = header(stream)
        row, start = check_count("feature", feature, 0, count - 1), stream.tell()
        cells = []
        for column in range(width):
            index = column * count + row if by_column else row * width + column
            stream.seek(start + index * dtype.itemsize)
            cells.append(np.frombuffer(stream.read(dtype.itemsize), dtype)[0])
        return np.array(cells)


def _recorded_place(file: Path) -> tuple[Any, Any]:
    """The block and the site, each None if it is not recorded."""
    settings = file.with_name("cfg.json")
    cfg = json.loads(settings.read_bytes()) if settings.is_file() else {}
    cfg |= cfg.get("metadata") or {}
    # A transcoder's decoder writes at `hook_name_out`.
    if hook := cfg.get("hook_name_out") or cfg.get("hook_name") or cfg.get("hook_point"):
        found = re.fullmatch(r"blocks\.(\d+)\.(?:hook_)?(.+)", hook)
        return (int(found[1]), found[2]) if found else (0, hook)
    folder = file.absolute().parent
    if found := re.search(r"(?:^|\.)(?:layers|h)\.(\d+)(?:\.(.+))?$", folder.name):
        return int(found[1]), _MODULES.get(found[2], found[2])
    blocks = re.findall(r"(?<![^/])layer_(\d+)(?![^/])", folder.as_posix())
    release = re.search(r"gemma-scope[^/]*?-(res|mlp|att)\b", folder.as_posix())
    return int(blocks[-1]) if blocks else None, release and _RELEASES[release[1]]
