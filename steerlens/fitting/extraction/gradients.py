"""How each text's log-probability answers to a vector added at a block."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F

from steerlens.data.tokenizing import pad
from steerlens.fitting.extraction.activations import Features
from steerlens.fitting.extraction.reading import Reading
from steerlens.models import Adapter
from steerlens.models.adapter import Resid
from steerlens.models.batching import Batch, padded_batches, pass_bytes
from steerlens.progress import progress
from steerlens.sites import Place


def gradient_batches(
    adapter: Adapter, read: Sequence[Reading], places: Sequence[Place], batch_size: int | None
) -> Iterator[tuple[list[int], Features]]:
    """Yield text indices and d log p(text) / d vector, for a vector added at every position."""

    @torch.inference_mode(False)
    @torch.enable_grad()
    def differentiate(indices: Batch) -> Features:
        tokens, mask = pad(adapter, [read[i].ids for i in indices])
        shifts = torch.zeros(len(indices), len(places), adapter.d_model, requires_grad=True)

        def add(slot: int, resid: Resid) -> Resid:
            return resid + shifts[:, slot, None].to(resid)

        taps = {place: partial(add, slot) for slot, place in enumerate(places)}
        logits = adapter.logits(tokens, mask, keep=tokens.shape[1], taps=taps)
        # The last position, and any padding, has no next token to predict.
        targets = F.pad(tokens.masked_fill(mask == 0, -100)[:, 1:], (0, 1), value=-100)
        loss = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")
        return torch.autograd.grad(-loss, shifts)[0]

    lengths = [len(reading.ids) for reading in read]
    size = partial(pass_bytes, adapter, blocks=adapter.n_layers, logits=True)
    with progress(len(read), "Gradients") as bar:
        for batch, found in padded_batches(
            differentiate, lengths, size, adapter.devices, batch_size
        ):
            yield list(batch), found
            bar.update(len(batch))
