"""A run on disk: `manifest.json`, and a Parquet part for each batch of rows.

A part's name is a hash of its bytes and of the run's identity, so one that was damaged, or that
comes from another run, does not match its name.
"""

import hashlib
import io
import json
import uuid
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow

from steerlens.errors import FileError
from steerlens.files import PathLike, atomic_path, readable_file, reported_as_damage, sole_writer
from steerlens.storage.conditions import KEY
from steerlens.storage.manifest import Manifest, migrated_part

_PARTS = {"sweep": "generations", "evaluation": "margins"}
Tables = dict[str, pd.DataFrame]


class Folder:
    """Reads and adds to one folder. Writers hold `sole_writer` on it."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser()
        self._manifest = self.path / "manifest.json"

    def exists(self) -> bool:
        return self._manifest.exists() or any(map(self._files, _PARTS))

    def read(self) -> tuple[Manifest, Tables]:
        """The manifest, and the parts by name. Those of version 1 are adopted as they are."""
        manifest = self._read_manifest()
        contents = {file.name: file.read_bytes() for file in self._files(manifest.kind)}
        if manifest.identity is None:
            manifest = replace(manifest, identity=uuid.uuid4().hex)
            adopted = {name: _part_name(manifest, data) for name, data in contents.items()}
            manifest = replace(manifest, adopted=adopted)
        parts = {}
        for name, data in contents.items():
            try:
                if _part_name(manifest, data) != manifest.adopted.get(name, name):
                    raise ValueError("wrong checksum")
                parts[name] = migrated_part(pd.read_parquet(io.BytesIO(data)), manifest.scorers)
            except (ValueError, OSError, pyarrow.ArrowException) as error:
                raise FileError(
                    f"{self.path / _PARTS[manifest.kind] / name} is damaged or renamed, or belongs "
                    f"to another {manifest.kind}. Delete it, and the same call redoes its rows."
                ) from error
        return manifest, parts

    def write_manifest(self, manifest: Manifest) -> None:
        with atomic_path(self._manifest) as scratch:
            scratch.write_text(json.dumps(manifest.to_json(), default=lambda number: number.item()))

    def write_part(self, manifest: Manifest, rows: pd.DataFrame, old: str | None = None) -> str:
        """Store rows, and only then delete the `old` part. Return the new name."""
        parts = self.path / _PARTS[manifest.kind]
        staged = parts / f".{uuid.uuid4().hex}"
        with atomic_path(staged) as scratch:
            rows.to_parquet(scratch, index=False)
        name = _part_name(manifest, staged.read_bytes())
        staged.replace(parts / name)
        if old is not None and old != name:
            (parts / old).unlink()
        return name

    def create(self, manifest: Manifest, rows: pd.DataFrame) -> None:
        """Store a whole result, or else leave the folder free for another try."""
        manifest = replace(manifest, identity=uuid.uuid4().hex, adopted={})
        with sole_writer(self.path):
            if self.exists():
                raise FileError(f"{self.path} already holds results. Choose another folder.")
            name = self.write_part(manifest, rows)
            try:
                self.write_manifest(manifest)
            except BaseException:
                (self.path / _PARTS[manifest.kind] / name).unlink()
                raise

    def _files(self, kind: str) -> list[Path]:
        # Hidden files are unfinished writes, or the `._` twins that macOS leaves.
        return sorted((self.path / _PARTS[kind]).glob("[!.]*.parquet"))

    def _read_manifest(self) -> Manifest:
        if not self._manifest.exists():
            raise FileError(f"{self.path} has no manifest.json. Give a folder written by out=.")
        # It grows with the run's conditions, as the parts do, so its size has no limit.
        text = readable_file(self._manifest, max_bytes=None).read_bytes()
        remedy = "Restore it, or use another folder."
        with reported_as_damage(self._manifest, "a sweep's manifest", remedy):
            return Manifest.from_json(json.loads(text))


def _part_name(manifest: Manifest, data: bytes) -> str:
    digest = hashlib.blake2b(data, digest_size=16, key=str(manifest.identity).encode())
    return f"{digest.hexdigest()}.parquet"


class Parts:
    """Rows reach memory before the disk, so that a failed write loses none."""

    def __init__(self, manifest: Manifest, folder: Folder | None, stored: Tables) -> None:
        self._manifest, self._folder = manifest, folder
        self.tables = list(stored.values())
        self._file_names = dict(enumerate(stored))

    def add(self, rows: pd.DataFrame) -> int:
        """Keep a new part, and return its index in `tables`."""
        index = len(self.tables)
        self.tables.append(rows.reset_index(drop=True))
        self._write(index)
        return index

    def update(self, index: int, rows: pd.DataFrame) -> None:
        """Replace a part, if `rows` differ from it."""
        if rows is not self.tables[index] and not rows.equals(self.tables[index]):
            self.tables[index] = rows
            self._write(index)

    def find(self, wanted: pd.DataFrame) -> tuple[list[int], pd.DataFrame]:
        """The indices of the parts that hold any of the `wanted` keys, and the keys in none."""
        if not self.tables:
            return [], wanted
        owners = np.repeat(range(len(self.tables)), [len(rows) for rows in self.tables])
        held = pd.concat(self.tables)[[*KEY]].assign(part=owners)
        matched = wanted.merge(held, how="left")
        indices = sorted(matched["part"].dropna().astype(int).unique().tolist())
        return indices, matched.loc[matched["part"].isna(), [*KEY]]

    def _write(self, index: int) -> None:
        if self._folder is not None:
            rows, old = self.tables[index], self._file_names.get(index)
            self._file_names[index] = self._folder.write_part(self._manifest, rows, old)
