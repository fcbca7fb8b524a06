"""Where the tokens that a hook sees stand in their sequences.

A hook gets one position at a time during cached decoding, and padding in a batch. What the first
pass over a prompt showed is noted on the `generate` call, or else on the cache, for the later ones.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steerlens.errors import ModelError
from steerlens.models import Model
from steerlens.models.adapter import Mask, Resid, TokenIds
from steerlens.models.call_stack import Pass, current_pass
from steerlens.sites import Place

_NOTE = "_steerlens_prompts"


@dataclass
class Prompts:
    """A batch of prompts, as the first pass over them had them."""

    tokens: TokenIds | None
    mask: Mask
    alone: bool = False
    """Whether no later pass can continue them."""
    history: TokenIds | None = None
    """Every token so far, if each pass has shown its own."""
    passes: dict[Hashable, int] = field(default_factory=dict)
    """How many passes each hook has seen."""
    notes: dict[Hashable, Any] = field(default_factory=dict)
    """What hooks have worked out about them."""


class Located(NamedTuple):
    """The prompts behind a pass, and the mask and any tokens of everything up to its end."""

    prompts: Prompts
    mask: Mask
    tokens: TokenIds | None


_declared: ContextVar[Located | None] = ContextVar("declared", default=None)


@contextmanager
def declared(located: Located) -> Iterator[None]:
    """Say where the forward pass inside stands, so that no hook needs to find out."""
    token = _declared.set(located)
    try:
        yield
    finally:
        _declared.reset(token)


def locate(model: Model, hook: Hashable, place: Place, resid: Resid) -> Located:
    """Where the pass that `hook` is in stands."""
    if known := _declared.get():
        return known
    now = current_pass(model)
    if now.generation is not None:
        if _NOTE not in now.generation:
            now.generation[_NOTE] = Prompts(now.tokens, _mask(model, now, place, resid))
        prompts = now.generation[_NOTE]
        mask = _generated(prompts, hook, resid)
    else:
        mask, notes = _mask(model, now, place, resid), {} if now.cache is None else vars(now.cache)
        first = mask.shape[1] == resid.shape[1]
        if _NOTE not in notes or (first and notes[_NOTE].tokens is not now.tokens):
            asked = mask if now.prompt_mask is None else now.prompt_mask
            notes[_NOTE] = Prompts(now.tokens, asked, alone=now.cache is None)
        prompts = notes[_NOTE]
    prompts.history = None if now.reorders else _history(prompts.history, now.tokens, mask)
    return Located(prompts, mask, prompts.history)


def _history(earlier: TokenIds | None, latest: TokenIds | None, mask: Mask) -> TokenIds | None:
    if latest is None or latest.ndim != 2 or len(latest) != len(mask):
        return None
    if (cached := mask.shape[1] - latest.shape[1]) == 0:
        return latest
    if earlier is None or not 0 < cached <= earlier.shape[1]:
        return None
    return torch.cat([earlier[:, :cached], latest], 1)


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
