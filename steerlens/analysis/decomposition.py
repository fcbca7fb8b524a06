"""A token's residual stream as a sum of what the model's parts wrote.

With each norm's scale held at the value that it had for that token, the stream is linear in the
parts. So it is rebuilt with a weight of 1 on each part, and a part's contribution along a direction
is the derivative with respect to its weight.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from steerlens.engine.requests import Unedited
from steerlens.models import Adapter, check_place, has_place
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

Seen = Mapping[Place | Unedited, Rows]
"""Some tokens' activations, in float32."""
_EMBEDDING = Place(0, "resid_pre")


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
