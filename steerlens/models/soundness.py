"""Try a model once on a few tokens, so that no result rests on a feature that it lacks."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformer_lens import HookedRootModule
from transformer_lens.hook_points import HookPoint

from steerlens.errors import ModelError
from steerlens.models.adapter import Adapter, Model, Resid, Tokens
from steerlens.models.bridge import BridgeAdapter
from steerlens.models.hooked import HookedAdapter


@dataclass(frozen=True)
class Abilities:
    """Which shortcuts leave a model's logits unchanged."""

    caches: bool
    pads_left: bool
    d_vocab: int


_tried: WeakKeyDictionary[Model, Abilities] = WeakKeyDictionary()


def adapt(model: Model) -> Adapter:
    """Return the adapter for `model`, or raise if steering it would give wrong answers."""
    adapter = _adapter_for(model)
    abilities(adapter)
    return adapter


def abilities(adapter: Adapter) -> Abilities:
    """Return what the model can do, trying it the first time."""
    if adapter.model not in _tried:
        with torch.no_grad(), hooks_muted(adapter):
            _tried[adapter.model] = _try(adapter)
    return _tried[adapter.model]


def trial_tokens(adapter: Adapter) -> Tokens:
    """One short row of ordinary token ids."""
    return torch.tensor([[11, 23, 5, 17]], device=adapter.device) % adapter.model.cfg.d_vocab


def same_logits(a: Tensor, b: Tensor) -> bool:
    """Whether two sets of logits give the same distributions, up to their dtype's rounding."""
    tolerance = 1e-3 if a.dtype.itemsize >= 4 else 0.1
    a, b = (x.float() - x.float().mean(-1, keepdim=True) for x in (a, b))
    return bool((a - b).norm() <= tolerance * a.norm())


@contextmanager
def hooks_muted(adapter: Adapter) -> Iterator[None]:
    """Keep a trial pass from the user's hooks, which may record it or expect other shapes."""
    points = [module for module in adapter.modules() if isinstance(module, HookPoint)]
    hooks = {point: point._forward_hooks for point in points}
    try:
        for point in hooks:
            point._forward_hooks = OrderedDict()
        yield
    finally:
        for point, own in hooks.items():
            point._forward_hooks = own


def _adapter_for(model: Model) -> Adapter:
    if isinstance(model, HookedRootModule) and hasattr(model, "blocks"):
        return HookedAdapter(model)
    classes = {cls.__name__ for cls in type(model).__mro__}
    if "TransformerBridge" in classes:
        return BridgeAdapter(model)
    if "PreTrainedModel" in classes:
        raise ModelError(
            f"{type(model).__name__} is a plain transformers model, which has no hook points. "
            "Load it with steerlens.load_model(name), or wrap it:\n"
            "    from transformer_lens.model_bridge import TransformerBridge\n"
            "    model = TransformerBridge.boot_transformers(name, hf_model=model)"
        )
    raise ModelError(
        f"Expected a TransformerLens model, not {type(model).__name__}. "
        "Load one with steerlens.load_model(name)."
    )


def _try(adapter: Adapter) -> Abilities:
    tokens = trial_tokens(adapter)
    mask = torch.ones_like(tokens)
    _check_steerable(adapter, tokens)
    plain = adapter.logits(tokens, mask, keep=1)
    pad = partial(torch.nn.functional.pad, pad=(2, 0))
    pads_left = same_logits(plain, adapter.logits(pad(tokens), pad(mask), keep=1))
    try:
        cache = adapter.new_cache(1)
        adapter.logits(tokens[:, :-1], mask[:, :-1], keep=1, cache=cache)
        caches = same_logits(plain, adapter.logits(tokens[:, -1:], mask, keep=1, cache=cache))
    except Exception:  # A model without a KV cache fails here in its own way, and runs without one.
        caches = False
    return Abilities(caches, pads_left, d_vocab=plain.shape[-1])


def _check_steerable(adapter: Adapter, tokens: Tokens) -> None:
    """Run one batch: a row nudged at each block, a plain row, and one with another last token."""
    batch = tokens.repeat(adapter.n_layers + 2, 1)
    batch[-1, -1] = tokens[0, 0]

    def nudge(layer: int, resid: Resid) -> Resid:
        resid = resid.clone()
        resid[layer] = resid[layer].flip(-1)
        return resid

    with adapter.editing({layer: partial(nudge, layer) for layer in range(adapter.n_layers)}):
        *nudged, plain, other = adapter.logits(batch, torch.ones_like(batch), keep=2)
    for layer, logits in enumerate(nudged):
        if torch.equal(logits, plain):
            raise ModelError(
                f"This model ignores changes at blocks.{layer}.hook_resid_post, so steering would "
                "do nothing. Load it with steerlens.load_model, or upgrade TransformerLens."
            )
    if not same_logits(plain[0], other[0]):
        raise ModelError(
            "This model lets a position see later tokens. Use a causal language model, "
            "loaded with steerlens.load_model."
        )
