"""Linear functions of a text's activation, and `Gate`, the test that `when=` applies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from steerlens.data.tokenizing import Ids
from steerlens.engine.pooling import pooled_batches
from steerlens.engine.reading import Reading, as_pool, pooled
from steerlens.errors import InputError
from steerlens.models import Adapter
from steerlens.steering import UNSTEERED, Intervention, Tokens
from steerlens.steering.tokens import ALL, Answer
from steerlens.vectors import SteeringVector
from steerlens.vectors.fitting import fitted

Scores = Float[np.ndarray, "text output"]


@dataclass(frozen=True, repr=False)
class Readout:
    """(x − centre) · weights + intercept, for each row of `weights`."""

    centre: tuple[float, ...]
    weights: tuple[tuple[float, ...], ...]
    intercepts: tuple[float, ...]
    spares_massive: bool = True
    """False if it was fitted on whichever tokens its pool chose, as stored ones may have been."""

    @classmethod
    def of(cls, centre: ArrayLike, weights: ArrayLike, intercepts: ArrayLike) -> Self:
        origin, rows, offsets = (np.array(part, float) for part in (centre, weights, intercepts))
        shaped = origin.ndim == offsets.ndim == 1 and rows.shape == (len(offsets), len(origin))
        if not (shaped and all(np.isfinite(part).all() for part in (origin, rows, offsets))):
            raise InputError("A probe needs a finite centre and weight for each coordinate.")
        return cls(
            tuple(origin.tolist()), tuple(map(tuple, rows.tolist())), tuple(offsets.tolist())
        )

    def check_fits(self, vector: SteeringVector) -> None:
        if len(self.centre) != vector.d_model:
            raise InputError("A probe needs a finite centre and weight for each coordinate.")

    def scores(
        self,
        adapter: Adapter,
        source: SteeringVector,
        readings: Sequence[Reading],
        steering: Intervention = UNSTEERED,
    ) -> Scores:
        """`source` records the model and the place that give x."""
        scores, weights = np.empty((len(readings), len(self.weights))), np.array(self.weights)
        place = fitted(adapter, source).place
        if not self.spares_massive:
            readings = [replace(reading, pool=ALL) for reading in readings]
        for batch in pooled_batches(adapter, readings, [place], steering=steering):
            centred = batch.values[:, 0].double().numpy() - self.centre
            scores[batch.indices] = centred @ weights.T + self.intercepts
        return scores

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        if "intercept" in record:  # Version 1 of probes and interventions had a single row.
            record = {**record, "weights": [record["weights"]], "intercepts": [record["intercept"]]}
        readout = cls.of(record["centre"], record["weights"], record["intercepts"])
        return replace(readout, spares_massive=record.get("spares_massive", False))


@dataclass(frozen=True, repr=False)
class Gate:
    """Accepts a text if every one of its `margins` is positive.

    `vector` records the model, the place and the tokens that are read.
    """

    vector: SteeringVector
    margins: Readout

    def __post_init__(self) -> None:
        self.margins.check_fits(self.vector)

    @property
    def numbers(self) -> list[Any]:
        return [
            np.column_stack([self.margins.weights, self.margins.intercepts]),
            self.margins.centre,
        ]

    def as_test(self) -> Self:
        return self

    def accepts(
        self, adapter: Adapter, prompts: Sequence[Ids], texts: Sequence[str | None]
    ) -> list[bool]:
        pool, readings = pool_of(self.vector), []
        for ids, text in zip(prompts, texts, strict=True):
            whole = Reading(ids, (), len(ids), None if isinstance(pool, Answer) else text)
            readings.append(pooled(adapter, whole, pool))
        return (self.margins.scores(adapter, self.vector, readings).min(1) > 0).tolist()

    def to_dict(self) -> dict[str, Any]:
        return {"vector": self.vector.to_dict(), **self.margins.to_dict()}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        return cls(SteeringVector.from_dict(record["vector"]), Readout.from_dict(record))

    def __repr__(self) -> str:
        return f"Gate({self.vector.hook}, model={self.vector.model!r})"


def pool_of(vector: SteeringVector) -> Tokens:
    """The tokens at which a vector was read."""
    return as_pool("last" if vector.pool is None else vector.pool)
