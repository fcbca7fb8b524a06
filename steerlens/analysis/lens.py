"""`logit_lens`: what a vector does to the logits directly, against what it really does."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from steerlens.drawing import table_html, tokens_figure
from steerlens.errors import InputError, ModelError, check_count
from steerlens.hooks import Edit, set_aside
from steerlens.hooks.edits import block_of
from steerlens.models import Adapter, Model, adapt
from steerlens.models.adapter import Mask, Tokens
from steerlens.models.batching import by_length
from steerlens.models.text import Ids, as_texts, encode, pad
from steerlens.pairs import builtin_prompts
from steerlens.vectors import SteeringVector

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Direction = Float[Tensor, " d_model"]
Shift = Float[Tensor, " d_vocab"]
Batch = tuple[Tokens, Mask, Bool[Tensor, "batch pos"]]
"""Tokens, their mask, and the positions that are measured."""

_DEFAULT_PROMPTS = 12
_BATCH_TOKENS = 256
_VOCABULARY_CHUNK = 8192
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

    def plot(self) -> "Figure":
        """Draw the top tokens' direct shifts as bars, and their measured ones as dots."""
        return tokens_figure(self.table, f"block {self.layer}", self.note)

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
    and divides by the residual's typical scale on the prompts.
    """
    adapter = adapt(model)
    if not isinstance(vec, SteeringVector):
        raise InputError(
            f"logit_lens takes one SteeringVector, not {type(vec).__name__}. "
            "Pick a block, as in vectors[9]."
        )
    if vec.norm == 0:
        raise InputError("An all-zero vector moves no logit. Give a non-zero one.")
    layer, count = block_of(adapter, vec), check_count("top", top)
    texts = builtin_prompts()[:_DEFAULT_PROMPTS] if prompts is None else as_texts(prompts, "prompt")
    batches = list(_batches(adapter, encode(adapter, texts)))
    with torch.no_grad(), set_aside(adapter):
        bias = _direct_path(adapter, vec.values, batches)
        direct, edit = _centred(bias.double()), Edit(layer, vec.values[None])
        measured, figures = _compare(adapter, edit, direct, batches)
    return LensResult(_top_tokens(adapter, direct, measured, count), layer, bias, *figures)


def _batches(adapter: Adapter, rows: Sequence[Ids]) -> Iterator[Batch]:
    # Behind a final norm, position 0 is far larger than the rest and so hardly moves.
    first = 0 if adapter.post_norm else 1
    if max(map(len, rows)) <= first:
        raise InputError("Position 0 is not measured on this model. Give a longer prompt.")
    for indices in by_length(rows, _BATCH_TOKENS):
        tokens, mask = pad(adapter, [rows[i] for i in indices])
        measured = mask.bool() & (torch.arange(mask.shape[1], device=mask.device) >= first)
        if measured.any():
            yield tokens, mask, measured


def _direct_path(adapter: Adapter, values: Direction, batches: list[Batch]) -> Shift:
    direction = values if adapter.post_norm else _through_final_norm(adapter, values, batches)
    chunks = adapter.model.W_U.split(_VOCABULARY_CHUNK, dim=1)  # Never all in float32 at once.
    return torch.cat([direction.to(chunk.device) @ chunk.float() for chunk in chunks]).cpu()


def _through_final_norm(adapter: Adapter, values: Direction, batches: list[Batch]) -> Direction:
    """gain × centred `values` ÷ typical scale. Found by calling the norm, to suit any family."""
    if (norm := getattr(adapter.model, "ln_final", None)) is None:
        return values
    last = adapter.n_layers - 1
    resid = torch.cat([adapter.residuals(t, m, [last])[last][at] for t, m, at in batches])

    def odd_part(x: Direction) -> Direction:  # Cancels the norm's bias.
        plus, minus = norm(torch.stack([x, -x])[None].to(resid))[0].float().cpu()
        return (plus - minus) / 2

    def rms(x: Tensor) -> Tensor:
        return x.square().mean(-1).sqrt()

    ones = torch.ones_like(values)
    alternating = ones - 2 * (torch.arange(len(ones)) % 2)
    centres = odd_part(ones).norm() < 1e-2 * odd_part(alternating).norm()
    own, typical = (_centred(x) if centres else x for x in (values, resid.float().cpu()))
    # At unit scale, the norm's epsilon is negligible.
    unit = own / rms(own).clamp(min=1e-30)
    return odd_part(unit) * rms(own) * rms(typical).reciprocal().mean()


def _compare(
    adapter: Adapter, edit: Edit, direct: Shift, batches: list[Batch]
) -> tuple[Shift, tuple[float, float, float, float]]:
    """The mean real change, then `LensResult`'s four figures of how well `direct` fits."""
    total, squares, positions = torch.zeros_like(direct), torch.zeros(()).double(), 0
    max_error = largest = 0.0
    for tokens, mask, measured in batches:
        plain = adapter.logits(tokens, mask, keep=tokens.shape[1])[measured].cpu()
        with adapter.editing({edit.layer: partial(edit.apply, gate=None)}):
            steered = adapter.logits(tokens, mask, keep=tokens.shape[1])[measured].cpu()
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
