"""load_vectors: from a file, a folder or a Hub repository to a VectorSet."""

from steerlens.errors import FileError, InputError
from steerlens.files import PathLike
from steerlens.sites import Site
from steerlens.vectors import checks, formats
from steerlens.vectors.locating import Wanted, locate
from steerlens.vectors.vector import SteeringVector
from steerlens.vectors.vector_set import VectorSet


def load_vectors(
    path_or_hub_repo: PathLike,
    *,
    layer: int | None = None,
    site: Site | None = None,
    key: formats.Key = None,
    row: formats.Row = None,
    revision: str | None = None,
    filename: str | None = None,
) -> VectorSet:
    """Read safetensors, GGUF, .pt, .svec, .npy or .npz vectors. No file can run code.

    Args:
        layer: The block of a tensor that records none. Otherwise it selects one block.
        site: The site, if the file records none: "resid_pre" if its tool numbers a block's input.
        key, row: Which entry of a dict, and which row of a stack, to read.
        filename: The file, in a folder or repository that has several.
        revision: A repository's branch, tag or commit.
    """
    layer = None if layer is None else checks.check_layer(layer)
    file = locate(path_or_hub_repo, revision, filename, Wanted(formats.SUFFIXES, formats.MAX_BYTES))
    contents = formats.read(file, key, row)
    if not contents.vectors:
        raise FileError(f"{file} holds no vectors. Check that it is the right file.")
    if site is not None:
        if (recorded := contents.vectors[0].get("site", site)) != site:
            raise InputError(f"{file} is for {recorded}, not {site}. Leave site out.")
        for fields in contents.vectors:
            fields["site"] = site
    if contents.vectors[0]["layer"] is None:
        if layer is None:
            raise FileError(
                f"{file} does not record its block. Give layer=N, where the vector is added to "
                "the output of block N, counted from 0."
            )
        contents.vectors[0]["layer"] = layer
    try:
        members = [
            SteeringVector.from_dict({"version": formats.VERSION, **fields})
            for fields in contents.vectors
        ]
        vectors = VectorSet(members, contents.n_layers)
    except InputError as error:
        raise FileError(f"Cannot load {file}. {error}") from error
    return vectors if layer is None else VectorSet([vectors[layer]], vectors.n_layers)
