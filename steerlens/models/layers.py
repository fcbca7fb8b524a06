"""The layers between a block's heads and the residual stream, for taking the stream apart.

They are called rather than read, because the weights that a bridge exposes are laid out in many
ways, and leave out adapters and quantisation.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from steerlens.errors import ModelError
from steerlens.models.adapter import Adapter
from steerlens.models.copies import Copy
from steerlens.models.first_use import has_place
from steerlens.models.plain import PlainAdapter
from steerlens.sites import Place

Rows = Float[Tensor, "token width"]
Layer = Callable[[Rows], Rows]
"""Takes and gives float32, whatever the model's dtype and device."""


@dataclass(frozen=True)
class Norm:
    """scale · gain · x + bias, where x may be centred first, and each token has its own scale."""

    gain: Float[Tensor, " d_model"]
    bias: Float[Tensor, " d_model"]
    centres: bool
    layer: Layer | None = None

    @classmethod
    def none(cls, adapter: Adapter) -> Self:
        """For a layer's output that is at most multiplied by a number, as in Granite."""
        ones = torch.ones(adapter.d_model, dtype=torch.float32, device=adapter.device)
        return cls(ones, torch.zeros_like(ones), False)

    @classmethod
    def of(cls, adapter: Adapter, module: nn.Module) -> Self:
        """Found by calling the module, since families keep their gains in different forms."""
        layer, ones = _as_layer(module), cls.none(adapter).gain
        alternating = ones - 2 * (torch.arange(len(ones), device=ones.device) % 2)
        alternating -= alternating.mean()
        bias, of_ones, of_alternating = layer(torch.stack([0 * ones, ones, alternating]))
        gain = (of_alternating - bias) / alternating
        return cls(gain, bias, bool((of_ones - bias).norm() < 1e-2 * gain.norm()), layer)

    def held(self, x: Rows, output: Rows) -> Rows:
        """`output` less the bias, as a linear function of x: each scale is held at its value."""
        shaped = self.gain * (x - x.mean(-1, keepdim=True) if self.centres else x)
        with torch.no_grad():
            overlap = ((output - self.bias) * shaped).sum(-1, keepdim=True)
            scales = overlap / shaped.square().sum(-1, keepdim=True).clamp(min=1e-30)
        return scales * shaped


def has_heads(adapter: Adapter, layer: int) -> bool:
    return has_place(adapter, Place(layer, "z")) and has_place(adapter, Place(layer, "attn_out"))


def output_projection(adapter: Adapter, layer: int) -> Layer:
    """From a block's z to the sum of what its heads write, with the bias."""
    if not isinstance(adapter, PlainAdapter):
        attn = adapter.model.blocks[layer].attn
        weight, bias = attn.W_O.detach().flatten(0, 1).T, attn.b_O.detach()
        return partial(_call, partial(F.linear, weight=weight, bias=bias), bias.device, bias.dtype)
    return _as_layer(_part(adapter, layer, "z"), adapter.dtype)


def output_norm(adapter: Adapter, layer: int) -> Norm:
    """What stands between the output projection and the stream, as in Gemma 2 and OLMo 2."""
    if isinstance(adapter, PlainAdapter):
        module: Any = _part(adapter, layer, "attn_out")
    else:
        module = getattr(adapter.model.blocks[layer], "ln1_post", None)
    return Norm.of(adapter, module) if "Norm" in type(module).__name__ else Norm.none(adapter)


def stream_norms(adapter: Adapter, layer: int) -> tuple[Norm | None, Norm | None]:
    """The norms of the stream itself after attention and after the MLP, as in GPT-1."""
    block: Any = adapter.blocks[layer]
    if not adapter.post_norm and getattr(block, "do_layer_norm_before", True):
        return None, None
    if isinstance(adapter, PlainAdapter):
        return Norm.of(adapter, _part(adapter, layer, "ln1")), Norm.of(
            adapter, _part(adapter, layer, "ln2")
        )
    return Norm.of(adapter, block.ln1), Norm.of(adapter, block.ln2)


def _part(adapter: PlainAdapter, layer: int, name: str) -> nn.Module:
    if (socket := adapter.layout.part(layer, name)) is None:
        raise ModelError(
            f"The layer behind {name} in block {layer} cannot be found on this model "
            f"({adapter.architecture}). Use steerlens.readers, or upgrade TransformerLens."
        )
    return socket.module


def _as_layer(module: nn.Module, dtype: torch.dtype | None = None) -> Layer:
    """A copy of the module, so that no hook sees the call."""
    plain = Copy(module, frozen=True).root
    if (weight := next(plain.parameters(), None)) is None:
        return plain
    return partial(_call, plain, weight.device, dtype or weight.dtype)


def _call(module: Any, device: torch.device, dtype: torch.dtype, x: Rows) -> Rows:
    return module(x[None].to(device, dtype))[0].to(x.device, torch.float32)
