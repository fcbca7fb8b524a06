"""Text that the model wrote itself, in the domain of the pairs, to try vectors on."""

import random
from collections.abc import Sequence

from steerlens.engine import Engine, Request, Sampling, noise_key
from steerlens.engine.engine import in_order
from steerlens.engine.shifting import Sample
from steerlens.models import Adapter
from steerlens.models.tokenizing import Ids, encode
from steerlens.pairs import Pairs
from steerlens.texts import Text

_SAMPLES = 128
_OPENING = 5  # Tokens that stand in for a prompt: steered, but not measured.
_LEAD = 20  # The end of a text that sets the scene for a sample.


def own_samples(adapter: Adapter, pairs: Pairs, seed: int) -> list[Sample]:
    """Unsteered samples: answers to the pairs' prompts if there are any, or else free text."""
    samples = _answers(adapter, pairs, seed) if pairs.prompts else _free_text(adapter, pairs, seed)
    return [Sample(*own) for own in samples]


def _answers(adapter: Adapter, pairs: Pairs, seed: int) -> list[tuple[Ids, int]]:
    """Each sample with its prompt's length. Long prompts get fewer samples, for the same work."""
    how = Sampling()
    drawn = encode(
        adapter,
        [Text(t.prompt, chat=t.chat) for t in random.Random(seed).choices(pairs.texts, k=_SAMPLES)],
    )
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
    requests = [Request(ids, key=noise_key(seed, "", number)) for number, ids in enumerate(prompts)]
    return [own.tokens for own in in_order(Engine(adapter, requests, how).completions())]
