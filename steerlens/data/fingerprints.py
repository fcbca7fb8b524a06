"""A record of the texts that something was fitted on, which holds hashes and none of the words."""

import base64
import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from steerlens.data.texts import Text
from steerlens.errors import InputError, brief

MAX_TEXTS = 100_000  # At 6.7 characters each, a vector for each of 128 blocks fits in one header.
_DIGEST_BYTES = 5
_LISTED_DIGEST = re.compile("[0-9a-f]{10}")
_COMPLETE, _PARTIAL = "all", "some"


def digest(text: str) -> str:
    """A short hash of what is said, whatever its template, spacing, case and split into parts."""
    parts = Text.of(text)
    return _hash("".join((parts.question + parts.response).casefold().split()))


def digests_to_look_up(texts: Iterable[str]) -> list[str]:
    """The hashes under which a record may hold these texts, those of file version 2 included."""
    found = []
    for text in map(Text.of, texts):
        found += [digest(text), _hash(f"{text.question}\0{text.response.strip()}")]
    return found


@dataclass(frozen=True)
class Fingerprint:
    """The digests of some texts. Only a `complete` record can show that a text was not there."""

    digests: frozenset[str] = frozenset()
    complete: bool = False

    @classmethod
    def of(cls, texts: Iterable[str]) -> Self:
        return cls(frozenset(map(digest, texts)), complete=True)

    @classmethod
    def parse(cls, stored: str | None) -> Self:
        """Read a vector's `fingerprint`. None is the record of which nothing is known."""
        extent, _, packed = (stored or "").partition(":")
        if extent not in (_COMPLETE, _PARTIAL):
            # Version 2 lists at most 256 texts, and none that a search or a summand added.
            return cls(frozenset(_LISTED_DIGEST.findall(extent)))
        try:
            joined = base64.b64decode(packed, validate=True)
        except ValueError as error:
            raise InputError(
                f"The fingerprint {brief(stored)} is damaged. Drop it with "
                "vec.replace(fingerprint=None)."
            ) from error
        return cls(frozenset(joined.hex(" ", _DIGEST_BYTES).split()), extent == _COMPLETE)

    def stored(self) -> str | None:
        """The string that a vector keeps. Past `MAX_TEXTS` it is no longer complete."""
        if not (self.digests or self.complete):
            return None
        kept = sorted(self.digests)[:MAX_TEXTS]
        extent = _COMPLETE if self.complete and len(kept) == len(self.digests) else _PARTIAL
        return f"{extent}:{base64.b64encode(bytes.fromhex(''.join(kept))).decode()}"

    def lacks(self, digests: Iterable[str]) -> bool | None:
        """Whether none of these texts is among those recorded, or None if that cannot be known."""
        if not self.digests.isdisjoint(digests):
            return False
        return True if self.complete else None

    def __or__(self, other: "Fingerprint") -> "Fingerprint":
        return Fingerprint(self.digests | other.digests, self.complete and other.complete)


def _hash(said: str) -> str:
    return hashlib.blake2b(said.encode(), digest_size=_DIGEST_BYTES).hexdigest()
