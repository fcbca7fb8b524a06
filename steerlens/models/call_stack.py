"""What a hook can learn of the forward pass that it is in.

A hook gets only a tensor. The pass's tokens, mask and cache, and any `generate` call around it,
are read from the Python stack, because every other way to see them would alter the user's model.
"""

import sys
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import nn
from transformers import Cache

from steerlens.errors import InputError
from steerlens.models.adapter import Mask, Model, TokenIds
from steerlens.models.harness import SCORING, SIZING, scored_masks

_GENERATORS = ("generate", "generate_stream", "hf_generate")
_MODULE_CALL = nn.Module._call_impl.__code__


@dataclass
class Pass:
    tokens: TokenIds | None = None
    mask: Mask | None = None
    """It covers the cached positions too."""
    prompt_mask: Mask | None = None
    """The prompts alone, if the caller is scoring continuations and says where they begin."""
    cache: Any = None
    resumed: bool = False
    """Whether the caller brought the cache, which may then hold earlier positions."""
    generation: MutableMapping[str, Any] | None = None
    """The variables of the enclosing `generate` call, where notes last as long as it does."""
    by_transformers: bool = False
    """Whether transformers' loop is generating, and not TransformerLens's."""
    reorders: bool = False
    """Whether that call is a beam search, whose rows change places between passes."""


def current_pass(model: Model) -> Pass:
    inner, found = getattr(model, "original_model", None), Pass()
    for frame in _frames():
        code = frame.f_code
        if code is _MODULE_CALL and inner is not None and found.tokens is None:
            module, args, kwargs = (frame.f_locals[name] for name in ("self", "args", "kwargs"))
            caches = [given for given in (*args, *kwargs.values()) if isinstance(given, Cache)]
            found.cache = caches[0] if caches else found.cache
            if module is inner:
                found.tokens = args[0] if args else kwargs.get("input_ids")
                found.mask, found.resumed = kwargs.get("attention_mask"), bool(caches)
        elif code.co_name == "forward" and inner is None and frame.f_locals.get("self") is model:
            variables = frame.f_locals
            found.tokens, found.mask = variables.get("tokens"), variables.get("attention_mask")
            found.cache = variables.get("past_kv_cache")
        elif code.co_name == SIZING:  # Its dummy batches are no part of the scoring around it.
            break
        elif code.co_name == SCORING:
            found.mask, found.prompt_mask = scored_masks(frame.f_locals)
        elif code.co_name == "_beam_search":
            found.reorders = True
        elif code.co_name in _GENERATORS:
            owner = frame.f_locals.get("self")
            if owner is model or (owner is inner and inner is not None):
                found.generation = frame.f_locals
                found.by_transformers |= owner is inner
    return found


def model_running(point: nn.Module) -> Model:
    """The TransformerLens model that is passing through this hook point."""
    for frame in _frames():
        owner = frame.f_locals.get("self")
        if hasattr(type(owner), "run_with_hooks") and point in owner.hook_dict.values():  # type: ignore[union-attr]
            return owner
    raise InputError("This hook cannot tell which model it is in. Pass model=model.")


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back
