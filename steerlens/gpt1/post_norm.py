"""Refusals for the TransformerLens helpers that are silently wrong on a post-LayerNorm model."""

from collections.abc import Callable
from typing import Any, NoReturn

from transformer_lens import ActivationCache

from steerlens.errors import ModelError

NOT_A_SUM = (
    "it treats the residual stream as a sum of what the layers wrote, and GPT-1 normalises the "
    "stream itself after every sublayer. Use activation patching, or read hook_attn_out, "
    "hook_mlp_out and attn.hook_result directly."
)
NO_INPUT_NORM = (
    "it applies the LayerNorm in front of a layer or the unembedding, and GPT-1 has none there: "
    "its stream is already normalised. Use accumulated_resid() without apply_ln, and pass that "
    "straight to model.unembed."
)
NOT_FOLDABLE = (
    "folding and centring keep the output only if LayerNorm comes before each sublayer, and "
    "GPT-1's comes after, on the stream itself. Use the weights as they are loaded."
)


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
    # `accumulated_resid(apply_ln=True)` ends up here too.
    apply_ln_to_stack = refused("apply_ln_to_stack", NO_INPUT_NORM)

    def apply_slice_to_batch_dim(self, batch_slice: Any) -> "PostNormCache":
        """Slice the batch. The inherited method would return a cache without these refusals."""
        sliced = super().apply_slice_to_batch_dim(batch_slice)
        sliced.__class__ = PostNormCache
        return sliced
