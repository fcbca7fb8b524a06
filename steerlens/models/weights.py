"""A model's weights in one plain layout, for the families that the fused engine can run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from steerlens.models.adapter import Adapter
from steerlens.models.bridge import BridgeAdapter

Rows = Float[Tensor, "row d_model"]
Norm = Callable[[Rows], Rows]
Angles = Float[Tensor, "row 1 d_head"]


@dataclass(frozen=True)
class Linear:
    """An affine map. Its tensors are views of the model's own wherever their layout allows."""

    weight: Float[Tensor, "d_in d_out"]
    bias: Float[Tensor, " d_out"] | None

    def __call__(self, x: Float[Tensor, "row d_in"]) -> Float[Tensor, "row d_out"]:
        return x @ self.weight if self.bias is None else torch.addmm(self.bias, x, self.weight)


@dataclass(frozen=True)
class Block:
    """One transformer block: a GELU MLP, or a SiLU-gated one if it has a `gate`."""

    norm1: Norm
    qkv: Linear
    out: Linear
    norm2: Norm
    up: Linear
    down: Linear
    gate: Linear | None = None


@dataclass(frozen=True)
class Weights:
    """A whole model. Positions enter through either `positions` or `rotary`."""

    embedding: Float[Tensor, "d_vocab d_model"]
    positions: Float[Tensor, "n_ctx d_model"] | None
    rotary: Callable[[Int[Tensor, " row"]], tuple[Angles, Angles]] | None
    blocks: list[Block]
    final_norm: Norm | None
    unembedding: Linear
    n_heads: int
    n_kv_heads: int
    d_head: int
    post_norm: bool


def read_weights(adapter: Adapter) -> Weights | None:
    """Return the weights of a GPT-1, GPT-2 or Llama model, and None for any other."""
    if len({parameter.device for parameter in adapter.model.parameters()}) > 1:
        return None
    if not isinstance(adapter, BridgeAdapter):
        return _from_hooked(adapter) if adapter.architecture in ("openai-gpt", "gpt2") else None
    rope = getattr(adapter.model.original_model.config, "rope_parameters", None) or {}
    # Other kinds of rotary embedding depend on the length of the whole sequence.
    llama = adapter.architecture == "llama" and rope.get("rope_type") in ("default", "llama3")
    plain = all(parameter.dtype == adapter.dtype for parameter in adapter.model.parameters())
    return _from_bridge(adapter) if plain and (llama or adapter.architecture == "gpt2") else None


def _from_hooked(adapter: Adapter) -> Weights:
    model, cfg = adapter.model, adapter.model.cfg

    def norm(module: Any) -> Norm:  # A folded LayerNorm has no parameters left.
        scale, shift = getattr(module, "w", None), getattr(module, "b", None)
        return partial(
            F.layer_norm, normalized_shape=[cfg.d_model], weight=scale, bias=shift, eps=cfg.eps
        )

    def block(own: Any) -> Block:
        attn, mlp = own.attn, own.mlp
        qkv = Linear(
            rearrange([attn.W_Q, attn.W_K, attn.W_V], "part head model d -> model (part head d)"),
            torch.cat([attn.b_Q, attn.b_K, attn.b_V]).flatten(),
        )
        out = Linear(attn.W_O.flatten(0, 1), attn.b_O)
        up, down = Linear(mlp.W_in, mlp.b_in), Linear(mlp.W_out, mlp.b_out)
        return Block(norm(own.ln1), qkv, out, norm(own.ln2), up, down)

    return Weights(
        embedding=model.embed.W_E,
        positions=model.pos_embed.W_pos,
        rotary=None,
        blocks=[block(own) for own in model.blocks],
        final_norm=None if adapter.post_norm else norm(model.ln_final),
        unembedding=Linear(model.unembed.W_U, _unless_zero(model.unembed.b_U)),
        n_heads=cfg.n_heads,
        n_kv_heads=cfg.n_heads,
        d_head=cfg.d_head,
        post_norm=adapter.post_norm,
    )


def _from_bridge(adapter: Adapter) -> Weights:
    model, cfg = adapter.model, adapter.model.cfg
    llama = adapter.architecture == "llama"

    def linear(bridge: Any) -> Linear:
        own = bridge.original_component  # nn.Linear keeps [out, in], and GPT-2's Conv1D [in, out].
        weight = own.weight.T if isinstance(own, torch.nn.Linear) else own.weight
        return Linear(weight, _unless_zero(own.bias))

    def block(own: Any) -> Block:
        parts = [part.original_component for part in (own.attn.q, own.attn.k, own.attn.v)]
        bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
        return Block(
            norm1=own.ln1.original_component.forward,
            qkv=Linear(torch.cat([part.weight for part in parts]).T, bias),
            out=linear(own.attn.o),
            norm2=own.ln2.original_component.forward,
            up=linear(getattr(own.mlp, "in")),
            down=linear(own.mlp.out),
            gate=linear(own.mlp.gate) if llama else None,
        )

    def rotary(positions: Int[Tensor, " row"]) -> tuple[Angles, Angles]:
        return model.rotary_emb.original_component(embedding, positions[:, None])

    embedding = model.embed.original_component.weight
    return Weights(
        embedding=embedding,
        positions=None if llama else model.pos_embed.original_component.weight,
        rotary=rotary if llama else None,
        blocks=[block(own) for own in model.blocks],
        final_norm=model.ln_final.original_component.forward,
        unembedding=linear(model.unembed),
        n_heads=cfg.n_heads,
        n_kv_heads=cfg.n_key_value_heads or cfg.n_heads,
        d_head=cfg.d_head,
        post_norm=False,
    )


def _unless_zero(bias: Tensor | None) -> Tensor | None:
    return bias if bias is not None and bias.any() else None
