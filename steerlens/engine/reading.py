"""The reads of activations: which tokens of each text, and their means or their own values."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import add
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from steerlens.data import Labelled, Pairs, check_pairs
from steerlens.data.texts import Text
from steerlens.data.tokenizing import (
    Ids,
    encode,
    encode_continuations,
    prompt_lengths,
    unknown_count,
)
from steerlens.devices import to_device
from steerlens.engine.batch import Batch
from steerlens.engine.engine import run
from steerlens.engine.requests import Read, Request, Taken
from steerlens.errors import (
    InputError,
    ModelError,
    brief,
    check_choice,
    check_count,
    warn,
)
from steerlens.models import Adapter, check_place
from steerlens.models.massive import is_massive, witness
from steerlens.progress import progress
from steerlens.sites import SITES, Place, Site
from steerlens.steering import UNSTEERED, Intervention
from steerlens.steering.positions import as_tokens, for_each, per_text, tied_to, tokens_from_dict
from steerlens.steering.tokens import (
    ALL,
    Answer,
    At,
    Last,
    PerText,
    Tokenized,
    Tokens,
    Where,
    as_listed,
    is_mask,
)

Pool = Literal["last", "response"] | int | slice | Sequence[Any] | Tokens | Mapping[str, Any]
"""A list has an index or a mask for each text. A mapping is what a vector stored."""

_NAMED_POOLS = {"last": Last(), "response": Answer()}
Features = Float[Tensor, "text place width"]
TokenNorms = Float[Tensor, "token place"]
Layers = int | Iterable[int] | None
Reduce = Callable[[Place, Float[Tensor, "row width"]], Float[Tensor, "row kept"]]
"""From some tokens' activations in float32 to what is kept of each."""

_POOLED_AT_ONCE = 2**26  # numbers in a batch's result, of which the host makes a few copies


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
        rows = encode(adapter, texts)
        lengths = prompt_lengths(adapter, texts, rows, paired=paired)
    else:
        starts, ends = encode_continuations(adapter, texts, continuations)
        rows, lengths = list(map(add, starts, ends)), list(map(len, starts))
        each = zip(texts, continuations, strict=True)
        texts = [Text(text + ending, text, text.messages, text.chat) for text, ending in each]
    whole = [
        Reading(ids, range(len(ids)), max(length, 1), text)
        for ids, length, text in zip(rows, lengths, texts, strict=True)
    ]
    if pool is None:
        return whole
    pools = for_each(tied_to(as_pool(pool), texts), len(texts))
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
        return tokens_from_dict(pool)
    if isinstance(pool, Tokens | slice) or is_mask(listed := as_listed(pool)):
        return as_tokens(pool)
    if len(listed) == 1 and not isinstance(pool, Sequence) and np.ndim(pool) == 0:
        return At((check_count("pool", listed[0], -(2**31)),))
    return per_text(listed)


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
        chosen = tied_to(each, [reading.text or "" for reading in read])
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
    warn(
        f"{len(unclear):,} of the texts, such as {brief(texts[unclear[0]])}, have characters "
        "that this model reads as unknown tokens.",
        stacklevel=5,
    )


class Pooled(NamedTuple):
    """What one batch of texts gives, in float32 on the CPU."""

    indices: list[int]
    readings: list[Reading]
    """As they were read at the last place, without massive tokens."""
    values: Features
    token_norms: Sequence[TokenNorms]
    """If asked for, the residual stream's norm at every token of each text."""


def resolve_places(adapter: Adapter, layers: Layers, site: Site) -> list[Place]:
    """Return `site` of the wanted blocks, in order; None means all of them."""
    check_choice("site", site, SITES)
    everywhere = layers is None or (isinstance(layers, str) and layers == "all")
    wanted = range(adapter.n_layers) if everywhere else layers
    listed = wanted if isinstance(wanted, Iterable) else [wanted]
    if not (places := sorted({Place(adapter.resolve_layer(layer), site) for layer in listed})):  # type: ignore[arg-type]
        raise InputError("layers is empty. Give at least one block, or None for all.")
    for place in places:
        check_place(adapter, place)
    if others := [p.layer for p in places if adapter.width(p) != adapter.width(places[0])]:
        raise InputError(
            f"The heads of blocks {others} have another size than block {places[0].layer}'s. "
            "Give layers= with blocks of one kind."
        )
    return places


def pooled_batches(
    adapter: Adapter,
    readings: Sequence[Reading],
    places: Sequence[Place],
    batch_size: int | None = None,
    *,
    steering: Intervention = UNSTEERED,
    norms: bool = False,
) -> Iterator[Pooled]:
    """Each text's mean activation over its span, a batch at a time."""

    def take(batch: Batch) -> Pooled:
        found = ordinary_readings(batch, readings, places)
        means = span_means(batch, found)
        token_norms = []
        if norms:
            by_text = _by_token([place.stream for place in places], _norms, batch)
            token_norms = [text[..., 0] for text in by_text]
        return Pooled(list(batch.indices), found[places[-1]], finite(means), token_norms)

    requests = requests_for(readings, steering)
    streams = [place.stream for place in places if norms]
    most = max(_POOLED_AT_ONCE // (len(places) * adapter.width(places[0])), 1)
    read = Read(take, with_witness(adapter, [*places, *streams], readings), most=most)
    return (pooled for _, pooled in with_progress(adapter, requests, read, batch_size))


def with_witness(
    adapter: Adapter, places: Iterable[Place], readings: Sequence[Reading]
) -> tuple[Place, ...]:
    """The places of a read that will call `ordinary_readings`."""
    needed = not adapter.post_norm and any(reading.pool.broad for reading in readings)
    return tuple(dict.fromkeys([*places, *[witness(adapter)] * needed]))


def ordinary_readings(
    batch: Batch, readings: Sequence[Reading], places: Sequence[Place]
) -> dict[Place, list[Reading]]:
    """Those of the batch's texts at each place, less massive tokens that were not asked for.

    A token counts as massive if it is so at that place, or at the witness.
    """
    found = {place: [readings[index] for index in batch.indices] for place in places}
    if batch.adapter.post_norm or not any(readings[index].pool.broad for index in batch.indices):
        return found
    in_stream = [place for place in places if place.site.startswith("resid")]
    for row, norms in enumerate(_by_token([witness(batch.adapter), *in_stream], _norms, batch)):
        reading, massive = readings[batch.indices[row]], is_massive(norms.numpy()[..., 0])
        if not (reading.pool.broad and massive[reading.span].any()):
            continue
        own = dict(zip(in_stream, massive.T[1:], strict=True))
        for place in places:
            skipped = np.flatnonzero(massive[:, 0] | own.get(place, False))
            found[place][row] = reading.without(set(skipped.tolist()))
    return found


def span_means(
    batch: Batch, read: Mapping[Place, Sequence[Reading]], unsteered: bool = False
) -> Features:
    """Each request's mean activation over its span at each place."""
    means, spans = [], None
    for place, readings in read.items():
        if (own := [reading.span for reading in readings]) != spans:
            spans = own
            spots, starts = batch.spots(spans), np.cumsum([0, *map(len, spans[:-1])])
        table, rows, _ = batch.activations(place, spots, unsteered=unsteered)
        means.append(F.embedding_bag(rows, table.float(), to_device(starts, table.device)).cpu())
    return torch.stack(means, 1)


def token_batches(
    adapter: Adapter,
    requests: Sequence[Request],
    places: Sequence[Place],
    reduce: Reduce,
    batch_size: int | None = None,
) -> Iterator[tuple[Sequence[int], Sequence[Float[Tensor, "token place kept"]]]]:
    """Yield the indices of some requests, and what `reduce` keeps of every token of each."""
    read = Read(partial(_by_token, places, reduce), tuple(places))
    return with_progress(adapter, requests, read, batch_size)


def block_norms(token_norms: Sequence[TokenNorms]) -> list[float]:
    """The norm that defines strength: the median over all tokens of the texts but the first.

    Most models park huge activations on the first token, and some on a period or a line break.
    """
    later = torch.cat([norms[1:] for norms in token_norms])
    return np.median((later if len(later) else torch.cat(list(token_norms))).numpy(), 0).tolist()


def _by_token(
    places: Sequence[Place], reduce: Reduce, batch: Batch
) -> Sequence[Float[Tensor, "token place kept"]]:
    lengths = [len(request.ids) for request in batch.requests]
    spots = batch.spots([range(length) for length in lengths])
    picked = [batch.activations(place, spots) for place in places]
    tables = [
        reduce(place, found.table.float()).cpu()
        for place, found in zip(places, picked, strict=True)
    ]
    return finite(torch.stack(tables, 1)[picked[0].rows.cpu()]).split(lengths)


def _norms(_place: Place, rows: Float[Tensor, "row width"]) -> Float[Tensor, "row 1"]:
    return rows.norm(dim=-1, keepdim=True)


def finite(values: Tensor) -> Tensor:
    if not values.sum().isfinite():
        raise ModelError("The model's activations are NaN or infinite. Load it in float32.")
    return values


def with_progress(
    adapter: Adapter, requests: Sequence[Request], read: Read[Taken], batch_size: int | None
) -> Iterator[tuple[Sequence[int], Taken]]:
    with progress(len(requests), "Reading") as bar:
        for indices, found in run(adapter, requests, read, batch_size):
            yield indices, found
            bar.update(len(indices))
