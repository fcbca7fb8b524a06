"""One feature of a sparse autoencoder, as a vector."""

import json
import re
from pathlib import Path
from typing import Any

from steerlens.errors import FileError, InputError, SteerlensError
from steerlens.files import PathLike, readable_file, reported_as_damage
from steerlens.sites import SITES, Site
from steerlens.vectors import locating, sae_rows
from steerlens.vectors.hook_names import MODULE_OUTPUT, NamedPlace, place_named
from steerlens.vectors.vector import SteeringVector

_WEIGHTS = (
    "sae_weights.safetensors",
    "sae.safetensors",
    "params.safetensors",
    "params.npz",
    "ae.pt",
)
_FILES = locating.Wanted(_WEIGHTS, sae_rows.MAX_BYTES, ("cfg.json", "config.json"))
# A transcoder's decoder writes at its output hook, so those come first.
_HOOK_SETTINGS = ("hook_name_out", "hf_hook_point_out", "hook_name", "hook_point")
_RELEASES = {"res": "resid_post", "mlp": "mlp_out", "att": "z"}  # Gemma Scope's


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
    found = _from_hub(path_or_hub_repo, revision, filename, feature)
    file, values = found or _from_file(path_or_hub_repo, revision, filename, feature)
    recorded = _recorded_place(file)
    layer = _agreed(file, "layer", layer, recorded.layer)
    agreed_site = _agreed(file, "site", site, recorded.site)
    if agreed_site not in SITES:
        raise FileError(
            f"{file} was trained on {agreed_site!r}, where steerlens cannot steer. "
            f"Use an autoencoder for one of {', '.join(SITES)}."
        )
    method = f"sae, {MODULE_OUTPUT}" if recorded.module_output else "sae"
    return SteeringVector(
        values, layer, site=agreed_site, method=method, read_at=f"feature {feature}"
    )


def _from_hub(
    source: PathLike, revision: str | None, filename: str | None, feature: int
) -> tuple[Path, Any] | None:
    """The row alone, and where its file would lie. None if the whole file is the way to it."""
    name = locating.uncached_name(source, revision, filename, _FILES)
    if name is None or not name.endswith(".safetensors"):
        return None
    try:
        with locating.open_remote(str(source), name, revision) as stream:
            values = sae_rows.safetensors_row(stream, feature)
    except SteerlensError:
        raise
    except Exception:  # A mirror may serve no ranges. The download then works, or says why not.
        return None
    return locating.fetch_beside(str(source), name, revision, _FILES), values


def _from_file(
    source: PathLike, revision: str | None, filename: str | None, feature: int
) -> tuple[Path, Any]:
    file = readable_file(locating.locate(source, revision, filename, _FILES), _FILES.max_bytes)
    with reported_as_damage(file, "a sparse autoencoder"):
        return file, sae_rows.decoder_row(file, feature)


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
    return NamedPlace(
        int(blocks[-1]) if blocks else None, _RELEASES[release[1]] if release else None
    )


def _settings(weights: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for file in filter(Path.is_file, map(weights.with_name, _FILES.beside)):
        with reported_as_damage(file, "an autoencoder's settings"):
            stored = json.loads(file.read_bytes())
            settings = stored | (stored.get("metadata") or stored.get("trainer") or {}) | settings
    return settings
