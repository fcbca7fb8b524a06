"""A training part and a test part with nothing related in both."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real

import numpy as np

from steerlens.data.relations import Flags, Relations
from steerlens.errors import InputError, SteerlensWarning, check_count

Factor = int | str | None
"""A column of `groups`: its index, or "context" or "contrast" for a template's two."""

_TEMPLATE_FACTORS = ("context", "contrast")


def divide(
    candidates: Sequence[Relations], fraction: float, seed: int
) -> tuple[Flags, Flags] | None:
    """The parts under the first of `candidates` that allows any."""
    for related in candidates:
        if parts := related.divide(fraction, np.random.default_rng(seed)):
            return parts
    return None


def split_parts(
    candidates: Sequence[Relations], fraction: float, seed: int, by: Factor
) -> tuple[Flags, Flags]:
    """`divide` for a user's arguments: it raises if it fails, and warns of texts left out."""
    if not (isinstance(fraction, Real) and 0 < fraction < 1):
        raise InputError(f"fraction is the test part's share, from 0 to 1, not {fraction!r}.")
    if by is not None:
        candidates = [_by_one_factor(candidates[0], by)]
    parts = divide(candidates, fraction, check_count("seed", seed, 0))
    if parts is None:
        raise InputError(
            "These texts cannot be split, because a part would be empty or lack a class. "
            "Give more texts, "
            "in more groups, or pass paired=False if texts recur from pair to pair."
        )
    if left_out := int((~parts[0] & ~parts[1]).sum()):
        one_factor = "by='context' (or 'contrast')" if len(candidates[0].factors) == 2 else "by=0"
        warnings.warn(
            f"{left_out:,} of {len(parts[0]):,} texts share a group with both parts, and are in "
            f"neither. To hold out one factor alone and lose none, split with {one_factor}.",
            SteerlensWarning,
            stacklevel=3,
        )
    return parts


def _by_one_factor(related: Relations, by: int | str) -> Relations:
    count = len(related.factors)
    if not count:
        raise InputError(
            "by= names a factor of the groups, and these texts have none and form no grid. "
            "Leave it out, or give groups."
        )
    if count == len(_TEMPLATE_FACTORS) and by in _TEMPLATE_FACTORS:
        index = _TEMPLATE_FACTORS.index(str(by))
    else:
        index = check_count("by, unless it is a grid's 'context' or 'contrast',", by, 0, count - 1)
    return replace(related, factors=(related.factors[index],))
