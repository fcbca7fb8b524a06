"""Which tokens of each text are read."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from typing import Literal

import pandas as pd

from steerlens.errors import InputError, check_choice, check_count
from steerlens.models import Adapter, Model, adapt
from steerlens.models.text import Ids, encode, excerpt
from steerlens.pairs import Pairs

Pool = Literal["last", "response"] | int


@dataclass(frozen=True)
class Reading:
    """One text's tokens, and the positions whose residuals are averaged."""

    text: str
    ids: Ids
    span: range

    @property
    def tokens(self) -> Ids:
        return self.ids[self.span.start : self.span.stop]


def check_pairs(pairs: object) -> None:
    if not isinstance(pairs, Pairs):
        raise InputError(
            f"Expected Pairs, not {type(pairs).__name__}. Use Pairs(positive, negative), "
            "Pairs.read(path) or Pairs.builtin(name)."
        )


def pair_readings(adapter: Adapter, pairs: Pairs, pool: Pool) -> list[Reading]:
    """Return the readings of the positive texts, then of the negative ones."""
    check_pairs(pairs)
    texts = [text.removesuffix(pairs.unread_suffix) for text in pairs.positive + pairs.negative]
    return readings(adapter, texts, pool, pairs.prompts and pairs.prompts * 2)


def readings(
    adapter: Adapter, texts: Sequence[str], pool: Pool, prompts: Sequence[str] | None = None
) -> list[Reading]:
    """Tokenize texts and find what `pool` reads in each."""
    if isinstance(pool, str):
        check_choice("pool", pool, ("last", "response"))
    encoded = encode(adapter, texts)
    result = []
    for number, (text, ids) in enumerate(zip(texts, encoded, strict=True)):
        if pool == "response":
            span = _response(adapter, ids, prompts[number] if prompts else "")
        else:
            index = -1 if pool == "last" else pool
            index = check_count(f"For {excerpt(text)}, pool", index, -len(ids), len(ids) - 1)
            span = range(index % len(ids), index % len(ids) + 1)
        if span.start == 0 and not adapter.post_norm:
            raise InputError(
                f"{excerpt(text)} would be read at position 0, where this model's activations are "
                "far larger than elsewhere. Put a word before the text, or read a later token."
            )
        result.append(Reading(text, ids, span))
    return result


def describe(adapter: Adapter, read: Sequence[Reading], pool: Pool) -> str:
    """Say in a few words what was read."""
    if pool == "response":
        return "mean over the response"
    counts = Counter(reading.tokens for reading in read)
    shown = ", ".join(repr(adapter.tokenizer.decode(list(ids))) for ids, _ in counts.most_common(3))
    more = f" and {len(counts) - 3} more" if len(counts) > 3 else ""
    return f"{'last token' if pool == 'last' else f'token {pool}'}: {shown}{more}"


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


def _response(adapter: Adapter, ids: Ids, prompt: str) -> range:
    """The tokens after the prompt's, never the first position, and at least the last one."""
    head = encode(adapter, [prompt])[0] if prompt.strip() else ()
    shared = sum(takewhile(bool, map(eq, head, ids)))
    return range(min(max(shared, 1), len(ids) - 1), len(ids))
