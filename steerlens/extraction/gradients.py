"""How each text's log-probability answers to a vector added at a block."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F

from steerlens.extraction.activations import Features, text_batches
from steerlens.extraction.reading import Reading
from steerlens.models import Adapter
from steerlens.models.adapter import Resid
from steerlens.models.batching import halving
from steerlens.models.text import pad
from steerlens.progress import progress

_BATCH_TOKENS = 384


def gradient_batches(
    adapter: Adapter, read: Sequence[Reading], layers: Sequence[int], batch_size: int | None
) -> Iterator[tuple[list[int], Features]]:
    """Yield text indices and d log p(text) / d vector, for a vector added at every position."""

    @torch.inference_mode(False)
    @torch.enable_grad()
    def differentiate(indices: Sequence[int]) -> Features:
        tokens, mask = pad(adapter, [read[i].ids for i in indices])
        shifts = torch.zeros(len(indices), len(layers), adapter.d_model, requires_grad=True)

        def add(slot: int, resid: Resid) -> Resid:
            return (resid if slot else resid.detach()) + shifts[:, slot, None].to(resid)

        with adapter.editing({layer: partial(add, slot) for slot, layer in enumerate(layers)}):
            logits = adapter.logits(tokens, mask, keep=tokens.shape[1])
        # The last position, and any padding, has no next token to predict.
        targets = F.pad(tokens.masked_fill(mask == 0, -100)[:, 1:], (0, 1), value=-100)
        loss = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")
        return torch.autograd.grad(-loss, shifts)[0]

    with progress(len(read), "Gradients") as bar:
        for batch in text_batches(adapter, read, batch_size, _BATCH_TOKENS):
            for indices, gradients in halving(differentiate, batch, len(batch)):
                yield list(indices), gradients
                bar.update(len(indices))
