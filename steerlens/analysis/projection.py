"""`project`: where a direction fires, token by token."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from steerlens.data.chat import content_span
from steerlens.data.texts import Text, as_continuations
from steerlens.data.tokenizing import spell_each, tokens_overlapping
from steerlens.drawing import Axes, Canvas, Figure, Shown, View
from steerlens.drawing.analyses import projection_figure
from steerlens.drawing.views import ColouredTable, Scale, tokens_html
from steerlens.engine import Request, in_order
from steerlens.engine.activations import Texts, corpus_parts, listed_texts, spaces_after
from steerlens.engine.generation import as_it_stands
from steerlens.engine.pooling import Layers, resolve_places, token_batches
from steerlens.engine.reading import Pool, Reading, as_pool, pooled, readings
from steerlens.errors import InputError, check_count, listing
from steerlens.models import Adapter, Model, adapt
from steerlens.models.massive import MASSIVE
from steerlens.sites import Place
from steerlens.steering import Steering
from steerlens.steering.operation import MeasuredLevels, Reference
from steerlens.steering.tokens import ALL, for_each
from steerlens.vectors import SteeringVector, VectorSet
from steerlens.vectors.fitting import Vectors, as_vectors, check_same_space, fitted

Indices = Int[np.ndarray, " n"]

MAX_TOKENS, MAX_TEXTS = 5000, 6  # that a notebook colours, and that a figure draws by default
_COLOURS = "Colour is the projection, centred on its median. Point at a token for its value."


@dataclass(frozen=True, repr=False, eq=False)
class Projection(Shown):
    """`.table` has x·u for each text, block and token. A notebook shows it as coloured tokens.

    It holds a few bytes a token, and builds `.table` only when asked.
    """

    _texts: Sequence[str]
    _starts: Indices
    """Where each text's tokens begin, and where the last one's end."""
    _tokens: pd.Categorical
    _spaced: Bool[np.ndarray, " token"]
    _layers: Sequence[int]
    _values: Float[np.ndarray, "token block"]
    _ordinary: Bool[np.ndarray, "token block"]
    _vectors: Mapping[int, SteeringVector]
    _reference: Reference | None
    """The texts, if running them again would give these projections."""
    _turns: Sequence[tuple[int, int, str, range]]
    """Each one's text, number, role and positions."""

    @cached_property
    def table(self) -> pd.DataFrame:
        return self._rows(np.arange(len(self._values))).drop(columns="line")

    def top(self, n: int = 10, lowest: bool = False, *, context: int = 12) -> pd.DataFrame:
        """The n tokens with the highest projection at each block, or the lowest, strongest first.

        `before` and `after` have up to `context` tokens on each side. First tokens, and any others
        with massive activations, are left out.
        """
        count, reach = check_count("n", n), check_count("context", context, 0)
        records, windows = [], []
        for column, layer in enumerate(self._layers):
            for index in self._strongest(column, count, lowest):
                line = int(self._lines(index))
                start, stop = self._starts[line : line + 2]
                window = np.arange(max(start, index - reach), min(stop, index + reach + 1))
                tokens, centre = self._running_text(window), index - window[0]
                records.append(
                    {
                        "text": self._texts[line],
                        "layer": layer,
                        "position": index - start,
                        "before": "".join(tokens[:centre]),
                        "token": self._tokens[index],
                        "after": "".join(tokens[centre:]).removeprefix(self._tokens[index]),
                        "projection": float(self._values[index, column]),
                    }
                )
                shown = {"token": tokens, "projection": self._values[window, column]}
                windows.append(pd.DataFrame(shown).assign(layer=layer, chosen=window == index))
        said = f"The tokens with the {'lowest' if lowest else 'highest'} projection on the vector."
        html = tokens_html(View(f"{said} {_COLOURS}"), windows, self._scales)
        return ColouredTable.of(records, html)

    def by_text(self) -> pd.DataFrame:
        """For each text and block, the `mean` and `max` over the ordinary `tokens` that count."""
        return self._grouped({})

    def by_turn(self) -> pd.DataFrame:
        """`by_text` for each `turn` of conversations, over its content and not the template."""
        if not self._turns:
            raise InputError("These texts have no turns. Give conversations, or use by_text().")
        turns, roles = np.zeros(len(self._values), int), np.full(len(self._values), None)
        for line, number, role, positions in self._turns:
            tokens = self._starts[line] + np.array(positions, int)
            turns[tokens], roles[tokens] = number, role
        return self._grouped({"turn": turns, "role": roles})

    def mean(self) -> pd.Series:
        """Each block's mean over ordinary tokens, which `mode="ablate"` takes as its `to`."""
        return self._by_block([values.mean() for values in self._ordinary_values()], "mean", None)

    def quantile(self, q: float) -> pd.Series:
        """Each block's quantile over ordinary tokens, which `mode="cap"` takes as its `limit`.

        First tokens, and any others with massive activations, are left out.
        """
        if not 0 <= q <= 1:
            raise InputError(f"q must be from 0 to 1, not {q!r}.")
        return self._by_block([np.quantile(x, q) for x in self._ordinary_values()], "limit", q)

    def plot(
        self,
        text: int | Iterable[int] | None = None,
        *,
        ax: Axes | None = None,
        caption: bool = True,
    ) -> Figure:
        """Draw tokens against blocks, with a panel for each of these texts, or of the first few."""
        canvas, count = Canvas(ax, caption), len(self._texts)
        if text is None:
            text = range(min(count, len(canvas.given) or MAX_TEXTS))
        listed = text if isinstance(text, Iterable) else [text]
        if not (lines := [check_count("text", line, 0, count - 1) for line in listed]):
            raise InputError("There are no texts to draw. Give the index of at least one.")
        spans = [np.arange(*self._starts[line : line + 2]) for line in dict.fromkeys(lines)]
        scales = pd.DataFrame(list(self._scales.values()), self._layers)
        return projection_figure(self._rows(np.concatenate(spans)), scales, count, canvas)

    def view(self) -> View:
        top = listing(self._tokens[self._strongest(-1, 3, lowest=False)].tolist())
        count, block = len(self._texts), self._layers[-1]
        return View(f"In {count:,} texts, the projection at block {block} is highest at {top}.")

    def _repr_html_(self) -> str:
        shown = min(len(self._values), MAX_TOKENS // len(self._layers))
        rows = self._rows(np.arange(shown))
        rows["token"] = self._running_text(self._starts[rows["line"]] + rows["position"].to_numpy())
        cut = f" Only the first {shown:,} tokens are shown." if shown < len(self._values) else ""
        lines = [line.assign(chosen=False) for _, line in rows.groupby(["layer", "line"])]
        return tokens_html(View(self.note, note=_COLOURS + cut), lines, self._scales)

    def _grouped(self, keys: Mapping[str, Any]) -> pd.DataFrame:
        """By text, and then by these labels of each token."""
        labels = pd.DataFrame({"number": self._lines(np.arange(len(self._values))), **keys})
        values = np.where(self._ordinary, self._values, np.nan)
        tables = [
            labels.assign(layer=layer, x=own).groupby([*labels, "layer"], observed=True)["x"]
            for layer, own in zip(self._layers, values.T, strict=True)
        ]
        table = pd.concat([each.agg(tokens="count", mean="mean", max="max") for each in tables])
        table = table.sort_index().reset_index()
        table.insert(1, "text", np.take(np.array(self._texts, object), table["number"]))
        return table

    def _running_text(self, indices: Indices) -> list[str]:
        tokens = zip(self._tokens[indices], self._spaced[indices], strict=True)
        return [f"{token} " if spaced else token for token, spaced in tokens]

    def _rows(self, indices: Indices) -> pd.DataFrame:
        """Each text has all of these tokens at one block, and then all at the next."""
        columns = np.arange(len(self._layers)).repeat(len(indices))
        indices = np.tile(indices, len(self._layers))
        order = self._lines(indices).argsort(kind="stable")
        indices, columns = indices[order], columns[order]
        lines = self._lines(indices)
        return pd.DataFrame(
            {
                "line": lines,
                "text": pd.array(self._texts, "str").take(lines),
                "layer": np.take(self._layers, columns),
                "position": indices - self._starts[lines],
                "token": pd.Series(self._tokens[indices]).astype("str"),
                "projection": self._values[indices, columns].astype(float),
            }
        )

    def _lines(self, indices: Indices) -> Indices:
        return np.searchsorted(self._starts, indices, side="right") - 1

    def _strongest(self, column: int, count: int, lowest: bool) -> Indices:
        ordinary = np.flatnonzero(self._ordinary[:, column])
        values = pd.Series(self._values[ordinary, column])
        return ordinary[(values.nsmallest(count) if lowest else values.nlargest(count)).index]

    def _ordinary_values(self) -> Iterator[Float[np.ndarray, " token"]]:
        for values, ordinary in zip(self._values.T, self._ordinary.T, strict=True):
            yield values[ordinary].astype(float)

    def _by_block(self, figures: Sequence[float], name: str, q: float | None) -> pd.Series:
        blocks = pd.Index(self._layers, name="layer")
        if self._reference is None:
            return pd.Series(figures, blocks, name=name)
        levels = MeasuredLevels(figures, blocks, name=name)
        return levels.remember(replace(self._reference, quantile=q), self._vectors)

    @cached_property
    def _scales(self) -> dict[int, Scale]:
        return dict(zip(self._layers, map(Scale.of, self._ordinary_values()), strict=True))


def project(
    model: Model,
    vec: Vectors,
    texts: Texts,
    continuations: str | Iterable[str] | None = None,
    *,
    layers: Layers = None,
    pool: Pool | None = None,
    steering: Steering | None = None,
    batch_size: int | None = None,
) -> Projection:
    """Project each token's activation on the direction of `vec`, under whatever is attached.

    Each vector is read at its own block, or one vector at each of `layers`, which may be "all".
    To follow a steered generation, give its prompts as `texts`, what `generate` returned as
    `continuations`, and what steered it as `steering`. With a `pool`, such as "response", only
    those tokens count in a mean, a quantile or a top. The table still has every token.
    """
    adapter = adapt(model)
    vectors, listed = _by_place(adapter, vec, layers), listed_texts(adapter, texts)
    units = {place: vector.unit for place, vector in vectors.items()}
    endings = None if continuations is None else as_continuations(continuations, len(listed))
    edits = as_it_stands(adapter, steering)
    steerings, paired = edits.for_each(len(listed)), getattr(texts, "paired", False)
    spellings: dict[str, int] = {}
    pools = for_each(ALL if pool is None else as_pool(pool), len(listed))
    measured, codes, spaced, lengths, spans, turns = [], [], [], list[int](), [], []
    for part in [slice(None)] if paired else corpus_parts(listed):
        read = readings(adapter, listed[part], None, endings and endings[part], paired=paired)
        requests = [text.request(edits) for text, edits in zip(read, steerings[part], strict=True)]
        measured.append(projections_and_norms(adapter, requests, units, batch_size))
        spelled = (token for text in read for token in spell_each(adapter, text.ids))
        numbered = (spellings.setdefault(token, len(spellings)) for token in spelled)
        codes.append(np.fromiter(numbered, np.int32))
        spaced.append(spaces_after(adapter, [token for text in read for token in text.ids]))
        for line, text in enumerate(read, len(lengths)):
            turns += [(line, *turn) for turn in _turns_of(adapter, text)]
        lengths += [len(text.ids) for text in read]
        if pool is not None:
            each = zip(read, pools[part], strict=True)
            spans += [np.array(pooled(adapter, text, own).span, np.int32) for text, own in each]
    starts = np.cumsum([0, *lengths])
    ordinary = ordinary_tokens(np.concatenate([part[..., 1] for part in measured]), starts)
    if spans:
        chosen = np.concatenate(list(map(np.add, starts, spans)))
        ordinary &= np.isin(np.arange(len(ordinary)), chosen)[:, None]
    choices = tuple(tuple(span.tolist()) for span in spans) or None
    return Projection(
        _names(listed, endings),
        starts,
        pd.Categorical.from_codes(np.concatenate(codes), list(spellings)),
        np.concatenate(spaced),
        [place.layer for place in units],
        np.concatenate([part[..., 0] for part in measured]),
        ordinary,
        {place.layer: vector for place, vector in vectors.items()},
        None if edits.edits or endings else Reference(tuple(listed), spans=choices),
        turns,
    )


def _turns_of(adapter: Adapter, reading: Reading) -> Iterator[tuple[int, str, range]]:
    text = Text.of(reading.text or "")
    if text.chat is None:
        return
    for number, turn in enumerate(text.messages):
        if span := content_span(adapter, text, number):
            yield number, turn["role"], tokens_overlapping(adapter, text, reading.ids, *span)
    if text.response:
        yield len(text.messages), "assistant", range(reading.prompt_length, len(reading.ids))


def projections_and_norms(
    adapter: Adapter,
    requests: Sequence[Request],
    units: dict[Place, Tensor],
    batch_size: int | None = None,
) -> Float[np.ndarray, "token block 2"]:
    """For the tokens of one request after another."""

    def measure(place: Place, x: Tensor) -> Tensor:
        return torch.stack([x @ units[place].to(x.device), x.norm(dim=-1)], 1)

    found = in_order(token_batches(adapter, requests, list(units), measure, batch_size))
    return torch.cat(found).numpy()


def ordinary_tokens(
    norms: Float[np.ndarray, "token block"], starts: Indices
) -> Bool[np.ndarray, "token block"]:
    """The tokens that are neither a text's first nor an attention sink."""
    later = np.ones(len(norms), bool)
    if len(norms) >= len(starts):  # Otherwise every text is one token.
        later[starts[:-1]] = False
    usual = np.quantile(norms[later], 0.5, axis=0, method="lower")
    return later[:, None] & (norms <= MASSIVE * usual)


def _by_place(adapter: Adapter, vec: Vectors, layers: Layers) -> dict[Place, SteeringVector]:
    vectors = list(VectorSet(fitted(adapter, each) for each in as_vectors(vec)).values())
    if not all(each.norm for each in vectors):
        raise InputError("An all-zero vector has no direction to project on. Leave it out.")
    if layers is None:
        return {each.place: each for each in vectors}
    if len(vectors) > 1:
        raise InputError("layers= reads one vector at several blocks. Pick one, as in vectors[9].")
    (vector,) = vectors
    places = resolve_places(adapter, layers, vector.site)
    check_same_space(vector, [place.layer for place in places], [vector.site])
    return dict.fromkeys(places, vector)


def _names(texts: list[Text], endings: list[str] | None) -> list[str]:
    """Each text as a table shows it."""
    names = [
        str(text) if text.chat is None else f"{text.question} {text.response.strip()}".strip()
        for text in texts
    ]
    if endings is None:
        return names
    return [f"{name} {ending.strip()}" for name, ending in zip(names, endings, strict=True)]
