"""`writers`: which parts of the model put a direction into the residual stream."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from steerlens.analysis.components import ComponentsResult, component_table, in_words
from steerlens.analysis.decomposition import Decomposition
from steerlens.data import Pairs
from steerlens.engine import Batch, Read, in_order
from steerlens.engine.generation import as_it_stands
from steerlens.engine.pooling import finite, ordinary_readings, with_progress, with_witness
from steerlens.engine.reading import Pool, Reading, pair_readings, requests_for
from steerlens.engine.requests import Unedited
from steerlens.errors import ModelError
from steerlens.models import Adapter, Model, adapt
from steerlens.sites import Component, Place
from steerlens.stats.intervals import Interval
from steerlens.stats.resampling import Resampler
from steerlens.steering import Steering
from steerlens.vectors import SteeringVector
from steerlens.vectors.fitting import check_in_stream, fitted
from steerlens.vectors.vector import summarise

_TOKENS_AT_ONCE = 512
# What the rows may leave unexplained, as a share of their summed sizes.
_ROUNDING, _HALF_PRECISION_ROUNDING = 1e-4, 0.03


@dataclass(frozen=True, repr=False, eq=False)
class WritersResult(ComponentsResult):
    """`.table` has each part's `contribution` along the direction, positive less negative.

    `positive` and `negative` are the two sides' means, and `share` is the part of the `gap`. It is
    NaN if the gap may be zero.

    Attributes:
        gap: The same difference in the stream itself. The contributions add up to it.
    """

    gap: Interval

    _MEASURE, _LABEL = "contribution", "contribution to the gap"

    @property
    def note(self) -> str:
        shares = self.table.groupby("component")["share"].sum()
        named = {"head": "heads", "mlp": "MLPs"}
        parts = [f"{named[kind]} write {shares[kind]:z.0%}" for kind in named if kind in shares]
        of_it = f", of which {' and '.join(parts)}" if parts and self.gap.excludes_zero else ""
        return f"The gap along the direction is {in_words(self.gap)}{of_it}."


def writers(
    model: Model,
    vec: SteeringVector,
    pairs: Pairs,
    *,
    pool: Pool | None = None,
    steering: Steering | None = None,
    batch_size: int | None = None,
) -> WritersResult:
    """Split the gap between the two sides, along `vec` and where it lies, by what wrote it.

    Args:
        pool: The tokens to read, as in `extract`. By default, those that `vec` was read at.
        steering: Applied on top of whatever is attached. Each block's edits get a row.
    """
    adapter = adapt(model)
    check_in_stream(vec, "writers")
    vec, edits = fitted(adapter, vec), as_it_stands(adapter, steering)
    if pool is None:
        pool = "last" if vec.pool is None else vec.pool
    readings = pair_readings(adapter, pairs, pool)
    requests = requests_for(readings, edits)
    reader = _Reader(adapter, vec, edits.places, readings)
    by_text = np.stack(in_order(with_progress(adapter, requests, reader.read, batch_size)))
    measured = _checked(adapter, _Measured(reader.components, by_text[:, :-1], by_text[:, -1]))
    return _result(measured, pairs, summarise([vec]))


class _Measured(NamedTuple):
    components: list[Component]
    contributions: Float[np.ndarray, "text component"]
    projections: Float[np.ndarray, " text"]


class _Reader:
    """Reads each text's contributions, followed by its projection on the direction."""

    def __init__(
        self,
        adapter: Adapter,
        vec: SteeringVector,
        edited: frozenset[Place],
        readings: Sequence[Reading],
    ) -> None:
        self._target, self._readings = vec.place.stream, readings
        self._unit = vec.unit.to(adapter.device)
        self._parts = Decomposition(adapter, self._target, edited)
        places = with_witness(adapter, self._parts.places, readings)
        self.read = Read(self._take, places, unedited=self._parts.edited)
        self.components: list[Component] = []

    def _take(self, batch: Batch) -> list[Float[np.ndarray, " column"]]:
        read = ordinary_readings(batch, self._readings, [self._target])[self._target]
        spans = [reading.span for reading in read]
        rows, positions = batch.spots(spans)
        tiles = (slice(n, n + _TOKENS_AT_ONCE) for n in range(0, len(rows), _TOKENS_AT_ONCE))
        by_token = torch.cat([self._by_token(batch, rows[t], positions[t]) for t in tiles])
        return [text.mean(0).numpy() for text in finite(by_token).split([*map(len, spans)])]

    def _by_token(
        self, batch: Batch, rows: np.ndarray, positions: np.ndarray
    ) -> Float[Tensor, "token column"]:
        wanted: list[Place | Unedited] = [*self._parts.places, *map(Unedited, self.read.unedited)]
        seen = {
            key: batch.activations(key, (rows, positions)).values().to(self._unit) for key in wanted
        }
        self.components, contributions = self._parts.contributions(seen, self._unit)
        projections = seen[self._target] @ self._unit
        return torch.column_stack([contributions, projections]).cpu().double()


def _checked(adapter: Adapter, measured: _Measured) -> _Measured:
    """Raise unless every text's rows add up. Half precision's rounding gets a row of its own."""
    components, contributions, projections = measured
    unexplained, half = projections - contributions.sum(1), adapter.rounds
    allowed = (_HALF_PRECISION_ROUNDING if half else _ROUNDING) * np.abs(contributions).sum(1)
    if (np.abs(unexplained) > allowed).any():
        raise ModelError(
            f"What this model's heads and MLPs write leaves up to {np.abs(unexplained).max():.3g} "
            "of the projection unexplained, so the rows would be wrong. Either a hook of yours "
            "changes the stream (give steering= instead), or this architecture "
            f"({adapter.architecture}) does more to it than add and normalise. steerlens.readers "
            "does not need a sum."
        )
    if not half:
        return measured
    with_rounding = np.column_stack([contributions, unexplained])
    return _Measured([*components, Component("rounding")], with_rounding, projections)


def _result(measured: _Measured, pairs: Pairs, subject: str) -> WritersResult:
    resampler = Resampler.of(pairs.with_template_groups().relations())
    values = np.column_stack([measured.contributions, measured.projections])
    is_positive = np.arange(len(values)) < len(pairs.positive)
    positive, negative = (resampler.means(values, side) for side in (is_positive, ~is_positive))
    intervals = resampler.intervals(positive - negative)
    gap = Interval(*intervals[:, -1].tolist())
    table = component_table(measured.components, "contribution", intervals[:, :-1], gap)
    table = table.assign(positive=positive[0, :-1], negative=negative[0, :-1])
    return WritersResult(
        table.sort_values("layer", kind="stable", na_position="first"), subject, gap
    )
