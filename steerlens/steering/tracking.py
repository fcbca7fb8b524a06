"""Where the tokens that a hook sees stand in their sequences.

A hook gets one position at a time during cached decoding, and padding in a batch. What the first
pass over a prompt showed is noted on the `generate` call, or else on the cache, for the later ones.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
from jaxtyping import Int
from torch import Tensor

from steerlens.errors import ModelError
from steerlens.models import Model
from steerlens.models.adapter import Mask, Resid, Tokens
from steerlens.models.call_stack import Pass, current_pass
from steerlens.sites import Place

_NOTE = "_steerlens_prompts"


@dataclass
class Prompts:
    """A batch of prompts, as the first pass over them had them."""

    tokens: Tokens | None
    mask: Mask
    alone: bool = False
    """Whether no later pass can continue them."""
    passes: dict[Hashable, int] = field(default_factory=dict)
    """How many passes each hook has seen."""
    verdicts: dict[Hashable, Tensor] = field(default_factory=dict)
    """Each probe's decision for each prompt."""

    @property
    def lengths(self) -> Int[Tensor, "batch 1"]:
        return self.mask.sum(-1, keepdim=True)


_declared: ContextVar[tuple[Prompts, Mask] | None] = ContextVar("declared", default=None)


@contextmanager
def declared(prompts: Prompts, mask: Mask) -> Iterator[None]:
    """Say what the prompts and the whole mask are, for the forward pass inside."""
    token = _declared.set((prompts, mask))
    try:
        yield
    finally:
        _declared.reset(token)


def locate(model: Model, hook: Hashable, place: Place, resid: Resid) -> tuple[Prompts, Mask]:
    """The prompts behind the pass that `hook` is in, and a mask of everything up to its end."""
    if known := _declared.get():
        return known
    now = current_pass(model)
    if now.generation is not None:
        if _NOTE not in now.generation:
            now.generation[_NOTE] = Prompts(now.tokens, _mask(model, now, place, resid))
        return now.generation[_NOTE], _generated(now.generation[_NOTE], hook, resid)
    mask, notes = _mask(model, now, place, resid), {} if now.cache is None else vars(now.cache)
    first = mask.shape[1] == resid.shape[1]
    if _NOTE not in notes or (first and notes[_NOTE].tokens is not now.tokens):
        notes[_NOTE] = Prompts(now.tokens, mask, alone=now.cache is None)
    return notes[_NOTE], mask


def _generated(prompts: Prompts, hook: Hashable, resid: Resid) -> Mask:
    """Each pass of `generate` adds one token, whatever kind of cache or state it keeps."""
    added = prompts.passes[hook] = prompts.passes.get(hook, -1) + 1
    mask = torch.nn.functional.pad(prompts.mask, (0, added), value=1)
    if len(mask) != len(resid) or (added and resid.shape[1] not in (1, mask.shape[1])):
        raise ModelError(
            "This way of generating does not add one token a pass, so positions cannot be "
            "followed. Use steerlens.generate."
        )
    return mask


def _mask(model: Model, now: Pass, place: Place, resid: Resid) -> Mask:
    batch, width = resid.shape[:2]
    if now.mask is not None:
        if not isinstance(now.mask, Tensor) or now.mask.ndim != 2:
            raise ModelError("positions= needs a [batch, pos] attention mask. Pass one.")
        return now.mask.long().to(resid.device)
    length = width
    if now.resumed and now.generation is None:
        # By any later place, the first block has put this pass's tokens in the cache.
        length = _cached_length(now) + width * (place == Place(0, "resid_pre"))
        if length < width:
            raise ModelError("This model's cache does not count tokens. Use steerlens.generate.")
    pad = getattr(model.tokenizer, "pad_token_id", None)
    padded = batch > 1 and length == width and now.generation is None and pad is not None
    if padded and now.tokens is not None and now.tokens.shape == (batch, width):
        # TransformerLens passes no mask with right padding, which attention never sees.
        return now.tokens.ne(pad or 0).flip(-1).cumsum(-1).flip(-1).clamp(max=1).to(resid.device)
    return torch.ones(batch, length, dtype=torch.long, device=resid.device)


def _cached_length(now: Pass) -> int:
    try:
        return int(now.cache.get_seq_length())
    except ValueError:  # as a recurrent model's does
        return -1
