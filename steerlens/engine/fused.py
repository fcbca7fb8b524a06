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
from steerlens.engine.head import Head, log_sum_exp
from steerlens.engine.stream import Stream
from steerlens.engine.tree import Growth, Indices
from steerlens.hooks import Edit
from steerlens.models.text import Ids
from steerlens.models.weights import Rows, Weights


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
        self._lengths = np.array(lengths)
        self._conditions = np.array([row.condition for row in rows])

        def stream(layers: range, roots: Sequence[object]) -> Stream:
            starts = set(zip(roots, (row.prompt for row in rows), strict=True))
            capacity = sum(len(prompt) for _, prompt in starts) + len(rows) * new_tokens
            return Stream(weights, layers, roots, max(lengths) + new_tokens, capacity)

        self._plain = stream(range(depth if scored else self._fork + 1), [None] * len(rows))
        # Edits may depend on a prompt's length, so prompts of unequal length share nothing here.
        roots = [(row.condition, len(row.prompt)) for row in rows]
        self._steered = stream(range(self._fork + 1, depth), roots)
        self._head = Head(weights, len(rows) * (1 + scored))
        self._totals = torch.zeros(len(rows), device=weights.embedding.device)
        self._used = np.unique(self._conditions)
        self._biases = self._logit_biases()

    def advance(
        self, live: Sequence[int], suffixes: Sequence[Ids]
    ) -> Float[Tensor, "live d_vocab"]:
        self._live = np.array(live)
        growth = self._plain.tree.grow(live, suffixes)
        forked, plain = self._run_plain(growth)
        tips, self._tip_of_row = map(self._tensor, np.unique(growth.tips, return_inverse=True))
        if self._biases is not None:
            self._plain_logits = self._head.unembed(plain[tips])
            which = self._tensor(self._used.searchsorted(self._conditions[self._live]))
            return self._head.shifted(self._plain_logits, self._tip_of_row, self._biases, which)
        steered = self._run_steered(growth, forked, live, suffixes)
        logits = self._head.unembed(torch.cat([steered, plain[tips]]) if self._scored else steered)
        self._plain_logits = logits[len(live) :]
        return logits[: len(live)]

    def record(self, tokens: Int[Tensor, " live"]) -> None:
        if self._scored:
            logits, tips = self._plain_logits, self._tip_of_row
            surprise = log_sum_exp(logits)[tips] - logits[tips, tokens]
            self._totals[self._tensor(self._live)] += surprise

    def nll(self, continuations: Sequence[Ids]) -> list[float]:
        totals = self._totals.tolist()
        return [total / len(ids) for total, ids in zip(totals, continuations, strict=True)]

    def _logit_biases(self) -> Float[Tensor, "condition d_vocab"] | None:
        """With no final norm, adding to the last block's output only shifts the logits."""
        weights, edits = self._weights, self._edits
        linear = weights.final_norm is None and self._fork == len(weights.blocks) - 1
        additive = all(e.erase is None and e.positions in ("all", "response") for e in edits)
        exact = weights.embedding.dtype == torch.float32  # Half precision would round otherwise.
        if not (self._scored and edits and linear and additive and exact):
            return None
        shifts = [edit.select(self._tensor(self._used)).shift for edit in edits]
        return torch.stack(shifts).sum(0) @ weights.unembedding.weight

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

    def _depths(self, stream: Stream, growth: Growth) -> Int[Tensor, " node"]:
        return self._tensor(stream.tree.depths[growth.first : growth.first + len(growth.tokens)])

    def _tensor(self, indices: Indices) -> Int[Tensor, " n"]:
        return torch.from_numpy(indices).to(self._weights.embedding.device)
