"""Where the prompts end in a batch that lm-evaluation-harness is scoring.

It joins each context to its continuation, pads on the right, and passes no mask. From the tokens
alone, continuations and padding would count as prompt, and `positions` would choose wrongly.
"""

from collections.abc import MutableMapping
from typing import Any

import torch

from steerlens.errors import ModelError
from steerlens.models.adapter import Mask

SCORING, SIZING = "_loglikelihood_tokens", "_detect_batch_size"
"""The harness's methods that score requests, and that find the largest batch."""
_NEEDED = {"requests", "batched_inps", "inplens", "cont_toks_list"}
_CHECKED = "_steerlens_checked"


def scored_masks(variables: MutableMapping[str, Any]) -> tuple[Mask, Mask]:
    """The real tokens, and the prompts among them, from the variables of the `SCORING` call."""
    if not all(name in variables for name in _NEEDED):
        raise ModelError(
            "This version of lm-evaluation-harness does not show where its contexts end, so "
            'tokens cannot be chosen. Use its HFLM of version 0.4.13, or positions="all".'
        )
    if _CHECKED not in variables:
        _check_shared_passes(variables)
        variables[_CHECKED] = True
    tokens = variables["batched_inps"]
    lengths = tokens.new_tensor(variables["inplens"])
    # A continuation's last token is only predicted, so it is not in the batch.
    continued = tokens.new_tensor([len(ids) - 1 for ids in variables["cont_toks_list"]])
    positions = torch.arange(tokens.shape[1], device=tokens.device)
    return (positions < lengths[:, None]).long(), (
        positions < (lengths - continued)[:, None]
    ).long()


def _check_shared_passes(variables: MutableMapping[str, Any]) -> None:
    """The harness runs requests with the same tokens once, wherever their contexts end."""
    if not getattr(variables["self"], "logits_cache", False):
        return
    ends: dict[int, int] = {}
    for _, context, continuation in variables["requests"]:
        if ends.setdefault(hash((*context, *continuation[:-1])), len(context)) != len(context):
            raise ModelError(
                "Two requests have the same tokens but other contexts, and lm-evaluation-harness "
                "would steer both as one. Use HFLM(..., logits_cache=False)."
            )
