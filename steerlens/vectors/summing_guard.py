"""Makes `sum(vector_set)` an error. A set is a mapping, so Python would add its block numbers."""

import sys
from typing import Any

from steerlens.errors import InputError


class FirstBlock(int):
    """A block number that is an ordinary int, except inside the call that began the iteration.

    `sum` starts to iterate and adds within one instruction of its caller. A loop's own arithmetic,
    such as `offset + block`, is at another instruction.
    """

    began: tuple[object, int] | None = None

    def __radd__(self, other: Any) -> Any:
        if calling_instruction() == self.began:
            raise InputError(
                "sum(vectors) would add the block numbers, since a VectorSet is a mapping. To "
                "steer at all its blocks, attach the set itself. To add vectors across blocks, use "
                "sum(vec.values for vec in vectors.values())."
            )
        return other + int(self)

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)


def calling_instruction() -> tuple[object, int]:
    """Where the function that calls this was itself called from."""
    frame = sys._getframe(2)
    return frame.f_code, frame.f_lasti
