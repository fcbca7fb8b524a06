"""Which tokens are steered. 0 is a sequence's first token, and −1 the last of its prompt."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from steerlens.errors import InputError, check_choice, check_count

Span = Literal["all", "prompt", "response"]
Positions = Span | int | slice | Sequence[int] | Sequence[bool]


@dataclass(frozen=True)
class Run:
    """A slice of positions. An open end runs on through whatever is generated."""

    start: int | None
    stop: int | None
    step: int = 1

    def __repr__(self) -> str:
        return f"slice({self.start}, {self.stop}" + f", {self.step}" * (self.step > 1) + ")"


Chosen = Span | Run | tuple[int, ...]


def check_positions(positions: Any) -> Chosen:
    """Return `positions` as a named span, a run, or a tuple of indices."""
    if isinstance(positions, str):
        check_choice("positions", positions, ("all", "prompt", "response"))
        return positions  # type: ignore[return-value]
    if isinstance(positions, slice | Run):
        ends = (end if end is None else _index(end) for end in (positions.start, positions.stop))
        return Run(next(ends), next(ends), check_count("A slice's step", positions.step or 1))
    listed = positions.tolist() if isinstance(positions, Tensor | np.ndarray) else positions
    listed = list(listed) if isinstance(listed, Iterable) else [listed]
    if len(listed) == 1 and isinstance(listed[0], list):  # a mask for a batch of one
        listed = listed[0]
    if all(isinstance(own, bool | np.bool_) for own in listed):
        listed = [index for index, own in enumerate(listed) if own]
    indices = tuple(map(_index, listed))
    if not indices:
        raise InputError("positions is empty, so nothing would be steered. Give at least one.")
    if len(set(indices)) < len(indices):
        raise InputError(
            f"positions lists {Counter(indices).most_common(1)[0][0]} more than once. Give each "
            "index once or, if this is a mask, make it boolean, as with mask.bool()."
        )
    return indices


def is_steered(
    chosen: Chosen, position: Int[Tensor, "*token"], prompt_length: Int[Tensor, "*#token"]
) -> Bool[Tensor, "*token"]:
    def resolved(index: int) -> Tensor | int:
        return index if index >= 0 else index + prompt_length

    if isinstance(chosen, tuple):
        indices = position.new_tensor(chosen)
        wanted = torch.where(indices < 0, indices + prompt_length[..., None], indices)
        return (position[..., None] == wanted).any(-1)
    if isinstance(chosen, Run):
        offset = position - torch.as_tensor(resolved(chosen.start or 0)).clamp(min=0)
        begun = (offset >= 0) & (offset % chosen.step == 0)
        return begun if chosen.stop is None else begun & (position < resolved(chosen.stop))
    # The last prompt position gives the first new token's logits, so a response starts there.
    spans = {"prompt": position < prompt_length, "response": position >= resolved(-1)}
    return spans.get(chosen, position >= 0)


def check_reach(chosen: Chosen, prompt_length: int, total_length: int) -> None:
    """Raise if an explicit position lies outside a sequence, where it would steer nothing."""
    missed: list[object] = []
    if isinstance(chosen, tuple):
        missed += [index for index in chosen if not -prompt_length <= index < total_length]
    elif not is_steered(chosen, torch.arange(total_length), torch.tensor(prompt_length)).any():
        missed.append(chosen)
    if missed:
        raise InputError(
            f"Position {missed[0]} is never reached: a sequence here has positions "
            f"{-prompt_length} to {total_length - 1}. Choose positions within it."
        )


def _index(value: object) -> int:
    return check_count("A position", value, -(2**31))
