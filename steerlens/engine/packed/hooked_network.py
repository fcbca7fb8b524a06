"""The `Network` of a HookedTransformer or GPT-1: its own blocks, with our attention in each."""

import copy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from steerlens.engine.packed.attention import Heads, ScoreRule
from steerlens.engine.packed.network import Network, Unfit, Wave, running, tap
from steerlens.models import Adapter
from steerlens.models.adapter import Logits, Resid
from steerlens.models.layout import Socket
from steerlens.models.precision import float32_linear
from steerlens.sites import Place

_UNUSUAL = (
    "clip_qkv",
    "use_attention_sinks",
    "use_logn_attn",
    "use_dynamic_ntk_rope",
    "load_in_4bit",
)
_ONLY_FOR_HOOKS = ("use_attn_in", "use_split_qkv_input", "use_attn_result", "use_hook_mlp_in")


class HookedNetwork(Network):
    def __init__(self, adapter: Adapter, frozen: bool) -> None:
        super().__init__(adapter, frozen)
        self._model = model = self._copy.root
        cfg = copy.copy(model.cfg)
        self._positions = getattr(cfg, "positional_embedding_type", "standard")
        unusual = [name for name in _UNUSUAL if getattr(cfg, name, None)]
        if any(getattr(block.attn, "q_norm", None) for block in model.blocks):
            unusual.append("a query norm")
        if self._positions not in ("standard", "rotary"):
            unusual.append(f"{self._positions} positions")
        if len(adapter.devices) > 1:
            unusual.append("several devices")
        if unusual:
            raise Unfit(f"its attention uses {unusual[0]}")
        vars(cfg).update(dict.fromkeys(_ONLY_FOR_HOOKS, False))
        for module in model.modules():
            if "cfg" in vars(module):
                vars(module)["cfg"] = cfg
        for layer, block in enumerate(model.blocks):
            block.attn.forward = partial(self._attention, layer, block.attn)
        self.linear_head = adapter.post_norm and self.dtype == torch.float32
        head = model.unembed  # HookedTransformer's own would copy W_U at every call.
        linear = F.linear if self.dtype.itemsize >= 4 else float32_linear
        head.forward = lambda x: linear(x, head.W_U.T, head.b_U)
        self._quicken(model)

    def narrow(self, vocabulary: Int[Tensor, " token"]) -> None:
        head = self._model.unembed
        self._set_head(head, head.W_U.T[vocabulary], head.b_U[vocabulary])

    def _listen(self, adapter: Adapter, place: Place) -> None:
        if place.site != "z":  # Our own attention taps that.
            point = self._copy.get(adapter.anchor(place))  # type: ignore[arg-type]
            Socket(point, is_input=False).listen(partial(tap, place))

    def _blocks(self, wave: Wave) -> None:
        x = self._model.embed(wave.tokens[None])
        if self._positions == "standard":
            x = x + self._model.pos_embed.W_pos[wave.positions]
        for layer, block in enumerate(self._model.blocks):
            x = wave.through(layer, x, block)
        wave.output = x[0]

    def _head(self, wave: Wave, resid: Resid) -> Logits:
        return self._model(resid[None], start_at_layer=self.n_layers)[0]

    def _attention(self, layer: int, attn: Any, *args: Tensor, **kwargs: Any) -> Resid:
        x, cfg = (args[0] if args else kwargs["query_input"])[0], attn.cfg
        stored = attn._parameters  # Grouped keys and values are kept under _W_K and _W_V.
        q, k, v = (
            _project(
                x, *(stored.get(f"_{kind}_{part}", stored.get(f"{kind}_{part}")) for kind in "Wb")
            )
            for part in "QKV"
        )
        if self._positions == "rotary":
            q, k = self._rotated(attn, q), self._rotated(attn, k)
        cap = getattr(cfg, "attn_scores_soft_cap", 0)
        rule = ScoreRule(
            1 / float(getattr(attn, "attn_scale", cfg.d_head**0.5)),
            cfg.window_size if getattr(attn, "attn_type", None) == "local" else None,
            cap if cap > 0 else None,
        )
        read = running.get().attend(q, k, v, rule)
        z = tap(Place(layer, "z"), read.flatten(1)[None])
        return F.linear(z, attn.W_O.flatten(0, 1).T, attn.b_O)

    def _rotated(self, attn: Any, x: Heads) -> Heads:
        wave, width = running.get(), attn.cfg.rotary_dim
        if wave.length > len(attn.rotary_cos):
            attn._extend_rotary_embeddings(min(2 * wave.length, attn.cfg.n_ctx))
        positions = wave.positions[: len(x)]
        cos, sin = attn.rotary_cos[positions, None], attn.rotary_sin[positions, None]
        turned = x[..., :width] * cos + attn.rotate_every_two(x[..., :width]) * sin
        return torch.cat([turned, x[..., width:]], -1)


def _project(
    x: Resid, weight: Float[Tensor, "head d_model d_head"], bias: Float[Tensor, "head d_head"]
) -> Heads:
    flat = weight.transpose(0, 1).flatten(1)
    return F.linear(x.to(flat.dtype), flat.T, bias.flatten()).unflatten(1, bias.shape)
