"""load_vectors: from a file, a folder or a Hub repository to a VectorSet."""

from steerlens.errors import FileError, InputError
from steerlens.files import PathLike
from steerlens.vectors import checks, formats
from steerlens.vectors.locating import locate
from steerlens.vectors.vector import DICT_VERSION, SteeringVector
from steerlens.vectors.vector_set import VectorSet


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
    file = locate(path_or_hub_repo, revision, filename)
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
