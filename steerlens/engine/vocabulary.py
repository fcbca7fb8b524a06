"""Work on whole rows of logits, a few rows at a time."""

from collections.abc import Iterator

import torch
from jaxtyping import Float
from torch import Tensor

from steerlens.engine.requests import Index
from steerlens.models.adapter import Logits

Numbers = Float[Tensor, " row"]

_HELD = {"cpu": 7 * 2**20}  # logits at once: on a CPU, few enough that their memory is reused
_WORKED = {"cpu": 2**20}  # logits that fit in a CPU's cache


def tiles(count: int, d_vocab: int, device: torch.device, *, held: bool = False) -> Iterator[slice]:
    """Even runs of `count` rows: as many as to work on at once, or else as many as to hold."""
    most = (_HELD if held else _WORKED).get(device.type, 2**26 if held else 2**24)
    parts = -(-count // max(most // d_vocab, 64 if held else 8))
    return (slice(count * part // parts, count * (part + 1) // parts) for part in range(parts))


def log_probs(logits: Logits, rows: Index, tokens: Index) -> Numbers:
    """The float32 log-probability of `tokens[i]` under `logits[rows[i]]`."""
    # log_softmax has a much quicker kernel than logsumexp.
    parts = (logits[tile] for tile in tiles(len(logits), logits.shape[1], logits.device))
    totals = [own[:, 0] - own.log_softmax(-1, dtype=torch.float32)[:, 0] for own in parts]
    return logits[rows, tokens] - torch.cat(totals)[rows]


def divergences(plain: Logits, plain_rows: Index, steered: Logits, rows: Index) -> Numbers:
    """KL(`plain[plain_rows[i]]` ‖ `steered[rows[i]]`), in float32."""
    found = []
    for tile in tiles(len(rows), plain.shape[1], plain.device):
        p = plain[plain_rows[tile]].log_softmax(-1, dtype=torch.float32)
        q = steered[rows[tile]].log_softmax(-1, dtype=torch.float32)
        found.append((p.exp() * (p - q)).sum(-1))
    return torch.cat(found)
