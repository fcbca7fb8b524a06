"""`project`: where a direction fires, token by token."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch

from steerlens.data import Pairs
from steerlens.data.texts import Text, as_texts
from steerlens.data.tokenizing import (
    Ids,
    encode,
    encode_continuations,
    pad,
    prompt_lengths,
    spell,
)
from steerlens.drawing import Canvas, projection_figure, tokens_html
from steerlens.engine import Request
from steerlens.engine.engine import settle_gates
from steerlens.engine.requests import UNSTEERED, Schedule
from steerlens.errors import InputError, ModelError, check_count
from steerlens.models import Adapter, Model, adapt
from steerlens.models.batching import Batch, padded_batches, pass_bytes
from steerlens.models.products import quick_products
from steerlens.progress import progress
from steerlens.steering import Steering, as_intervention
from steerlens.vectors import VectorSet
from steerlens.vectors.fitting import Vectors, as_vectors, fitted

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
        reach = self._ordinary.agg(lambda own: (own - own.median()).abs().quantile(0.98))
        return pd.DataFrame({"centre": self._ordinary.median(), "reach": reach.where(reach > 0, 1)})


def project(
    model: Model,
    vec: Vectors,
    texts: str | Iterable[str] | Pairs,
    continuations: str | Iterable[str] | None = None,
    *,
    steering: Steering | None = None,
    batch_size: int | None = None,
) -> Projection:
    """Project each token's activation on the direction of `vec`, at its block or blocks.

    To follow a steered generation, give its prompts as `texts`, what `generate` returned as
    `continuations`, and what steered it as `steering`. Attachments do not apply.
    """
    adapter = adapt(model)
    vectors = list(VectorSet(fitted(adapter, own) for own in as_vectors(vec)).values())
    if not all(own.norm for own in vectors):
        raise InputError("An all-zero vector has no direction to project on. Leave it out.")
    names, prompts, endings = _split(adapter, texts, continuations)
    applied = UNSTEERED if steering is None else as_intervention(steering).fitted_to(adapter)
    requests = settle_gates(adapter, [Request(prompt, applied) for prompt in prompts])
    rows, schedule = [a + b for a, b in zip(prompts, endings, strict=True)], Schedule()
    units = {own.place: (own.values / own.norm).to(adapter.device) for own in vectors}

    @torch.no_grad()
    def work(batch: Batch) -> np.ndarray:
        tokens, mask = pad(adapter, [rows[index] for index in batch])
        labels = [n for index in batch for n in schedule.labels(requests[index], tokens.shape[1])]
        with quick_products(adapter.device, adapter.dtype):
            found = adapter.activations(tokens, mask, units, schedule.taps(labels, adapter.device))
        both = [
            torch.stack([(x := found[p].float()) @ u, x.norm(dim=-1)]) for p, u in units.items()
        ]
        return torch.stack(both, 2).cpu().numpy()

    def token_bytes(length: int) -> int:
        return pass_bytes(adapter, length) + 4 * len(units) * adapter.d_model

    tables = {}
    with progress(len(rows), "Projecting") as bar:
        lengths = [*map(len, rows)]
        for batch, found in padded_batches(work, lengths, token_bytes, adapter.devices, batch_size):
            for line, values, norms in zip(batch, *found, strict=True):
                tokens, count = _spelled(adapter, rows[line]), lengths[line]
                columns = {
                    "layer": np.repeat([own.layer for own in vectors], count),
                    "position": np.tile(np.arange(count), len(vectors)),
                    "token": tokens * len(vectors),
                    "projection": values[:, :count].ravel().astype(float),
                    "norm": norms[:, :count].ravel(),
                }
                tables[line] = pd.DataFrame({"line": line, "text": names[line]} | columns)
            bar.update(len(batch))
    table = pd.concat([tables[line] for line in range(len(rows))], ignore_index=True)
    if not np.isfinite(table["projection"]).all():
        raise ModelError("The model's activations are NaN or infinite. Load it in float32.")
    later = (table["position"] > 0) | (max(lengths) == 1)
    usual = table["layer"].map(table[later].groupby("layer")["norm"].quantile(0.5, "lower"))
    return Projection(table.assign(ordinary=later & (table["norm"] <= _MASSIVE * usual)))


def _split(
    adapter: Adapter, texts: str | Iterable[str] | Pairs, continuations: str | Iterable[str] | None
) -> tuple[list[str], list[Ids], list[Ids]]:
    """Each text as a table shows it, its prompt's tokens, and the rest."""
    listed = [
        Text.of(own) for own in as_texts(texts.texts if isinstance(texts, Pairs) else texts, "text")
    ]
    names = [
        f"{t.question} {t.response.strip()}".strip() if t.chat is not None else str(t)
        for t in listed
    ]
    if continuations is None:
        rows = encode(adapter, listed)
        lengths = prompt_lengths(adapter, listed, rows)
        ends = [length or len(ids) for length, ids in zip(lengths, rows, strict=True)]
        both = list(zip(rows, ends, strict=True))
        return names, [ids[:end] for ids, end in both], [ids[end:] for ids, end in both]
    endings = as_texts(continuations, "continuation", allow_blank=True)
    if len(endings) != len(listed):
        raise InputError(
            f"There are {len(listed)} texts but {len(endings)} continuations. Give one for each."
        )
    names = [f"{name} {ending.strip()}" for name, ending in zip(names, endings, strict=True)]
    return names, *encode_continuations(adapter, listed, endings)


def _spelled(adapter: Adapter, ids: Ids) -> list[str]:
    """Each token's text. A character of several tokens goes to the last of them."""
    tokens: list[str] = []
    pending: Ids = ()
    for token in ids:
        text = spell(adapter, pending := (*pending, token))
        waits = text.endswith("\N{REPLACEMENT CHARACTER}") and len(pending) < 4
        tokens.append("" if waits else text)
        pending = pending if waits else ()
    return tokens
