"""Running sums by side and by half, so that memory does not grow with the number of texts."""

from collections.abc import Sequence

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from steerlens.data import Pairs
from steerlens.engine.pooling import Features

PerBlock = Float[Tensor, "layer d_model"]


def halves(pairs: Pairs) -> Int[Tensor, " text"]:
    """Assign each text to half 0 or 1, which share no pair, twin or group, or to neither (2)."""
    half = torch.full((len(pairs.positive) + len(pairs.negative),), 2)
    for number, part in enumerate(pairs.divide(0.5) or ()):
        half[part] = number
    return half


class Moments:
    """Means and deviations of per-text features, accumulated in float64."""

    def __init__(
        self, positive: Bool[Tensor, " text"], half: Int[Tensor, " text"], shape: tuple[int, int]
    ) -> None:
        self._cells = half * 2 + positive
        self._counts = self._cells.bincount(minlength=6).view(3, 2, 1, 1)
        self._sums = torch.zeros(3, 2, *shape, dtype=torch.float64)
        self._squares = torch.zeros(shape, dtype=torch.float64)

    def add(self, indices: Sequence[int], features: Features) -> None:
        exact = features.double()
        self._sums.flatten(0, 1).index_add_(0, self._cells[list(indices)], exact)
        self._squares += exact.square().sum(0)

    def difference(self, half: int | None = None) -> PerBlock:
        """mean(positive) − mean(negative), over one half or over all texts."""
        which = slice(None) if half is None else slice(half, half + 1)
        negative, positive = self._sums[which].sum(0) / self._counts[which].sum(0)
        return positive - negative

    def std(self) -> PerBlock:
        """The sample standard deviation over both sides together."""
        count = self._counts.sum()
        spread = self._squares - self._sums.sum((0, 1)).square() / count
        return (spread.clamp(min=0) / (count - 1)).sqrt()

    @property
    def splits(self) -> bool:
        """Whether both halves hold texts of both sides."""
        return bool(self._counts[:2].all())
