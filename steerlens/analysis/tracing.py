"""`trace`: what becomes of steering on its way through the later blocks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from steerlens.data import Labelled, Pairs
from steerlens.drawing import Axes, Canvas, Figure, Shown, View
from steerlens.drawing.analyses import trace_figure
from steerlens.engine import Batch, Read, pooling, reading
from steerlens.engine.activations import Texts, text_readings
from steerlens.engine.levels import ready
from steerlens.engine.reading import Pool, Reading
from steerlens.models import Adapter, Model, adapt
from steerlens.sites import Place
from steerlens.stats.intervals import UNKNOWN, Interval, Resampler
from steerlens.steering import Intervention, Mode, Positions, Steering, as_intervention
from steerlens.vectors import SteeringVector, VectorSet
from steerlens.vectors.fitting import Vectors, as_vectors, check_in_stream, fitted

Direction = Float[np.ndarray, " d_model"]
Means = Float[np.ndarray, "replicate d_model"]


@dataclass(frozen=True, repr=False, eq=False)
class TraceResult(Shown):
    """`.table` has the `norm` of the mean change at each block's output, and its `cosine`.

    `relative_norm` is that norm over the unsteered activations' median norm at that block.
    """

    table: pd.DataFrame
    subject: str
    _measured: str

    def plot(self, *, ax: Axes | None = None, caption: bool = True) -> Figure:
        """Draw the cosine and the relative norm by block."""
        return trace_figure(self.table, Canvas(ax, caption, self.note))

    def view(self) -> View:
        size = Interval.of(self.table.iloc[-1], "relative_norm")
        said = f"changes the last block's output by {size:.2f} of its norm. {self._measured}"
        reached = self.table[self.table["norm"] > 0]
        return View(f"Steering ({self.subject}) {said}", reached, "trace", most=len(reached))


def trace(
    model: Model,
    steering: Steering,
    texts: Texts,
    *,
    along: Vectors | None = None,
    pool: Pool = "last",
    strength: float | None = None,
    positions: Positions | None = None,
    mode: Mode = "add",
    batch_size: int | None = None,
) -> TraceResult:
    """Measure the mean of steered less unsteered activations at each block's output.

    Attachments do not apply. `strength`, `positions` and `mode` are as for `attach`.

    Args:
        along: One vector, or each block's, to take the cosine with. By default, the steering's own,
            or the latest one of a band.
        pool: The tokens to average in each text, as in `extract`.
    """
    adapter = adapt(model)
    edits = ready(adapter, as_intervention(steering, strength, positions, mode))
    directions = _steered_along(adapter, edits) if along is None else _given(adapter, along)
    readings = text_readings(adapter, texts, pool)
    requests = reading.requests_for(readings, edits)
    first = min(place.layer for place in edits.places)
    places = tuple(map(Place, range(first, adapter.n_layers)))
    witnessed = pooling.with_witness(adapter, places, readings)
    read = Read(partial(_changes, readings, places), witnessed, unsteered=True)

    resampler = Resampler.independent(len(readings))
    if isinstance(texts, Pairs | Labelled):
        resampler = Resampler.of(texts.with_template_groups().relations())
    weights = resampler.weights / resampler.weights.sum(1, keepdims=True)
    means = np.zeros((len(weights), len(places), adapter.d_model))
    sizes = np.zeros((len(readings), len(places)))
    for indices, (changes, norms) in pooling.with_progress(adapter, requests, read, batch_size):
        means += np.tensordot(weights[:, indices], changes, 1)
        sizes[indices] = norms

    nothing = np.zeros_like(means[:, 0])
    rows = [_row(resampler, nothing, None, 1) for _ in range(first)]
    for number, (place, usual) in enumerate(zip(places, np.median(sizes, 0), strict=True)):
        rows.append(_row(resampler, means[:, number], directions.get(place.layer), usual))
    table = pd.DataFrame(rows).rename_axis("layer").reset_index()
    other = "the given vector" if isinstance(along, SteeringVector) else "each block's own vector"
    cosine = f"The cosine is with {'the steering vector' if along is None else other}."
    if not directions:
        cosine = "The steering has no one direction in the stream: give along= for a cosine."
    measured = f"That is the mean over {len(readings):,} texts. {cosine}"
    return TraceResult(table, edits.description, measured)


def _changes(
    readings: Sequence[Reading], places: Sequence[Place], batch: Batch
) -> tuple[Float[np.ndarray, "text place d_model"], Float[np.ndarray, "text place"]]:
    """Each text's change, and the norm of what it has unsteered."""
    read = pooling.ordinary_readings(batch, readings, places)
    steered, plain = (pooling.span_means(batch, read, unsteered=side) for side in (False, True))
    return pooling.finite(steered - plain).numpy(), torch.linalg.vector_norm(plain, dim=-1).numpy()


def _row(resampler: Resampler, means: Means, direction: Direction | None, usual: float) -> dict:
    norm, cosine = resampler.norm_interval(means), UNKNOWN
    if direction is not None and norm.estimate:
        cosine = resampler.interval(means @ direction / np.linalg.norm(means, axis=1), -1, 1)
    relative = {name: end / usual for name, end in norm.columns("relative_norm").items()}
    return norm.columns("norm") | cosine.columns("cosine") | relative


def _given(adapter: Adapter, along: Vectors) -> dict[int, Direction]:
    vectors = [fitted(adapter, vec) for vec in as_vectors(along)]
    for vec in vectors:
        check_in_stream(vec, "along")
    if isinstance(along, SteeringVector):
        return dict.fromkeys(range(adapter.n_layers), along.unit.numpy())
    return {vec.layer: vec.unit.numpy() for vec in VectorSet(vectors).values() if vec.norm}


def _steered_along(adapter: Adapter, steering: Intervention) -> dict[int, Direction]:
    """At each block, the vector of the latest edit, if that is one direction of the stream."""
    applied: dict[int, set[SteeringVector]] = {}
    for edit in steering.edits:
        for place in edit.places:
            applied.setdefault(place.layer, set()).update(edit.operation.vectors)
    directions = {}
    for layer in range(min(applied), adapter.n_layers):
        latest = applied[max(block for block in applied if block <= layer)]
        if len(latest) == 1 and (vec := next(iter(latest))).site != "z" and vec.norm:
            directions[layer] = vec.unit.numpy()
    return directions
