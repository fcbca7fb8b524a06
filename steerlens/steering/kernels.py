"""One operation for each label, applied to all tokens at once.

Every token carries a label. A kernel is built from a list with each label's operation, or None,
and takes the same few tensor operations however many labels there are.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from steerlens.devices import to_device

Rows = Float[Tensor, "token width"]


@dataclass(frozen=True)
class Labelling:
    """What a kernel knows of the tokens that it edits."""

    labels: Int[Tensor, " token"]
    on_host: Int[np.ndarray, " token"]
    unsteered: Callable[[Rows], Rows]
    """From their activations, to what they have at this place when nothing is steered."""


class Kernel(Protocol):
    def __init__(self, operations: Sequence[Any], device: torch.device) -> None: ...

    def __call__(self, x: Rows, tokens: Labelling) -> Rows: ...


class Terms(NamedTuple):
    """x becomes x + min(levels − x · readersᵀ, ceilings) · writers."""

    readers: Float[Tensor, "rank width"]
    writers: Float[Tensor, "rank width"]
    levels: Float[Tensor, " rank"]
    ceilings: Float[Tensor, " rank"]


class Shifts:
    """For operations that have a `shift`, which may be a live tensor."""

    def __init__(self, operations: Sequence[Any], device: torch.device) -> None:
        self.table = _table([each and each.shift for each in operations], device)

    def __call__(self, x: Rows, tokens: Labelling) -> Rows:
        return x + self.table.index_select(0, tokens.labels).to(x.dtype)


class Projections:
    """For operations that have `terms`. All stand side by side, and a mask picks each label's."""

    def __init__(self, operations: Sequence[Any], device: torch.device) -> None:
        distinct = list(dict.fromkeys(filter(None, operations)))
        terms = [operation.terms for operation in distinct]
        owners = torch.cat(
            [torch.full((len(t.levels),), n, device="cpu") for n, t in enumerate(terms)]
        )
        numbers = {operation: number for number, operation in enumerate(distinct)}
        wanted = torch.tensor(
            [numbers.get(operation, -1) for operation in operations], device="cpu"
        )
        self._applies = to_device(wanted[:, None] == owners, device)
        self._terms = Terms(
            *(to_device(torch.cat(part), device) for part in zip(*terms, strict=True))
        )

    def __call__(self, x: Rows, tokens: Labelling) -> Rows:
        exact = x.to(torch.promote_types(x.dtype, torch.float32))
        readers, writers, levels, ceilings = (part.to(exact.dtype) for part in self._terms)
        gaps = torch.minimum(levels - exact @ readers.T, ceilings)
        gaps = torch.where(self._applies.index_select(0, tokens.labels), gaps, 0)
        return exact + gaps @ writers


class Holds:
    """For operations that have `channels`, which keep their unsteered values."""

    def __init__(self, operations: Sequence[Any], device: torch.device) -> None:
        self._held = _table([each and each.channels for each in operations], device)

    def __call__(self, x: Rows, tokens: Labelling) -> Rows:
        return torch.where(self._held.index_select(0, tokens.labels), tokens.unsteered(x), x)


class Functions:
    """For operations that `apply` a user's function, which sees only its own tokens."""

    def __init__(self, operations: Sequence[Any], device: torch.device) -> None:
        self._labels: dict[Any, list[int]] = {}
        for label, operation in enumerate(operations):
            if operation is not None:
                self._labels.setdefault(operation, []).append(label)

    def __call__(self, x: Rows, tokens: Labelling) -> Rows:
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        for operation, labels in self._labels.items():
            if len(found := np.flatnonzero(np.isin(tokens.on_host, labels))):
                rows = to_device(found, x.device)
                x = x.index_copy(0, rows, operation.apply(x.index_select(0, rows)).to(x.dtype))
        return x


def _table(rows: Sequence[Tensor | None], device: torch.device) -> Tensor:
    """Stack the rows, with zeros for those that are missing."""
    nothing = torch.zeros_like(next(row for row in rows if row is not None))
    return to_device(torch.stack([nothing if row is None else row for row in rows]), device)
