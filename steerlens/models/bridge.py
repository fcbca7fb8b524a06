"""The adapter for a TransformerBridge."""

import inspect
from functools import cached_property, partial
from importlib.metadata import version
from typing import Any
from weakref import WeakValueDictionary

import torch
from jaxtyping import Int
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from steerlens.errors import ModelError
from steerlens.models.adapter import Adapter, Logits, Mask, TokenIds
from steerlens.models.copies import Copy, named_modules, unwrapped
from steerlens.models.splices import live_points

_OLD_BRIDGE = version("transformer-lens").startswith("3.")
_UPDATE = "_update_kv_cache"
# A bridge computes with its own parts of a fused matrix, and transformers with the whole.
_SPLIT = {"split_qkv_matrix": ("q", "k", "v"), "split_gate_up_matrix": ("gate", "in")}

_mends: WeakValueDictionary[int, "_CacheMend"] = WeakValueDictionary()


class BridgeAdapter(Adapter):
    """A TransformerBridge, which delegates to a transformers model."""

    @property
    def architecture(self) -> str | None:
        return self.model.original_model.config.model_type

    @property
    def stop_ids(self) -> frozenset[int]:
        config = getattr(self.model.original_model, "generation_config", None)
        ids = getattr(config, "eos_token_id", None)
        listed = frozenset(ids if isinstance(ids, list) else [] if ids is None else [ids])
        # The bridge invents an EOS for GPT-1, which has none; it would be `<unk>`.
        return listed if self.post_norm else listed | super().stop_ids

    @cached_property
    def modules(self) -> dict[nn.Module, str]:
        return named_modules(self.model, self.model.original_model)

    @cached_property
    def points(self) -> dict[str, HookPoint]:
        from transformer_lens.model_bridge import TransformerBridge

        # SAELens's subclass leaves the aliases, such as hook_resid_post, out of its hook_dict.
        return live_points(TransformerBridge.hook_dict.fget(self.model))

    @property
    def batch_limit(self) -> int | None:
        config = self.model.original_model.config.get_text_config()
        if getattr(config, "attn_temperature_tuning", False):
            return config.floor_scale - 1  # Queries then grow with their column, padding included.
        rope = getattr(config, "rope_parameters", None) or {}
        for settings in (rope, *(part for part in rope.values() if isinstance(part, dict))):
            if settings.get("rope_type") in ("dynamic", "longrope"):
                usual = config.max_position_embeddings
                return settings.get("original_max_position_embeddings", usual)
        return None

    def plain_copy(self, frozen: bool = False) -> Copy:
        return Copy(self.model.original_model, frozen)

    def weights(self) -> dict[str, Tensor]:
        """Without the bias of zeros that TransformerLens 3 adds to a head."""
        bias = getattr(unwrapped(self.model.unembed), "bias", None)
        added = bias if bias is not None and not bias.any() else None
        return {name: weight for name, weight in super().weights().items() if weight is not added}

    def departure(self) -> str | None:
        if self.model.compatibility_mode or self.model._weights_processed:
            return "TransformerLens has processed its weights"
        for module, name in self.modules.items():
            for method, parts in _SPLIT.items():
                if method in vars(module) and not _same_as_fused(module, parts, name):
                    return f"the parts of {name} differ from the matrix that they were split from"
        return super().departure()

    def new_cache(self, batch: int) -> Any:
        from transformers import DynamicCache

        return DynamicCache(config=self.model.original_model.config)

    def keep_rows(self, cache: Any, rows: Int[Tensor, " row"]) -> None:
        cache.reorder_cache(rows)

    def generate(self, tokens: TokenIds, mask: Mask | None, count: int) -> tuple[TokenIds, Logits]:
        """The prompt with the bridge's own greedy continuation, and the logits behind that."""
        options = {"do_sample": False, "stop_at_eos": False, "verbose": False}
        with self._running():
            found = self.model.generate(
                tokens, count, attention_mask=mask, output_logits=True, **options
            )
        return found.sequences.to(tokens.device), torch.stack(found.logits, 1)

    def mend_cache(self) -> object:
        """Keep the KV cache working for as long as the result is held."""
        if not (_OLD_BRIDGE and "cache" in self._accepted):
            return None
        return _mends.get(id(self.model)) or _mends.setdefault(id(self.model), _CacheMend(self))

    @cached_property
    def _accepted(self) -> set[str]:
        return set(inspect.signature(self.model.original_model.forward).parameters)

    def _forward(self, tokens: TokenIds, mask: Mask, cache: Any) -> Logits:
        offered = {
            "use_cache": cache is not None,
            "cache" if "cache" in self._accepted else "past_key_values": cache,
            "position_ids": (mask.cumsum(-1) - 1).clamp(min=0)[:, -tokens.shape[1] :],
        }
        options = {name: value for name, value in offered.items() if name in self._accepted}
        _held_for_this_pass = None if cache is None else self.mend_cache()
        return self.model(tokens, attention_mask=mask, **options)


class _CacheMend:
    """transformers 5.24 renamed the cache's argument.

    Version 3's attention then misses the cache, and its `generate` passes it under a name that is
    deprecated.
    """

    def __init__(self, adapter: Adapter) -> None:
        self._layers = [module for module in adapter.modules if hasattr(type(module), _UPDATE)]
        for layer in self._layers:
            vars(layer)[_UPDATE] = partial(_update_cache, layer)
        inner = adapter.model.original_model
        self._renaming = inner.register_forward_pre_hook(_rename_cache, with_kwargs=True)

    def __del__(self) -> None:
        self._renaming.remove()
        for layer in self._layers:
            vars(layer).pop(_UPDATE, None)


def _rename_cache(_model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    return args, {"cache" if name == "past_key_values" else name: v for name, v in kwargs.items()}


def _update_cache(attention: Any, keys: Tensor, values: Tensor, **kwargs: Any) -> Any:
    renamed = {"past_key_values": kwargs.get("cache")} | kwargs
    return getattr(type(attention), _UPDATE)(attention, keys, values, **renamed)


def _same_as_fused(component: Any, names: tuple[str, ...], where: str) -> bool:
    """Whether the parts hold exactly the fused layer's numbers, in whatever order."""
    parts = [unwrapped(component._modules[name]) for name in names]
    if any(type(part) is not nn.Linear for part in parts):
        return False
    size = sum(part.weight.numel() for part in parts if isinstance(part, nn.Linear))
    for fused in map(unwrapped, unwrapped(component).children()):
        if isinstance(weight := getattr(fused, "weight", None), Tensor) and weight.numel() == size:
            if any(fused.children()):
                raise ModelError(
                    f"TransformerLens splits the fused matrix in {where}, and so ignores the "
                    "adapter on it. Merge the adapter first, with peft's merge_and_unload()."
                )
            return _checksum([fused]) == _checksum(parts)
    return True


def _checksum(modules: list[nn.Module]) -> int:
    bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}
    tensors = (weight.detach() for module in modules for weight in module.parameters())
    sums = [weight.view(bits[weight.itemsize]).sum(dtype=torch.int32) for weight in tensors]
    return int(torch.stack(sums).sum()) % 2**32
