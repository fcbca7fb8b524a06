"""GPT-1 with HookedTransformer's interface, less what assumes a pre-LayerNorm model."""

import re
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any, Literal, NamedTuple, NoReturn, Self

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens import ActivationCache
from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache
from transformer_lens.hook_points import HookPoint
from transformer_lens.HookedRootModule import HookedRootModule
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.utilities import lm_cross_entropy_loss
from transformers import PreTrainedTokenizerBase

from steerlens.errors import InputError, ModelError, check_choice
from steerlens.models.gpt1 import blocks
from steerlens.models.gpt1.blocks import FullMask, GPT1Config, Resid, TokenIds
from steerlens.models.gpt1.text import Mask, Side, Text, TextMethods

NOT_A_SUM = (
    "it treats the residual stream as a sum of what the layers wrote, and GPT-1 normalises the "
    "stream itself after every sublayer. Use activation patching, or read hook_attn_out, "
    "hook_mlp_out and attn.hook_result directly."
)
_NO_INPUT_NORM = (
    "it applies the LayerNorm in front of a layer or the unembedding, and GPT-1 has none there: "
    "its stream is already normalised. Leave apply_ln out, and pass the stream straight to "
    "model.unembed."
)
NOT_FOLDABLE = (
    "folding and centring keep the output only if LayerNorm comes before each sublayer, and "
    "GPT-1's comes after, on the stream itself. Use the weights as they are loaded."
)
NOT_READ_DIRECTLY = (
    "it reads a layer's weights straight through the unembedding, and leaves out the LayerNorms "
    "that GPT-1 applies to the stream in between. Use steerlens.logit_lens on a direction."
)
_EDGE_ENDS = ("hook_q_input", "hook_k_input", "hook_v_input", "hook_mlp_in")
Logits = Float[Tensor, "batch pos d_vocab"]

# Hook points that fire only when a flag of the configuration is on.
_OPTIONAL_HOOKS = {
    "hook_result": "use_attn_result",
    **{f"hook_{letter}_input": "use_split_qkv_input" for letter in "qkv"},
    "hook_attn_in": "use_attn_in",
    "hook_mlp_in": "use_hook_mlp_in",
}


def refused(name: str, reason: str) -> Callable[..., NoReturn]:
    """Return a method that raises with `reason`, whatever its arguments."""

    def method(*args: Any, **kwargs: Any) -> NoReturn:
        raise ModelError(f"{name} would be wrong on GPT-1: {reason}")

    method.__doc__ = f"Not available on GPT-1: {reason}"
    return method


class PostNormCache(ActivationCache):
    """An `ActivationCache` without the helpers that assume pre-LayerNorm blocks."""

    decompose_resid = refused("decompose_resid", NOT_A_SUM)
    get_full_resid_decomposition = refused("get_full_resid_decomposition", NOT_A_SUM)
    stack_head_results = refused("stack_head_results", NOT_A_SUM)
    stack_neuron_results = refused("stack_neuron_results", NOT_A_SUM)
    logit_attrs = refused("logit_attrs", NOT_A_SUM)

    def apply_ln_to_stack(
        self,
        residual_stack: Float[Tensor, "component ... d_model"],
        layer: int | None = None,
        mlp_input: bool = False,
        pos_slice: Any = None,
        batch_slice: Any = None,
        has_batch_dim: bool = True,
        recompute_ln: bool = False,
    ) -> Float[Tensor, "component ... d_model"]:
        """Serve the logit lens, where `ln_final` is the identity, and refuse everything else."""
        final = layer in (None, -1, self.model.cfg.n_layers)
        if not (final and recompute_ln and batch_slice is None):
            raise ModelError(f"apply_ln_to_stack would be wrong on GPT-1: {_NO_INPUT_NORM}")
        return residual_stack

    def apply_slice_to_batch_dim(self, batch_slice: Any) -> "PostNormCache":
        """Slice the batch. The inherited method would return a cache without these refusals."""
        sliced = super().apply_slice_to_batch_dim(batch_slice)
        sliced.__class__ = PostNormCache
        return sliced


class Output(NamedTuple):
    logits: Logits
    loss: Tensor


def _stacked(path: str) -> Any:
    """A property that stacks one parameter of every block."""
    read, doc = attrgetter(path), f"Every block's `{path}`, stacked."
    return property(lambda model: torch.stack([read(block) for block in model.blocks]), doc=doc)


class GPT1(TextMethods, blocks.BaseModel):
    """GPT-1: a `HookedTransformer` on TransformerLens 3, and a `HookedRootModule` on 4.

    Get one from `load_gpt1` or `from_transformers`; the constructor leaves the weights unset.
    """

    def __init__(self, cfg: GPT1Config, tokenizer: PreTrainedTokenizerBase | None = None) -> None:
        # HookedTransformer's constructor would build pre-LayerNorm blocks and invent a BOS.
        HookedRootModule.__init__(self)
        self.cfg = cfg
        self.tokenizer = tokenizer
        self.embed = blocks.Embed(cfg)
        self.hook_embed = HookPoint()
        self.pos_embed = blocks.PosEmbed(cfg)
        self.hook_pos_embed = HookPoint()
        self.blocks = nn.ModuleList(blocks.Block(cfg) for _ in range(cfg.n_layers))
        self.ln_final = nn.Identity()
        self.unembed = blocks.Unembed(cfg)
        self.setup()

    def forward(
        self,
        input: Text | Tensor,
        return_type: Literal["logits", "loss", "both"] | None = "logits",
        loss_per_token: bool = False,
        prepend_bos: bool | None = None,
        padding_side: Side | None = None,
        start_at_layer: int | None = None,
        tokens: TokenIds | None = None,
        shortformer_pos_embed: None = None,
        attention_mask: Mask | None = None,
        stop_at_layer: int | None = None,
        past_kv_cache: TransformerLensKeyValueCache | None = None,
    ) -> Tensor | Output | None:
        """Run on text or ids, or on a residual stream from `start_at_layer`.

        The arguments are those of `HookedTransformer.forward`.
        """
        if return_type is not None:
            check_choice("return_type", return_type, ("logits", "loss", "both"))
        if start_at_layer is None:
            resid, tokens, _, attention_mask = self.input_to_embed(
                input, prepend_bos, padding_side, attention_mask, past_kv_cache
            )
        elif isinstance(input, Tensor) and input.ndim == 3:
            resid = input
        else:
            raise InputError("With start_at_layer, give a residual stream: [batch, pos, d_model].")
        for layer in range(self.cfg.n_layers)[start_at_layer:stop_at_layer]:
            entry = None if past_kv_cache is None else past_kv_cache[layer]
            block = self.blocks[layer]
            resid = block(resid, past_kv_cache_entry=entry, attention_mask=attention_mask)
        if stop_at_layer is not None:
            return resid
        if return_type is None:
            return None
        logits = self.unembed(self.ln_final(resid))
        if return_type == "logits":
            return logits
        if tokens is None:
            raise InputError("A loss from start_at_layer needs the token ids. Pass tokens=.")
        mask = None if attention_mask is None else attention_mask[:, -tokens.shape[1] :]
        loss = self.loss_fn(logits, tokens, mask, loss_per_token)
        return loss if return_type == "loss" else Output(logits, loss)

    def input_to_embed(
        self,
        input: Text | Tensor,
        prepend_bos: bool | None = None,
        padding_side: Side | None = None,
        attention_mask: Mask | None = None,
        past_kv_cache: TransformerLensKeyValueCache | None = None,
    ) -> tuple[Resid, TokenIds, None, FullMask | None]:
        """Return the first block's input, the ids, None (no shortformer) and the full mask."""
        tokens, mask = self._tokens_and_mask(input, prepend_bos, padding_side, attention_mask)
        rows, past = past_kv_cache[0].past_keys.shape[:2] if past_kv_cache else (len(tokens), 0)
        if rows != len(tokens):
            raise InputError(f"past_kv_cache has {rows} rows, not {len(tokens)}. Make a new one.")
        if past + tokens.shape[1] > self.cfg.n_ctx:
            raise InputError(
                f"{past + tokens.shape[1]:,} tokens are past GPT-1's {self.cfg.n_ctx} positions. "
                "Shorten the text."
            )
        full_mask: FullMask | None = mask
        if past_kv_cache is not None:
            full_mask = past_kv_cache.append_attention_mask(mask)
        elif attention_mask is None and mask.all():
            full_mask = None
        embed = self.hook_embed(self.embed(tokens))
        resid = embed + self.hook_pos_embed(self.pos_embed(tokens, past, full_mask))
        return resid, tokens, None, full_mask

    def loss_fn(
        self,
        logits: Logits,
        tokens: TokenIds,
        attention_mask: Mask | None = None,
        per_token: bool = False,
    ) -> Tensor:
        """Next-token cross-entropy in at least float32, without the padding."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        tokens = tokens.to(logits.device)
        if attention_mask is None:
            attention_mask = self._padding_mask(tokens, None)
        return lm_cross_entropy_loss(logits, tokens, attention_mask, per_token)

    def run_with_cache(
        self,
        *model_args: Any,
        return_cache_object: bool = True,
        remove_batch_dim: bool = False,
        **kwargs: Any,
    ) -> tuple[Any, Any]:
        """Return the output and the activations, as `HookedTransformer.run_with_cache` does."""
        if model_args and isinstance(model_args[0], Tensor):
            # Version 4 would take the length of one row of ids for the batch size.
            model_args = (torch.atleast_2d(model_args[0]), *model_args[1:])
        output, activations = HookedRootModule.run_with_cache(
            self, *model_args, remove_batch_dim=remove_batch_dim, **kwargs
        )
        if not return_cache_object:
            return output, activations
        return output, PostNormCache(activations, self, has_batch_dim=not remove_batch_dim)

    def hooks(self, fwd_hooks: Iterable[tuple[Any, Any]] = (), *args: Any, **kwargs: Any) -> Any:
        """Add hooks for the length of a `with` block, unless their tool would be wrong here."""
        fwd_hooks = list(fwd_hooks)
        for point, hook in fwd_hooks:
            # These tools are functions, not methods, so they are known by the hooks they add.
            origin = f"{getattr(hook, '__module__', '')}.{getattr(hook, '__qualname__', '')}"
            if re.match(r"transformer_lens\..*direct_path", origin):
                refused("Direct path patching", NOT_A_SUM)()
            on_an_edge = str(point).endswith(_EDGE_ENDS)
            if on_an_edge and re.match(r"transformer_lens\..*attribution_patching", origin):
                refused("Edge attribution", NOT_A_SUM)()
        return HookedRootModule.hooks(self, fwd_hooks, *args, **kwargs)

    def check_hooks_to_add(self, point: HookPoint, name: str, *args: Any, **kwargs: Any) -> None:
        """Refuse a hook that would never fire."""
        flag = _OPTIONAL_HOOKS.get(name.rpartition(".")[2])
        if flag and not getattr(self.cfg, flag):
            raise ModelError(f"{name} is switched off. Call model.set_{flag}(True).")

    def set_use_attn_result(self, use_attn_result: bool) -> None:
        self.cfg.use_attn_result = use_attn_result

    def set_use_split_qkv_input(self, use_split_qkv_input: bool) -> None:
        self.cfg.use_split_qkv_input = use_split_qkv_input

    def set_use_attn_in(self, use_attn_in: bool) -> None:
        self.cfg.use_attn_in = use_attn_in

    def set_use_hook_mlp_in(self, use_hook_mlp_in: bool) -> None:
        self.cfg.use_hook_mlp_in = use_hook_mlp_in

    def to(self, *args: Any, print_details: bool = False, **kwargs: Any) -> Self:
        """Move or cast the model. `print_details` is HookedTransformer's argument."""
        nn.Module.to(self, *args, **kwargs)
        if print_details:
            print(f"Model is on {self.cfg.device}, in {self.cfg.dtype}")
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Every move and cast comes through here, and KV caches are allocated from `cfg`.
        super()._apply(fn, recurse)
        self.cfg.device, self.cfg.dtype = str(self.W_E.device), self.W_E.dtype
        return self

    W_E = property(attrgetter("embed.W_E"))
    W_pos = property(attrgetter("pos_embed.W_pos"))
    W_E_pos = property(lambda model: torch.cat([model.W_E, model.W_pos]))
    W_U = property(attrgetter("unembed.W_U"))
    b_U = property(attrgetter("unembed.b_U"))
    W_Q = _stacked("attn.W_Q")
    W_K = _stacked("attn.W_K")
    W_V = _stacked("attn.W_V")
    W_O = _stacked("attn.W_O")
    b_Q = _stacked("attn.b_Q")
    b_K = _stacked("attn.b_K")
    b_V = _stacked("attn.b_V")
    b_O = _stacked("attn.b_O")
    W_in = _stacked("mlp.W_in")
    b_in = _stacked("mlp.b_in")
    W_out = _stacked("mlp.W_out")
    b_out = _stacked("mlp.b_out")
    QK, OV = blocks.Attention.QK, blocks.Attention.OV
    tokens_to_residual_directions = TransformerBridge.tokens_to_residual_directions

    def all_head_labels(self) -> list[str]:
        layers, heads = range(self.cfg.n_layers), range(self.cfg.n_heads)
        return [f"L{layer}H{head}" for layer in layers for head in heads]

    accumulated_bias = refused("accumulated_bias", NOT_A_SUM)
    all_composition_scores = refused("all_composition_scores", NOT_A_SUM)
    process_weights_ = refused("process_weights_", NOT_FOLDABLE)
    load_and_process_state_dict = refused("load_and_process_state_dict", NOT_FOLDABLE)
    fold_layer_norm = refused("fold_layer_norm", NOT_FOLDABLE)
    center_writing_weights = refused("center_writing_weights", NOT_FOLDABLE)
    tl_parameters = refused("SVDInterpreter", NOT_READ_DIRECTLY)  # It alone asks for these.
    generate_stream = refused("generate_stream", "it needs BOS and EOS tokens. Use generate.")
