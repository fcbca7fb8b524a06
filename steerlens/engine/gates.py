"""`Gate`: the test on a prompt's activations that `when=` applies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from jaxtyping import Float

from steerlens.data.tokenizing import Ids
from steerlens.engine.pooling import pooled_batches
from steerlens.engine.reading import Pool, Reading, pooled, settled
from steerlens.errors import InputError
from steerlens.models import Adapter
from steerlens.steering import UNSTEERED, Intervention, Tokens
from steerlens.vectors import SteeringVector
from steerlens.vectors.fitting import fitted


@dataclass(frozen=True, repr=False)
class Gate:
    """Accepts a text if (x − centre) · weights + intercept is positive.

    `vector` records the model, the place and the tokens that give x.
    """

    vector: SteeringVector
    centre: tuple[float, ...]
    weights: tuple[float, ...]
    intercept: float

    def __post_init__(self) -> None:
        numbers = np.array([*self.centre, *self.weights, self.intercept], float)
        if len(numbers) != 2 * self.vector.d_model + 1 or not np.isfinite(numbers).all():
            raise InputError("A probe needs a finite centre and weight for each coordinate.")

    @property
    def pool(self) -> Pool:
        return "last" if self.vector.pool is None else self.vector.pool

    @property
    def numbers(self) -> list[Any]:
        return [[*self.weights, self.intercept], self.centre]

    def as_test(self) -> "Gate":
        return Gate(self.vector, self.centre, self.weights, self.intercept)

    def accepts(
        self, adapter: Adapter, prompts: Sequence[Ids], texts: Sequence[str | None]
    ) -> list[bool]:
        pool, readings = settled(self.pool), []
        for ids, text in zip(prompts, texts, strict=True):
            whole = Reading(ids, (), text=text if isinstance(pool, Tokens) else None)
            readings.append(pooled(adapter, whole, pool))
        return (self.scores(adapter, readings) > 0).tolist()

    def scores(
        self, adapter: Adapter, readings: Sequence[Reading], steering: Intervention = UNSTEERED
    ) -> Float[np.ndarray, " text"]:
        scores, place = np.empty(len(readings)), fitted(adapter, self.vector).place
        for batch in pooled_batches(adapter, readings, [place], steering=steering):
            centred = batch.values[:, 0].double().numpy() - self.centre
            scores[batch.indices] = centred @ self.weights + self.intercept
        return scores

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"vector": self.vector.to_dict()}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        vector = SteeringVector.from_dict(data["vector"])
        return cls(vector, tuple(data["centre"]), tuple(data["weights"]), data["intercept"])
