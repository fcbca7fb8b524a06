"""Refusals for the TransformerLens helpers that are silently wrong on a post-LayerNorm model."""

from collections.abc import Callable
from typing import Any, NoReturn

from jaxtyping import Float
from torch import Tensor
from transformer_lens import ActivationCache

from steerlens.errors import ModelError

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


def check_not_an_edge_tool(hook: object, point: str) -> None:
    """These tools are functions, not methods, so they can only be known by the hooks they add."""
    origin = f"{getattr(hook, '__module__', '')}.{getattr(hook, '__qualname__', '')}"
    tools = {
        "Direct path patching": "direct_path" in origin,
        "Edge attribution": "attribution_patching" in origin and point.endswith(_EDGE_ENDS),
    }
    for name, found in tools.items():
        if found and origin.startswith("transformer_lens."):
            refused(name, NOT_A_SUM)()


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
