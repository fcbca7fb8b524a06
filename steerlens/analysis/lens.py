"""`logit_lens`: what a vector does to the logits directly, against what it really does."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.autograd import forward_ad

from steerlens.data import builtin_prompts
from steerlens.data.texts import as_texts
from steerlens.data.tokenizing import Ids, encode, pad
from steerlens.drawing import Canvas, table_html, tokens_figure
from steerlens.errors import InputError, ModelError, check_count
from steerlens.models import Adapter, Model, adapt
from steerlens.models.adapter import Logits, Mask, Resid, Tokens, own_pass
from steerlens.models.batching import Batch, padded_batches, pass_bytes
from steerlens.sites import Place
from steerlens.vectors import SteeringVector
from steerlens.vectors.fitting import fitted

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Direction = Float[Tensor, " d_model"]
Shift = Float[Tensor, " d_vocab"]
Measured = Bool[Tensor, "batch pos"]
Result = TypeVar("Result")

_DEFAULT_PROMPTS = 12
_COPIES = 4  # of a batch's logits, in float64, that a comparison holds
_ROUNDING_STEPS = 4


@dataclass(frozen=True, repr=False, eq=False)
class LensResult:
    """`.table` has the tokens most promoted and suppressed, with their direct and measured shifts.

    A shift common to all tokens changes no probability, so every figure but `bias` leaves it out.

    Attributes:
        bias: the direct path's shift of each of this model's logits.
        max_error: the largest gap between steered logits and unsteered logits plus `bias`.
        rounding: about how much of that gap the model's dtype can account for.
        explained: 1 − the gap's sum of squares ÷ the real change's. Negative if `bias` misleads.
        correlation: of `bias` with the real change, over all tokens and positions.
    """

    table: pd.DataFrame
    layer: int
    bias: Shift
    max_error: float
    rounding: float
    explained: float
    correlation: float

    @property
    def note(self) -> str:
        """How well the direct path stands for the real change."""
        return (
            f"The direct path explains {self.explained:z.0%} of the real change in the logits "
            f"(correlation {self.correlation:z.2f}, largest gap {self.max_error:.2g})."
        )

    def plot(self, *, ax: "Axes | None" = None, caption: bool = True) -> "Figure":
        """Draw the top tokens' direct shifts as bars, and their measured ones as dots."""
        return tokens_figure(self.table, f"block {self.layer}", self.note, Canvas(ax, caption))

    def __repr__(self) -> str:
        up, down = (rows["token"].tolist()[:3] for _, rows in self.table.groupby("side"))
        return (
            f"LensResult(layer={self.layer}, promotes={up}, suppresses={down}, "
            f"max_error={self.max_error:.2g}, explained={self.explained:z.2f})"
        )

    def _repr_html_(self) -> str:
        return table_html(self.table, title=f"Logit lens: block {self.layer}", note=self.note)


def logit_lens(
    model: Model,
    vec: SteeringVector,
    prompts: str | Iterable[str] | None = None,
    *,
    top: int = 15,
) -> LensResult:
    """Send `vec` straight to the logits, and compare that with steering at each token of `prompts`.

    Behind a final norm, the direct path centres the vector if the norm does, applies its gain,
    and divides by the residual's typical scale on the prompts. The model's own head does the rest.
    """
    adapter = adapt(model)
    if not isinstance(vec, SteeringVector):
        raise InputError(
            f"logit_lens takes one SteeringVector, not {type(vec).__name__}. "
            "Pick a block, as in vectors[9]."
        )
    if vec.norm == 0:
        raise InputError("An all-zero vector moves no logit. Give a non-zero one.")
    vec, count = fitted(adapter, vec), check_count("top", top)
    texts = builtin_prompts()[:_DEFAULT_PROMPTS] if prompts is None else as_texts(prompts, "prompt")
    rows = encode(adapter, texts)
    with torch.no_grad(), adapter.lock:
        bias = _direct_path(adapter, vec.values, rows)
        direct = _centred(bias.double())
        measured, figures = _compare(adapter, vec, direct, rows)
    return LensResult(_top_tokens(adapter, direct, measured, count), vec.layer, bias, *figures)


def _over_prompts(
    adapter: Adapter, rows: Sequence[Ids], work: Callable[[Tokens, Mask, Measured], Result]
) -> Iterator[Result]:
    """Do `work` on each batch, given with the positions that are measured."""
    # Behind a final norm, position 0 is far larger than the rest and so hardly moves.
    first = 0 if adapter.post_norm else 1
    if not (usable := [ids for ids in rows if len(ids) > first]):
        raise InputError("Position 0 is not measured on this model. Give a longer prompt.")

    def run(batch: Batch) -> Result:
        tokens, mask = pad(adapter, [usable[index] for index in batch])
        return work(tokens, mask, mask.bool() & (mask.cumsum(-1) > first))

    def token_bytes(length: int) -> int:
        return _COPIES * pass_bytes(adapter, length, logits=True)

    batches = padded_batches(run, [*map(len, usable)], token_bytes, adapter.devices)
    return (found for _, found in batches)


def _direct_path(adapter: Adapter, values: Direction, rows: Sequence[Ids]) -> Shift:
    """The mean slope of the logits along the direction, from where the final norm leaves off."""
    norm = None if adapter.post_norm else getattr(adapter.model, "ln_final", None)
    direction = values if norm is None else _through_final_norm(adapter, norm, values, rows)
    start = adapter.point(Place(adapter.n_layers - 1)) if norm is None else norm

    def along(_module: nn.Module, _inputs: object, x: Resid) -> Resid:
        return forward_ad.make_dual(x, direction.to(x).expand_as(x)) if own_pass.get() else x

    def slopes(tokens: Tokens, mask: Mask, measured: Measured) -> tuple[Shift, int]:
        with forward_ad.dual_level(), start.register_forward_hook(along):
            logits = adapter.logits(tokens, mask, keep=tokens.shape[1])
            found = forward_ad.unpack_dual(logits).tangent[measured].cpu()
        return found.double().sum(0), len(found)

    totals, counts = zip(*_over_prompts(adapter, rows, slopes), strict=True)
    return (torch.stack(totals).sum(0) / sum(counts)).float()


def _through_final_norm(
    adapter: Adapter, norm: nn.Module, values: Direction, rows: Sequence[Ids]
) -> Direction:
    """gain × centred `values` ÷ typical scale. Found by calling the norm, to suit any family."""
    last = Place(adapter.n_layers - 1)

    def read(tokens: Tokens, mask: Mask, measured: Measured) -> Resid:
        return adapter.activations(tokens, mask, [last])[last][measured].cpu()

    resid = torch.cat(list(_over_prompts(adapter, rows, read)))
    device = next(norm.parameters(), adapter).device

    def odd_part(x: Direction) -> Direction:  # Cancels the norm's bias.
        plus, minus = norm(torch.stack([x, -x])[None].to(device, resid.dtype))[0].float().cpu()
        return (plus - minus) / 2

    def rms(x: Tensor) -> Tensor:
        return x.square().mean(-1).sqrt()

    ones = torch.ones_like(values)
    alternating = ones - 2 * (torch.arange(len(ones)) % 2)
    centres = odd_part(ones).norm() < 1e-2 * odd_part(alternating).norm()
    own, typical = (_centred(x) if centres else x for x in (values, resid.float()))
    # At unit scale, the norm's epsilon is negligible.
    unit = own / rms(own).clamp(min=1e-30)
    return odd_part(unit) * rms(own) * rms(typical).reciprocal().mean()


def _compare(
    adapter: Adapter, vec: SteeringVector, direct: Shift, rows: Sequence[Ids]
) -> tuple[Shift, tuple[float, float, float, float]]:
    """The mean real change, then `LensResult`'s four figures of how well `direct` fits."""
    total, squares, positions = torch.zeros_like(direct), torch.zeros(()).double(), 0
    max_error = largest = 0.0
    taps = {vec.place: lambda resid: resid + vec.values.to(resid)}

    def both(tokens: Tokens, mask: Mask, measured: Measured) -> list[Logits]:
        run = partial(adapter.logits, tokens, mask, keep=tokens.shape[1])
        return [run(taps=own)[measured].cpu() for own in ({}, taps)]

    for plain, steered in _over_prompts(adapter, rows, both):
        change = _centred(steered.double() - plain.double())
        if not change.isfinite().all():
            raise ModelError("The logits are NaN or infinite. Use float32, or a smaller vector.")
        total, squares = total + change.sum(0), squares + change.square().sum()
        positions += len(change)
        max_error = max(max_error, float((change - direct).abs().max()))
        largest = max(largest, float(steered.abs().max()))
    shared, own = total @ direct, positions * direct.square().sum()
    rounding = _ROUNDING_STEPS * torch.finfo(adapter.dtype).eps * largest
    explained, correlation = (2 * shared - own) / squares, shared / (own * squares).sqrt()
    return total / positions, (max_error, rounding, float(explained), float(correlation))


def _top_tokens(adapter: Adapter, direct: Shift, measured: Shift, count: int) -> pd.DataFrame:
    # An unembedding may be padded with columns that are no token.
    order = direct[: len(adapter.tokenizer)].argsort(descending=True, stable=True).tolist()
    sides = {"promoted": order[:count], "suppressed": order[::-1][:count]}
    return pd.DataFrame(
        {
            "side": side,
            "token": adapter.tokenizer.decode([token_id]),
            "token_id": token_id,
            "shift": float(direct[token_id]),
            "measured": float(measured[token_id]),
        }
        for side, ids in sides.items()
        for token_id in ids
    )


def _centred(x: Tensor) -> Tensor:
    return x - x.mean(-1, keepdim=True)
