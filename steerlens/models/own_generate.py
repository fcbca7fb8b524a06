"""Keep a bridge's own `generate` right, where TransformerLens gets its cache or padding wrong."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steerlens.devices import out_of_memory
from steerlens.errors import ModelError
from steerlens.models.adapter import Adapter, Model
from steerlens.models.bridge import BridgeAdapter
from steerlens.models.first_use import WRONG_CACHE, abilities, agree, trial_tokens
from steerlens.models.passes import own_pass
from steerlens.models.user_hooks import muted
from steerlens.models.watching import generation, watch

_NEW_TOKENS = 2


class _Flaws(NamedTuple):
    """With what a bridge's `generate` departs from its forward pass."""

    cache: bool
    padding: bool


_tried: WeakKeyDictionary[Model, _Flaws] = WeakKeyDictionary()
_mends: WeakValueDictionary[int, "_Mend"] = WeakValueDictionary()


def mend_generate(adapter: Adapter) -> object:
    """The model's `generate` is right, or refuses, for as long as the result is held."""
    if not isinstance(adapter, BridgeAdapter):
        return None
    with adapter.lock:
        key = id(adapter.model)
        return _mends.get(key) or _mends.setdefault(key, _Mend(adapter))


class _Mend:
    def __init__(self, adapter: BridgeAdapter) -> None:
        self._undo: list[Callable[[], object]] = []
        self._cache_mend = adapter.mend_cache()
        model, able = adapter.model, abilities(adapter)
        if model not in _tried:
            _tried[model] = _flaws(adapter)
        flaws = _tried[model]
        # A recurrent model has another kind of cache than the first-use check tried.
        wrong_cache = able.no_cache == WRONG_CACHE and not getattr(model.cfg, "is_stateful", False)
        if wrong_cache or flaws.cache:
            self._undo += _turn_cache_off(model)
        refusals: list[Callable[..., None]] = [_refuse_cached] if wrong_cache else []
        longest = adapter.batch_limit if able.pads_left else 0
        if flaws.padding or longest is not None:
            refusals.append(partial(_refuse_padded, flaws.padding, longest))
            watch(adapter, self)
        for refusal in refusals:
            handle = model.original_model.register_forward_pre_hook(refusal, with_kwargs=True)
            self._undo.append(handle.remove)

    def __del__(self) -> None:
        for undo in self._undo:
            undo()


def _turn_cache_off(model: Model) -> list[Callable[[], object]]:
    """Return the calls that turn it on again. A stateful bridge would go on using its own."""
    undo: list[Callable[[], object]] = []
    for owner, switch in ((model.adapter, "supports_kv_cache"), (model.cfg, "is_stateful")):
        if getattr(owner, switch, False):
            setattr(owner, switch, False)
            undo.append(partial(setattr, owner, switch, True))
    return undo


def _flaws(adapter: BridgeAdapter) -> _Flaws:
    with torch.no_grad(), muted(adapter), ExitStack() as restoring:
        wrong_cache = not _generates_right(adapter, padding=0)
        if wrong_cache:
            for undo in _turn_cache_off(adapter.model):
                restoring.callback(undo)
        return _Flaws(wrong_cache, padding=not _generates_right(adapter, padding=2))


def _generates_right(adapter: BridgeAdapter, padding: int) -> bool:
    """Whether the logits that it draws from are those of one plain pass over the whole text."""
    prompt = trial_tokens(adapter)
    tokens = F.pad(prompt, (padding, 0))
    # Without a mask, as for one plain prompt, the bridge finds the positions in another way.
    mask = F.pad(torch.ones_like(prompt), (padding, 0)) if padding else None

    def both() -> tuple[Tensor, Tensor]:
        sequence, logits = adapter.generate(tokens, mask, _NEW_TOKENS)
        given = sequence[:, padding:-1]
        return adapter.logits(given, torch.ones_like(given), keep=_NEW_TOKENS), logits

    try:
        return agree(adapter, both)
    except Exception as error:  # Each kind of cache fails in its own way.
        if out_of_memory(error):
            raise
        return False


def _refuse_cached(_inner: nn.Module, _args: Any, kwargs: dict[str, Any]) -> None:
    if kwargs.get("past_key_values") is not None or kwargs.get("cache") is not None:
        raise ModelError(
            "TransformerLens computes wrong logits from this model's KV cache. Use "
            "model.generate or steerlens.generate, which do without it, or upgrade TransformerLens."
        )


def _refuse_padded(
    bridge_errs: bool, longest: int | None, _inner: nn.Module, _args: Any, kwargs: dict[str, Any]
) -> None:
    """`longest` is the widest padded batch that the transformers model itself gets right."""
    mask = kwargs.get("attention_mask")
    if own_pass.get() or not isinstance(mask, Tensor) or mask.ndim != 2:
        return
    model_errs = longest is not None and mask.shape[1] > longest
    if not (model_errs or bridge_errs) or mask.all():
        return
    if (call := generation.get()) is not None and (model_errs or not call.by_transformers):
        raise ModelError(
            "Padding changes what this model generates, so prompts of unequal lengths cannot "
            "share a batch here. Use steerlens.generate, or give one prompt at a time."
        )
