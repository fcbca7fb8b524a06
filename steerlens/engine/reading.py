"""Which tokens of each text are read."""

from __future__ import annotations

import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from steerlens.data import Labelled, Pairs, check_pairs
from steerlens.data.texts import Text
from steerlens.data.tokenizing import Ids, encode, prompt_lengths, unknown_count
from steerlens.engine.requests import Request
from steerlens.errors import InputError, SteerlensWarning, brief, check_choice, check_count
from steerlens.models import Adapter, Model, adapt
from steerlens.steering import UNSTEERED, Intervention
from steerlens.steering.positions import as_tokens, for_each, per_text, tied_to, tokens_from_dict
from steerlens.steering.tokens import (
    At,
    PerText,
    Slice,
    Tokenized,
    Tokens,
    Where,
    as_listed,
    is_mask,
)

Pool = Literal["last", "response"] | int | slice | Sequence[Any] | Tokens | Mapping[str, Any]
"""A list has an index or a mask for each text. A mapping is what a vector stored."""
Settled = str | int | Tokens


@dataclass(frozen=True)
class Reading:
    """One text's tokens, and the positions whose activations are averaged."""

    ids: Ids
    span: Sequence[int]
    prompt_length: int = 0
    """0 if the whole text is its prompt."""
    text: str | None = None

    @property
    def tokens(self) -> Ids:
        return tuple(self.ids[position] for position in self.span)

    @property
    def seen(self) -> Ids:
        """The tokens on which what is read depends."""
        return self.ids[: self.span[-1] + 1]

    def request(self, steering: Intervention = UNSTEERED) -> Request:
        end = self.prompt_length or len(self.ids)
        return Request(self.ids[:end], steering, continuation=self.ids[end:], text=self.text)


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
    read = readings(adapter, texts, _for_both_sides(settled(pool), data))
    _check_known(adapter, texts, read, data.labels)
    return read


def readings(adapter: Adapter, texts: Sequence[Text], pool: Pool | None) -> list[Reading]:
    """Tokenize texts and find what `pool` reads in each. None reads every token."""
    rows = encode(adapter, texts)
    lengths = prompt_lengths(adapter, texts, rows)
    whole = [
        Reading(ids, range(len(ids)), length, text)
        for ids, length, text in zip(rows, lengths, texts, strict=True)
    ]
    if pool is None:
        return whole
    chosen = settled(pool)
    pools = for_each(tied_to(chosen, texts), len(texts)) if isinstance(chosen, Tokens) else None
    return [pooled(adapter, read, pools[n] if pools else chosen) for n, read in enumerate(whole)]


def pooled(adapter: Adapter, whole: Reading, pool: Settled) -> Reading:
    """What `pool` reads among a text's tokens."""
    span, name = _span(adapter, whole, pool), brief(whole.text or "A prompt")
    if span[0] == 0 and not adapter.post_norm and not (span := span[1:]):
        raise InputError(
            f"{name} would be read at position 0, where this model's activations are "
            "far larger than elsewhere. Put a word before the text, or read a later token."
        )
    return replace(whole, span=span)


def settled(pool: Pool) -> Settled:
    if isinstance(pool, str):
        check_choice("pool", pool, ("last", "response"))
        return pool
    if isinstance(pool, Mapping):
        return tokens_from_dict(pool)
    if isinstance(pool, Tokens | slice) or is_mask(listed := as_listed(pool)):
        return as_tokens(pool)
    if len(listed) == 1 and not isinstance(pool, Sequence) and np.ndim(pool) == 0:
        return check_count("pool", listed[0], -(2**31))
    return per_text(listed)


def _span(adapter: Adapter, whole: Reading, pool: Settled) -> Sequence[int]:
    count, text = len(whole.ids), whole.text or "A prompt"
    if isinstance(pool, Tokens):
        # As in Python, a negative index counts from the end of the text.
        from_the_end = isinstance(pool, At | Slice) or not whole.prompt_length
        tokenized = Tokenized(
            adapter, whole.ids, count if from_the_end else whole.prompt_length, whole.text
        )
        pool.check_reached(tokenized, count)
        if not (span := np.flatnonzero(pool.chosen(tokenized, count)).tolist()):
            raise InputError(
                f"{pool!r} leaves nothing to read in {tokenized}. Choose other tokens."
            )
        return span
    if pool == "response":  # never the first position, and at least the last one
        bare = isinstance(text, Text) and not text.response
        if bare and Text.of(text).chat is not None:
            raise InputError(f"{brief(text)} has no response to read. Use pool='last'.")
        return range(min(max(0 if bare else whole.prompt_length, 1), count - 1), count)
    index = -1 if pool == "last" else pool
    return [check_count(f"For {brief(text)}, pool", index, -count, count - 1) % count]


def _for_both_sides(pool: Settled, data: Labelled) -> Any:
    """A choice for each pair serves both its texts."""
    if isinstance(pool, PerText) and data.paired and 2 * len(pool.choices) == len(data):
        return replace(pool, choices=pool.choices * 2)
    return pool


def stored_pool(pool: Pool, read: Sequence[Reading]) -> Any:
    """How a vector records `pool`. What a function or a list chose is kept text by text."""
    if not isinstance(chosen := settled(pool), Tokens):
        return chosen
    if isinstance(chosen, PerText | Where):
        each = PerText(tuple(At(tuple(reading.span)) for reading in read))
        chosen = tied_to(each, [reading.text or "" for reading in read])
    return chosen.to_dict()


def origin(
    adapter: Adapter, data: Labelled | Pairs, read: Sequence[Reading], pool: Pool
) -> dict[str, Any]:
    """The fields of a vector that say what it was read from, and how."""
    return {
        "model": adapter.name,
        "architecture": adapter.architecture,
        "n_heads": adapter.n_heads,
        "concept": data.concept,
        "read_at": _describe(adapter, read, settled(pool)),
        "pool": stored_pool(pool, read),
        "chat": data.texts[0].chat,
        "fingerprint": data.fingerprint,
    }


def tokens_read(model: Model, pairs: Pairs | Labelled, *, pool: Pool = "last") -> pd.DataFrame:
    """Return a row per text with the token, or tokens, that `extract` and `probe` read in it."""
    adapter, data = adapt(model), Labelled.of(pairs)
    read = labelled_readings(adapter, data, pool)
    return pd.DataFrame(
        {
            "side" if isinstance(pairs, Pairs) else "label": data.labels,
            "text": data.texts,
            "position": [reading.span[0] for reading in read],
            "read": [adapter.tokenizer.decode(list(reading.tokens)) for reading in read],
        }
    )


def _describe(adapter: Adapter, read: Sequence[Reading], pool: Settled) -> str:
    if pool == "response":
        return "mean over the response"
    counts = Counter(reading.tokens for reading in read)
    shown = ", ".join(repr(adapter.tokenizer.decode(list(ids))) for ids, _ in counts.most_common(3))
    more = f" and {len(counts) - 3} more" if len(counts) > 3 else ""
    name = "last token" if pool == "last" else f"token {pool}" if isinstance(pool, int) else pool
    return f"{name}: {shown}{more}"


def _check_known(
    adapter: Adapter, texts: Sequence[str], read: Sequence[Reading], labels: Sequence[Any]
) -> None:
    """Raise if what sets the labels apart is lost in unknown tokens, and warn of any others."""
    unclear = [i for i, text in enumerate(texts) if unknown_count(adapter, text, read[i].ids) > 0]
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
    warnings.warn(
        f"{len(unclear):,} of the texts, such as {brief(texts[unclear[0]])}, have characters "
        "that this model reads as unknown tokens.",
        SteerlensWarning,
        stacklevel=5,
    )
