"""What steerlens raises. Every message names the cause and the remedy."""

import math
import warnings
from collections.abc import Collection
from contextlib import AbstractContextManager
from numbers import Integral, Real
from types import UnionType
from typing import Any, get_args


class SteerlensError(Exception):
    """Base class. The command line prints these without a traceback."""


class InputError(SteerlensError, ValueError):
    """An argument that cannot be used as given."""


class FileError(InputError):
    """A file, folder or Hub repository that cannot be read or written."""


class ModelError(InputError):
    """A model on which the request would fail or give a wrong answer."""


class MissingBlockError(InputError, KeyError):
    """A result holds nothing for the block that was asked for."""

    __str__ = InputError.__str__  # A KeyError would quote the message.


class NoEffectError(SteerlensError):
    """A search found nothing that steers."""


class SteerlensWarning(UserWarning):
    """The result is right, but something about the input deserves a look."""


def warn(message: str, stacklevel: int = 2) -> None:
    """`stacklevel` counts from the caller, as it does in `warnings.warn`."""
    warnings.warn(message, SteerlensWarning, stacklevel=stacklevel + 1)


def unwarned() -> AbstractContextManager[None]:
    """For work whose warnings were given before, or do not concern the user."""
    return warnings.catch_warnings(action="ignore", category=SteerlensWarning)


def check_count(name: str, value: object, low: int = 1, high: int | None = None) -> int:
    """Return `value` as an int, or raise if it is not a whole number from `low` to `high`."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        count = int(value)
        if count >= low and (high is None or count <= high):
            return count
    span = f"of at least {low}" if high is None else f"from {low} to {high:,}"
    raise InputError(f"{name} must be a whole number {span}, not {value!r}.")


def check_nats(name: str, value: object) -> None:
    """Raise unless `value` is a cost: a positive, finite number."""
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise InputError(f"{name} must be a positive number of nats, not {value!r}.")


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    """Raise unless `value` is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_type(value: object, kind: type | UnionType, remedy: str) -> None:
    if not isinstance(value, kind):
        kinds: Any = get_args(kind) or [kind]
        expected = " or ".join(each.__name__ for each in kinds)
        raise InputError(f"Expected {expected}, not {type(value).__name__}. {remedy}")


def check_version(what: str, found: object, newest: int) -> None:
    """Raise unless `found` is a version of a stored format that this release reads."""
    if found not in range(1, newest + 1):
        raise FileError(
            f"{what} is in format version {found!r}, and this steerlens reads up to version "
            f"{newest}. Upgrade steerlens."
        )


def brief(value: object, width: int = 60) -> str:
    """A short repr for a message, with control characters escaped."""
    if isinstance(value, str):
        half = width // 2
        return repr(str(value) if len(value) <= width else f"{value[:half]}…{value[-half:]}")
    shown = " ".join(repr(value).split())
    return shown if len(shown) <= width else f"{shown[:width]}…"


def inert(text: object) -> str:
    """Spell out control characters, newlines included."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def listing(values: Collection[object], limit: int = 10, width: int = 40) -> str:
    """The first few of `values`, for a message."""
    shown = ", ".join(brief(value, width) for value in list(values)[:limit])
    return shown if len(values) <= limit else f"{shown} and {len(values) - limit:,} more"
