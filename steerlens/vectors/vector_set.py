"""VectorSet: one model's vectors, at most one for each block."""

from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from typing import overload

import numpy as np
import pandas as pd
import torch
from numpy.typing import DTypeLike

from steerlens.drawing import Axes, Canvas, Figure
from steerlens.drawing.analyses import contrast_figure
from steerlens.errors import InputError, MissingBlockError, check_count
from steerlens.files import PathLike
from steerlens.vectors import checks, formats, signs
from steerlens.vectors import vector as single
from steerlens.vectors.checks import check_shared
from steerlens.vectors.vector import SteeringVector, describe_blocks, factor_for

_JOINT_KINDS, _JOINT_METHODS = ("compressed", "trained"), ("trained", "distilled", "joint diff")


class VectorSet(Mapping[int, SteeringVector]):
    """An immutable mapping from block to vector, in block order.

    `n_layers` is the depth of the model. With it, `vectors[-1]` is the model's last block, which
    need not be the last one in the set.
    """

    __slots__ = ("_n_layers", "_vectors")
    # Makes `np.float32(2) * vectors` call __rmul__ instead of iterating over the blocks.
    __array_ufunc__ = None

    def __init__(self, vectors: Iterable[SteeringVector], n_layers: int | None = None) -> None:
        members = _check_members(vectors)
        if n_layers is not None:
            n_layers = check_count("n_layers", n_layers, 1, checks.MAX_BLOCKS)
            members = [_resolve(vector, n_layers) for vector in members]
        self._n_layers = n_layers
        self._vectors = _by_block(members)

    @property
    def n_layers(self) -> int | None:
        """The number of blocks in the model, if it is known."""
        return self._n_layers

    @property
    def joint(self) -> bool:
        """Whether its vectors were found together, and so are one steering with set proportions."""
        vectors = list(self.values())
        if len(vectors) == 1:
            return False
        if all(vec.kind in _JOINT_KINDS or vec.method in _JOINT_METHODS for vec in vectors):
            return True
        # Signs of one magnitude, as a search's are when they come back from their printed form.
        all_signs = all(vec.kind == "one_bit" for vec in vectors)
        return all_signs and len({float(vec.values.abs().max()) for vec in vectors}) == 1

    @property
    def table(self) -> pd.DataFrame:
        """A row per block. What is unknown is NaN."""
        return single.vectors_table(self.values())

    @property
    def bits(self) -> int:
        """The size of k signs: ⌈log₂ C(blocks × d_model, k)⌉ + k, + 32 for each distinct scale."""
        return signs.bits(torch.stack([vector.values for vector in self.values()]))

    def to_text(self) -> str:
        """A line for each one-bit vector, as `SteeringVector.to_text` prints it."""
        return "\n".join(vector.to_text() for vector in self.values())

    @classmethod
    def from_text(cls, text: str) -> "VectorSet":
        """Read `to_text`'s form back, exactly."""
        return cls(map(SteeringVector.from_text, signs.each_block(text)))

    def with_strength(self, strength: float) -> "VectorSet":
        """Give every vector this strength at its own block or, in a `joint` set, the strongest."""
        if self.joint:
            return self * factor_for(self.values(), strength)
        return VectorSet((v.with_strength(strength) for v in self.values()), self.n_layers)

    def save(self, path: PathLike, *, drop_block_0: bool = False) -> None:
        """Write safetensors, or a GGUF control vector if `path` ends in .gguf, atomically.

        llama.cpp rejects block 0, so GGUF needs `drop_block_0=True` if the set has it.
        """
        contents = formats.Contents([vector.to_dict() for vector in self.values()], self.n_layers)
        formats.write(path, contents, drop_block_0)

    def plot(self, *, ax: Axes | None = None, caption: bool = True) -> Figure:
        """Draw each block's contrast (its vector's strength) and split-half cosine."""
        return contrast_figure(
            self.table, Canvas(ax, caption, single.summarise(list(self.values())))
        )

    @overload
    def __getitem__(self, block: int) -> SteeringVector: ...
    @overload
    def __getitem__(self, block: slice) -> "VectorSet": ...
    def __getitem__(self, block: int | slice) -> "SteeringVector | VectorSet":
        if isinstance(block, slice):
            return self._band(block)
        held = f"The set has {describe_blocks(list(self))}."
        if not isinstance(block, Integral) or isinstance(block, bool):
            raise MissingBlockError(f"Index the set with one block number, not {block!r}. {held}")
        if block in self._vectors:
            return self._vectors[block]
        if block >= 0:
            raise MissingBlockError(f"There is no vector for block {block}. {held}")
        if self.n_layers is None:
            raise MissingBlockError(
                f"Cannot count block {block} from the end, because the model's depth is unknown. "
                f"{held} Use one of those, or VectorSet(vectors.values(), n_layers=...)."
            )
        if block + self.n_layers not in self._vectors or block < -self.n_layers:
            raise MissingBlockError(
                f"There is no vector for block {block}, counted from the end of the model's "
                f"{self.n_layers} blocks. {held}"
            )
        return self._vectors[block + self.n_layers]

    def _band(self, blocks: slice) -> "VectorSet":
        """An open end stops where the set does. Every block within the ends must be there."""
        start, stop = (
            end if end is None or end >= 0 else self[end].layer
            for end in (blocks.start, blocks.stop)
        )
        wanted = range(
            min(self) if start is None else start,
            max(self) + 1 if stop is None else stop,
            blocks.step or 1,
        )
        return VectorSet([self[block] for block in wanted], self.n_layers)

    def __iter__(self) -> Iterator[int]:
        return iter(self._vectors)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        """The values, with a row for each block in the set."""
        return np.array(list(self.values()), dtype)

    def __len__(self) -> int:
        return len(self._vectors)

    def __mul__(self, factor: float) -> "VectorSet":
        if not checks.is_number(factor):
            return NotImplemented
        return VectorSet((vector * factor for vector in self.values()), self.n_layers)

    def __rmul__(self, factor: float) -> "VectorSet":
        return self.__mul__(factor)

    def __truediv__(self, divisor: float) -> "VectorSet":
        if not checks.is_number(divisor):
            return NotImplemented
        return VectorSet((vector / divisor for vector in self.values()), self.n_layers)

    def __add__(self, other: "VectorSet") -> "VectorSet":
        """The sum, block by block. A block that only one set has keeps its vector."""
        if not isinstance(other, VectorSet):
            return NotImplemented
        sums = {block: self[block] + other[block] for block in {*self} & {*other}}
        return VectorSet({**self, **other, **sums}.values(), self.n_layers or other.n_layers)

    def __sub__(self, other: "VectorSet") -> "VectorSet":
        return self + -other if isinstance(other, VectorSet) else NotImplemented

    def __neg__(self) -> "VectorSet":
        return self * -1

    def __repr__(self) -> str:
        members = list(self.values())
        # repr escapes any control characters that a file's labels hold.
        return f"VectorSet({repr(single.summarise(members))[1:-1]}, d_model={members[0].d_model})"

    def _repr_html_(self) -> str:
        return single.vectors_view(list(self.values())).html()


def _check_members(vectors: Iterable[SteeringVector]) -> list[SteeringVector]:
    if isinstance(vectors, Mapping) or not isinstance(vectors, Iterable):
        raise InputError(
            f"VectorSet takes an iterable of vectors, not a {type(vectors).__name__}. "
            "Give [vec], or a mapping's .values()."
        )
    members = list(vectors)
    if not members:
        raise InputError("A VectorSet cannot be empty. Give at least one vector.")
    for member in members:
        if not isinstance(member, SteeringVector):
            raise InputError(
                f"A VectorSet holds SteeringVectors, not {type(member).__name__}. "
                "Wrap a tensor as SteeringVector(values, layer)."
            )
    for name in ("d_model", "model", "architecture", "site"):
        check_shared(members, name, "make a set of")
    return members


def _resolve(vector: SteeringVector, n_layers: int) -> SteeringVector:
    if not -n_layers <= vector.layer < n_layers:
        raise InputError(
            f"A model of {n_layers} blocks has no block {vector.layer}. Check layer and n_layers."
        )
    return vector.counted_from_start(n_layers)


def _by_block(members: list[SteeringVector]) -> dict[int, SteeringVector]:
    vectors: dict[int, SteeringVector] = {}
    for vector in sorted(members, key=lambda member: member.layer):
        if vector.layer in vectors:
            raise InputError(
                f"Two vectors are for block {vector.layer}, and a set holds one for each block. "
                "Add them with +, or keep them in separate sets."
            )
        vectors[vector.layer] = vector
    if min(vectors) < 0 <= max(vectors):
        raise InputError(
            f"Blocks {min(vectors)} and {max(vectors)} count from opposite ends and may be the "
            "same block. Give n_layers, the model's depth."
        )
    return vectors
