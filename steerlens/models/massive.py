"""Massive tokens: most models park a huge activation on a text's first token, and some on another.

Such a token says little about the text, and the model breaks if its activation is taken away.
"""

from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from jaxtyping import Bool, Float

from steerlens.models.adapter import Adapter, Resid
from steerlens.models.first_use import trial_tokens
from steerlens.models.user_hooks import muted
from steerlens.sites import Place

Norms = Float[np.ndarray, "token *place"]

MASSIVE = 5
"""How many times the usual norm makes a token massive. The known ones have 10 to 100."""
_ORDINARY_TEXT = "They walked down to the old harbour and talked about what they had seen that day"

_usual_norms: WeakKeyDictionary[Adapter, list[float]] = WeakKeyDictionary()


def witness(adapter: Adapter) -> Place:
    """Where massive tokens show. The first blocks have yet to make them, and the last undo them."""
    return Place((adapter.n_layers - 1) // 2)


def is_massive(norms: Norms) -> Bool[np.ndarray, "token place"]:
    """Among one text's tokens."""
    return norms > MASSIVE * _usual(norms)


def norm_ceiling(adapter: Adapter, place: Place) -> float:
    """The norm past which a token is massive here, for an edit that sees one token at a time."""
    if place.site == "z":
        return torch.inf
    if adapter not in _usual_norms:
        _usual_norms[adapter] = _measure(adapter)
    return MASSIVE * max(_usual_norms[adapter][max(place.layer - 1, 0) : place.layer + 1])


def _usual(norms: Norms) -> Float[np.ndarray, "*place"]:
    """The lower median after the first token."""
    later = np.sort(norms[len(norms) > 1 :], axis=0)
    return later[(len(later) - 1) // 2]


@torch.no_grad()
def _measure(adapter: Adapter) -> list[float]:
    """The usual norm of each block's output."""
    tokens, found = trial_tokens(adapter, min(16, adapter.n_ctx)), {}
    if adapter.has_tokenizer and len(ids := adapter.tokenizer.encode(_ORDINARY_TEXT)) > 2:
        tokens = tokens.new_tensor([ids[: tokens.shape[1]]])

    def keep(layer: int, resid: Resid) -> Resid:
        found[layer] = resid[0].float().norm(dim=-1)
        return resid

    readers = {Place(layer): partial(keep, layer) for layer in range(adapter.n_layers)}
    with muted(adapter):
        adapter.logits(tokens, torch.ones_like(tokens), keep=1, readers=readers)
    return [float(_usual(found[layer].cpu().numpy())) for layer in range(adapter.n_layers)]
