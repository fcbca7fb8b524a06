"""A replication's folder. It belongs to one set of settings, and no result in it is replaced."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from steerlens.errors import FileError
from steerlens.files import PathLike, atomic_path, readable_file, sole_writer
from steerlens.replication.design import Design, Size
from steerlens.storage.identity import ModelRecord

# Its versions differ only in how they record the model.
FORMAT, VERSION = "steerlens.replication", 4
_RECORD = "replication.json"
_MAX_RECORD_BYTES = 2**20


@contextmanager
def claimed(out: PathLike, model: ModelRecord, settings: Mapping[str, object]) -> Iterator[Path]:
    """Lock a folder that is empty, or holds a replication with this model and these settings."""
    folder = Path(out).expanduser()
    record = folder / _RECORD
    if not record.exists() and any(folder.glob("[!.]*")):
        raise FileError(f"{folder} holds files that are not a replication's. Use an empty folder.")
    with sole_writer(folder):
        if not record.exists():
            data = {"format": FORMAT, "version": VERSION, "settings": settings}
            write_bytes(json.dumps(data | {"model": asdict(model)}, indent=1).encode(), record)
        elif differences := _differences(record, model, settings):
            raise FileError(
                f"{folder} holds a replication that differs in: {', '.join(differences)}. "
                "Use another folder, or the same settings."
            )
        yield folder


def folder_of_size(folder: Path, design: Design, size: Size, more_prompts: list[str]) -> Path:
    """Where a run's tables and report go. A larger run has its own place, and replaces nothing."""
    least, names = Size.of(design), []
    if more_prompts:
        names.append(f"more-prompts-{len(more_prompts)}-{digest(more_prompts)[:8]}")
    if size.samples != least.samples:
        names.append("samples-" + "-".join(map(str, size.samples.values())))
    if size.supports != least.supports:
        names.append(f"supports-{size.supports}")
    return folder / "_".join(names)


def digest(*parts: object) -> str:
    """A fingerprint of texts and labels."""
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()


def write_once(path: Path, write: Callable[[Path], object]) -> None:
    """Write a file unless an earlier run did. Writes are atomic, so one that exists is whole."""
    if not path.exists():
        write(path)


def write_bytes(data: bytes, path: Path) -> None:
    with atomic_path(path) as scratch:
        scratch.write_bytes(data)


def _differences(record: Path, model: ModelRecord, settings: Mapping[str, object]) -> list[str]:
    text = readable_file(record, _MAX_RECORD_BYTES).read_bytes()
    try:
        stored = json.loads(text)
        if stored["format"] != FORMAT or stored["version"] not in range(1, VERSION + 1):
            return ["format version"]
        changed = [name for name, value in settings.items() if stored["settings"][name] != value]
        if ModelRecord.from_dict(stored["model"]).differences(model):
            changed.append("model")
        return changed
    except (ValueError, KeyError, TypeError) as error:
        raise FileError(f"{record} is damaged. Restore it, or use another folder.") from error
