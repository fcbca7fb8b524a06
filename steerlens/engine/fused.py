"""The fast decoder: an unsteered stream that all conditions share, and a steered one above it.

The unsteered stream depends on tokens alone. It runs once for each distinct prefix, and gives both
the input of the steered stream and the likelihood of what is sampled. The steered stream starts at
the first edited block, so nothing below that block is ever computed twice.
"""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from steerlens.engine.decoder import Row
from steerlens.engine.stream import Stream
from steerlens.engine.tree import Growth, Indices
from steerlens.hooks import Edit
from steerlens.models.text import Ids
from steerlens.models.weights import Rows, Weights

_TILE = 32  # rows of logits that fit in a CPU's cache
_VOCAB_TILE = 768  # A CPU unembeds a third faster in strips, whose products stay in its cache.


class FusedDecoder:
    """A `Decoder` that computes from the model's weights directly."""

    def __init__(
        self,
        weights: Weights,
        rows: Sequence[Row],
        edits: Sequence[Edit],
        new_tokens: int,
        scored: bool,
    ) -> None:
        self._weights, self._edits, self._scored = weights, edits, scored
        depth = len(weights.blocks)
        self._fork = min((edit.layer for edit in edits), default=depth - 1)
        lengths = [len(row.prompt) for row in rows]
        self._lengths, self._conditions = (
            np.array(lengths),
            np.array([row.condition for row in rows]),
        )

        def stream(layers: range, roots: Sequence[object]) -> Stream:
            starts = set(zip(roots, (row.prompt for row in rows), strict=True))
            capacity = sum(len(prompt) for _, prompt in starts) + len(rows) * new_tokens
            return Stream(weights, layers, roots, max(lengths) + new_tokens, capacity)

        self._plain = stream(range(depth if scored else self._fork + 1), [None] * len(rows))
        # Edits may depend on a prompt's length, so prompts of unequal length share nothing here.
        roots = [(row.condition, len(row.prompt)) for row in rows]
        self._steered = stream(range(self._fork + 1, depth), roots)
        d_vocab = weights.unembedding.weight.shape[1]
        # Reused, because fresh memory of this size costs more to map than to fill.
        self._logits = weights.embedding.new_empty(len(rows) * (1 + scored), d_vocab)
        self._bias = self._logit_bias()
        self._totals = torch.zeros(len(rows), device=self._logits.device)

    def advance(
        self, live: Sequence[int], suffixes: Sequence[Ids]
    ) -> Float[Tensor, "live d_vocab"]:
        self._live = np.array(live)
        growth = self._plain.tree.grow(live, suffixes)
        forked, plain = self._run_plain(growth)
        tips, shared = np.unique(growth.tips, return_inverse=True)
        self._shared = self._tensor(shared)
        logits = self._logits[: len(live)]
        hidden = (
            [] if self._bias is not None else [self._run_steered(growth, forked, live, suffixes)]
        )
        if self._scored:
            hidden.append(plain[self._tensor(tips)])
            self._plain_logits = self._logits[len(live) : len(live) + len(tips)]
        self._unembed(torch.cat(hidden), start=0 if self._bias is None else len(live))
        if self._bias is not None:
            conditions = self._bias_rows[self._tensor(self._live)]
            for out, base, bias in zip(
                *(x.split(_TILE) for x in (logits, self._shared, conditions)), strict=True
            ):
                torch.index_select(self._plain_logits, 0, base, out=out).add_(
                    self._bias.index_select(0, bias)
                )
        return logits

    def record(self, tokens: Int[Tensor, " live"]) -> None:
        if self._scored:
            logits = self._plain_logits
            norms = torch.cat(
                [
                    tile[:, 0] - tile.log_softmax(-1, dtype=torch.float32)[:, 0]
                    for tile in logits.split(_TILE)
                ]
            )
            self._totals[self._tensor(self._live)] += (
                norms[self._shared] - logits[self._shared, tokens]
            )

    def nll(self, continuations: Sequence[Ids]) -> list[float]:
        return [
            total / len(ids)
            for total, ids in zip(self._totals.tolist(), continuations, strict=True)
        ]

    def _logit_bias(self) -> Float[Tensor, "condition d_vocab"] | None:
        """With no final norm, adding to the last block's output only shifts the logits."""
        weights = self._weights
        linear = weights.final_norm is None and self._fork == len(weights.blocks) - 1
        additive = all(e.erase is None and e.positions in ("all", "response") for e in self._edits)
        if not (
            self._scored
            and self._edits
            and linear
            and additive
            and self._logits.dtype == torch.float32
        ):
            return None
        used, rows = np.unique(self._conditions, return_inverse=True)
        self._bias_rows = self._tensor(rows)
        shift = torch.stack([edit.select(self._tensor(used)).shift for edit in self._edits]).sum(0)
        return shift @ weights.unembedding.weight

    def _run_plain(self, growth: Growth) -> tuple[Rows, Rows]:
        """Return the new nodes' unsteered residuals at the fork and at the stream's end."""
        resid = self._weights.embedding[self._tensor(growth.tokens)]
        if self._weights.positions is not None:
            resid += self._weights.positions[self._depths(self._plain, growth)]
        forked = torch.empty_like(resid)

        def keep(layer: int, output: Rows, which: slice) -> Rows:
            if layer == self._fork:
                forked[which] = output
            return output

        return forked, self._plain.run(growth, resid, keep)

    def _run_steered(
        self, plain: Growth, forked: Rows, live: Sequence[int], suffixes: Sequence[Ids]
    ) -> Rows:
        """Return each live row's steered residual after the last block."""
        growth = self._steered.tree.grow(live, suffixes)
        sources = [
            plain.visits[row][at] for row, at in zip(growth.rows, growth.offsets, strict=True)
        ]
        conditions = self._tensor(self._conditions[self._live[growth.rows]])
        lengths = self._tensor(self._lengths[self._live[growth.rows]])
        positions = self._depths(self._steered, growth)

        def steer(layer: int, output: Rows, which: slice) -> Rows:
            for edit in self._edits:
                if edit.layer == layer:
                    gate = edit.gate(positions[which], lengths[which])
                    output = edit.select(conditions[which]).apply(output, gate)
            return output

        resid = steer(self._fork, forked[self._tensor(np.array(sources))], slice(None))
        return self._steered.run(growth, resid, steer)[self._tensor(growth.tips)]

    def _unembed(self, resid: Rows, start: int) -> None:
        weights = self._weights
        out = self._logits[start : start + len(resid)]
        normed = resid if weights.final_norm is None else weights.final_norm(resid)
        width = _VOCAB_TILE if out.is_cpu else out.shape[1]
        tiles = zip(out.split(width, 1), weights.unembedding.weight.split(width, 1), strict=True)
        for part, columns in tiles:
            part.copy_(normed @ columns)
        if weights.unembedding.bias is not None:
            out += weights.unembedding.bias

    def _depths(self, stream: Stream, growth: Growth) -> Int[Tensor, " node"]:
        return self._tensor(stream.tree.depths[growth.first : growth.first + len(growth.tokens)])

    def _tensor(self, indices: Indices) -> Int[Tensor, " n"]:
        return torch.from_numpy(indices).to(self._logits.device)
