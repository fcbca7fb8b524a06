"""load_vectors: from a file, a folder or a Hub repository to a VectorSet."""

from steerlens.errors import FileError, InputError, check_count, listing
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
    first_layer: int | None = None,
    site: Site | None = None,
    key: formats.EntryKey = None,
    row: formats.StackRow = None,
    revision: str | None = None,
    filename: str | None = None,
) -> VectorSet:
    """Read safetensors, GGUF, torch, NumPy or JSON vectors. No file can run code.

    Args:
        layer: The block of a tensor that records none. Otherwise it selects one block.
        first_layer: Read a stack as a set, whose row 0 is this block. -1 leaves out a row 0 that
            is the embedding.
        site: The site, if the file records none: "resid_pre" if its tool numbers a block's input.
        key, row: Which entry of a dict, and which row of a stack, to read.
        filename: The file, in a folder or repository that has several.
        revision: A repository's branch, tag or commit.
    """
    layer = None if layer is None else checks.check_layer(layer)
    if first_layer is not None:
        first_layer = check_count("first_layer", first_layer, -1, checks.MAX_BLOCKS)
    file = locate(path_or_hub_repo, revision, filename, Wanted(formats.SUFFIXES, formats.MAX_BYTES))
    contents = formats.read(file, formats.Selection(key, row, first_layer))
    if not contents.vectors:
        raise FileError(f"{file} holds no vectors. Check that it is the right file.")
    if site is not None:
        at_site = [{"site": site} | fields for fields in contents.vectors]
        at_site = [fields for fields in at_site if fields["site"] == site]
        if not at_site:
            recorded = contents.vectors[0]["site"]
            raise InputError(f"{file} is for {recorded}, not {site}. Leave site out.")
        contents = formats.Contents(at_site, contents.n_layers)
    if len(sites := {str(fields["site"]) for fields in contents.vectors if "site" in fields}) > 1:
        raise FileError(f"{file} has vectors for {listing(sorted(sites))}. Choose with site=.")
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
