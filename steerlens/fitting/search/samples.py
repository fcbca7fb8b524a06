"""The texts that vectors are tried on, and how much effort a search spends on them."""

import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, NamedTuple

from steerlens.data import Pairs
from steerlens.data.chat import Conversation, after_turns, chat_prompts, has_template
from steerlens.data.concepts import builtin_questions
from steerlens.data.texts import Text, as_list, as_texts, is_templated
from steerlens.data.tokenizing import Ids, encode, prompt_lengths
from steerlens.engine import Request, Sampling, completions, in_order, noise_key, run
from steerlens.engine.completions import own_texts
from steerlens.errors import InputError, check_count
from steerlens.models import Adapter

Pole = Callable[[Request], Request]
"""From a sample to the same continuation under a prompt, or under a steering."""

_FEWEST_QUESTIONS, _MOST_QUESTIONS = 10, 512
_OPENING = 5  # Tokens that stand in for a prompt: steered, but not measured.
_FEW = 8
_LEAD = 20  # The end of a text that sets the scene for a sample.
_EXAMPLES, _EXAMPLE_TOKENS = 64, 2048  # on each side, at most


@dataclass(frozen=True)
class Settings:
    steps: int
    """How many times the search goes over its samples."""
    seed: int
    samples: int = 96
    held_out: float = 0.2
    """The share of the samples that only judges what was found."""
    batch: int = 4
    """Samples in one update."""
    vocabulary: int = 6144
    """While searching, only the logits of this many likely tokens are computed."""
    learning_rate: float = 0.5
    """Adam's, as a share of the best length for a first step."""
    draws: int = 6
    """Next tokens drawn at each position, for the Fisher matrix."""
    sketch: int = 2048
    """The rows into which single tokens' gradients are folded, for the Fisher matrix."""
    ridge: float = 0.3
    """What is added to its diagonal, as a share of each block's median entry there."""
    finalists: int = 4
    """The last few choices of signs, which compete on the held-out samples."""
    rehearsals: int = 64
    """Real generations for each sign, in one of `train`'s rounds."""

    def __post_init__(self) -> None:
        for name in ("steps", "seed"):
            vars(self)[name] = check_count(name, getattr(self, name), 0)


class Samples(NamedTuple):
    """Unsteered requests, each measured at the positions that draw its continuation."""

    searched: list[Request]
    held_out: list[Request]

    @property
    def few(self) -> list[Request]:
        """Enough for a rough measurement."""
        return self.searched[:_FEW]


class Examples(NamedTuple):
    """Some of the pairs' own texts. If `paired`, the sides are in step."""

    positive: list[Request]
    negative: list[Request]
    paired: bool


def distinct_prompts(
    adapter: Adapter,
    questions: Iterable[str | Conversation] | None,
    chat: bool | None,
    options: Mapping[str, Any],
    seed: int,
) -> list[str]:
    """The distinct questions as the model reads them, in random order."""
    if chat is None:
        chat = has_template(adapter, options)
    if options and not chat:
        raise InputError("template= is for a chat template, and none is in use. Leave it out.")
    asked = builtin_questions(chat) if questions is None else questions
    listed: list[Any] = [asked] if isinstance(asked, str) else as_list(asked, "The questions")
    ready = all(isinstance(question, str) and is_templated(question) for question in listed)
    if options or (chat and not ready):
        listed = chat_prompts(adapter.model, listed, **options)
    prompts = list(dict.fromkeys(as_texts(listed, "question")))
    if len(prompts) < _FEWEST_QUESTIONS:
        raise InputError(
            f"It takes at least {_FEWEST_QUESTIONS} different prompts, so that some can be held "
            f"out, not {len(prompts)}. Give more, or none for the built-in ones."
        )
    return random.Random(seed).sample(prompts, min(len(prompts), _MOST_QUESTIONS))


def answers(
    adapter: Adapter,
    poles: Sequence[Pole],
    questions: Sequence[Ids],
    how: Sampling,
    settings: Settings,
) -> Samples:
    """A teacher's, by turns under each pole. Few questions get several answers each."""
    asked = list(islice(cycle(questions), max(len(questions), settings.samples)))
    requests = [
        pole(Request(ids, key=noise_key(settings.seed, "", number)))
        for (number, ids), pole in zip(enumerate(asked), cycle(poles))
    ]
    written = zip(asked, in_order(run(adapter, requests, completions(how))), strict=True)
    samples = [Request(ids, continuation=answer.tokens) for ids, answer in written]
    held_out = set(questions[: math.ceil(settings.held_out * len(questions))])
    return Samples(
        [sample for sample in samples if sample.prompt not in held_out],
        [sample for sample in samples if sample.prompt in held_out],
    )


def own_samples(adapter: Adapter, texts: Sequence[Text], settings: Settings) -> Samples:
    """Unsteered samples: answers to the texts' prompts if they have any, or else free text."""
    drawn = random.Random(settings.seed).choices(texts, k=settings.samples)
    write = _answers if all(text.prompt for text in drawn) else _free_text
    written = [sample for sample in write(adapter, drawn, settings.seed) if sample.continuation]
    if len(written) < 2:
        raise InputError(
            "The model ends at once every text that begins as the pairs do, so there is nothing "
            "to try a vector on. For a chat model, use chat_pairs(model, pairs)."
        )
    count = math.ceil(settings.held_out * len(written))
    return Samples(written[count:], written[:count])


def examples(adapter: Adapter, pairs: Pairs, texts: Sequence[Text], seed: int) -> Examples:
    """`texts` are those of `impartial`. Each is measured from its response, if it has one."""
    sides, count = [], len(pairs.positive)
    for side in (texts[:count], texts[count:]):
        drawn = random.Random(seed).sample(side, min(len(side), _EXAMPLES))
        rows = encode(adapter, drawn)
        each = zip(rows, prompt_lengths(adapter, drawn, rows), strict=True)
        sides.append([_split(ids, start if start < len(ids) else 1) for ids, start in each])
    length = sum(len(text.ids) for side in sides for text in side) // sum(map(len, sides))
    most = max(_EXAMPLE_TOKENS // length, _EXAMPLES // 4)
    return Examples(sides[0][:most], sides[1][:most], pairs.paired)


def impartial(adapter: Adapter, pairs: Pairs) -> list[Text]:
    """The texts without system prompts, if those set the sides apart: the vector replaces them."""
    texts, count = list(pairs.texts), len(pairs.positive)
    if {text.system for text in texts[:count]} == {text.system for text in texts[count:]}:
        return texts

    def without_system(text: Text) -> Text:
        turns = [turn for turn in text.messages if turn["role"] != "system"]
        return after_turns(adapter, text, turns)

    return [without_system(t) if t.system and t.chat is not None else t for t in texts]


def _answers(adapter: Adapter, texts: Sequence[Text], seed: int) -> list[Request]:
    """Long prompts get fewer samples, down to half, for the same work."""
    how = Sampling()
    drawn = encode(adapter, [Text(text.prompt, chat=text.chat) for text in texts])
    prompts = [ids[how.max_new_tokens - adapter.n_ctx :] for ids in drawn]
    length = max(map(len, prompts)) + how.max_new_tokens
    prompts = prompts[: max(len(texts) // 2, len(texts) * 3 * how.max_new_tokens // length)]
    return own_texts(adapter, prompts, how, seed)


def _free_text(adapter: Adapter, texts: Sequence[Text], seed: int) -> list[Request]:
    """By turns, a sample goes on from a text's first token, or is what follows a whole text.

    Both stay in the pairs' domain, and neither repeats their templates.
    """
    how, rows = Sampling(Sampling.max_new_tokens + _OPENING), encode(adapter, texts)
    bos = tuple(token for token in rows[0][:1] if token == adapter.tokenizer.bos_token_id)
    lead = min(_LEAD, adapter.n_ctx - how.max_new_tokens)
    prompts = [ids[-lead:] if n % 2 else ids[: len(bos) + 1] for n, ids in enumerate(rows)]
    written = [
        (bos + text.continuation if n % 2 else text.ids)[: len(bos) + how.max_new_tokens]
        for n, text in enumerate(own_texts(adapter, prompts, how, seed))
    ]
    return [_split(ids, len(bos) + _OPENING) for ids in written]


def _split(ids: Ids, start: int) -> Request:
    return Request(ids[:start], continuation=ids[start:])
