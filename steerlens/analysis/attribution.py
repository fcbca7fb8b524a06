"""`writers`: which parts of the model put a direction into the residual stream.

With each norm's scale held at the value that it had for that token, the stream is linear in the
parts. So it is rebuilt with a weight of 1 on each part, and a part's contribution along a direction
is the derivative with respect to its weight.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from steerlens.analysis.components import ComponentsResult, component_table, doubts_about
from steerlens.data import Pairs
from steerlens.drawing import View
from steerlens.engine import Batch, Read, in_order, pooling, reading
from steerlens.engine.batch import Spots
from steerlens.engine.generation import as_it_stands
from steerlens.engine.reading import Pool, Reading
from steerlens.engine.requests import Unedited
from steerlens.errors import ModelError
from steerlens.models import Adapter, Model, adapt, check_place, has_place, layers
from steerlens.models.layers import Norm, Rows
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
ByText = Float[np.ndarray, "text column"]
"""Each part's contribution, followed by the projection on the direction."""
_EMBEDDING, _BIAS = Place(0, "resid_pre"), Component("bias")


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
    readings = reading.pair_readings(adapter, pairs, pool)
    requests = reading.requests_for(readings, edits)
    reader = _Reader(adapter, vec, edits.places, readings)
    found = in_order(pooling.with_progress(adapter, requests, reader.read, batch_size))
    components, by_text = _adding_up(adapter, reader.components, np.stack(found))
    resampler = Resampler.of(pairs.with_template_groups().relations())
    is_positive = np.arange(len(by_text)) < len(pairs.positive)
    positive, negative = (resampler.means(by_text, side) for side in (is_positive, ~is_positive))
    gaps = positive - negative
    gap = resampler.interval(gaps[:, -1])
    table = component_table(components, "contribution", resampler, gaps[:, :-1], gap)
    table = table.assign(positive=positive[0, :-1], negative=negative[0, :-1])
    table = table.sort_values("layer", kind="stable", na_position="first")
    return WritersResult(table, summarise([vec]), doubts_about(pairs, [vec], resampler), gap)


def _adding_up(
    adapter: Adapter, components: list[Component], by_text: ByText
) -> tuple[list[Component], ByText]:
    """Raise unless every text's rows add up. Half precision's rounding gets a row of its own."""
    contributions, half = by_text[:, :-1], adapter.rounds
    unexplained = by_text[:, -1] - contributions.sum(1)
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
        return components, by_text
    return [*components, Component("rounding")], np.insert(by_text, -1, unexplained, axis=1)


class _Block:
    """What one block has. `projection` is None if its heads cannot be told apart."""

    def __init__(self, adapter: Adapter, layer: int) -> None:
        self.layer, heads = layer, layers.has_heads(adapter, layer)
        self.has_attention = has_place(adapter, Place(layer, "attn_out"))
        self.has_mlp = has_place(adapter, Place(layer, "mlp_out"))
        self.projection = layers.output_projection(adapter, layer) if heads else None
        self.output_norm = layers.output_norm(adapter, layer) if heads else Norm.none(adapter)
        self.stream_norms = layers.stream_norms(adapter, layer)
        wanted = {
            Place(layer, "z"): heads,
            Place(layer, "attn_out"): self.has_attention,
            Place(layer, "mlp_out"): self.has_mlp,
            Place(layer): not (self.has_attention and self.has_mlp),
        }
        self.places = [place for place, is_wanted in wanted.items() if is_wanted]


class _Reader:
    """Takes the stream apart where `vec` lies, in a model that is edited at `edited`."""

    def __init__(
        self, adapter: Adapter, vec: SteeringVector, edited: frozenset[Place], texts: list[Reading]
    ) -> None:
        check_place(adapter, _EMBEDDING)
        self._target = target = vec.place.stream
        self._unit, self._readings = vec.unit.to(adapter.device), texts
        with torch.inference_mode(False), torch.no_grad():
            self._blocks = [_Block(adapter, layer) for layer in range(target.layer + 1)]
        before = tuple(place for place in edited if not target.precedes(place))
        parts = [p for block in self._blocks for p in block.places if not target.precedes(p)]
        places = tuple(dict.fromkeys([_EMBEDDING, *parts, *before, target]))
        self._wanted: list[Place | Unedited] = [*places, *map(Unedited, before)]
        self.read = Read(self._take, pooling.with_witness(adapter, places, texts), unedited=before)
        self.components: list[Component] = []

    def _take(self, batch: Batch) -> list[Float[np.ndarray, " column"]]:
        read = pooling.ordinary_readings(batch, self._readings, [self._target])[self._target]
        rows, positions = batch.spots(spans := [each.span for each in read])
        tiles = (slice(n, n + _TOKENS_AT_ONCE) for n in range(0, len(rows), _TOKENS_AT_ONCE))
        by_token = torch.cat([self._by_token(batch, (rows[t], positions[t])) for t in tiles])
        return [text.mean(0).numpy() for text in pooling.finite(by_token).split([*map(len, spans)])]

    def _by_token(self, batch: Batch, spots: Spots) -> Float[Tensor, "token column"]:
        seen = {key: batch.activations(key, spots).values().to(self._unit) for key in self._wanted}
        with torch.inference_mode(False), torch.enable_grad():
            usable = {key: x.clone() if x.is_inference() else x for key, x in seen.items()}
            stream = _Stream(usable, batch.adapter.n_heads)
            for block in self._blocks:
                stream.go_through(block, self._target)
            total = (stream.x @ self._unit.clone()).sum()
            contributions = torch.autograd.grad(total, list(stream.weights.values()))
        self.components = [component for group in stream.weights for component in group]
        return torch.column_stack([*contributions, seen[self._target] @ self._unit]).cpu().double()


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
            self.x = self.x + self._edited(self._attention(block), Place(layer, "attn_out"))
        self._normalise(after_attention)
        self.x = self._edited(self.x, Place(layer, "resid_mid"))
        if target == Place(layer, "resid_mid"):
            return
        if block.has_mlp:
            place = Place(layer, "mlp_out")
            written = self._weight(Component("mlp", layer)) * self._arriving(place)
            self.x = self.x + self._edited(written, place)
        self._normalise(after_mlp)
        if not (block.has_attention and block.has_mlp):  # Such as a state-space layer.
            rest = self._arriving(Place(layer)) - self.x.detach()
            self.x = self.x + self._weight(Component("other", layer)) * rest
        self.x = self._edited(self.x, Place(layer))

    def _attention(self, block: _Block) -> Rows:
        layer, place = block.layer, Place(block.layer, "z")
        written = self._arriving(Place(layer, "attn_out"))
        if block.projection is None:
            return self._weight(Component("attention", layer)) * written
        heads = [Component("head", layer, head) for head in range(self._n_heads)]
        by_head = self._arriving(place).unflatten(1, (self._n_heads, -1))
        z = self._edited((self._weight(*heads)[..., None] * by_head).flatten(1), place)
        bias, on_biases = block.projection(z.new_zeros(1, z.shape[1])), self._weight(_BIAS)
        joined = block.projection(z) - bias + on_biases * bias
        return block.output_norm.held(joined, written) + on_biases * block.output_norm.bias

    def _normalise(self, norm: Norm | None) -> None:
        if norm is not None and norm.layer is not None:
            held = norm.held(self.x, norm.layer(self.x.detach()))
            self.x = held + self._weight(_BIAS) * norm.bias

    def _edited(self, x: Rows, place: Place) -> Rows:
        if Unedited(place) not in self._seen:
            return x
        change = self._seen[place] - self._seen[Unedited(place)]
        return x + self._weight(Component("steering", place.layer)) * change

    def _arriving(self, place: Place) -> Rows:
        return self._seen.get(Unedited(place), self._seen[place])

    def _weight(self, *components: Component) -> Float[Tensor, "token component"]:
        if components not in self.weights:
            like = self._seen[_EMBEDDING]
            self.weights[components] = like.new_ones(len(like), len(components), requires_grad=True)
        return self.weights[components]
