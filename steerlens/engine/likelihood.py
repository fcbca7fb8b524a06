"""The likelihood of given continuations, by the model's own forward pass."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from steerlens.hooks.layout import prompts_of
from steerlens.models import Adapter, abilities
from steerlens.models.batching import by_length
from steerlens.models.text import Ids, pad
from steerlens.progress import progress

_LOGITS = 2**25  # in a batch: 128 MiB


@torch.no_grad()
def mean_nll(adapter: Adapter, prompts: Sequence[Ids], continuations: Sequence[Ids]) -> list[float]:
    """Return each continuation's mean negative log-likelihood per token, in nats."""
    inputs = [prompt + ids[:-1] for prompt, ids in zip(prompts, continuations, strict=True)]
    result = [0.0] * len(inputs)
    with progress(len(inputs), "NLL") as bar:
        for batch in by_length(inputs, max_tokens=_LOGITS // abilities(adapter).d_vocab):
            tokens, mask = pad(adapter, [inputs[i] for i in batch])
            lengths = [len(prompts[i]) for i in batch]
            skipped = min(lengths) - 1
            with prompts_of(lengths):
                logits = adapter.logits(tokens, mask, keep=tokens.shape[1] - skipped)
            losses = []
            for i, row in zip(batch, logits, strict=True):
                targets = torch.tensor(continuations[i], device=row.device)
                start = len(prompts[i]) - 1 - skipped
                losses.append(F.cross_entropy(row[start : start + len(targets)].float(), targets))
            for i, loss in zip(batch, torch.stack(losses).tolist(), strict=True):
                result[i] = loss
            bar.update(len(batch))
    return result
