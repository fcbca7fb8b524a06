"""`Erase`: the operation behind `eraser`."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor

from steerlens.errors import InputError
from steerlens.steering import kernels
from steerlens.steering.kernels import Terms
from steerlens.steering.operations import STORED, Draw, Operation
from steerlens.vectors import SteeringVector


@dataclass(frozen=True)
class Erase(Operation):
    """x − (x − centre) · readersᵀ · writers, which is a projection of this `rank`."""

    writers: tuple[SteeringVector, ...]
    readers: tuple[tuple[float, ...], ...]
    centre: tuple[float, ...]
    rank: int
    mode, kernel, spares_first_token = "erase", kernels.Projections, True

    def __post_init__(self) -> None:
        widths = {len(self.centre), *map(len, self.readers), *(w.d_model for w in self.writers)}
        if len(widths) > 1 or not 0 < self.rank <= len(self.writers) == len(self.readers):
            raise InputError("An eraser needs a reader for each writer, all of one width.")

    @classmethod
    def of(
        cls,
        writers: list[SteeringVector],
        readers: Float[Tensor, "row width"],
        centre: Float[Tensor, " width"],
        rank: int,
    ) -> Self:
        rows = tuple(map(tuple, readers.tolist()))
        return cls(tuple(writers), rows, tuple(centre.tolist()), rank)

    @property
    def vectors(self) -> tuple[SteeringVector, ...]:
        return self.writers

    @property
    def settings(self) -> list[str]:
        return [f"rank {self.rank}"]

    @property
    def numbers(self) -> list[Any]:
        return [*super().numbers, self.readers, self.centre]

    @cached_property
    def terms(self) -> Terms:
        readers = torch.tensor(self.readers, dtype=torch.float32)
        levels = (readers.double() @ self._centre).float()
        writers = torch.stack([writer.values for writer in self.writers])
        return Terms(readers, writers, levels, torch.full_like(levels, math.inf))

    def with_vectors(self, vectors: Iterator[SteeringVector]) -> Self:
        return replace(self, writers=tuple(next(vectors) for _ in self.writers))

    def randomised(self, draw: Draw) -> Self:
        """The orthogonal projection, about the same centre, that removes as many drawn vectors."""
        drawn = [draw(writer) for writer in self.writers if writer.norm][: self.rank]
        values = torch.stack([vector.values for vector in drawn]).double()
        return self.of(drawn, torch.linalg.pinv(values).T, self._centre, self.rank)

    def to_dict(self) -> dict[str, Any]:
        return {
            "mode": self.mode,
            "writers": [writer.to_dict() for writer in self.writers],
            "readers": self.readers,
            "centre": self.centre,
            "rank": self.rank,
        }

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        writers = [SteeringVector.from_dict(writer) for writer in record["writers"]]
        readers, centre = (
            torch.tensor(record[name], dtype=torch.float64) for name in ("readers", "centre")
        )
        return cls.of(writers, readers, centre, record["rank"])

    @property
    def _centre(self) -> Float[Tensor, " width"]:
        return torch.tensor(self.centre, dtype=torch.float64)


STORED[Erase.mode] = Erase
