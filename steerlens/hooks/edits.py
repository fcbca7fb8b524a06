"""What steering does to a residual stream. Hooks and the fused engine both apply these edits."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self, get_args

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from steerlens.errors import InputError, ModelError, check_choice, check_count
from steerlens.models import Adapter
from steerlens.models.adapter import short_name
from steerlens.vectors import SteeringVector, VectorSet

Mode = Literal["add", "ablate", "clamp"]
Span = Literal["all", "prompt", "response"]
Positions = Span | int | Sequence[int]
Vectors = SteeringVector | VectorSet | Sequence[SteeringVector]


@dataclass(frozen=True)
class Edit:
    """At one block's output: remove the component along `erase`, then add `shift`.

    Each has a row per condition, or a single row that serves every condition.
    """

    layer: int
    shift: Float[Tensor, "condition d_model"]
    erase: Float[Tensor, "condition d_model"] | None = None
    positions: Span | tuple[int, ...] = "all"

    @classmethod
    def of(
        cls,
        layer: int,
        values: Float[Tensor, "condition d_model"],
        mode: Mode,
        positions: Positions,
    ) -> Self:
        """Build the edit that applies each row of `values` in `mode`. Zero rows do nothing."""
        check_choice("mode", mode, get_args(Mode))
        erase = None if mode == "add" else torch.nn.functional.normalize(values, dim=-1, eps=1e-30)
        shift = torch.zeros_like(values) if mode == "ablate" else values
        return cls(layer, shift, erase, check_positions(positions))

    def select(self, conditions: Int[Tensor, "*row"]) -> Self:
        """Return this edit with one row for each of `conditions`, on their device."""
        index = conditions if len(self.shift) > 1 else torch.zeros_like(conditions)
        erase = None if self.erase is None else self.erase.to(index.device)[index]
        return replace(self, shift=self.shift.to(index.device)[index], erase=erase)

    def gate(
        self, position: Int[Tensor, "*row"], prompt_length: Int[Tensor, "*#row"]
    ) -> Bool[Tensor, "*row"] | None:
        """Which tokens the edit applies to, from their unpadded positions. None means all."""
        match self.positions:
            case "all":
                return None
            case "prompt":
                return position < prompt_length
            case "response":  # The last prompt position gives the first new token's logits.
                return position >= prompt_length - 1
        indices = torch.tensor(self.positions, device=position.device)
        wanted = torch.where(indices < 0, indices + prompt_length[..., None], indices)
        return (position[..., None] == wanted).any(-1)

    def apply(
        self, resid: Float[Tensor, "*row d_model"], gate: Bool[Tensor, "*row"] | None
    ) -> Float[Tensor, "*row d_model"]:
        """Return the edited residual, leaving `resid` as it is."""
        change = self.shift.to(resid.device)
        if self.erase is not None:
            erase = self.erase.to(resid.device)
            change = change - (resid * erase).sum(-1, keepdim=True) * erase  # in float32
        edited = resid + change.to(resid.dtype)
        return (
            edited if gate is None else torch.where(gate.to(resid.device)[..., None], edited, resid)
        )

    def check_reach(self, prompt_length: int, total_length: int) -> None:
        """Raise if an explicit position lies outside a sequence, where it would steer nothing."""
        for index in () if isinstance(self.positions, str) else self.positions:
            if not -prompt_length <= index < total_length:
                raise InputError(
                    f"Position {index} is never reached: a sequence here has positions "
                    f"{-prompt_length} to {total_length - 1}. Choose positions within it."
                )


def check_positions(positions: Positions) -> Span | tuple[int, ...]:
    """Return `positions` as a named span or a tuple of indices."""
    if isinstance(positions, str):
        check_choice("positions", positions, get_args(Span))
        return positions
    indices = positions.tolist() if isinstance(positions, Tensor) else positions
    listed = list(indices) if isinstance(indices, Iterable) else [indices]
    if not listed:
        raise InputError("positions is empty, so nothing would be steered. Give at least one.")
    return tuple(check_count("A position", index, -(2**31)) for index in listed)


def as_vectors(vectors: Vectors, strength: float | None = None) -> list[SteeringVector]:
    """Return one vector or several as a list, each rescaled to `strength` if that is given."""
    items = vectors.values() if isinstance(vectors, Mapping) else vectors
    listed = (
        list(items) if isinstance(items, Iterable) and not isinstance(items, Tensor) else [items]
    )
    if not listed:
        raise InputError("There are no vectors. Give at least one.")
    checked = []
    for vec in listed:
        if not isinstance(vec, SteeringVector):
            raise InputError(
                f"Expected a SteeringVector, not {type(vec).__name__}. "
                "Wrap a tensor as SteeringVector(values, layer)."
            )
        checked.append(vec if strength is None else vec.with_strength(strength))
    return checked


def block_of(adapter: Adapter, vec: SteeringVector) -> int:
    """Return the block that `vec` acts on, or raise if it does not belong to this model."""
    if vec.d_model != adapter.d_model:
        raise ModelError(
            f"This vector has width {vec.d_model}, but the model's is {adapter.d_model}. "
            "Extract a vector from this model."
        )
    if vec.model and adapter.name and short_name(vec.model) != adapter.name:
        raise ModelError(
            f"This vector is from the model {vec.model!r}, not {adapter.name!r}. Extract one from "
            "this model, or transfer it on purpose with steerlens.calibrate(model, vec)."
        )
    return adapter.resolve_layer(vec.layer)


def edits_for(
    adapter: Adapter | None, vectors: Sequence[SteeringVector], mode: Mode, positions: Positions
) -> list[Edit]:
    """Return one edit per vector, checked against the model if there is one."""
    edits = []
    for vec in vectors:
        check_direction(vec, mode)
        if adapter is None:
            edits.append(Edit.of(vec.layer, vec.values[None], mode, positions))
        else:
            values = vec.values[None].to(adapter.device)
            edits.append(Edit.of(block_of(adapter, vec), values, mode, positions))
    return edits


def check_direction(vec: SteeringVector, mode: Mode) -> None:
    """Raise if `mode` needs a direction and `vec` has none."""
    if mode in ("ablate", "clamp") and vec.norm == 0:
        raise InputError(f"An all-zero vector has no direction to {mode}. Give a non-zero one.")
