"""Which texts vectors came from, and so which others are held out from them."""

from collections.abc import Iterable
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING

from steerlens.data import Labelled, Pairs
from steerlens.data.fingerprints import Fingerprint

if TYPE_CHECKING:
    from steerlens.vectors.vector import SteeringVector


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
