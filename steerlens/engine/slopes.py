"""The read of gradients: how each text's log-probability answers to a vector added everywhere."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from steerlens.devices import to_device
from steerlens.engine.batch import Batch
from steerlens.engine.pooling import Features
from steerlens.engine.requests import Read, Workspace
from steerlens.sites import Place

_IGNORED = -100


def likelihood_slopes(
    places: Sequence[Place], workspace: Workspace | None = None
) -> Read[Features]:
    """d log p(continuation) / d vector, for a vector added at every position of each place.

    Where the workspace narrows the vocabulary, only the tokens in it count.
    """
    vocabulary = None if workspace is None else workspace.vocabulary
    columns = None if vocabulary is None else {t: n for n, t in enumerate(vocabulary.tolist())}

    def take(batch: Batch) -> Features:
        requests, device = batch.requests, batch.adapter.device
        # A text of one token predicts nothing, and its only position stands in with no target.
        targets = [token for request in requests for token in request.continuation or [_IGNORED]]
        if columns is not None:
            targets = [columns.get(token, _IGNORED) for token in targets]
        runs = [range(len(read.given(request))) for request in requests]
        drawing = [run[len(r.prompt) - 1 :] for run, r in zip(runs, requests, strict=True)]
        (logits,) = batch.logits(batch.spots(drawing))
        wanted = to_device(np.array(targets), device)
        # With gradients no tokens share a row, so the targets can go to the rows.
        by_row = wanted.new_full((len(logits.table),), _IGNORED).index_copy(0, logits.rows, wanted)
        loss = F.cross_entropy(logits.table.float(), by_row, reduction="sum")
        by_token = batch.gradients(-loss, batch.spots(runs)).float().cpu()
        return torch.stack([text.sum(0) for text in by_token.split([*map(len, runs)])])

    read = Read(take, tuple(places), True, last_token=False, gradients=True, workspace=workspace)
    return read
