"""`activations`: what a model has at one site of each block."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from steerlens.data import Labelled, Pairs
from steerlens.data.texts import Text, as_texts
from steerlens.engine.engine import in_order
from steerlens.engine.generation import as_it_stands
from steerlens.engine.pooling import Layers, pooled_batches, resolve_places, token_batches
from steerlens.engine.reading import Pool, Reading, pair_readings, readings, requests_for
from steerlens.errors import InputError
from steerlens.models import Adapter, Model, adapt
from steerlens.sites import DEFAULT_SITE, Site
from steerlens.steering import Steering

Texts = str | Iterable[str] | Pairs | Labelled


class Activations(Mapping[int, Any]):
    """`[block]` is a float32 `[text, width]` tensor or, unpooled, a `[token, width]` one a text."""

    def __init__(self, by_block: Mapping[int, Any], n_layers: int) -> None:
        self._by_block, self._n_layers = by_block, n_layers

    def __getitem__(self, block: int) -> Any:
        if (counted := block + self._n_layers if block < 0 else block) not in self._by_block:
            raise _NotRead(f"Block {block} was not read. Choose from {list(self)}.")
        return self._by_block[counted]

    def __iter__(self) -> Iterator[int]:
        return iter(self._by_block)

    def __len__(self) -> int:
        return len(self._by_block)

    def __repr__(self) -> str:
        return f"Activations({len(next(iter(self.values()))):,} texts, blocks {list(self)})"


class _NotRead(InputError, KeyError):
    __str__ = InputError.__str__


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
        texts: Plain texts or chats. `Pairs` give their positive texts, then the negative ones.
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
            len(places), len(read), adapter.width(site), dtype=torch.float32
        )
        for batch in pooled_batches(adapter, read, places, batch_size, steering=edits):
            table[:, batch.indices] = batch.values.transpose(0, 1)
    by_block = {place.layer: found for place, found in zip(places, by_place, strict=True)}
    return Activations(by_block, adapter.n_layers)


def text_readings(adapter: Adapter, texts: Texts, pool: Pool | None) -> list[Reading]:
    """What `pool` reads in each text, whichever form the texts have."""
    if isinstance(texts, Pairs) and pool is not None:
        return pair_readings(adapter, texts, pool)
    return readings(adapter, listed_texts(texts, whole=pool is None), pool)


def listed_texts(texts: Texts, whole: bool = True) -> list[Text]:
    """Unless `whole`, without an ending that the data says to leave unread."""
    if not isinstance(texts, Pairs | Labelled):
        return [Text.of(text) for text in as_texts(texts, "text")]
    return [text if whole else text.without(texts.unread_suffix) for text in texts.texts]
