"""Vector file formats. One is read by what it holds, and written by its ending."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

from steerlens.errors import FileError, InputError
from steerlens.files import PathLike, atomic_path, readable_file, reported_as_damage
from steerlens.sites import Place
from steerlens.vectors.formats import gguf_file, safetensors_file, tensor_files
from steerlens.vectors.formats.contents import MAX_BYTES, VERSION, Contents
from steerlens.vectors.formats.tensor_files import EntryKey, Selection, StackRow, contents_of

_READ_ONLY = (".pt", ".pth", ".svec", ".npy", ".npz")
SUFFIXES = (".safetensors", ".gguf", *_READ_ONLY)
"""The endings by which a vector file is found among others."""

_LOADERS = {
    "safetensors": safetensors_file.load,
    "GGUF": gguf_file.read,
    "torch": tensor_files.load_torch,
    "NumPy": tensor_files.load_numpy,
    "JSON": tensor_files.load_json,
}


def read(path: PathLike, selection: Selection) -> Contents:
    """Read a vector file with any ending."""
    file = readable_file(path, MAX_BYTES)
    with reported_as_damage(file, "a file of vectors"):
        kind = _format_of(file)
        if kind is None and file.suffix.lower() in SUFFIXES:
            raise ValueError("It does not begin as its format does.")
        if kind is None:
            raise FileError(
                f"{file} is in none of the formats {', '.join(_LOADERS)}. Read its numbers "
                "yourself, and call SteeringVector(values, layer)."
            )
        try:
            return contents_of(_LOADERS[kind](file), selection)
        except InputError as error:
            raise FileError(f"Cannot load {file}. {error}") from error


def _format_of(file: Path) -> str | None:
    with file.open("rb") as stream:
        head = stream.read(64)
    if head[4:9] == b"\0\0\0\0{":  # The header's length comes first, and may look like any mark.
        return "safetensors"
    if head.startswith(b"PK"):
        with zipfile.ZipFile(file) as archive:
            return "torch" if any(n.endswith("data.pkl") for n in archive.namelist()) else "NumPy"
    marks = {b"GGUF": "GGUF", b"\x93NUMPY": "NumPy", b"\x80": "torch", b"{": "JSON", b"[": "JSON"}
    start = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    return next((kind for mark, kind in marks.items() if start.startswith(mark)), None)


def check_writable(path: PathLike, places: Sequence[Place], drop_block_0: bool) -> None:
    """Raise unless vectors for these places can be saved under this name."""
    suffix = Path(path).suffix.lower()
    if suffix == ".gguf":
        gguf_file.check_exportable(places, drop_block_0)
    elif suffix in _READ_ONLY:
        raise FileError(
            f"A {suffix} file would lose the block and the model. End the path in .safetensors or "
            ".gguf, or save vec.values yourself."
        )
    elif drop_block_0:
        raise InputError("drop_block_0 is only for .gguf files. Leave it out to keep every block.")
    if Path(path).expanduser().is_dir():
        raise FileError(f"{path} is a folder. Give a file name, such as vectors.safetensors.")


def write(path: PathLike, contents: Contents, drop_block_0: bool) -> None:
    """Write GGUF if `path` ends in .gguf, and otherwise safetensors."""
    check_writable(path, [Place(v["layer"], v["site"]) for v in contents.vectors], drop_block_0)
    kept = [fields for fields in contents.vectors if fields["layer"] or not drop_block_0]
    writer = gguf_file if Path(path).suffix.lower() == ".gguf" else safetensors_file
    with atomic_path(path) as scratch:
        writer.write(scratch, Contents(kept, contents.n_layers))
