"""`activations`: what a model has at one site of each block."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool

from steerlens.data import Labelled, Pairs
from steerlens.data import chat as chats
from steerlens.data.chat import Conversation
from steerlens.data.texts import Text, as_continuations
from steerlens.engine.engine import in_order
from steerlens.engine.generation import as_it_stands
from steerlens.engine.pooling import Layers, pooled_batches, resolve_places, token_batches
from steerlens.engine.reading import Pool, Reading, labelled_readings, readings, requests_for
from steerlens.errors import MissingBlockError
from steerlens.models import Adapter, Model, adapt
from steerlens.sites import DEFAULT_SITE, Place, Site
from steerlens.steering import Steering

Texts = str | Iterable[str | Conversation] | Conversation | Pairs | Labelled

_END_OF_WORD = "</w>"  # in the vocabulary of a tokenizer that keeps no spaces
_CHARACTERS_AT_ONCE = 2**20  # of a corpus, since its tokens take far more room as Python objects


class Activations(Mapping[int, Any]):
    """`[block]` is a float32 `[text, width]` tensor or, unpooled, a `[token, width]` one a text."""

    def __init__(self, by_block: Mapping[int, Any], n_layers: int) -> None:
        self._by_block, self._n_layers = by_block, n_layers

    def __getitem__(self, block: int | slice) -> Any:
        if isinstance(block, slice):
            within = [number for number in range(self._n_layers)[block] if number in self._by_block]
            return Activations({number: self[number] for number in within}, self._n_layers)
        if (counted := block + self._n_layers if block < 0 else block) not in self._by_block:
            raise MissingBlockError(f"Block {block} was not read. Choose from {list(self)}.")
        return self._by_block[counted]

    def __iter__(self) -> Iterator[int]:
        return iter(self._by_block)

    def __len__(self) -> int:
        return len(self._by_block)

    def __repr__(self) -> str:
        return f"Activations({len(next(iter(self.values()), ())):,} texts, blocks {list(self)})"


def activations(
    model: Model,
    texts: Texts,
    *,
    layers: Layers = None,
    site: Site = DEFAULT_SITE,
    pool: Pool | None = "last",
    steering: Steering | None = None,
    batch_size: int | None = None,
) -> Activations:
    """Return each text's activations at each of `layers` (default: all), on the CPU.

    Args:
        texts: Texts or conversations. `Pairs` give their positive texts, then the negative ones.
        pool: The tokens to average, as in `extract`. None keeps every token.
        steering: Applied on top of whatever is attached.
    """
    adapter = adapt(model)
    places, edits = resolve_places(adapter, layers, site), as_it_stands(adapter, steering)
    read = text_readings(adapter, texts, pool)
    by_place: Iterable[Any]
    if pool is None:
        requests = requests_for(read, edits)
        by_text = in_order(token_batches(adapter, requests, places, lambda _, x: x, batch_size))
        by_place = ([text[:, number] for text in by_text] for number in range(len(places)))
    else:
        by_place = table = torch.empty(
            len(places), len(read), adapter.width(places[0]), dtype=torch.float32, device="cpu"
        )
        for batch in pooled_batches(adapter, read, places, batch_size, steering=edits):
            table[:, batch.indices] = batch.values.transpose(0, 1)
    by_block = {place.layer: found for place, found in zip(places, by_place, strict=True)}
    return Activations(by_block, adapter.n_layers)


def tokens_read(model: Model, pairs: Pairs | Labelled, *, pool: Pool = "last") -> pd.DataFrame:
    """Return a row per text with the token, or tokens, that `extract` and `probe` read in it."""
    adapter, data = adapt(model), Labelled.of(pairs)
    batches = pooled_batches(adapter, labelled_readings(adapter, data, pool), [Place(0)])
    read = in_order((batch.indices, batch.readings) for batch in batches)
    return pd.DataFrame(
        {
            "side" if isinstance(pairs, Pairs) else "label": data.labels,
            "text": data.texts,
            "position": [reading.span[0] for reading in read],
            "read": [adapter.tokenizer.decode(list(reading.tokens)) for reading in read],
        }
    )


def text_readings(
    adapter: Adapter,
    texts: Texts,
    pool: Pool | None,
    continuations: str | Iterable[str] | None = None,
    chat: Mapping[str, Any] | None = None,
) -> list[Reading]:
    """What `pool` reads in each text, whichever form the texts have."""
    labelled = isinstance(texts, Pairs | Labelled)
    if labelled and pool is not None and continuations is None:
        return labelled_readings(adapter, Labelled.of(texts), pool)  # type: ignore[arg-type]
    listed = listed_texts(adapter, texts, chat)
    endings = None if continuations is None else as_continuations(continuations, len(listed))
    return readings(adapter, listed, pool, endings, paired=getattr(texts, "paired", False))


def listed_texts(
    adapter: Adapter, texts: Texts, chat: Mapping[str, Any] | None = None
) -> list[Text]:
    """Conversations are put in the model's template, with the options that `chat` records."""
    if isinstance(texts, Pairs | Labelled):
        return list(texts.texts)
    options = chats.template_options(Text("", chat=chat))
    return [
        Text.of(text) if isinstance(text, str) else chats.conversation_text(adapter, text, options)
        for text in chats.texts_or_conversations(texts, "text")
    ]


def corpus_parts(texts: Sequence[str]) -> Iterator[slice]:
    """Runs of texts that are tokenized and run together."""
    start = characters = 0
    for stop, text in enumerate(texts, 1):
        characters += len(text)
        if characters >= _CHARACTERS_AT_ONCE or stop == len(texts):
            yield slice(start, stop)
            start, characters = stop, 0


def spaces_after(adapter: Adapter, ids: Sequence[int]) -> Bool[np.ndarray, " token"]:
    """Whether a space follows that no token spells, as after each of GPT-1's words."""
    distinct, where = np.unique(ids, return_inverse=True)
    pieces = adapter.tokenizer.convert_ids_to_tokens(distinct.tolist())
    return np.array([piece.endswith(_END_OF_WORD) for piece in pieces])[where]
