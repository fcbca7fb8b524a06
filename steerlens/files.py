"""Safe access to local files and Hub repositories."""

import csv
import os
import uuid
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from steerlens.errors import FileError, SteerlensError
from steerlens.progress import QuietBar

PathLike = str | os.PathLike[str]
_AGAIN = "Download or save it again."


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


def write_bytes(path: PathLike, data: bytes) -> None:
    with atomic_path(path) as scratch:
        scratch.write_bytes(data)


def write_csv(table: Any, path: PathLike) -> None:
    """Write a table for spreadsheets. Text that one would run as a formula gets a leading `'`."""

    def inert(cell: object) -> object:
        risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if risky else cell

    texts = table.select_dtypes(exclude=["number", "bool"]).map(inert)
    safe = table.assign(**texts).rename(columns=inert)
    with atomic_path(path) as scratch:
        safe.to_csv(scratch, index=False, encoding="utf-8-sig", quoting=csv.QUOTE_NONNUMERIC)


def readable_file(path: PathLike, max_bytes: int | None) -> Path:
    """Return `path` once it is known to be a file of at most `max_bytes` with real content."""
    file = Path(path).expanduser()
    if not file.is_file():
        problem = "is a folder" if file.is_dir() else "does not exist"
        raise FileError(f"{file} {problem}. Give the path of a file.")
    if max_bytes is not None:
        check_size(file, file.stat().st_size, max_bytes)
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


def check_size(what: object, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise FileError(
            f"{what} is {size / 2**20:,.0f} MiB, past the limit of {max_bytes / 2**20:,.0f} MiB. "
            "Check that it is the right file, or save a part of it."
        )


def check_zip(file: Path, max_bytes: int) -> None:
    """Raise if `file` is an archive that unpacks to more than `max_bytes`."""
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            size = sum(member.file_size for member in archive.infolist())
        check_size(f"{file}, unpacked,", size, max_bytes)


@contextmanager
def reported_as_damage(file: PathLike, kind: str, remedy: str = _AGAIN) -> Iterator[None]:
    """Name the file when its parser fails, as each does in many ways of its own on bad bytes."""
    try:
        yield
    except SteerlensError:
        raise
    except Exception as error:
        problem = f"is truncated or damaged, or is not {kind} ({type(error).__name__})"
        raise FileError(f"{file} {problem}. {remedy}") from error


def fetch(name: PathLike, patterns: Sequence[str], revision: str | None = None) -> Path:
    """Return a folder as it is, or download the files of a Hub repository that match `patterns`."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if str(name).startswith(("~", ".", os.sep)):
        raise FileError(f"{folder} is not a folder. Check the path.")
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError

    try:
        download = partial(snapshot_download, revision=revision, tqdm_class=QuietBar)
        return Path(download(str(name), allow_patterns=list(patterns)))
    except Exception as error:  # The Hub client raises OS, HTTP and validation errors alike.
        if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
            raise FileError(
                f"{name} is a gated repository. Accept its terms on its Hugging Face page, and "
                "sign in with `hf auth login`."
            ) from error
        raise FileError(
            f"{name} is not a local path, is not cached, and could not be downloaded from the "
            f"Hugging Face Hub ({type(error).__name__}). Check the name and the network "
            "connection, or give a local copy."
        ) from error


@contextmanager
def sole_writer(folder: PathLike) -> Iterator[None]:
    """Hold a folder's lock. The system releases it if the process dies."""
    path = Path(folder).expanduser()
    lock = FileLock(path / ".lock", timeout=0)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise FileError(
            f"Another run is writing to {path}. Wait for it, or use another folder."
        ) from None
    except OSError as error:
        raise FileError(f"Cannot write to {path}: {error.strerror}. Use another folder.") from error
    try:
        yield
    finally:
        lock.release()
