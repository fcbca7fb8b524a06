"""Safe access to local files and Hub repositories."""

import csv
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from steerlens.errors import FileError
from steerlens.progress import QuietBar

if TYPE_CHECKING:
    import pandas as pd

PathLike = str | os.PathLike[str]


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only once it is completely written."""
    target = Path(path).expanduser()
    # The leading dot hides a leftover from pandas, which skips such files in a Parquet folder.
    scratch = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise FileError(
            f"Cannot write {target}: {error.strerror or error}. "
            "Free some space or choose another path; existing files are untouched."
        ) from error


def write_csv(table: "pd.DataFrame", path: PathLike) -> None:
    """Write a table for spreadsheets. Text that one would run as a formula gets a leading `'`."""

    def inert(cell: object) -> object:
        risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if risky else cell

    texts = {
        name: table[name].map(inert) for name in table.select_dtypes(exclude=["number", "bool"])
    }
    with atomic_path(path) as scratch:
        table.assign(**texts).rename(columns=inert).to_csv(
            scratch, index=False, encoding="utf-8-sig", quoting=csv.QUOTE_NONNUMERIC
        )


def readable_file(path: PathLike, max_bytes: int) -> Path:
    """Return `path` once it is known to be a file of at most `max_bytes` with real content."""
    file = Path(path).expanduser()
    if not file.is_file():
        problem = "is a folder" if file.is_dir() else "does not exist"
        raise FileError(f"{file} {problem}. Give the path of a file.")
    size = file.stat().st_size
    if size > max_bytes:
        raise FileError(
            f"{file} is {size / 2**20:,.0f} MiB, past the limit of {max_bytes / 2**20:,.0f} MiB. "
            "Check that it is the right file, or save a part of it."
        )
    try:
        with file.open("rb") as stream:
            head = stream.read(64)
    except OSError as error:
        raise FileError(f"Cannot read {file}: {error.strerror}. Check its permissions.") from error
    if not head:
        raise FileError(f"{file} is empty. Save or download it again.")
    if head.startswith(b"version https://git-lfs"):
        raise FileError(
            f"{file} is a Git LFS pointer, not the file itself. "
            "Run `git lfs pull` in its repository."
        )
    return file


def fetch(name: PathLike, patterns: Sequence[str], revision: str | None = None) -> Path:
    """Return a folder as it is, or download the files of a Hub repository that match `patterns`."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(
                str(name), allow_patterns=list(patterns), revision=revision, tqdm_class=QuietBar
            )
        )
    except Exception as error:  # The Hub client raises OS, HTTP and validation errors alike.
        raise FileError(
            f"{name} is not a local path, is not cached, and could not be downloaded from the "
            f"Hugging Face Hub ({type(error).__name__}). Check the name and the network "
            "connection, or give a local copy."
        ) from error
