"""`writers`: which parts of the model put a direction into the residual stream.

With each norm's scale held at the value that it had for that token, the stream is linear in the
parts. So it is rebuilt with a weight of 1 on each part, and a part's contribution along a direction
is the derivative with respect to its weight.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from steerlens.analysis.components import ComponentsResult, component_table, doubts_about
from steerlens.data import Pairs
from steerlens.drawing import View
from steerlens.engine import Batch, Read, in_order
from steerlens.engine.generation import as_it_stands
from steerlens.engine.reading import (
    Pool,
    Reading,
    finite,
    ordinary_readings,
    pair_readings,
    requests_for,
    with_progress,
    with_witness,
)
from steerlens.engine.requests import Unedited
from steerlens.errors import ModelError
from steerlens.models import Adapter, Model, adapt, check_place, has_place
from steerlens.models.layers import (
    Layer,
    Norm,
    Rows,
    has_heads,
    output_norm,
    output_projection,
    stream_norms,
)
from steerlens.sites import Component, Place
from steerlens.stats.intervals import Interval, Resampler
from steerlens.steering import Steering
from steerlens.vectors import SteeringVector
from steerlens.vectors.fitting import check_in_stream, fitted
from steerlens.vectors.vector import summarise

_TOKENS_AT_ONCE = 512
# What the rows may leave unexplained, as a share of their summed sizes.
_ROUNDING, _HALF_PRECISION_ROUNDING = 1e-4, 0.03
Seen = Mapping[Place | Unedited, Rows]
"""Some tokens' activations, in float32."""
_EMBEDDING = Place(0, "resid_pre")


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

    def view(self) -> View:
        shares = self.table.groupby("component")["share"].sum()
        named = {"head": "heads", "mlp": "MLPs"}
        parts = [f"{named[kind]} write {shares[kind]:z.0%}" for kind in named if kind in shares]
        of_it = f", of which {' and '.join(parts)}" if parts and self.gap.excludes_zero else ""
        said = f"Along the vector ({self.subject}), the two sides lie {self.gap:z.3g} apart{of_it}."
        return self._view(said, "writers")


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
    return _result(measured, pairs, vec)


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


def _result(measured: _Measured, pairs: Pairs, vec: SteeringVector) -> WritersResult:
    resampler = Resampler.of(pairs.with_template_groups().relations())
    values = np.column_stack([measured.contributions, measured.projections])
    is_positive = np.arange(len(values)) < len(pairs.positive)
    positive, negative = (resampler.means(values, side) for side in (is_positive, ~is_positive))
    gaps = positive - negative
    gap = resampler.interval(gaps[:, -1])
    table = component_table(measured.components, "contribution", resampler, gaps[:, :-1], gap)
    table = table.assign(positive=positive[0, :-1], negative=negative[0, :-1])
    table = table.sort_values("layer", kind="stable", na_position="first")
    return WritersResult(table, summarise([vec]), doubts_about(pairs, [vec], resampler), gap)


@dataclass(frozen=True)
class _Block:
    """What one block has. `projection` is None if its heads cannot be told apart."""

    layer: int
    has_attention: bool
    has_mlp: bool
    projection: Layer | None
    output_norm: Norm
    stream_norms: tuple[Norm | None, Norm | None]

    @classmethod
    def of(cls, adapter: Adapter, layer: int) -> "_Block":
        heads = has_heads(adapter, layer)
        return cls(
            layer,
            has_place(adapter, Place(layer, "attn_out")),
            has_place(adapter, Place(layer, "mlp_out")),
            output_projection(adapter, layer) if heads else None,
            output_norm(adapter, layer) if heads else Norm.none(adapter),
            stream_norms(adapter, layer),
        )

    @property
    def places(self) -> list[Place]:
        wanted = {
            Place(self.layer, "z"): self.projection is not None,
            Place(self.layer, "attn_out"): self.has_attention,
            Place(self.layer, "mlp_out"): self.has_mlp,
            Place(self.layer): not (self.has_attention and self.has_mlp),
        }
        return [place for place, is_wanted in wanted.items() if is_wanted]


class Decomposition:
    """Takes the stream apart at `target`, in a model that is edited at `edited`."""

    def __init__(self, adapter: Adapter, target: Place, edited: Collection[Place]) -> None:
        check_place(adapter, _EMBEDDING)
        self._n_heads, self._target = adapter.n_heads, target
        with torch.inference_mode(False), torch.no_grad():
            self._blocks = [_Block.of(adapter, layer) for layer in range(target.layer + 1)]
        self.edited = tuple(place for place in edited if not target.precedes(place))
        parts = [place for block in self._blocks for place in block.places]
        reached = [place for place in parts if not target.precedes(place)]
        self.places = tuple(dict.fromkeys([_EMBEDDING, *reached, *self.edited, target]))
        """Where activations are needed. Those at `edited` are needed before the edits too."""

    def contributions(
        self, seen: Seen, unit: Float[Tensor, " d_model"]
    ) -> tuple[list[Component], Float[Tensor, "token component"]]:
        with torch.inference_mode(False), torch.enable_grad():
            usable = {key: x.clone() if x.is_inference() else x for key, x in seen.items()}
            stream = _Stream(usable, self._n_heads)
            for block in self._blocks:
                stream.go_through(block, self._target)
            total = (stream.x @ unit.to(stream.x.device, copy=True)).sum()
            found = torch.autograd.grad(total, list(stream.weights.values()))
        return [component for group in stream.weights for component in group], torch.cat(found, 1)


class _Stream:
    """The stream as rebuilt so far, `x`, and each token's weight on every part that is in it."""

    def __init__(self, seen: Seen, n_heads: int) -> None:
        self._seen, self._n_heads = seen, n_heads
        self.weights: dict[tuple[Component, ...], Float[Tensor, "token component"]] = {}
        self.x = self._weight(Component("embedding")) * self._arriving(_EMBEDDING)

    def go_through(self, block: _Block, target: Place) -> None:
        """Add a block's parts, as far as `target`."""
        layer, (after_attention, after_mlp) = block.layer, block.stream_norms
        self.x = self._edited(self.x, Place(layer, "resid_pre"))
        if target == Place(layer, "resid_pre"):
            return
        if block.has_attention:
            self._add(self._edited(self._attention(block), Place(layer, "attn_out")))
        self._normalise(after_attention)
        self.x = self._edited(self.x, Place(layer, "resid_mid"))
        if target == Place(layer, "resid_mid"):
            return
        if block.has_mlp:
            place = Place(layer, "mlp_out")
            written = self._weight(Component("mlp", layer)) * self._arriving(place)
            self._add(self._edited(written, place))
        self._normalise(after_mlp)
        if not (block.has_attention and block.has_mlp):  # Such as a state-space layer.
            rest = self._arriving(Place(layer)) - self.x.detach()
            self._add(self._weight(Component("other", layer)) * rest)
        self.x = self._edited(self.x, Place(layer))

    def _attention(self, block: _Block) -> Rows:
        layer, place = block.layer, Place(block.layer, "z")
        written = self._arriving(Place(layer, "attn_out"))
        if block.projection is None:
            return self._weight(Component("attention", layer)) * written
        heads = [Component("head", layer, head) for head in range(self._n_heads)]
        by_head = self._arriving(place).unflatten(1, (self._n_heads, -1))
        z = self._edited((self._weight(*heads)[..., None] * by_head).flatten(1), place)
        bias, on_biases = block.projection(z.new_zeros(1, z.shape[1])), self._biases()
        joined = block.projection(z) - bias + on_biases * bias
        return block.output_norm.held(joined, written) + on_biases * block.output_norm.bias

    def _normalise(self, norm: Norm | None) -> None:
        if norm is not None and norm.layer is not None:
            self.x = norm.held(self.x, norm.layer(self.x.detach())) + self._biases() * norm.bias

    def _add(self, written: Rows) -> None:
        self.x = self.x + written

    def _edited(self, x: Rows, place: Place) -> Rows:
        if Unedited(place) not in self._seen:
            return x
        change = self._seen[place] - self._seen[Unedited(place)]
        return x + self._weight(Component("steering", place.layer)) * change

    def _arriving(self, place: Place) -> Rows:
        return self._seen.get(Unedited(place), self._seen[place])

    def _biases(self) -> Float[Tensor, "token 1"]:
        return self._weight(Component("bias"))

    def _weight(self, *components: Component) -> Float[Tensor, "token component"]:
        if components not in self.weights:
            like = self._seen[_EMBEDDING]
            self.weights[components] = like.new_ones(len(like), len(components), requires_grad=True)
        return self.weights[components]
