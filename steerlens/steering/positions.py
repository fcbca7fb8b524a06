"""From what users write as `positions=` and `pool=`, and from stored records, to `Tokens`."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from steerlens.errors import InputError, check_choice, check_count
from steerlens.steering.tokens import (
    At,
    Masked,
    Part,
    PerText,
    Slice,
    StoredFunction,
    Tokens,
    Where,
    as_listed,
    is_mask,
)

Positions = Literal["all", "prompt", "response"] | int | slice | Sequence[Any] | Tokens


class OtherTexts(InputError):
    """Tokens that were chosen for each of some texts were given others."""


def as_tokens(positions: Any) -> Tokens:
    """A list of indices, or a mask, is for every text. A list of those has one for each text."""
    if isinstance(positions, Tokens):
        return positions
    if isinstance(positions, str):
        check_choice("positions", positions, ("all", "prompt", "response"))
        return Part(positions)  # type: ignore[arg-type]
    if isinstance(positions, slice):
        start, stop = (
            None if end is None else _index(end) for end in (positions.start, positions.stop)
        )
        return Slice(start, stop, check_count("A slice's step", positions.step or 1))
    listed = as_listed(positions)
    if not any(isinstance(item, Tokens | slice | Iterable) for item in listed):
        return _indices(listed)
    if len(listed) == 1:  # as for a batch of one
        return as_tokens(listed[0])
    return per_text(listed)


def per_text(choices: Iterable[Any]) -> PerText:
    def one(choice: Any) -> Tokens:
        if not isinstance(choice, Tokens | slice | str) and is_mask(mask := as_listed(choice)):
            return Masked(_indices(mask).indices, len(mask))
        return as_tokens(choice)

    return PerText(tuple(map(one, choices)))


def for_each(tokens: Tokens, count: int) -> Sequence[Tokens]:
    """The choice for each of `count` texts."""
    if not isinstance(tokens, PerText):
        return [tokens] * count
    if len(tokens.choices) != count:
        raise OtherTexts(
            f"Tokens are chosen for {len(tokens.choices):,} texts, but there are {count:,}. "
            "Give one choice for each, or one for all."
        )
    return tokens.choices


def tied_to(tokens: Tokens, texts: Sequence[str]) -> Tokens:
    """Note which texts a choice for each text is meant for, so that no others get it later."""
    if not isinstance(tokens, PerText):
        return tokens
    for_each(tokens, len(texts))
    digest = hashlib.blake2b("\0".join(texts).encode(), digest_size=8).hexdigest()
    if tokens.texts not in (None, digest):
        raise OtherTexts(
            "These tokens were chosen for each of some other texts. Choose them anew for these."
        )
    return replace(tokens, texts=digest)


def tokens_from_dict(record: Mapping[str, Any]) -> Tokens:
    """What `Tokens.to_dict` described."""
    values: dict[str, Any] = {
        name: tuple(v) if isinstance(v, list) else v for name, v in record.items()
    }
    kind = Tokens.kinds[values.pop("kind")]
    if kind is PerText:
        values["choices"] = tuple(map(tokens_from_dict, values["choices"]))
    if kind is Where:
        values["function"] = StoredFunction(values["function"])
    return kind(**values)


def _indices(listed: list[Any]) -> At:
    indices = tuple(map(_index, np.flatnonzero(listed) if is_mask(listed) else listed))
    if not indices:
        raise InputError("The positions are empty, so no token is chosen. Give at least one.")
    if len(set(indices)) < len(indices):
        raise InputError(
            f"The positions list {Counter(indices).most_common(1)[0][0]} more than once. Give each "
            "index once or, if this is a mask, make it boolean, as with mask.bool()."
        )
    return At(indices)


def _index(value: object) -> int:
    return check_count("A position", value, -(2**31))
