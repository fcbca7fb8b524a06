"""Which tokens of each text are read."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd

from steerlens.data import Pairs, check_pairs
from steerlens.data.texts import Text
from steerlens.data.tokenizing import Ids, encode, prompt_lengths, unknown_count
from steerlens.errors import InputError, SteerlensWarning, brief, check_choice, check_count
from steerlens.models import Adapter, Model, adapt

Pool = Literal["last", "response"] | int


@dataclass(frozen=True)
class Reading:
    """One text's tokens, and the positions whose residuals are averaged."""

    ids: Ids
    span: range

    @property
    def tokens(self) -> Ids:
        return self.ids[self.span.start : self.span.stop]


def pair_readings(adapter: Adapter, pairs: Pairs, pool: Pool) -> list[Reading]:
    """Return the readings of the positive texts, then of the negative ones."""
    check_pairs(pairs)
    texts = [text.without(pairs.unread_suffix) for text in pairs.texts]
    read = readings(adapter, texts, pool)
    _check_known(adapter, texts, read, len(pairs.positive))
    return read


def readings(adapter: Adapter, texts: Sequence[Text], pool: Pool) -> list[Reading]:
    """Tokenize texts and find what `pool` reads in each."""
    rows = encode(adapter, texts)
    starts = prompt_lengths(adapter, texts, rows) if pool == "response" else [0] * len(rows)
    return [reading(adapter, *own, pool) for own in zip(texts, rows, starts, strict=True)]


def reading(adapter: Adapter, text: str, ids: Ids, prompt_length: int, pool: Pool) -> Reading:
    """What `pool` reads among a text's tokens."""
    if isinstance(pool, str):
        check_choice("pool", pool, ("last", "response"))
    if pool == "response":  # never the first position, and at least the last one
        bare = isinstance(text, Text) and not text.response
        if bare and Text.of(text).chat is not None:
            raise InputError(f"{brief(text)} has no response to read. Use pool='last'.")
        span = range(min(max(0 if bare else prompt_length, 1), len(ids) - 1), len(ids))
    else:
        index = -1 if pool == "last" else pool
        index = check_count(f"For {brief(text)}, pool", index, -len(ids), len(ids) - 1)
        span = range(index % len(ids), index % len(ids) + 1)
    if span.start == 0 and not adapter.post_norm:
        raise InputError(
            f"{brief(text)} would be read at position 0, where this model's activations are "
            "far larger than elsewhere. Put a word before the text, or read a later token."
        )
    return Reading(ids, span)


def origin(adapter: Adapter, pairs: Pairs, read: Sequence[Reading], pool: Pool) -> dict[str, Any]:
    """The fields of a vector that say what it was read from, and how."""
    return {
        "model": adapter.name,
        "architecture": adapter.architecture,
        "concept": pairs.concept,
        "read_at": _describe(adapter, read, pool),
        "pool": pool,
        "chat": Text.of(pairs.positive[0]).chat,
        "fingerprint": pairs.fingerprint,
    }


def tokens_read(model: Model, pairs: Pairs, *, pool: Pool = "last") -> pd.DataFrame:
    """Return a row per text with the token, or tokens, that `extract` reads in it."""
    adapter = adapt(model)
    read = pair_readings(adapter, pairs, pool)
    return pd.DataFrame(
        {
            "side": ["positive"] * len(pairs.positive) + ["negative"] * len(pairs.negative),
            "text": pairs.positive + pairs.negative,
            "position": [reading.span.start for reading in read],
            "read": [adapter.tokenizer.decode(list(reading.tokens)) for reading in read],
        }
    )


def _describe(adapter: Adapter, read: Sequence[Reading], pool: Pool) -> str:
    if pool == "response":
        return "mean over the response"
    counts = Counter(reading.tokens for reading in read)
    shown = ", ".join(repr(adapter.tokenizer.decode(list(ids))) for ids, _ in counts.most_common(3))
    more = f" and {len(counts) - 3} more" if len(counts) > 3 else ""
    return f"{'last token' if pool == 'last' else f'token {pool}'}: {shown}{more}"


def _check_known(
    adapter: Adapter, texts: Sequence[str], read: Sequence[Reading], count: int
) -> None:
    """Raise if what sets the sides apart is lost in unknown tokens, and warn of any others."""
    unclear = [i for i, text in enumerate(texts) if unknown_count(adapter, text, read[i].ids) > 0]
    if not unclear:
        return
    unknown = adapter.tokenizer.unk_token_id
    known = [tuple(token for token in own.ids if token != unknown) for own in read]
    others = set(known[:count]), set(known[count:])
    for index in unclear:
        if known[index] in others[index < count]:
            raise InputError(
                f"{brief(texts[index])} differs from a text on the other side only in unknown "
                "tokens: this model cannot read those characters. Use words, or another model."
            )
    warnings.warn(
        f"{len(unclear):,} of the texts, such as {brief(texts[unclear[0]])}, have characters "
        "that this model reads as unknown tokens.",
        SteerlensWarning,
        stacklevel=4,
    )
