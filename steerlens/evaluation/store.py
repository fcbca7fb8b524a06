"""A sweep on disk: `manifest.json`, and a Parquet file in `generations/` for each batch."""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pyarrow
from filelock import FileLock, Timeout

from steerlens.errors import FileError
from steerlens.evaluation.manifest import Manifest
from steerlens.files import PathLike, atomic_path, readable_file

_MAX_MANIFEST_BYTES = 2**30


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


class Store:
    """Reads and adds to one folder. Writers hold `sole_writer` on it."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder).expanduser()
        self._manifest, self._parts = self.folder / "manifest.json", self.folder / "generations"

    def exists(self) -> bool:
        return self._manifest.exists() or any(self._parts.glob("*.parquet"))

    def manifest(self) -> Manifest:
        if not self._manifest.exists():
            raise FileError(
                f"{self.folder} has no manifest.json. Give a folder written by sweep(out=...)."
            )
        try:
            text = readable_file(self._manifest, _MAX_MANIFEST_BYTES).read_bytes()
            return Manifest.from_json(json.loads(text))
        except FileError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise FileError(
                f"{self._manifest} is damaged, or is not a sweep's manifest. "
                "Restore it, or use another folder."
            ) from error

    def parts(self) -> list[pd.DataFrame]:
        frames = []
        for path in sorted(self._parts.glob("*.parquet")):
            try:
                frames.append(pd.read_parquet(path))
            except (OSError, pyarrow.ArrowException) as error:
                raise FileError(
                    f"{path} is damaged. Delete it and run the sweep again to redo its rows."
                ) from error
        return frames

    def write_manifest(self, manifest: Manifest) -> None:
        with atomic_path(self._manifest) as scratch:
            scratch.write_text(json.dumps(manifest.to_json(), default=lambda number: number.item()))

    def add(self, rows: pd.DataFrame) -> None:
        with atomic_path(self._parts / f"{uuid.uuid4().hex}.parquet") as scratch:
            rows.to_parquet(scratch, index=False)
