"""Which tokens of each text are read, and how a vector records that."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import add
from typing import Any, Literal

import numpy as np

from steerlens.data import Labelled, Pairs, check_pairs, tokenizing
from steerlens.data.texts import Text
from steerlens.data.tokenizing import Ids
from steerlens.engine.requests import Request
from steerlens.errors import InputError, brief, check_choice, check_count, warn
from steerlens.models import Adapter
from steerlens.steering import UNSTEERED, Intervention
from steerlens.steering import tokens as choice
from steerlens.steering.tokens import ALL, Answer, At, Last, PerText, Tokenized, Tokens, Where

Pool = Literal["last", "response"] | int | slice | Sequence[Any] | Tokens | Mapping[str, Any]
"""A list has an index or a mask for each text. A mapping is what a vector stored."""

_NAMED_POOLS = {"last": Last(), "response": Answer()}


@dataclass(frozen=True)
class Reading:
    """One text's tokens, and the positions whose activations are averaged."""

    ids: Ids
    span: Sequence[int]
    prompt_length: int
    text: str | None = None
    pool: Tokens = ALL
    """What chose the span."""

    @property
    def tokens(self) -> Ids:
        return tuple(self.ids[position] for position in self.span)

    @property
    def seen(self) -> Ids:
        """The tokens on which what is read depends."""
        return self.ids[: self.span[-1] + 1]

    def request(self, steering: Intervention = UNSTEERED) -> Request:
        end = self.prompt_length
        return Request(self.ids[:end], steering, continuation=self.ids[end:], text=self.text)

    def without(self, massive: Collection[int]) -> Reading:
        """With no massive token in its span, if others can serve. "last" steps back past them."""
        if isinstance(self.pool, Last):
            earlier = (
                position for position in range(self.span[0], 0, -1) if position not in massive
            )
            return replace(self, span=[next(earlier, self.span[0])])
        return replace(self, span=[n for n in self.span if n not in massive] or self.span)


def requests_for(read: Sequence[Reading], steering: Intervention) -> list[Request]:
    """A request for each reading, with the edits that are meant for its text."""
    each = zip(read, steering.for_each(len(read)), strict=True)
    return [reading.request(edits) for reading, edits in each]


def pair_readings(adapter: Adapter, pairs: Pairs, pool: Pool) -> list[Reading]:
    """Return the readings of the positive texts, then of the negative ones."""
    check_pairs(pairs)
    return labelled_readings(adapter, Labelled.of(pairs), pool)


def labelled_readings(adapter: Adapter, data: Labelled, pool: Pool) -> list[Reading]:
    """Return each text's reading, without the ending that the data leaves unread."""
    texts = [text.without(data.unread_suffix) for text in data.texts]
    read = readings(adapter, texts, _for_both_sides(as_pool(pool), data), paired=data.paired)
    _check_known(adapter, texts, read, data.labels)
    return read


def readings(
    adapter: Adapter,
    texts: Sequence[Text],
    pool: Pool | None,
    continuations: Sequence[str] | None = None,
    *,
    paired: bool = False,
) -> list[Reading]:
    """Tokenize texts and find what `pool` reads in each. None reads every token.

    With `continuations`, the texts are their prompts.
    """
    if continuations is None:
        rows = tokenizing.encode(adapter, texts)
        lengths = tokenizing.prompt_lengths(adapter, texts, rows, paired=paired)
    else:
        starts, ends = tokenizing.encode_continuations(adapter, texts, continuations)
        rows, lengths = list(map(add, starts, ends)), list(map(len, starts))
        each = zip(texts, continuations, strict=True)
        texts = [Text(text + ending, text, text.messages, text.chat) for text, ending in each]
    whole = [
        Reading(ids, range(len(ids)), max(length, 1), text)
        for ids, length, text in zip(rows, lengths, texts, strict=True)
    ]
    if pool is None:
        return whole
    pools = choice.for_each(choice.tied_to(as_pool(pool), texts), len(texts))
    return [pooled(adapter, reading, own) for reading, own in zip(whole, pools, strict=True)]


def pooled(adapter: Adapter, whole: Reading, pool: Tokens) -> Reading:
    """What `pool` reads among a text's tokens."""
    text = Tokenized(adapter, whole.ids, whole.prompt_length, whole.text)
    if not (span := pool.read(text)):
        raise InputError(f"{pool!r} leaves nothing to read in {text}. Choose other tokens.")
    if span[0] == 0 and not adapter.post_norm and not (span := span[1:]):
        raise InputError(
            f"{text} would be read at position 0, where this model's activations are "
            "far larger than elsewhere. Put a word before the text, or read a later token."
        )
    return replace(whole, span=span, pool=pool)


def as_pool(pool: Pool) -> Tokens:
    """As `as_tokens`, but that a list of indices has one for each text."""
    if isinstance(pool, str):
        check_choice("pool", pool, tuple(_NAMED_POOLS))
        return _NAMED_POOLS[pool]
    if isinstance(pool, Mapping):
        return choice.tokens_from_dict(pool)
    if isinstance(pool, Tokens | slice) or choice.is_mask(listed := choice.as_listed(pool)):
        return choice.as_tokens(pool)
    if len(listed) == 1 and not isinstance(pool, Sequence) and np.ndim(pool) == 0:
        return At((check_count("pool", listed[0], -(2**31)),))
    return choice.per_text(listed)


def _for_both_sides(pool: Tokens, data: Labelled) -> Tokens:
    """A choice for each pair serves both its texts."""
    if isinstance(pool, PerText) and data.paired and 2 * len(pool.choices) == len(data):
        return replace(pool, choices=pool.choices * 2)
    return pool


def stored_pool(pool: Pool, read: Sequence[Reading]) -> Any:
    """How a vector records `pool`. What a function or a list chose is kept text by text."""
    chosen = as_pool(pool)
    if isinstance(chosen, At) and len(chosen.indices) == 1:
        return chosen.indices[0]
    if isinstance(chosen, PerText | Where):
        each = PerText(tuple(At(tuple(reading.span)) for reading in read))
        chosen = choice.tied_to(each, [reading.text or "" for reading in read])
    return next((name for name, named in _NAMED_POOLS.items() if named == chosen), chosen.to_dict())


def origin(
    adapter: Adapter, data: Labelled | Pairs, read: Sequence[Reading], pool: Pool
) -> dict[str, Any]:
    """The fields of a vector that say what it was read from, and how."""
    return {
        "model": adapter.name,
        "architecture": adapter.architecture,
        "n_heads": adapter.n_heads,
        "concept": data.concept,
        "read_at": _describe(adapter, read, pool),
        "pool": stored_pool(pool, read),
        "chat": data.texts[0].chat,
        "fingerprint": data.fingerprint,
    }


def _describe(adapter: Adapter, read: Sequence[Reading], pool: Pool) -> str:
    if (stored := stored_pool(pool, read)) == "response":
        return "mean over the response"
    counts = Counter(reading.tokens for reading in read)
    shown = ", ".join(repr(adapter.tokenizer.decode(list(ids))) for ids, _ in counts.most_common(3))
    more = f" and {len(counts) - 3} more" if len(counts) > 3 else ""
    name = f"token {stored}" if isinstance(stored, int) else repr(as_pool(pool))
    if stored == "last":
        name = "last token"
    return f"{name}: {shown}{more}"


def _check_known(
    adapter: Adapter, texts: Sequence[str], read: Sequence[Reading], labels: Sequence[Any]
) -> None:
    """Raise if what sets the labels apart is lost in unknown tokens, and warn of any others."""
    unclear = [
        i
        for i, text in enumerate(texts)
        if tokenizing.unknown_count(adapter, text, read[i].ids) > 0
    ]
    if not unclear:
        return
    unknown = adapter.tokenizer.unk_token_id
    known = [tuple(token for token in each.ids if token != unknown) for each in read]
    labels_of = defaultdict(set)
    for tokens, label in zip(known, labels, strict=True):
        labels_of[tokens].add(label)
    for index in unclear:
        if len(labels_of[known[index]]) > 1:
            raise InputError(
                f"{brief(texts[index])} differs from a text with another label only in unknown "
                "tokens: this model cannot read those characters. Use words, or another model."
            )
    warn(
        f"{len(unclear):,} of the texts, such as {brief(texts[unclear[0]])}, have characters "
        "that this model reads as unknown tokens.",
        stacklevel=5,
    )
