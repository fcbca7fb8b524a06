"""Find the one vector file that a path, a folder or a Hub repository stands for."""

import glob
import os
import re
from collections.abc import Collection
from pathlib import Path

from steerlens.errors import FileError, InputError
from steerlens.files import PathLike, fetch
from steerlens.vectors.formats import MAX_BYTES, SUFFIXES

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_NAMES_SHOWN = 10


def locate(source: PathLike, revision: str | None, filename: str | None) -> Path:
    """Return a local file, downloading it first if `source` names a repository."""
    if not isinstance(source, str | os.PathLike) or source == "":
        raise InputError(f"Give a path or a Hub repository's name, not {source!r}.")
    path = Path(source).expanduser()
    if not path.exists():
        # "runs/vec.gguf" is a mistyped path, unless the other arguments say otherwise.
        names_a_file = path.suffix.lower() in SUFFIXES and not (revision or filename)
        if isinstance(source, str) and _REPOSITORY.fullmatch(source) and not names_a_file:
            return _download(source, revision, filename)
        raise FileError(
            f"{path} does not exist. Check the path, or name a Hub repository as the string "
            "'owner/name', with filename= for one of its files."
        )
    if revision is not None:
        raise InputError(f"{path} is a local path, so it has no revisions. Leave revision out.")
    if path.is_dir():
        return _file_in(path, filename, source)
    if filename is not None:
        raise InputError(f"{path} is already a file. Leave filename out.")
    return path


def _download(repository: str, revision: str | None, filename: str | None) -> Path:
    # Choosing before the download keeps a model's repository from costing gigabytes.
    if sizes := _list_repository(repository, revision):
        filename = _choose(sizes, filename, repository)
        if sizes[filename] > MAX_BYTES:
            raise FileError(
                f"{filename!r} in {repository} is {sizes[filename] / 2**20:,.0f} MiB, past the "
                f"limit of {MAX_BYTES // 2**20} MiB. Name a repository of vectors, not a model."
            )
    patterns = [glob.escape(filename)] if filename else [f"*{suffix}" for suffix in SUFFIXES]
    return _file_in(fetch(repository, patterns, revision), filename, repository)


def _list_repository(repository: str, revision: str | None) -> dict[str, int]:
    """Each file's size, or nothing if the Hub does not answer."""
    from huggingface_hub import model_info

    try:
        files = model_info(repository, revision=revision, files_metadata=True, timeout=10).siblings
    except Exception:  # `fetch` goes on to use the cache, or to say what failed.
        return {}
    return {file.rfilename: file.size or 0 for file in files or []}


def _file_in(folder: Path, filename: str | None, source: PathLike) -> Path:
    names = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
    return folder / _choose(names, filename, source)


def _choose(names: Collection[str], filename: str | None, source: PathLike) -> str:
    """The name that was asked for, or else the only one that ends like a vector file."""
    if filename is not None and filename in names:
        return filename
    found = sorted(name for name in names if name.lower().endswith(SUFFIXES))
    shown = ", ".join(map(repr, found[:_NAMES_SHOWN])) + ", …" * (len(found) > _NAMES_SHOWN)
    if filename is not None:
        others = f" Its vector files are {shown}." if found else ""
        raise FileError(f"{source} has no file {filename!r}. Check the name.{others}")
    if not found:
        raise FileError(f"{source} has no file that ends in {', '.join(SUFFIXES)}. Check its name.")
    if len(found) > 1:
        raise FileError(
            f"{source} has {len(found)} vector files: {shown}. Pick one with filename=."
        )
    return found[0]
