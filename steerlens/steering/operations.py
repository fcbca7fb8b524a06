"""What an edit does to one token's activation x. Below, u is the direction of the vector v.

An operation scales, stores and randomises itself. A new mode is one more class here.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from steerlens.errors import InputError
from steerlens.steering import kernels
from steerlens.steering.kernels import Kernel, Rows, Terms
from steerlens.steering.tokens import StoredFunction, function_name
from steerlens.vectors import SteeringVector

Values = Float[Tensor, " width"]
Mode = str | Callable[[Rows, Values], Rows]
Level = float | tuple[tuple[int, float], ...]
"""A projection: one number, or each block with its own."""
Draw = Callable[[SteeringVector], SteeringVector]
"""From a vector to the one that stands in for it in a control."""

_DEPENDENT = 1e-5  # Unit vectors that leave less than this of a new direction add none.


class Operation:
    mode: ClassVar[str]
    kernel: ClassVar[type[Kernel]]
    scales: ClassVar[bool] = False
    """Whether its vectors' size and sign matter, so that it has a strength and a negative."""
    spares_first_token: ClassVar[bool] = False
    """Whether it would take away the first token's massive activation."""

    @property
    def name(self) -> str:
        return self.mode

    @property
    def vectors(self) -> tuple[SteeringVector, ...]:
        """Those that it was made from."""
        return ()

    @property
    def settings(self) -> list[str]:
        """What tells it from others of its mode, in words."""
        return []

    @property
    def measurements(self) -> list[str]:
        """Its figures in words, which may differ by rounding between two runs."""
        return []

    @property
    def numbers(self) -> list[Any]:
        """Whatever decides its result at one block, for comparing it with a stored one."""
        return [vector.values for vector in self.vectors]

    def with_vectors(self, vectors: Iterator[SteeringVector]) -> Self:
        """The same operation on as many of these vectors as it needs."""
        return self

    def randomised(self, draw: Draw) -> Self:
        """A control of the same size and rank."""
        return self.with_vectors(map(draw, self.vectors))

    def for_depth(self, n_layers: int) -> Self:
        """With negative blocks counted from the end of a model of this depth."""
        return self.with_vectors(vector.counted_from_start(n_layers) for vector in self.vectors)

    def at(self, layer: int) -> Self:
        """What it does at one block."""
        return self

    def to_dict(self) -> dict[str, Any]:
        raise InputError(f"An edit that does {self.name!r} cannot be stored.")

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        raise NotImplementedError


@dataclass(frozen=True)
class _OnVector(Operation):
    vector: SteeringVector

    @property
    def vectors(self) -> tuple[SteeringVector, ...]:
        return (self.vector,)

    def with_vectors(self, vectors: Iterator[SteeringVector]) -> Self:
        return replace(self, vector=next(vectors))

    def to_dict(self) -> dict[str, Any]:
        settings = {field.name: getattr(self, field.name) for field in fields(self)}
        return {"mode": self.mode, **settings, "vector": self.vector.to_dict()}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        settings: dict[str, Any] = {
            name: tuple(map(tuple, value)) if isinstance(value, list | tuple) else value
            for name, value in record.items()
            if name not in ("mode", "vector")
        }
        return cls(SteeringVector.from_dict(record["vector"]), **settings)


@dataclass(frozen=True)
class _OnDirection(_OnVector):
    kernel = kernels.Projections
    spares_first_token = True

    def __post_init__(self) -> None:
        if self.vector.norm == 0:
            raise InputError(
                f"An all-zero vector has no direction to {self.mode}. Give a non-zero one."
            )


@dataclass(frozen=True)
class Add(_OnVector):
    """x + v"""

    mode, kernel, scales = "add", kernels.Shifts, True

    @property
    def shift(self) -> Values:
        return self.vector.values


@dataclass(frozen=True)
class Ablate(_OnDirection):
    """x − amount · (x·u − to) u. If it `joins`, it acts on one span with its neighbours."""

    amount: float = 1.0
    to: Level = 0.0
    joins: bool = True
    mode = "ablate"

    @property
    def settings(self) -> list[str]:
        return [] if self.amount == 1 else [f"amount={self.amount:g}"]

    @property
    def measurements(self) -> list[str]:
        return [] if self.to == 0 else [f"to {_describe(self.to)}"]

    @property
    def numbers(self) -> list[Any]:
        return [self.vector.values, self.to, self.joins]

    @property
    def level(self) -> Level:
        return self.to

    @property
    def terms(self) -> Terms:
        return Span((self,)).terms

    def for_depth(self, n_layers: int) -> Self:
        return replace(super().for_depth(n_layers), to=_from_start(self.to, n_layers))

    def at(self, layer: int) -> Self:
        if not isinstance(self.to, tuple):
            return self
        return replace(self, to=_level_at("to", self.to, layer))


@dataclass(frozen=True)
class Clamp(_OnDirection):
    """x − (x·u) u + v. If it `joins`, it acts on one span with its neighbours."""

    joins: bool = True
    mode, scales, amount = "clamp", True, 1.0

    @property
    def numbers(self) -> list[Any]:
        return [self.vector.values, self.joins]

    @property
    def level(self) -> Level:
        return self.vector.norm

    @property
    def terms(self) -> Terms:
        return Span((self,)).terms


@dataclass(frozen=True)
class Cap(_OnDirection):
    """x − max(x·u − limit, 0) u"""

    limit: Level
    mode = "cap"

    @property
    def measurements(self) -> list[str]:
        return [f"limit {_describe(self.limit)}"]

    @property
    def numbers(self) -> list[Any]:
        return [self.vector.values, self.limit]

    @property
    def terms(self) -> Terms:
        unit = self.vector.unit[None]
        return Terms(unit, unit, unit.new_tensor([self.limit]), unit.new_zeros(1))

    def for_depth(self, n_layers: int) -> Self:
        return replace(super().for_depth(n_layers), limit=_from_start(self.limit, n_layers))

    def at(self, layer: int) -> Self:
        if not isinstance(self.limit, tuple):
            return self
        return replace(self, limit=_level_at("limit", self.limit, layer))


@dataclass(frozen=True)
class Function(_OnVector):
    """function(x, v)"""

    function: Callable[[Rows, Values], Rows]
    mode, kernel, scales = "function", kernels.Functions, True

    @property
    def name(self) -> str:
        return function_name(self.function)

    def apply(self, x: Rows) -> Rows:
        result = self.function(x.clone(), self.vector.values.to(x.device))
        if not isinstance(result, Tensor) or result.shape != x.shape:
            raise InputError(
                "A mode function takes the activations, [tokens, d_model], and the vector's "
                "values, [d_model]. It must return new activations of the same shape."
            )
        return result

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"function": self.name}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        return super().from_dict({**record, "function": StoredFunction(record["function"])})


@dataclass(frozen=True, eq=False)
class Shift(Operation):
    """x + shift, for a live tensor through which gradients flow."""

    shift: Values
    mode, kernel = "shift", kernels.Shifts


@dataclass(frozen=True)
class Hold(Operation):
    """Some channels of x keep the values that they have when nothing is steered."""

    start: int
    stop: int
    width: int
    mode, kernel = "hold", kernels.Holds

    @property
    def settings(self) -> list[str]:
        return [f"channels {self.start} to {self.stop - 1}"]

    @property
    def channels(self) -> Bool[Tensor, " width"]:
        indices = torch.arange(self.width)
        return (self.start <= indices) & (indices < self.stop)

    def to_dict(self) -> dict[str, Any]:
        return {"mode": self.mode, **vars(self)}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        return cls(record["start"], record["stop"], record["width"])


@dataclass(frozen=True)
class Span(Operation):
    """Ablations and clamps as one, so that none undoes another: each x·u goes to its level."""

    parts: tuple[Ablate | Clamp, ...]
    mode, kernel = "span", kernels.Projections

    @classmethod
    def joining(cls, first: Operation, second: Operation) -> Self | None:
        """The two as one, if they are of that kind and do not contradict each other."""
        parts: Any = (*(first.parts if isinstance(first, Span) else [first]), second)
        if not all(isinstance(part, Ablate | Clamp) and part.joins for part in parts):
            return None
        if len({part.amount for part in parts}) > 1:
            return None
        span = cls(parts)
        return span if span._is_consistent() else None

    @property
    def terms(self) -> Terms:
        basis, levels = (part.float() for part in self._solved())
        return Terms(basis, self.parts[0].amount * basis, levels, torch.full_like(levels, math.inf))

    def _is_consistent(self) -> bool:
        units, wanted = self._system()
        if not wanted.any():
            return True
        basis, levels = self._solved()
        return bool((units @ (levels @ basis) - wanted).norm() <= 1e-3 * wanted.norm())

    def _system(self) -> tuple[Float[Tensor, "part width"], Float[Tensor, " part"]]:
        values = torch.stack([part.vector.values for part in self.parts]).double()
        levels = values.new_tensor([part.level for part in self.parts])
        return values / values.norm(dim=1, keepdim=True), levels

    def _solved(self) -> tuple[Float[Tensor, "rank width"], Float[Tensor, " rank"]]:
        """An orthonormal basis of the span, and the level along each of its directions."""
        units, wanted = self._system()
        left, sizes, basis = torch.linalg.svd(units, full_matrices=False)
        kept = sizes > _DEPENDENT
        return basis[kept], (wanted @ left / sizes)[kept]


STORED: dict[str, type[Operation]] = {
    kind.mode: kind for kind in (Add, Ablate, Clamp, Cap, Function, Hold)
}
"""The operations that a stored record may name."""


def _from_start(level: Level, n_layers: int) -> Level:
    if not isinstance(level, tuple):
        return level
    return tuple((block + n_layers if block < 0 else block, value) for block, value in level)


def _level_at(name: str, levels: Sequence[tuple[int, float]], layer: int) -> float:
    by_block = dict(levels)
    if layer not in by_block:
        raise InputError(
            f"{name} has no entry for block {layer}. Give one for each block, as "
            'steerlens.project(model, vec, texts, layers="all") can.'
        )
    return by_block[layer]


def _describe(level: Level) -> str:
    return "each block's level" if isinstance(level, tuple) else f"{level:.3g}"
