"""Keep a bridge's own `generate` right, where TransformerLens gets its KV cache wrong."""

from typing import Any
from weakref import WeakValueDictionary

from torch import nn

from steerlens.errors import ModelError
from steerlens.models.adapter import Adapter
from steerlens.models.bridge import BridgeAdapter
from steerlens.models.first_use import WRONG_CACHE, abilities

_bans: WeakValueDictionary[int, "_CacheBan"] = WeakValueDictionary()


def mend_generate(adapter: Adapter) -> object:
    """The model's `generate` is right for as long as the result is held."""
    model = adapter.model
    if not isinstance(adapter, BridgeAdapter) or abilities(adapter).no_cache != WRONG_CACHE:
        return adapter.mend_cache()
    if getattr(model.cfg, "is_stateful", False):  # It has another kind of cache than was tried.
        return adapter.mend_cache()
    return _bans.get(id(model)) or _bans.setdefault(id(model), _CacheBan(adapter))


class _CacheBan:
    """The bridge generates without its cache, and any other pass that brings one is refused."""

    def __init__(self, adapter: Adapter) -> None:
        self._architecture = adapter.model.adapter
        self._supported = self._architecture.supports_kv_cache
        self._architecture.supports_kv_cache = False
        inner = adapter.model.original_model
        self._refusing = inner.register_forward_pre_hook(_refuse_cached, with_kwargs=True)

    def __del__(self) -> None:
        self._refusing.remove()
        self._architecture.supports_kv_cache = self._supported


def _refuse_cached(_model: nn.Module, _args: Any, kwargs: dict[str, Any]) -> None:
    if kwargs.get("past_key_values") is not None or kwargs.get("cache") is not None:
        raise ModelError(
            "TransformerLens computes wrong logits from this model's KV cache. Use "
            "model.generate or steerlens.generate, which do without it, or upgrade TransformerLens."
        )
