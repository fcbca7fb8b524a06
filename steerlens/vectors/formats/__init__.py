"""Vector file formats, chosen by the file's ending."""

from collections.abc import Sequence
from pathlib import Path

from steerlens.errors import FileError, InputError
from steerlens.files import PathLike, atomic_path, readable_file, reported_as_damage
from steerlens.sites import Place
from steerlens.vectors.formats import gguf_file, safetensors_file
from steerlens.vectors.formats.contents import MAX_BYTES, VERSION, Contents
from steerlens.vectors.formats.tensor_files import (
    Key,
    Row,
    contents_of,
    load_numpy,
    load_svec,
    load_torch,
)

__all__ = [
    "MAX_BYTES",
    "SUFFIXES",
    "VERSION",
    "Contents",
    "Key",
    "Row",
    "check_writable",
    "read",
    "write",
]

_TENSORS = {".pt": load_torch, ".pth": load_torch, ".svec": load_svec}
_TENSORS |= {".npy": load_numpy, ".npz": load_numpy}
SUFFIXES = (".safetensors", ".gguf", *_TENSORS)


def read(path: PathLike, key: Key, row: Row) -> Contents:
    """Read a vector file. Any ending that names no other format means safetensors."""
    file = readable_file(path, MAX_BYTES)
    suffix = file.suffix.lower() if file.suffix.lower() in SUFFIXES else ".safetensors"
    with reported_as_damage(file, f"a {suffix} file (the endings are {', '.join(SUFFIXES)})"):
        try:
            if suffix in _TENSORS:
                return contents_of(_TENSORS[suffix](file), key, row)
            if key is not None or row is not None:
                raise InputError("It lists its blocks, so choose with layer=, not key= or row=.")
            return (gguf_file if suffix == ".gguf" else safetensors_file).read(file)
        except InputError as error:
            raise FileError(f"Cannot load {file}. {error}") from error


def check_writable(path: PathLike, places: Sequence[Place], drop_block_0: bool) -> None:
    """Raise unless vectors for these places can be saved under this name."""
    suffix = Path(path).suffix.lower()
    if suffix == ".gguf":
        gguf_file.check_exportable(places, drop_block_0)
    elif suffix in _TENSORS:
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
