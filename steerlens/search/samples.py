"""Text that the model wrote itself, in the domain of the pairs, to try vectors on."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool
from torch import Tensor

from steerlens.engine import Engine, Row, Sampling, noise_key
from steerlens.models import Adapter
from steerlens.models.adapter import Mask, Resid, Tokens
from steerlens.models.batching import by_length
from steerlens.models.text import Ids, encode, pad
from steerlens.pairs import Pairs

_SAMPLES = 128
_BATCH_TOKENS = 512
_OPENING = 5  # Tokens that stand in for a prompt: steered, but not measured.
_LEAD = 20  # The end of a text that sets the scene for a sample.


@dataclass(frozen=True)
class Batch:
    """Some samples, with their unsteered residuals at the steered block."""

    tokens: Tokens
    mask: Mask
    measured: Bool[Tensor, "batch pos"]
    resid: Resid


@torch.no_grad()
def own_samples(adapter: Adapter, layer: int, pairs: Pairs, seed: int) -> Iterator[Batch]:
    """Unsteered samples: answers to the pairs' prompts if there are any, or else free text."""
    samples = _answers(adapter, pairs, seed) if pairs.prompts else _free_text(adapter, pairs, seed)
    budget = _BATCH_TOKENS * (1 if adapter.device.type == "cpu" else 4)
    for indices in by_length([ids for ids, _ in samples], budget):
        tokens, mask = pad(adapter, [samples[i][0] for i in indices])
        starts = tokens.new_tensor([[samples[i][1]] for i in indices])
        measured = mask.bool() & (mask.cumsum(-1) >= starts)
        yield Batch(tokens, mask, measured, adapter.residuals(tokens, mask, [layer])[layer])


def _answers(adapter: Adapter, pairs: Pairs, seed: int) -> list[tuple[Ids, int]]:
    """Each sample with its prompt's length. Long prompts get fewer samples, for the same work."""
    how = Sampling()
    drawn = encode(adapter, random.Random(seed).choices(pairs.prompts or (), k=_SAMPLES))
    prompts = [ids[how.max_new_tokens - adapter.n_ctx :] for ids in drawn]
    length = max(map(len, prompts)) + how.max_new_tokens
    prompts = prompts[: max(16, _SAMPLES * 2 * how.max_new_tokens // length)]
    answers = _continue(adapter, prompts, how, seed)
    return [(prompt + ids, len(prompt)) for prompt, ids in zip(prompts, answers, strict=True)]


def _free_text(adapter: Adapter, pairs: Pairs, seed: int) -> list[tuple[Ids, int]]:
    """Half go on from a text's first token, and half are what follows a whole text.

    Both stay in the pairs' domain, and neither repeats their templates.
    """
    how = Sampling(Sampling.max_new_tokens + _OPENING)
    texts = encode(
        adapter, random.Random(seed).choices(pairs.positive + pairs.negative, k=_SAMPLES)
    )
    bos = tuple(token for token in texts[0][:1] if token == adapter.tokenizer.bos_token_id)
    firsts = [ids[: len(bos) + 1] for ids in texts[::2]]
    leads = [ids[-min(_LEAD, adapter.n_ctx - how.max_new_tokens) :] for ids in texts[1::2]]
    heads = firsts + [bos] * len(leads)
    written = _continue(adapter, firsts + leads, how, seed)
    length = len(bos) + how.max_new_tokens
    samples = [(head + ids)[:length] for head, ids in zip(heads, written, strict=True)]
    return [(ids, min(len(bos) + _OPENING, len(ids))) for ids in samples]


def _continue(adapter: Adapter, prompts: Sequence[Ids], how: Sampling, seed: int) -> list[Ids]:
    rows = [Row(ids, noise_key(seed, "", number)) for number, ids in enumerate(prompts)]
    written = {
        index: completion.tokens
        for indices, completions in Engine(adapter, how).run(rows, [])
        for index, completion in zip(indices, completions, strict=True)
    }
    return [written[index] for index in range(len(rows))]
