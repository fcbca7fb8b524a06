"""The built-in operations on a token's activation x. Below, u is the direction of the vector v."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import field
from typing import Any, Literal, Self

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from steerlens.errors import InputError
from steerlens.models import Adapter
from steerlens.sites import Component, Place
from steerlens.steering import kernels
from steerlens.steering.kernels import Rows, Terms
from steerlens.steering.operation import Draw, Operation, Reference
from steerlens.steering.tokens import StoredFunction, function_name
from steerlens.vectors import SteeringVector

Values = Float[Tensor, " width"]
Mode = str | Callable[[Rows, Values], Rows]
Level = float | tuple[tuple[int, float], ...]
"""A projection: one number, or each block with its own."""

_DEPENDENT = 1e-5  # Unit vectors that leave less than this of a new direction add none.
_TRIAL_NORMS = (0.1, 0.5, 1, 2, 10, 100)  # as multiples of the block's usual norm


class Add(Operation):
    """x + v"""

    vector: SteeringVector
    mode, sized, kernel = "add", ("vector",), kernels.Shifts

    @property
    def shift(self) -> Values:
        return self.vector.values


class Shift(Operation):
    """x + shift, for a live tensor through which gradients flow."""

    shift: Values
    mode, kernel = "shift", kernels.Shifts


class _OnDirection(Operation):
    vector: SteeringVector
    kernel, removes = kernels.Projections, True

    def __post_init__(self) -> None:
        if self.vector.norm == 0:
            raise InputError(
                f"An all-zero vector has no direction to {self.mode}. Give a non-zero one."
            )


class Levelled(_OnDirection):
    """Its `level` is given or, if there is a `reference`, is the direction's own on those texts."""

    level: Level = 0.0
    reference: Reference | None = field(default=None, compare=False)

    @property
    def fields(self) -> dict[str, Any]:
        """The texts count, and are stored, only until the levels have been measured."""
        return super().fields | ({"reference": self.reference} if self.level == () else {})

    def unmeasured(self, layers: Collection[int]) -> Reference | None:
        known = dict(self.level) if isinstance(self.level, tuple) else layers
        return None if all(layer in known for layer in layers) else self.reference

    def with_levels(self, levels: Mapping[int, float]) -> Self:
        return self.replace(level=tuple(levels.items()))

    def randomised(self, draw: Draw) -> Self:
        control = super().randomised(draw)
        if self.reference is not None:
            return control.with_levels({})
        if self.level != 0:
            raise InputError(
                f"A random direction needs its own level to {self.mode} at, and this one is only "
                "a number. Give the texts that it came from, as to=texts, or as limit=texts with "
                "quantile=."
            )
        return control

    def fitted_to(self, adapter: Adapter) -> Self:
        fitted = super().fitted_to(adapter)
        if not isinstance(self.level, tuple):
            return fitted
        depth = adapter.n_layers
        return fitted.with_levels({n + depth if n < 0 else n: level for n, level in self.level})

    def at(self, layer: int) -> Self:
        if not isinstance(self.level, tuple):
            return self
        if layer not in (by_block := dict(self.level)):
            raise InputError(
                f"The level to {self.mode} at has no entry for block {layer}. Give one for each "
                "block, or give texts, and pass the model, so that it is measured on those."
            )
        return self.replace(level=by_block[layer])

    @property
    def _level_in_words(self) -> str:
        return "each block's level" if isinstance(self.level, tuple) else f"{self.level:.3g}"


class Ablate(Levelled):
    """x − amount · (x·u − level) u. If it `joins`, it acts on one span with its neighbours."""

    amount: float = 1.0
    joins: bool = True
    mode = "ablate"

    @property
    def settings(self) -> list[str]:
        return [] if self.amount == 1 else [f"amount={self.amount:g}"]

    @property
    def measurements(self) -> list[str]:
        return [] if self.level == 0 else [f"to {self._level_in_words}"]

    @property
    def terms(self) -> Terms:
        return Span((self,)).terms


class Cap(Levelled):
    """x − max(x·u − level, 0) u"""

    mode = "cap"

    @property
    def measurements(self) -> list[str]:
        return [f"limit {self._level_in_words}"]

    @property
    def terms(self) -> Terms:
        unit = self.vector.unit[None]
        return Terms(unit, unit, unit.new_tensor([self.level]), unit.new_zeros(1))


class Clamp(_OnDirection):
    """x − (x·u) u + v. If it `joins`, it acts on one span with its neighbours."""

    joins: bool = True
    mode, sized, amount = "clamp", ("vector",), 1.0

    @property
    def level(self) -> Level:
        return self.vector.norm

    @property
    def terms(self) -> Terms:
        return Span((self,)).terms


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


class Erase(Operation):
    """x − (x − centre) · readersᵀ · writers, which is a projection of this `rank`."""

    writers: tuple[SteeringVector, ...]
    readers: Float[Tensor, "row width"]
    centre: Values
    rank: int
    mode, kernel, removes = "erase", kernels.Projections, True

    def __post_init__(self) -> None:
        widths = {len(self.centre), self.readers.shape[1], *(w.d_model for w in self.writers)}
        if len(widths) > 1 or not 0 < self.rank <= len(self.writers) == len(self.readers):
            raise InputError("An eraser needs a reader for each writer, all of one width.")

    @property
    def settings(self) -> list[str]:
        return [f"rank {self.rank}"]

    @property
    def terms(self) -> Terms:
        readers = self.readers.float()
        levels = (readers.double() @ self.centre).float()
        writers = torch.stack([writer.values for writer in self.writers])
        return Terms(readers, writers, levels, torch.full_like(levels, math.inf))

    def randomised(self, draw: Draw) -> Self:
        """The orthogonal projection, about the same centre, that removes as many drawn vectors."""
        drawn = [draw.vector(writer) for writer in self.writers if writer.norm][: self.rank]
        values = torch.stack([vector.values for vector in drawn]).double()
        return self.replace(writers=tuple(drawn), readers=torch.linalg.pinv(values).T)


class Function(Operation):
    """function(x, v). `follows` is the first thing about v that turned out to change the result."""

    vector: SteeringVector
    function: Callable[[Rows, Values], Rows]
    follows: Literal["sign", "size", "direction", "nothing"] = "sign"
    mode, sized = "function", ("vector",)

    @property
    def name(self) -> str:
        return function_name(self.function)

    @property
    def scales(self) -> bool:
        return self.follows in ("sign", "size")

    @property
    def signed(self) -> bool:
        return self.follows == "sign"

    def apply(self, x: Rows) -> Rows:
        return self._with_values(x, self.vector.values)

    def randomised(self, draw: Draw) -> Self:
        if self.follows == "nothing":
            raise InputError(
                f"{self.name} ignores its vector, so a random one would give the same edit. Leave "
                "controls out or, to remove heads or MLPs, use steerlens.knock_out."
            )
        return super().randomised(draw)

    @torch.no_grad()
    def fitted_to(self, adapter: Adapter) -> Self:
        fitted, values = super().fitted_to(adapter), self.vector.values
        if isinstance(self.function, StoredFunction):
            return fitted
        x = self.trial_rows().to(adapter.device)
        usual = self._with_values(x, values)
        others = {"sign": -values, "size": 2 * values, "direction": values.roll(1)}
        for aspect, other in others.items():
            if not torch.allclose(self._with_values(x, other), usual, 1e-4, 1e-5, equal_nan=True):
                return fitted.replace(follows=aspect)
        return fitted.replace(follows="nothing")

    def trial_rows(self) -> Rows:
        """Of many norms, both across the vector and along it."""
        vec, random = self.vector, np.random.RandomState(0)  # Its draws are promised not to change.
        noise = torch.from_numpy(random.randn(4, vec.d_model)).float()
        directions = torch.cat([noise, vec.values[None], -vec.values[None]])
        rows = torch.nn.functional.normalize(directions) * (vec.resid_norm or vec.norm or 1)
        return torch.cat([factor * rows for factor in _TRIAL_NORMS])

    def _with_values(self, x: Rows, values: Values) -> Rows:
        result = self.function(x.clone(), values.to(x.device))
        if not isinstance(result, Tensor) or result.shape != x.shape:
            raise InputError(
                "A mode function takes the activations, [tokens, d_model], and the vector's "
                "values, [d_model]. It must return new activations of the same shape."
            )
        return result


class KnockOut(Operation):
    """A head or an MLP gives zeros or, with a `reference`, its `mean` on those texts."""

    part: str
    n_heads: int
    mean: Values | None = None
    """Of the whole place."""
    reference: Reference | None = field(default=None, compare=False)
    mode, removes = "knock out", True

    @property
    def place(self) -> Place:
        return Component.named(self.part).place

    @property
    def settings(self) -> list[str]:
        return [self.part] if self.mean is None else [self.part, "to its mean"]

    def apply(self, x: Rows) -> Rows:
        channels = Component.named(self.part).channels(x.shape[1], self.n_heads)
        edited = x.clone()
        edited[:, channels] = 0 if self.mean is None else self.mean[channels].to(x)
        return edited

    def unmeasured(self, layers: Collection[int]) -> Reference | None:
        return self.reference if self.mean is None else None

    def randomised(self, draw: Draw) -> Self:
        if self.mean is not None and self.reference is None:
            raise InputError(
                "Another part needs its own mean, and a stored knock-out keeps no texts. Call "
                "steerlens.knock_out with the texts again."
            )
        return self.replace(part=str(draw.component(Component.named(self.part))), mean=None)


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
        indices = torch.arange(self.width, device="cpu")
        return (self.start <= indices) & (indices < self.stop)
