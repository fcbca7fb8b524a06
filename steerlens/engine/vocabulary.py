"""Work on whole rows of logits, a few rows at a time."""

import math
from collections.abc import Iterator

import torch
from jaxtyping import Float, Int
from torch import Tensor

from steerlens.engine.requests import Picked
from steerlens.errors import ModelError

HELD = 7 * 2**20  # logits at once on a CPU: few enough that their memory is reused,
SAMPLED = 2**21  # that they fit in its last cache,
_SCORED = 2**19  # or that several copies do.
_ON_A_DEVICE = 2**27


def tiles(count: int, d_vocab: int, device: torch.device, on_a_cpu: int) -> Iterator[slice]:
    """Even runs of `count` rows, each with about as many logits as to work on at once."""
    most = on_a_cpu if device.type == "cpu" else _ON_A_DEVICE
    parts = math.ceil(count / max(most // d_vocab, 64 if on_a_cpu == HELD else 8))
    return (slice(count * part // parts, count * (part + 1) // parts) for part in range(parts))


def surprise_and_kl(
    tokens: Int[Tensor, " token"], scorer: Picked, other: Picked | None
) -> Float[Tensor, "token 2"]:
    """Each token's NLL under `scorer` and, given another model's logits, KL(`other` ‖ `scorer`)."""
    found = []
    for tile in tiles(len(tokens), scorer.table.shape[1], tokens.device, _SCORED):
        log_p = _log_probs(scorer, tile)
        surprise = -log_p.gather(1, tokens[tile, None])[:, 0]
        if other is None:
            found.append(torch.stack([surprise, torch.zeros_like(surprise)], 1))
            continue
        log_q = _log_probs(other, tile)
        # A token that both rule out gives NaN here, and adds nothing.
        terms = log_p.sub_(log_q).mul_(log_q.exp_())
        found.append(torch.stack([surprise, terms.nansum(-1).neg_().clamp_(min=0)], 1))
    return torch.cat(found)


def not_finite() -> ModelError:
    return ModelError("The model's logits are NaN or infinite. Lower the strength, or use float32.")


def _log_probs(logits: Picked, tile: slice) -> Float[Tensor, "token d_vocab"]:
    return logits.values(tile).log_softmax(-1, dtype=torch.float32)
