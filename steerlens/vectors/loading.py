"""load_vectors: from a file, a folder or a Hub repository to a VectorSet."""

import glob
import re
from pathlib import Path

from steerlens.errors import FileError, InputError
from steerlens.files import PathLike, fetch
from steerlens.vectors import checks, formats
from steerlens.vectors.vector import DICT_VERSION, SteeringVector
from steerlens.vectors.vector_set import VectorSet

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_NAMES_SHOWN = 10


def load_vectors(
    path_or_hub_repo: PathLike,
    *,
    layer: int | None = None,
    revision: str | None = None,
    filename: str | None = None,
) -> VectorSet:
    """Read safetensors, GGUF, .pt or .npy vectors. No file can run code.

    `layer` names the block of a .pt or .npy file, which records none; in the other formats it
    selects one block. `filename` picks a file in a folder or repository that has several, and
    `revision` is a repository's branch, tag or commit.
    """
    layer = None if layer is None else checks.check_layer(layer)
    file = _locate(path_or_hub_repo, revision, filename)
    contents = formats.read(file)
    if not contents.vectors:
        raise FileError(f"{file} holds no vectors. Check that it is the right file.")
    if contents.vectors[0]["layer"] is None:
        if layer is None:
            raise FileError(
                f"{file} does not record its block. Give layer=N, where the vector is added to "
                "the output of block N, counted from 0."
            )
        contents.vectors[0]["layer"] = layer
    try:
        members = [
            SteeringVector.from_dict({"version": DICT_VERSION, **fields})
            for fields in contents.vectors
        ]
        vectors = VectorSet(members, contents.n_layers)
    except InputError as error:
        raise FileError(f"Cannot load {file}. {error}") from error
    return vectors if layer is None else VectorSet([vectors[layer]], vectors.n_layers)


def _locate(source: PathLike, revision: str | None, filename: str | None) -> Path:
    if not isinstance(source, PathLike) or source == "":
        raise InputError(f"Give a path or a Hub repository's name, not {source!r}.")
    path = Path(source).expanduser()
    if not path.exists():
        if not _is_repository_name(source):
            raise FileError(
                f"{path} does not exist. Check the path, or name a Hub repository as the string "
                "'owner/name', with filename= for one of its files."
            )
        patterns = [glob.escape(filename)] if filename else [f"*{s}" for s in formats.SUFFIXES]
        return _choose(fetch(source, patterns, revision), filename, source)
    if revision is not None:
        raise InputError(f"{path} is a local path, so it has no revisions. Leave revision out.")
    if path.is_dir():
        return _choose(path, filename, source)
    if filename is not None:
        raise InputError(f"{path} is already a file. Leave filename out.")
    return path


def _is_repository_name(source: PathLike) -> bool:
    """Whether a name that is not on disk could be `owner/name` and not a mistyped path."""
    return (
        isinstance(source, str)
        and _REPOSITORY.fullmatch(source) is not None
        and not source.lower().endswith(formats.SUFFIXES)
    )


def _choose(folder: Path, filename: str | None, source: PathLike) -> Path:
    """The one vector file in `folder`, or the one that `filename` names."""
    if filename is not None:
        if not (folder / filename).is_file():
            raise FileError(f"{source} has no file {filename!r}. Check its name and folder.")
        return folder / filename
    names = sorted(
        file.relative_to(folder).as_posix()
        for file in folder.rglob("*")
        if file.suffix.lower() in formats.SUFFIXES and file.is_file()
    )
    if not names:
        raise FileError(
            f"{source} has no file that ends in {', '.join(formats.SUFFIXES)}. Check its name."
        )
    if len(names) > 1:
        shown = ", ".join(names[:_NAMES_SHOWN]) + ", …" * (len(names) > _NAMES_SHOWN)
        raise FileError(
            f"{source} has {len(names)} vector files: {shown}. Pick one with filename=."
        )
    return folder / names[0]
