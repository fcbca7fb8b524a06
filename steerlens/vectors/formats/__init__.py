"""Vector file formats, chosen by the file's ending."""

from pathlib import Path

from steerlens.errors import FileError, InputError
from steerlens.files import PathLike, atomic_path, readable_file
from steerlens.vectors.formats import bare_tensor, gguf_file, safetensors_file
from steerlens.vectors.formats.contents import MAX_BYTES, Contents

__all__ = ["MAX_BYTES", "SUFFIXES", "Contents", "read", "write"]

_READERS = {
    ".safetensors": safetensors_file.read,
    ".gguf": gguf_file.read,
    ".pt": bare_tensor.read_pt,
    ".pth": bare_tensor.read_pt,
    ".npy": bare_tensor.read_npy,
}
SUFFIXES = tuple(_READERS)


def read(path: PathLike) -> Contents:
    """Read a vector file. Any ending that names no other format means safetensors."""
    file = readable_file(path, MAX_BYTES)
    suffix = file.suffix.lower() if file.suffix.lower() in _READERS else ".safetensors"
    try:
        return _READERS[suffix](file)
    except InputError as error:
        raise FileError(f"Cannot load {file}. {error}") from error
    except Exception as error:  # Each parser fails in many ways of its own on damaged bytes.
        raise FileError(
            f"{file} is truncated or damaged, or is not a {suffix} file ({type(error).__name__}). "
            f"Download or save it again. The endings that can be read are {', '.join(SUFFIXES)}."
        ) from error


def write(path: PathLike, contents: Contents, drop_block_0: bool) -> None:
    """Write GGUF if `path` ends in .gguf, and otherwise safetensors."""
    suffix = Path(path).suffix.lower()
    if suffix == ".gguf":
        contents, writer = gguf_file.exportable(contents, drop_block_0), gguf_file.write
    elif suffix in SUFFIXES and suffix != ".safetensors":
        raise FileError(
            f"A {suffix} file would lose the block and the model. End the path in .safetensors or "
            ".gguf, or save vec.values yourself."
        )
    elif drop_block_0:
        raise InputError("drop_block_0 is only for .gguf files. Leave it out to keep every block.")
    else:
        writer = safetensors_file.write
    if Path(path).expanduser().is_dir():
        raise FileError(f"{path} is a folder. Give a file name, such as vectors.safetensors.")
    with atomic_path(path) as scratch:
        writer(scratch, contents)
