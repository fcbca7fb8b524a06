"""From the two sides' activations to a direction."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from steerlens.data import Pairs
from steerlens.engine.reading import Features
from steerlens.errors import InputError

PerBlock = Float[Tensor, "layer d_model"]
Side = Float[Tensor, "text d_model"]
Direction = Float[Tensor, " d_model"]
Fit = Callable[[Side, Side], Direction]
MethodName = Literal["mean_diff", "whitened", "pca", "logistic", "gradient"]
Extractor = MethodName | Fit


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


def fit(method: Extractor, positive: Side, negative: Side, paired: bool) -> Direction:
    """Return a direction at one block, pointing from the negative side to the positive."""
    if callable(method):
        direction = torch.as_tensor(method(positive.clone(), negative.clone()))
        if direction.shape != positive.shape[1:]:
            raise InputError(
                f"The method returned shape {tuple(direction.shape)}. It must map the positive and "
                f"negative activations, each [texts, d_model], to one [{positive.shape[1]}] vector."
            )
        return direction.detach().double().cpu()
    positive, negative = positive.double(), negative.double()
    difference = positive.mean(0) - negative.mean(0)
    if method == "pca":
        direction = _principal(positive, negative, paired)
        direction = direction if direction @ difference >= 0 else -direction
    else:
        direction = {"whitened": _whitened, "logistic": _logistic}[method](positive, negative)
    return with_norm_of(direction, difference)


def with_norm_of(
    direction: Float[Tensor, "*n d_model"], other: Float[Tensor, "*n d_model"]
) -> Tensor:
    """Rescale a direction that has no natural length."""
    unit = torch.nn.functional.normalize(direction, dim=-1, eps=1e-300)
    return unit * other.norm(dim=-1, keepdim=True)


def _principal(positive: Side, negative: Side, paired: bool) -> Direction:
    # Centring within each pair leaves its difference. Centring again would remove the concept.
    both = torch.cat([positive, negative])
    centred = positive - negative if paired else both - both.mean(0)
    return torch.linalg.svd(centred, full_matrices=False).Vh[0]


def _whitened(positive: Side, negative: Side) -> Direction:
    from sklearn.covariance import ledoit_wolf

    within = torch.cat([positive - positive.mean(0), negative - negative.mean(0)])
    covariance = torch.from_numpy(ledoit_wolf(within.numpy(), assume_centered=True)[0])
    # With two or three texts the shrinkage can be zero, which would leave this singular.
    covariance.diagonal().add_(1e-6 * float(covariance.diagonal().mean()) or 1.0)
    return torch.linalg.solve(covariance, positive.mean(0) - negative.mean(0))


def _logistic(positive: Side, negative: Side) -> Direction:
    from sklearn.linear_model import LogisticRegression

    both = torch.cat([positive, negative])
    centred = both - both.mean(0)
    # One scale for all channels: the penalty then means the same in any block, and the direction
    # is not tilted toward the quiet channels.
    scaled = centred / (float(centred.std()) or 1.0)
    labels = torch.arange(len(both)) < len(positive)
    model = LogisticRegression(class_weight="balanced", max_iter=1000)
    return torch.from_numpy(model.fit(scaled.numpy(), labels.numpy()).coef_[0])
