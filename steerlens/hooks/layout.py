"""Where the tokens that a hook sees stand in their sequences.

A hook gets only a tensor: one position at a time during cached decoding, and padded in a batch.
A `Layout` watches the model's inputs to recover each token's position and its prompt's length.
"""

import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from steerlens.errors import ModelError
from steerlens.hooks.edits import Edit
from steerlens.models import Adapter, Model
from steerlens.models.adapter import Mask, Resid, Tokens

_GENERATORS = ("generate", "generate_stream", "hf_generate")


@dataclass
class _Generation:
    """Several forward passes over the same prompts. The first one sets their lengths."""

    prompt_lengths: Int[Tensor, "batch 1"] | None = None


_generation: ContextVar[_Generation | None] = ContextVar("generation", default=None)
_layouts: weakref.WeakValueDictionary[int, "Layout"] = weakref.WeakValueDictionary()


@contextmanager
def _within(generation: _Generation) -> Iterator[None]:
    token = _generation.set(generation)
    try:
        yield
    finally:
        _generation.reset(token)


@contextmanager
def prompts_of(lengths: Sequence[int]) -> Iterator[None]:
    """Declare how many tokens of each row are its prompt, for the forward passes inside."""
    with _within(_Generation(torch.tensor(lengths)[:, None])):
        yield


def _generate(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    generation = _Generation()
    with _within(generation):
        result = method(*args, **kwargs)
    return _stream(result, generation) if inspect.isgenerator(result) else result


def _stream(chunks: Iterator[Any], generation: _Generation) -> Iterator[Any]:
    while True:
        with _within(generation):
            try:
                chunk = next(chunks)
            except StopIteration:
                return
        yield chunk


class Layout:
    """Watches one model for as long as some hook needs positions, then leaves no trace on it."""

    @classmethod
    def of(cls, adapter: Adapter) -> "Layout":
        return _layouts.get(id(adapter.model)) or _layouts.setdefault(
            id(adapter.model), cls(adapter)
        )

    def __init__(self, adapter: Adapter) -> None:
        self._model: Model = adapter.model
        self._pass: tuple[Tokens | None, Mask | None, int | None] = (None, None, None)
        self._cached = _Generation()
        me = weakref.proxy(self)
        self._handles = adapter.observe(lambda *seen: setattr(me, "_pass", seen))
        # Without a cache, only the enclosing `generate` call tells prompt from response.
        self._wrapped = [
            name
            for name in _GENERATORS
            if hasattr(type(self._model), name) and name not in vars(self._model)
        ]
        for name in self._wrapped:
            method = getattr(self._model, name)
            setattr(self._model, name, update_wrapper(partial(_generate, method), method))

    def __del__(self) -> None:
        for handle in self._handles:
            handle.remove()
        for name in self._wrapped:
            self._model.__dict__.pop(name, None)

    def gate(self, edit: Edit, resid: Resid) -> Bool[Tensor, "batch pos"] | None:
        """Which positions of `resid`, in the current forward pass, `edit` applies to."""
        past, width = self._pass[2], resid.shape[1]
        mask = self._mask(resid)
        generation = _generation.get()
        if generation is None:
            if not past:  # Nothing is cached, so the whole input is the prompt.
                self._cached = _Generation()
            generation = self._cached
        if generation.prompt_lengths is None:
            generation.prompt_lengths = mask.sum(-1, keepdim=True)
            if generation is self._cached and past is None:
                shortest = int(generation.prompt_lengths.min())
                edit.check_reach(shortest, shortest)
        position = (mask.cumsum(-1) - 1)[:, -width:]
        gate = edit.gate(position, generation.prompt_lengths.to(resid.device))
        return gate if gate is None else gate & mask[:, -width:].bool()

    def _mask(self, resid: Resid) -> Mask:
        tokens, mask, past = self._pass
        batch, width = resid.shape[:2]
        if mask is not None:
            if not isinstance(mask, Tensor) or mask.ndim != 2:
                raise ModelError("positions= needs a [batch, pos] attention mask. Pass one.")
            return mask.long().to(resid.device)
        pad = getattr(self._model.tokenizer, "pad_token_id", None)
        unmasked_batch = batch > 1 and not past and _generation.get() is None
        if (
            unmasked_batch
            and pad is not None
            and tokens is not None
            and tokens.shape == (batch, width)
        ):
            # TransformerLens passes no mask with right padding, which attention never sees.
            return (tokens != pad).flip(-1).cumsum(-1).flip(-1).clamp(max=1).to(resid.device)
        return torch.ones(batch, (past or 0) + width, dtype=torch.long, device=resid.device)
