"""`logit_lens`: what a vector does to the logits directly, against what it really does."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from steerlens.data import builtin_prompts
from steerlens.data.texts import as_texts
from steerlens.data.tokenizing import encode
from steerlens.drawing import Axes, Canvas, Figure, Shown, View
from steerlens.drawing.analyses import tokens_figure
from steerlens.engine import Batch, Read, Request, run
from steerlens.engine.batch import Spots
from steerlens.engine.sampling import HELD, tiles
from steerlens.errors import InputError, ModelError, check_count
from steerlens.models import Adapter, Model, abilities, adapt
from steerlens.models.layers import Norm
from steerlens.sites import Place
from steerlens.steering import Intervention
from steerlens.vectors import SteeringVector
from steerlens.vectors.fitting import check_in_stream, fitted

Direction = Float[Tensor, " d_model"]
PerToken = Float[Tensor, " d_vocab"]

_DEFAULT_PROMPTS = 12
_ROUNDING_STEPS = 4


@dataclass(frozen=True, repr=False, eq=False)
class LensResult(Shown):
    """`.table` has the tokens most promoted and suppressed, with their direct and measured shifts.

    A shift common to all tokens changes no probability, so every figure but `bias` leaves it out.

    Attributes:
        bias: the direct path's shift of each of this model's logits.
        max_error: the largest gap between steered logits and unsteered logits plus `bias`.
        rounding: about how much of that gap the dtype can cause: 4 epsilons of the largest logit.
        explained: 1 − the gap's sum of squares ÷ the real change's. Negative if `bias` misleads.
        correlation: of `bias` with the real change, over all tokens and positions.
    """

    table: pd.DataFrame
    layer: int
    bias: PerToken
    max_error: float
    rounding: float
    explained: float
    correlation: float

    def view(self) -> View:
        said = (
            f"Sent straight to the output, block {self.layer}'s vector explains "
            f"{self.explained:z.0%} of its real change to the logits (correlation "
            f"{self.correlation:z.2f}, largest gap {self.max_error:.2g})."
        )
        rows = self.table.groupby("side").head(6)
        return View(said, rows.assign(token=rows["token"].map(repr)), "lens", "More is in .table.")

    def plot(self, *, ax: Axes | None = None, caption: bool = True) -> Figure:
        """Draw the top tokens' direct shifts as bars, and their measured ones as dots."""
        return tokens_figure(self.table, Canvas(ax, caption, self.note))


def logit_lens(
    model: Model, vec: SteeringVector, prompts: str | Iterable[str] | None = None, *, top: int = 15
) -> LensResult:
    """Send `vec` straight to the logits, and compare that with steering at each token of `prompts`.

    Behind a final norm, the direct path centres the vector if the norm does, applies its gain,
    and divides by the residual's typical scale on the prompts. The model's own head does the rest.
    The prompts are by default 12 built-in ones.
    """
    adapter = adapt(model)
    check_in_stream(vec, "logit_lens")
    if vec.norm == 0:
        raise InputError("An all-zero vector moves no logit. Give a non-zero one.")
    vec, count = fitted(adapter, vec), check_count("top", top)
    texts = builtin_prompts()[:_DEFAULT_PROMPTS] if prompts is None else as_texts(prompts, "prompt")
    # Behind a final norm, position 0 is far larger than the rest and so hardly moves.
    first, steering = 0 if adapter.post_norm else 1, Intervention(vec)
    requests = [
        Request(ids[: first + 1], steering, continuation=ids[first + 1 :])
        for ids in encode(adapter, texts)
        if len(ids) > first
    ]
    if not requests:
        raise InputError("Position 0 is not measured on this model. Give a longer prompt.")
    direction, centres = vec.values, False
    if adapter.final_norm is not None:
        norm = Norm.of(adapter, adapter.final_norm)
        centres, gain = norm.centres, norm.gain.detach().cpu()
        direction = gain * (_centred(direction) if centres else direction)
    take = partial(_by_tile, direction, centres)
    read = Read(take, (Place(adapter.n_layers - 1),), logits=True, unsteered=True)
    parts = [part for _, found in run(adapter, requests, read) for part in found]
    return _result(adapter, vec.layer, _Sums(*map(torch.stack, zip(*parts, strict=True))), count)


class _Sums(NamedTuple):
    """Over some measured positions. A change is centred over the vocabulary."""

    positions: Tensor
    inverse_scales: Tensor
    slopes: PerToken
    changes: PerToken
    squared_changes: Tensor
    lowest_change: PerToken
    highest_change: PerToken
    largest_logit: Tensor


def _by_tile(direction: Direction, centres: bool, batch: Batch) -> list[_Sums]:
    adapter = batch.adapter
    rows, positions = batch.spots([range(len(r.prompt) - 1, len(r.ids)) for r in batch.requests])
    runs = tiles(len(rows), 2 * abilities(adapter).d_vocab, adapter.device, HELD)
    return [_sums(direction, centres, batch, (rows[tile], positions[tile])) for tile in runs]


def _sums(direction: Direction, centres: bool, batch: Batch, spots: Spots) -> _Sums:
    last = Place(batch.adapter.n_layers - 1)
    resid = batch.activations(last, spots, unsteered=True).values().float()
    scales = (_centred(resid) if centres else resid).square().mean(-1).sqrt()
    # Without a final norm the direct path can be exact, which only precise logits show.
    both = batch.logits(spots, precise=batch.adapter.post_norm)
    steered, plain = (logits.values().float() for logits in both)
    largest = torch.stack(steered.aminmax()).abs().max()
    change = _centred(steered.sub_(plain))
    sums = [
        torch.tensor(len(change), device="cpu"),
        scales.reciprocal().sum(),
        len(change) * _mean_slope(batch, spots, scales, direction),
        change.sum(0),
        torch.linalg.vector_norm(change, dim=1).square().sum(),
        change.amin(0),
        change.amax(0),
        largest,
    ]
    return _Sums(*(value.cpu().double() for value in sums))


def _mean_slope(batch: Batch, spots: Spots, scales: Tensor, direction: Direction) -> PerToken:
    """A head without a cap is linear, which two unlike positions are enough to show."""
    unlike = [int(scales.argmin()), int(scales.argmax())]
    slopes = batch.slopes((spots[0][unlike], spots[1][unlike]), direction)
    if not torch.equal(slopes[0], slopes[1]):
        slopes = batch.slopes(spots, direction)
    return slopes.float().mean(0)


def _result(adapter: Adapter, layer: int, parts: _Sums, count: int) -> LensResult:
    positions, changes = parts.positions.sum(), parts.changes.sum(0)
    if not changes.isfinite().all():
        raise ModelError("The logits are NaN or infinite. Use float32, or a smaller vector.")
    bias = parts.slopes.sum(0) / positions
    if adapter.final_norm is not None:
        bias *= parts.inverse_scales.sum() / positions
    direct = _centred(bias)
    extremes = torch.cat([parts.lowest_change, parts.highest_change])
    shared, direct_squares = changes @ direct, positions * direct.square().sum()
    real_squares = parts.squared_changes.sum()
    # An unembedding may be padded with columns that are no token.
    order = direct[: len(adapter.tokenizer)].argsort(descending=True, stable=True).tolist()
    ids = order[:count] + order[::-1][:count]
    table = pd.DataFrame({"side": np.repeat(["promoted", "suppressed"], len(ids) // 2)})
    table = table.assign(token=[adapter.tokenizer.decode([each]) for each in ids], token_id=ids)
    epsilon = torch.finfo(adapter.dtype).eps
    return LensResult(
        table.assign(shift=direct[ids].numpy(), measured=(changes[ids] / positions).numpy()),
        layer,
        bias.float(),
        max_error=float((extremes - direct).abs().max()),
        rounding=_ROUNDING_STEPS * epsilon * float(parts.largest_logit.max()),
        explained=float((2 * shared - direct_squares) / real_squares),
        correlation=float(shared / (direct_squares * real_squares).sqrt()),
    )


def _centred(x: Tensor) -> Tensor:
    return x - x.mean(-1, keepdim=True)
