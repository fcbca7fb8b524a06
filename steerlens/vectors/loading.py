"""From a file, a folder or a Hub repository to a `VectorSet`."""

import glob
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

import huggingface_hub as hub

from steerlens.errors import FileError, InputError, SteerlensError, check_count, listing
from steerlens.files import PathLike, check_size, fetch
from steerlens.sites import Site
from steerlens.vectors import checks, formats, tensor_files
from steerlens.vectors.vector import SteeringVector
from steerlens.vectors.vector_set import VectorSet

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


class Wanted(NamedTuple):
    """How the file's name may end, how large it may be, and the files that go with it."""

    endings: tuple[str, ...]
    max_bytes: int
    beside: tuple[str, ...] = ()


def locate(source: PathLike, revision: str | None, filename: str | None, wanted: Wanted) -> Path:
    """Return a local file, downloading it first if `source` names a repository."""
    if not isinstance(source, str | os.PathLike) or source == "":
        raise InputError(f"Give a path or a Hub repository's name, not {source!r}.")
    path = Path(source).expanduser()
    if not path.exists():
        if _is_repository(source, revision, filename, wanted):
            return _download(str(source), revision, filename, wanted)
        raise FileError(
            f"{path} does not exist. Check the path, or name a Hub repository as the string "
            "'owner/name', with filename= for one of its files."
        )
    if revision is not None:
        raise InputError(f"{path} is a local path, so it has no revisions. Leave revision out.")
    if path.is_dir():
        return _file_in(path, filename, source, wanted)
    if filename is not None:
        raise InputError(f"{path} is already a file. Leave filename out.")
    return path


def read_in_place(
    source: PathLike, revision: str | None, filename: str | None, wanted: Wanted, read: Callable
) -> tuple[Path, Any] | None:
    """What `read` takes from a safetensors file on the Hub, and its path among the files beside it.

    None means that the whole file is the way: it is local, cached, or served without ranges.
    """
    remote = _is_repository(source, revision, filename, wanted)
    if not (remote and (sizes := _list_repository(repository := str(source), revision))):
        return None
    name = _choose(sizes, filename, source, wanted)
    cached = hub.try_to_load_from_cache(repository, name, revision=revision)
    if isinstance(cached, str) or not name.endswith(".safetensors"):
        return None
    try:
        with open_remote(repository, name, revision) as stream:
            found = read(stream)
    except SteerlensError:
        raise
    except Exception:  # The download then works, or says why not.
        return None
    return fetch(repository, _patterns_beside(name, wanted), revision) / name, found


def open_remote(repository: str, name: str, revision: str | None) -> IO[bytes]:
    """A repository's file, of which only the bytes that are read are downloaded."""
    return hub.HfFileSystem().open(f"{repository}/{name}", revision=revision, cache_type="none")


def _is_repository(
    source: PathLike, revision: str | None, filename: str | None, wanted: Wanted
) -> bool:
    if not (isinstance(source, str) and _REPOSITORY.fullmatch(source)) or Path(source).exists():
        return False
    # "runs/vec.gguf" is a mistyped path, unless the other arguments say otherwise.
    return bool(revision or filename) or not source.lower().endswith(wanted.endings)


def _patterns_beside(name: str, wanted: Wanted) -> list[str]:
    return [glob.escape(str(PurePosixPath(name).with_name(other))) for other in wanted.beside]


def _download(repository: str, revision: str | None, filename: str | None, wanted: Wanted) -> Path:
    # Choosing before the download keeps a model's repository from costing gigabytes.
    if sizes := _list_repository(repository, revision):
        filename = _choose(sizes, filename, repository, wanted)
        check_size(f"{filename!r} in {repository}", sizes[filename], wanted.max_bytes)
    patterns = [f"*{ending}" for ending in wanted.endings]
    if filename is not None:
        patterns = [glob.escape(filename), *_patterns_beside(filename, wanted)]
    return _file_in(fetch(repository, patterns, revision), filename, repository, wanted)


def _list_repository(repository: str, revision: str | None) -> dict[str, int]:
    """Each file's size, or nothing if the Hub does not answer."""
    try:
        info = hub.model_info(repository, revision=revision, files_metadata=True, timeout=10)
    except Exception:  # `fetch` goes on to use the cache, or to say what failed.
        return {}
    return {file.rfilename: file.size or 0 for file in info.siblings or []}


def _file_in(folder: Path, filename: str | None, source: PathLike, wanted: Wanted) -> Path:
    names = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
    return folder / _choose(names, filename, source, wanted)


def _choose(names: Collection[str], filename: str | None, source: PathLike, wanted: Wanted) -> str:
    """The name that was asked for, or else the only one, in that folder, that ends as wanted."""
    if filename is not None and filename in names:
        return filename
    visible = (name for name in names if not PurePosixPath(name).name.startswith("."))
    found = sorted(name for name in visible if name.lower().endswith(wanted.endings))
    if filename and len(inside := [n for n in found if n.startswith(f"{filename}/")]) == 1:
        return inside[0]
    shown = listing(found, width=200)
    if filename is not None:
        others = f" Its vector files are {shown}." if found else ""
        raise FileError(f"{source} has no file {filename!r}. Check the name.{others}")
    if not found:
        raise FileError(
            f"{source} has no file that ends in {', '.join(wanted.endings)}. Check its name, "
            "or give filename=."
        )
    if len(found) > 1:
        raise FileError(f"{source} has {len(found)} vector files: {shown}. Choose with filename=.")
    return found[0]


def load_vectors(
    path_or_hub_repo: PathLike,
    *,
    layer: int | None = None,
    first_layer: int | None = None,
    site: Site | None = None,
    key: tensor_files.EntryKey = None,
    row: tensor_files.StackRow = None,
    revision: str | None = None,
    filename: str | None = None,
) -> VectorSet:
    """Read safetensors, GGUF, torch, NumPy or JSON vectors. No file can run code.

    Args:
        layer: The block of a tensor that records none. Otherwise it selects one block.
        first_layer: Read a stack as a set, whose row 0 is this block. -1 leaves out a row 0 that
            is the embedding.
        site: The site, if the file records none: "resid_pre" if its tool numbers a block's input.
        key, row: Which entry of a dict, and which row of a stack, to read.
        filename: The file, in a folder or repository that has several.
        revision: A repository's branch, tag or commit.
    """
    layer = None if layer is None else checks.check_layer(layer)
    if first_layer is not None:
        first_layer = check_count("first_layer", first_layer, -1, checks.MAX_BLOCKS)
    file = locate(path_or_hub_repo, revision, filename, Wanted(formats.SUFFIXES, formats.MAX_BYTES))
    contents = tensor_files.read(file, tensor_files.Selection(key, row, first_layer))
    if not contents.vectors:
        raise FileError(f"{file} holds no vectors. Check that it is the right file.")
    if site is not None:
        at_site = [{"site": site} | fields for fields in contents.vectors]
        at_site = [fields for fields in at_site if fields["site"] == site]
        if not at_site:
            recorded = contents.vectors[0]["site"]
            raise InputError(f"{file} is for {recorded}, not {site}. Leave site out.")
        contents = formats.Contents(at_site, contents.n_layers)
    if len(sites := {str(fields["site"]) for fields in contents.vectors if "site" in fields}) > 1:
        raise FileError(f"{file} has vectors for {listing(sorted(sites))}. Choose with site=.")
    if contents.vectors[0]["layer"] is None:
        if layer is None:
            raise FileError(
                f"{file} does not record its block. Give layer=N, where the vector is added to "
                "the output of block N, counted from 0."
            )
        contents.vectors[0]["layer"] = layer
    try:
        records = [{"version": formats.VERSION} | fields for fields in contents.vectors]
        vectors = VectorSet(map(SteeringVector.from_dict, records), contents.n_layers)
    except InputError as error:
        raise FileError(f"Cannot load {file}. {error}") from error
    return vectors if layer is None else VectorSet([vectors[layer]], vectors.n_layers)
