"""The classes GPT-1 builds on, which differ between TransformerLens 3 and 4."""

from dataclasses import dataclass
from importlib.metadata import version

# Version 4 raises even on `hasattr(transformer_lens, "HookedTransformer")`.
if version("transformer-lens").startswith("3."):
    from transformer_lens.config.hooked_transformer_config import (
        HookedTransformerConfig as BaseConfig,
    )
    from transformer_lens.HookedTransformer import HookedTransformer as BaseModel
else:
    from transformer_lens.config.transformer_lens_config import TransformerLensConfig as BaseConfig
    from transformer_lens.HookedRootModule import HookedRootModule as BaseModel

__all__ = ["BaseModel", "GPT1Config"]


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
