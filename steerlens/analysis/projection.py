"""`project`: where a direction fires, token by token."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from steerlens.data.texts import as_texts
from steerlens.data.tokenizing import encode_continuations, spell_each
from steerlens.drawing import Canvas, projection_figure, tokens_html
from steerlens.engine import in_order
from steerlens.engine.activations import Texts, listed_texts
from steerlens.engine.generation import as_it_stands
from steerlens.engine.pooling import Layers, resolve_places, token_batches
from steerlens.engine.reading import Reading, readings
from steerlens.errors import InputError, check_count
from steerlens.models import Adapter, Model, adapt
from steerlens.sites import Place
from steerlens.steering import Steering
from steerlens.vectors import VectorSet
from steerlens.vectors.fitting import Vectors, as_vectors, check_same_space, fitted

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MASSIVE = 5  # times the median norm, past which a token is an attention sink


@dataclass(frozen=True, repr=False, eq=False)
class Projection:
    """`.table` has x·u for each text, block and token. A notebook shows it as coloured tokens."""

    _rows: pd.DataFrame

    @property
    def table(self) -> pd.DataFrame:
        return self._rows[["text", "layer", "position", "token", "projection"]]

    def mean(self) -> pd.Series:
        """Each block's mean over ordinary tokens, which `mode="ablate"` takes as its `to`."""
        return self._ordinary.mean().rename("mean")

    def quantile(self, q: float) -> pd.Series:
        """Each block's quantile over ordinary tokens, which `mode="cap"` takes as its `limit`.

        First tokens, and any others with massive activations, are left out.
        """
        if not 0 <= q <= 1:
            raise InputError(f"q must be from 0 to 1, not {q!r}.")
        return self._ordinary.quantile(q).rename("limit")

    def plot(self, text: int = 0, *, ax: "Axes | None" = None, caption: bool = True) -> "Figure":
        """Draw the tokens of the text with this index against the blocks."""
        line = check_count("text", text, 0, int(self._rows["line"].max()))
        rows = self._rows[self._rows["line"] == line]
        return projection_figure(rows, self._scales, Canvas(ax, caption))

    def __repr__(self) -> str:
        top = self._rows[self._rows["ordinary"]].nlargest(3, "projection")["token"].tolist()
        lines, blocks = (self._rows[name].nunique() for name in ("line", "layer"))
        return f"Projection({lines} texts, {blocks} blocks, highest at {top})"

    def _repr_html_(self) -> str:
        return tokens_html(self._rows, self._scales)

    @property
    def _ordinary(self) -> "pd.api.typing.SeriesGroupBy":
        return self._rows[self._rows["ordinary"]].groupby("layer")["projection"]

    @property
    def _scales(self) -> pd.DataFrame:
        reach = self._ordinary.agg(lambda block: (block - block.median()).abs().quantile(0.98))
        return pd.DataFrame({"centre": self._ordinary.median(), "reach": reach.where(reach > 0, 1)})


def project(
    model: Model,
    vec: Vectors,
    texts: Texts,
    continuations: str | Iterable[str] | None = None,
    *,
    layers: Layers = None,
    steering: Steering | None = None,
    batch_size: int | None = None,
) -> Projection:
    """Project each token's activation on the direction of `vec`, under whatever is attached.

    Each vector is read at its own block, or one vector at each of `layers`, which may be "all".
    To follow a steered generation, give its prompts as `texts`, what `generate` returned as
    `continuations`, and what steered it as `steering`.
    """
    adapter = adapt(model)
    units = _units(adapter, vec, layers)
    names, read = _named_readings(adapter, texts, continuations)
    steerings = as_it_stands(adapter, steering).for_each(len(read))
    requests = [text.request(edits) for text, edits in zip(read, steerings, strict=True)]

    def measure(place: Place, x: Tensor) -> Tensor:
        return torch.stack([x @ units[place].to(x.device), x.norm(dim=-1)], 1)

    found = in_order(token_batches(adapter, requests, list(units), measure, batch_size))
    # Each text has all its tokens at one block, and then all at the next.
    projections, norms = torch.cat([text.transpose(0, 1).flatten(0, 1) for text in found]).T.numpy()
    lengths, blocks = np.array([len(text.ids) for text in read]), [p.layer for p in units]
    lines = np.arange(len(read)).repeat(lengths * len(blocks))
    table = pd.DataFrame(
        {
            "line": lines,
            "text": pd.array(names, "str").take(lines),
            "layer": np.tile(blocks, len(read)).repeat(lengths.repeat(len(blocks))),
            "position": np.concatenate([np.tile(np.arange(n), len(blocks)) for n in lengths]),
            "token": [t for text in read for t in spell_each(adapter, text.ids) * len(blocks)],
            "projection": projections.astype(float),
            "norm": norms,
        }
    )
    later = (table["position"] > 0) | (lengths.max() == 1)
    usual = table["layer"].map(table[later].groupby("layer")["norm"].quantile(0.5, "lower"))
    return Projection(table.assign(ordinary=later & (table["norm"] <= _MASSIVE * usual)))


def _units(adapter: Adapter, vec: Vectors, layers: Layers) -> dict[Place, Tensor]:
    vectors = list(VectorSet(fitted(adapter, each) for each in as_vectors(vec)).values())
    if not all(each.norm for each in vectors):
        raise InputError("An all-zero vector has no direction to project on. Leave it out.")
    if layers is None:
        return {each.place: each.unit for each in vectors}
    if len(vectors) > 1:
        raise InputError("layers= reads one vector at several blocks. Pick one, as in vectors[9].")
    (vector,) = vectors
    places = resolve_places(adapter, layers, vector.site)
    check_same_space(vector, [place.layer for place in places], [vector.site])
    return dict.fromkeys(places, vector.unit)


def _named_readings(
    adapter: Adapter, texts: Texts, continuations: str | Iterable[str] | None
) -> tuple[list[str], list[Reading]]:
    """Each text as a table shows it, and its tokens."""
    listed = listed_texts(texts)
    names = [
        str(text) if text.chat is None else f"{text.question} {text.response.strip()}".strip()
        for text in listed
    ]
    if continuations is None:
        return names, readings(adapter, listed, None)
    endings = as_texts(continuations, "continuation", allow_blank=True)
    if len(endings) != len(listed):
        raise InputError(
            f"There are {len(listed)} texts but {len(endings)} continuations. Give one for each."
        )
    names = [f"{name} {ending.strip()}" for name, ending in zip(names, endings, strict=True)]
    each = zip(listed, *encode_continuations(adapter, listed, endings), strict=True)
    return names, [Reading(start + end, (), len(start), text) for text, start, end in each]
