"""What may be combined, and what is still true of a vector that is made from several."""

import math
from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Any

import torch

from steerlens.data import Labelled, Pairs
from steerlens.data.fingerprints import Fingerprint
from steerlens.errors import InputError
from steerlens.vectors.checks import MODULE_OUTPUT

if TYPE_CHECKING:
    from steerlens.vectors.vector import SteeringVector

# Residual norms measured on two sets of texts differ a little. Past this, neither fits a sum.
_RESID_NORM_TOLERANCE = 0.1
# Values are float32, so directions that differ by less than this differ by rounding alone.
_ROUNDING = 1e-6
_REMEDIES = {
    "d_model": "Use vectors from one model.",
    "layer": "To steer at both blocks, attach VectorSet([a, b]).",
    "site": "To steer at both sites, attach [a, b].",
}


def check_shared(vectors: Sequence["SteeringVector"], name: str, action: str) -> Any:
    """Return the one known value of the field `name`, or raise if the vectors disagree on it."""
    known = sorted({getattr(vector, name) for vector in vectors} - {None})
    if len(known) > 1:
        relabel = f"If they are the same, relabel one with vec.replace({name}=...)."
        noun = "width" if name == "d_model" else name
        raise InputError(
            f"Cannot {action} vectors of different {noun}s "
            f"({' and '.join(map(repr, known))}). {_REMEDIES.get(name, relabel)}"
        )
    return known[0] if known else None


def check_comparable(vectors: Sequence["SteeringVector"], action: str) -> None:
    """Raise unless the vectors lie in one space: a residual stream, or one block's heads."""
    check_shared(vectors, "d_model", action)
    if len({vector.layer if vector.site == "z" else None for vector in vectors}) > 1:
        raise InputError(
            f"Cannot {action} a vector for one block's heads (z) with one for another block's, or "
            "for the residual stream. They are different spaces, so use vectors from one."
        )


def sum_fields(a: "SteeringVector", b: "SteeringVector") -> dict[str, Any]:
    """The fields of a + b."""
    shared = ("d_model", "architecture", "layer", "site", "model", "n_heads")
    fields = {name: check_shared([a, b], name, "add or subtract") for name in shared}
    del fields["d_model"]
    for name in ("method", "concept", "read_at", "pool", "chat"):
        if getattr(a, name) == getattr(b, name):
            fields[name] = getattr(a, name)
    if "method" not in fields and MODULE_OUTPUT in f"{a.method} {b.method}":
        fields["method"] = MODULE_OUTPUT
    if a.std is not None and b.std is not None and torch.equal(a.std, b.std):
        fields["std"] = a.std
    norms = [vec.resid_norm for vec in (a, b) if vec.resid_norm]
    if norms and math.isclose(min(norms), max(norms), rel_tol=_RESID_NORM_TOLERANCE):
        fields["resid_norm"] = sum(norms) / len(norms)
    return fields | {
        "values": a.values + b.values,
        "kind": "dense" if a.kind == b.kind == "dense" else "mixed",
        "fingerprint": joint_record([a, b]).stored(),
    }


def orthogonal_fields(vec: "SteeringVector", others: Sequence["SteeringVector"]) -> dict[str, Any]:
    """The fields of `vec` that change when the span of `others` is taken out of it."""
    check_comparable([vec, *others], "combine")
    check_shared([vec, *others], "model", "combine")
    units = torch.stack([other.unit for other in others]).double()
    _, sizes, directions = torch.linalg.svd(units, full_matrices=False)
    basis = directions[sizes > _ROUNDING * sizes[0]]
    values = vec.values.double()
    rest = values - basis.T @ (basis @ values)
    if rest.norm() <= _ROUNDING * vec.norm:
        raise InputError(
            "This vector lies in the span of the others, so nothing is left of it. "
            "Check that it is not one of them."
        )
    return {
        "values": rest,
        "kind": "dense" if vec.kind == "dense" else "mixed",
        "split_half": None,
        "fingerprint": joint_record([vec, *others]).stored(),
    }


def held_out(
    pairs: Pairs | Labelled | Iterable[Iterable[str]], vectors: Iterable["SteeringVector"]
) -> list[bool | None]:
    """For each pair: True if no vector saw either text, False if one did, None if it is unknown.

    `pairs` may also be its stored `Pairs.digests`. Unpaired and labelled texts get one answer each.
    """
    record = joint_record(vectors)
    digests = pairs.digests if isinstance(pairs, Pairs | Labelled) else pairs
    return [record.lacks(row) for row in digests]


def joint_record(vectors: Iterable["SteeringVector"]) -> Fingerprint:
    """Every text that any of the vectors came from."""
    distinct = {vec.fingerprint for vec in vectors} or {None}
    return reduce(or_, map(Fingerprint.parse, distinct))
