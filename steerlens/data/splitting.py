"""A training part and a test part with nothing related in both."""

import warnings
from dataclasses import replace
from numbers import Real
from typing import Protocol, Self, TypeVar

import numpy as np

from steerlens.data.relations import Flags, Relations
from steerlens.errors import InputError, SteerlensWarning, check_count

SplitBy = int | str | None
"""A column of `groups`: its index, or "context" or "contrast" for a template's two."""

_TEMPLATE_FACTORS = ("context", "contrast")


class Splittable(Protocol):
    """`Pairs` or `Labelled`."""

    def with_template_groups(self) -> Self: ...
    def relations(self) -> Relations: ...
    def select(self, chosen: Flags) -> Self: ...


SplitData = TypeVar("SplitData", bound=Splittable)


def divide(
    data: Splittable, fraction: float, seed: int, by: SplitBy = None
) -> tuple[Flags, Flags] | None:
    """Which texts are in each part, or None if there is no way to part them."""
    grouped = data.with_template_groups()
    candidates = [grouped.relations()]
    if by is not None:
        candidates = [_by_one_factor(candidates[0], by)]
    elif grouped is not data:
        # A recovered template may be too sparse to hold out. Groups that the caller gave must hold.
        candidates.append(data.relations())
    for related in candidates:
        if parts := related.divide(fraction, np.random.default_rng(seed)):
            return parts
    return None


def split(data: SplitData, fraction: float, seed: int, by: SplitBy) -> tuple[SplitData, SplitData]:
    """The two parts. It raises if there are none, and warns of texts that are in neither."""
    if not (isinstance(fraction, Real) and 0 < fraction < 1):
        raise InputError(f"fraction is the test part's share, from 0 to 1, not {fraction!r}.")
    parts = divide(data, fraction, check_count("seed", seed, 0), by)
    if parts is None:
        raise InputError(
            "These texts cannot be split, because a part would be empty or lack a class. Give "
            "more texts, in more groups, or pass paired=False if texts recur from pair to pair."
        )
    train, test = parts
    if left_out := int((~train & ~test).sum()):
        warnings.warn(
            f"{left_out:,} of {len(train):,} texts share a group with both parts, and are in "
            "neither. To lose none, hold out one factor alone: by='context' or by='contrast' for "
            "a template, or its index in the groups.",
            SteerlensWarning,
            stacklevel=3,
        )
    if left_out or by is not None:  # A part is too small to show its template again.
        data = data.with_template_groups()
    return data.select(train), data.select(test)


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
