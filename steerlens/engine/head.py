"""From final residuals to logits, in a buffer that one batch reuses at every step."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from steerlens.models.weights import Rows, Weights

Logits = Float[Tensor, "row d_vocab"]
Index = Int[Tensor, " row"]

_TILE = 32  # rows of logits that fit in a CPU's cache
_STRIP = 768  # A CPU unembeds a third faster in strips, whose products stay in its cache.


class Head:
    """Fresh memory costs more to map than to fill, so each result overwrites the last."""

    def __init__(self, weights: Weights, rows: int) -> None:
        self._norm, self._linear = weights.final_norm, weights.unembedding
        self._buffer = weights.embedding.new_empty(rows, self._linear.weight.shape[1])

    def unembed(self, resid: Rows) -> Logits:
        """Return the logits of `resid`, at the start of the buffer."""
        out = self._buffer[: len(resid)]
        normed = resid if self._norm is None else self._norm(resid)
        width = _STRIP if out.is_cpu else out.shape[1]
        strips = self._linear.weight.split(width, 1)
        for part, strip in zip(out.split(width, 1), strips, strict=True):
            part.copy_(normed @ strip)
        return out if self._linear.bias is None else out.add_(self._linear.bias)

    def shifted(self, logits: Logits, rows: Index, biases: Logits, which: Index) -> Logits:
        """Return `logits[rows] + biases[which]`, at the end of the buffer."""
        out = self._buffer[-len(rows) :]
        tiles = zip(out.split(_TILE), rows.split(_TILE), which.split(_TILE), strict=True)
        for tile, own, bias in tiles:
            torch.index_select(logits, 0, own, out=tile).add_(biases.index_select(0, bias))
        return out


def log_sum_exp(logits: Logits) -> Float[Tensor, " row"]:
    """`logits.logsumexp(-1)` in float32, through log_softmax's much quicker kernel."""
    tiles = logits.split(_TILE)
    return torch.cat([t[:, 0] - t.log_softmax(-1, dtype=torch.float32)[:, 0] for t in tiles])
