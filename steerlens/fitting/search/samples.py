"""The texts that vectors are tried on: the model's own, in the domain of the pairs, and theirs."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from steerlens.data import Pairs
from steerlens.data.chat import template_options, templated
from steerlens.data.texts import Text
from steerlens.data.tokenizing import Ids, encode, prompt_lengths
from steerlens.engine import Request, Sampling, completions, in_order, noise_key, run
from steerlens.models import Adapter

_SAMPLES = 176
_OPENING = 5  # Tokens that stand in for a prompt: steered, but not measured.
_LEAD = 20  # The end of a text that sets the scene for a sample.
_EXAMPLES, _EXAMPLE_TOKENS = 64, 2048  # on each side, at most


class Sample(NamedTuple):
    """A text whose next-token logits count from position `start` − 1 on."""

    ids: Ids
    start: int

    @property
    def request(self) -> Request:
        return Request(self.ids[: self.start], continuation=self.ids[self.start :])


class Examples(NamedTuple):
    """Some of the pairs' own texts. If `paired`, the sides are in step."""

    positive: list[Sample]
    negative: list[Sample]
    paired: bool


def own_samples(adapter: Adapter, pairs: Pairs, seed: int) -> list[Sample]:
    """Unsteered samples: answers to the pairs' prompts if there are any, or else free text."""
    drawn = random.Random(seed).choices(_impartial(adapter, pairs), k=_SAMPLES)
    answerable = all(text.prompt for text in drawn)
    return (_answers if answerable else _free_text)(adapter, drawn, seed)


def examples(adapter: Adapter, pairs: Pairs, seed: int) -> Examples:
    """Each text is measured from where its response begins, if it has one."""
    texts, count, sides = _impartial(adapter, pairs), len(pairs.positive), []
    for side in (texts[:count], texts[count:]):
        drawn = random.Random(seed).sample(side, min(len(side), _EXAMPLES))
        rows = encode(adapter, drawn)
        starts = prompt_lengths(adapter, drawn, rows)
        sides.append(
            [Sample(ids, n if 0 < n < len(ids) else 1) for ids, n in zip(rows, starts, strict=True)]
        )
    length = sum(len(text.ids) for side in sides for text in side) // sum(map(len, sides))
    most = max(_EXAMPLE_TOKENS // length, _EXAMPLES // 4)
    return Examples(sides[0][:most], sides[1][:most], pairs.paired)


def _impartial(adapter: Adapter, pairs: Pairs) -> list[Text]:
    """The texts without system prompts, if those set the sides apart: the vector replaces them."""
    texts, count = list(pairs.texts), len(pairs.positive)
    if {text.system for text in texts[:count]} == {text.system for text in texts[count:]}:
        return texts

    def without_system(text: Text) -> Text:
        turns = [turn for turn in text.messages if turn["role"] != "system"]
        return templated(adapter, turns, text.response or None, template_options(text))

    return [without_system(t) if t.system and t.chat is not None else t for t in texts]


def _answers(adapter: Adapter, texts: Sequence[Text], seed: int) -> list[Sample]:
    """Long prompts get fewer samples, for the same work."""
    how = Sampling()
    drawn = encode(adapter, [Text(text.prompt, chat=text.chat) for text in texts])
    prompts = [ids[how.max_new_tokens - adapter.n_ctx :] for ids in drawn]
    length = max(map(len, prompts)) + how.max_new_tokens
    prompts = prompts[: max(_SAMPLES // 4, _SAMPLES * 2 * how.max_new_tokens // length)]
    answers = _continue(adapter, prompts, how, seed)
    return [Sample(prompt + ids, len(prompt)) for prompt, ids in zip(prompts, answers, strict=True)]


def _free_text(adapter: Adapter, texts: Sequence[Text], seed: int) -> list[Sample]:
    """By turns, a sample goes on from a text's first token, or is what follows a whole text.

    Both stay in the pairs' domain, and neither repeats their templates.
    """
    how, rows = Sampling(Sampling.max_new_tokens + _OPENING), encode(adapter, texts)
    bos = tuple(token for token in rows[0][:1] if token == adapter.tokenizer.bos_token_id)
    lead = min(_LEAD, adapter.n_ctx - how.max_new_tokens)
    prompts = [ids[-lead:] if n % 2 else ids[: len(bos) + 1] for n, ids in enumerate(rows)]
    written = [
        ((bos if n % 2 else prompts[n]) + ids)[: len(bos) + how.max_new_tokens]
        for n, ids in enumerate(_continue(adapter, prompts, how, seed))
    ]
    return [Sample(ids, min(len(bos) + _OPENING, len(ids))) for ids in written]


def _continue(adapter: Adapter, prompts: Sequence[Ids], how: Sampling, seed: int) -> list[Ids]:
    requests = [Request(ids, key=noise_key(seed, "", number)) for number, ids in enumerate(prompts)]
    return [found.tokens for found in in_order(run(adapter, requests, completions(how)))]
