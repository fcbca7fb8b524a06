"""GPT-1's configuration and layers, with HookedTransformer's names, shapes and hook points."""

from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import torch
import torch.nn.functional as F
import transformer_lens as tl
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformer_lens import FactoredMatrix
from transformer_lens.cache.key_value_cache_entry import TransformerLensKeyValueCacheEntry
from transformer_lens.config.transformer_lens_config import TransformerLensConfig
from transformer_lens.hook_points import HookPoint

from steerlens.errors import InputError

# Version 4 raises even on `hasattr(transformer_lens, "HookedTransformer")`.
_HOOKED = version("transformer-lens").startswith("3.")
BaseConfig: Any = tl.HookedTransformerConfig if _HOOKED else TransformerLensConfig
BaseModel: Any = tl.HookedTransformer if _HOOKED else tl.HookedRootModule

Resid = Float[Tensor, "batch pos d_model"]
HeadInput = Float[Tensor, "batch pos *head d_model"]
Heads = Float[Tensor, "batch pos head d_head"]
TokenIds = Int[Tensor, "batch pos"]
FullMask = Int[Tensor, "batch past_and_pos"]


@dataclass(repr=False)
class GPT1Config(BaseConfig):
    """TransformerLens's configuration, with GPT-1's defaults and the fields version 4 lacks."""

    model_name: str = "gpt1"
    original_architecture: str = "OpenAIGPTLMHeadModel"
    act_fn: str = "gelu_new"
    default_prepend_bos: bool = False
    tokenizer_prepends_bos: bool = False
    d_vocab_out: int = -1
    use_attn_in: bool = False
    use_hook_mlp_in: bool = False


def _parameter(cfg: GPT1Config, *shape: int) -> nn.Parameter:
    """Allocate without initialising: the loader fills every parameter."""
    return nn.Parameter(torch.empty(shape, device=cfg.device, dtype=cfg.dtype))


class Embed(nn.Module):
    def __init__(self, cfg: GPT1Config) -> None:
        super().__init__()
        self.W_E = _parameter(cfg, cfg.d_vocab, cfg.d_model)

    def forward(self, tokens: TokenIds) -> Resid:
        return F.embedding(tokens, self.W_E)


class PosEmbed(nn.Module):
    def __init__(self, cfg: GPT1Config) -> None:
        super().__init__()
        self.W_pos = _parameter(cfg, cfg.n_ctx, cfg.d_model)

    def forward(
        self, tokens: TokenIds, past_kv_pos_offset: int = 0, attention_mask: FullMask | None = None
    ) -> Resid:
        """Embed positions, counting real tokens only, so that padding shifts nothing."""
        if attention_mask is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device) + past_kv_pos_offset
            return F.embedding(positions.expand_as(tokens), self.W_pos)
        real = attention_mask.bool()
        new = slice(past_kv_pos_offset, past_kv_pos_offset + tokens.shape[1])
        positions = (real.cumsum(1)[:, new] - 1).clamp(min=0)
        return F.embedding(positions, self.W_pos) * real[:, new, None]


class Unembed(nn.Module):
    def __init__(self, cfg: GPT1Config) -> None:
        super().__init__()
        self.W_U = _parameter(cfg, cfg.d_model, cfg.d_vocab)
        self.b_U = _parameter(cfg, cfg.d_vocab)
        self.hook_in = HookPoint()
        self.hook_out = HookPoint()

    def forward(self, residual: Resid) -> Float[Tensor, "batch pos d_vocab"]:
        return self.hook_out(F.linear(self.hook_in(residual), self.W_U.T, self.b_U))


class LayerNorm(nn.Module):
    def __init__(self, cfg: GPT1Config) -> None:
        super().__init__()
        self.eps = cfg.eps
        self.w = _parameter(cfg, cfg.d_model)
        self.b = _parameter(cfg, cfg.d_model)
        self.hook_scale = HookPoint()
        self.hook_normalized = HookPoint()

    def forward(self, x: Resid) -> Resid:
        x = x.to(torch.promote_types(x.dtype, torch.float32))  # Squares overflow float16.
        x = x - x.mean(-1, keepdim=True)
        scale = self.hook_scale((x.square().mean(-1, keepdim=True) + self.eps).sqrt())
        return torch.addcmul(self.b, self.hook_normalized(x / scale), self.w).to(self.w.dtype)


class Attention(nn.Module):
    def __init__(self, cfg: GPT1Config) -> None:
        super().__init__()
        self.cfg = cfg
        self.W_Q = _parameter(cfg, cfg.n_heads, cfg.d_model, cfg.d_head)
        self.W_K = _parameter(cfg, cfg.n_heads, cfg.d_model, cfg.d_head)
        self.W_V = _parameter(cfg, cfg.n_heads, cfg.d_model, cfg.d_head)
        self.W_O = _parameter(cfg, cfg.n_heads, cfg.d_head, cfg.d_model)
        self.b_Q = _parameter(cfg, cfg.n_heads, cfg.d_head)
        self.b_K = _parameter(cfg, cfg.n_heads, cfg.d_head)
        self.b_V = _parameter(cfg, cfg.n_heads, cfg.d_head)
        self.b_O = _parameter(cfg, cfg.d_model)
        self.hook_k = HookPoint()
        self.hook_q = HookPoint()
        self.hook_v = HookPoint()
        self.hook_z = HookPoint()
        self.hook_attn_scores = HookPoint()
        self.hook_pattern = HookPoint()
        self.hook_result = HookPoint()

    @property
    def QK(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_Q, self.W_K.mT)

    @property
    def OV(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_V, self.W_O)

    def forward(
        self,
        query_input: HeadInput,
        key_input: HeadInput,
        value_input: HeadInput,
        past_kv_cache_entry: TransformerLensKeyValueCacheEntry | None = None,
        attention_mask: FullMask | None = None,
    ) -> Resid:
        q = self.hook_q(_project(query_input, self.W_Q, self.b_Q))
        k = self.hook_k(_project(key_input, self.W_K, self.b_K))
        v = self.hook_v(_project(value_input, self.W_V, self.b_V))
        if past_kv_cache_entry is not None:
            k, v = past_kv_cache_entry.append(k, v)
        scores = (q * self.cfg.d_head**-0.5).transpose(1, 2) @ k.permute(0, 2, 3, 1)
        scores = scores.masked_fill(_hidden_keys(scores, attention_mask), -torch.inf)
        pattern = self.hook_pattern(self.hook_attn_scores(scores).softmax(-1))
        z = self.hook_z((pattern @ v.transpose(1, 2)).transpose(1, 2))
        if self.cfg.use_attn_result:
            return self.hook_result(torch.einsum("bphd,hdm->bphm", z, self.W_O)).sum(2) + self.b_O
        return F.linear(z.flatten(2), self.W_O.flatten(0, 1).T, self.b_O)


def _project(
    x: HeadInput, weight: Float[Tensor, "head d_model d_head"], bias: Float[Tensor, "head d_head"]
) -> Heads:
    """One batched product over the heads, which reads the weights where they lie."""
    rows = x.flatten(0, 1)
    per_head = rows.expand(len(weight), -1, -1) if x.ndim == 3 else rows.transpose(0, 1)
    projected = torch.baddbmm(bias[:, None], per_head, weight)
    return projected.transpose(0, 1).contiguous().unflatten(0, x.shape[:2])


def _hidden_keys(
    scores: Float[Tensor, "batch head query key"], attention_mask: FullMask | None
) -> Bool[Tensor, "... query key"]:
    """Mark the future and the padding. Padding still sees itself, so no row turns to NaN."""
    n_queries, n_keys = scores.shape[-2:]
    keys = torch.arange(n_keys, device=scores.device)
    queries = keys[n_keys - n_queries :, None]
    if attention_mask is None:
        return keys > queries
    if attention_mask.shape[-1] != n_keys:
        raise InputError(
            f"attention_mask covers {attention_mask.shape[-1]} positions, but there are {n_keys}. "
            "With start_at_layer, give the mask of the cached positions and the new ones together."
        )
    return (keys > queries) | (attention_mask[:, None, None] == 0) & (keys != queries)


class MLP(nn.Module):
    def __init__(self, cfg: GPT1Config) -> None:
        super().__init__()
        self.W_in = _parameter(cfg, cfg.d_model, cfg.d_mlp)
        self.b_in = _parameter(cfg, cfg.d_mlp)
        self.W_out = _parameter(cfg, cfg.d_mlp, cfg.d_model)
        self.b_out = _parameter(cfg, cfg.d_model)
        self.hook_pre = HookPoint()
        self.hook_post = HookPoint()

    def forward(self, x: Resid) -> Resid:
        pre = self.hook_pre(F.linear(x, self.W_in.T, self.b_in))
        return F.linear(self.hook_post(F.gelu(pre, approximate="tanh")), self.W_out.T, self.b_out)


class Block(nn.Module):
    """A post-LayerNorm block: each sublayer is added to the stream, and the sum is normalised."""

    hook_out_is_single_residual_stream = True  # TransformerLens 4's logit lens asks for this.

    def __init__(self, cfg: GPT1Config) -> None:
        super().__init__()
        self.cfg = cfg
        self.attn = Attention(cfg)
        self.ln1 = LayerNorm(cfg)
        self.mlp = MLP(cfg)
        self.ln2 = LayerNorm(cfg)
        self.hook_attn_in = HookPoint()
        self.hook_q_input = HookPoint()
        self.hook_k_input = HookPoint()
        self.hook_v_input = HookPoint()
        self.hook_mlp_in = HookPoint()
        self.hook_attn_out = HookPoint()
        self.hook_mlp_out = HookPoint()
        self.hook_resid_pre = HookPoint()
        self.hook_resid_mid = HookPoint()
        self.hook_resid_post = HookPoint()

    def forward(
        self,
        resid_pre: Resid,
        *,
        past_kv_cache_entry: TransformerLensKeyValueCacheEntry | None = None,
        attention_mask: FullMask | None = None,
    ) -> Resid:
        resid_pre = self.hook_resid_pre(resid_pre)
        attn_out = self.attn(*self._head_inputs(resid_pre), past_kv_cache_entry, attention_mask)
        resid_mid = self.hook_resid_mid(self.ln1(resid_pre + self.hook_attn_out(attn_out)))
        mlp_in = self.hook_mlp_in(resid_mid.clone()) if self.cfg.use_hook_mlp_in else resid_mid
        return self.hook_resid_post(self.ln2(resid_mid + self.hook_mlp_out(self.mlp(mlp_in))))

    def _head_inputs(self, x: Resid) -> list[HeadInput]:
        """The query, key and value inputs, copied per head if their hooks are switched on."""
        if not (self.cfg.use_attn_in or self.cfg.use_split_qkv_input):
            return [x, x, x]
        x = x[:, :, None].expand(-1, -1, self.cfg.n_heads, -1)
        if self.cfg.use_attn_in:
            x = self.hook_attn_in(x.clone())
        if not self.cfg.use_split_qkv_input:
            return [x, x, x]
        hooks = (self.hook_q_input, self.hook_k_input, self.hook_v_input)
        return [hook(x.clone()) for hook in hooks]
