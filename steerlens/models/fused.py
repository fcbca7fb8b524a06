"""A bridge computes with its own pieces of a fused matrix, and transformers with the whole."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor, nn

from steerlens.errors import ModelError
from steerlens.models.copies import Copy, memory_of, unwrapped
from steerlens.models.layout import SPLITS


@dataclass(frozen=True)
class Fused:
    component: Any
    """The bridge's attention or MLP."""
    split: Any
    whole: Any
    pieces: list[Any]

    @property
    def shares_memory(self) -> bool:
        """Whether an edit to a piece is an edit to the whole."""
        return all(
            type(piece) is nn.Linear
            and all(
                memory_of(weight) == memory_of(getattr(self.whole, name)) is not None
                for name, weight in piece.named_parameters()
            )
            for piece in self.pieces
        )

    def compute_from_pieces(self, made: Copy) -> None:
        whole = made.get(self.whole)
        whole._modules["pieces"] = pieces = nn.ModuleList(map(made.add, self.pieces))
        whole._parameters, whole.forward = {}, partial(_side_by_side, pieces, self._order())

    def rejoined(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each of the whole's parameters, and what it would be with the pieces as they are now."""
        for name, stale in self.whole.named_parameters():
            rows = torch.cat([getattr(piece, name).detach() for piece in self.pieces])[
                self._order()
            ]
            yield stale, rows if isinstance(self.whole, nn.Linear) else rows.t().contiguous()

    def _order(self) -> Int[Tensor, " output"]:
        """Which of the pieces' outputs each of the whole's is, found by splitting numbered rows."""
        numbered, weight = Copy(self.component, frozen=True), self.whole.weight
        axis = 0 if isinstance(self.whole, nn.Linear) else 1  # GPT-2's are transposed.
        numbers = torch.arange(weight.shape[axis], dtype=torch.float32, device=weight.device)
        stand_in = numbered.get(self.whole)
        stand_in.weight = nn.Parameter(numbers.unsqueeze(1 - axis).expand(weight.shape), False)
        pieces = self.split(numbered.root)
        return torch.cat([piece.weight[:, 0] for piece in pieces]).argsort()


def fused_layers(modules: Mapping[nn.Module, str]) -> Iterator[Fused]:
    for component, where in modules.items():
        for method in SPLITS.keys() & vars(component).keys():
            pieces = [unwrapped(component._modules[name]) for name in SPLITS[method]]
            size = sum(getattr(piece, "weight").numel() for piece in pieces)  # noqa: B009
            for whole in map(unwrapped, unwrapped(component).children()):
                weight = getattr(whole, "weight", None)
                if not (isinstance(weight, Tensor) and weight.numel() == size):
                    continue
                if any(whole.children()):
                    raise ModelError(
                        f"TransformerLens splits the fused matrix in {where}, and so ignores the "
                        "adapter on it. Give steerlens the PeftModel itself, without a bridge."
                    )
                yield Fused(component, vars(component)[method], whole, pieces)


def _side_by_side(pieces: nn.ModuleList, order: Int[Tensor, " output"], x: Tensor) -> Tensor:
    outputs = torch.cat([piece(x) for piece in pieces], -1)
    return outputs.flatten(0, -2).index_select(1, order).view_as(outputs)
