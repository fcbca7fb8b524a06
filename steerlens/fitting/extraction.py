"""Steering vectors from contrasting texts, and the norms that give them a strength."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from steerlens.data import Labelled, Pairs
from steerlens.data.texts import as_texts
from steerlens.data.tokenizing import encode
from steerlens.engine import Request, run
from steerlens.engine.likelihoods import likelihood_slopes
from steerlens.engine.pooling import Features, Layers, block_norms, pooled_batches, resolve_places
from steerlens.engine.reading import Pool, Reading, labelled_readings, origin, pair_readings
from steerlens.errors import InputError, check_choice
from steerlens.models import Model, adapt
from steerlens.progress import progress
from steerlens.sites import DEFAULT_SITE, Place, Site
from steerlens.steering import UNSTEERED, Intervention
from steerlens.vectors import SteeringVector, VectorSet
from steerlens.vectors.fitting import as_vectors, fitted

PerBlock = Float[Tensor, "layer d_model"]
Side = Float[Tensor, "text d_model"]
Direction = Float[Tensor, " d_model"]
Fit = Callable[[Side, Side], Direction]
MethodName = Literal["mean_diff", "whitened", "pca", "logistic", "gradient"]
Extractor = MethodName | Fit
Calibrated = TypeVar("Calibrated", SteeringVector, VectorSet)


def halves(pairs: Pairs) -> Int[Tensor, " text"]:
    """Assign each text to half 0 or 1, which share no pair, twin or group, or to neither (2)."""
    half = torch.full((len(pairs.positive) + len(pairs.negative),), 2, device="cpu")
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
        self._sums = torch.zeros(3, 2, *shape, dtype=torch.float64, device="cpu")
        self._squares = torch.zeros(shape, dtype=torch.float64, device="cpu")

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
        direction = torch.as_tensor(method(positive.clone(), negative.clone()), device="cpu")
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
    labels = torch.arange(len(both), device="cpu") < len(positive)
    model = LogisticRegression(class_weight="balanced", max_iter=1000)
    return torch.from_numpy(model.fit(scaled.numpy(), labels.numpy()).coef_[0])


@dataclass(frozen=True)
class LabelledActivations:
    """Every text's pooled activation. Of pairs, the positive texts come first."""

    data: Labelled
    places: list[Place]
    values: Features
    block_norms: list[float]
    read_norms: Float[Tensor, " place"]
    """The residual stream's mean norm at the tokens read, which is the study's block norm."""
    readings: list[Reading]
    origin: dict[str, Any]
    """The fields for a vector that is made from these."""
    n_layers: int

    @property
    def layers(self) -> list[int]:
        return [place.layer for place in self.places]

    @property
    def positive(self) -> Bool[Tensor, " text"]:
        """Where there are two classes, which texts are of the second."""
        return torch.from_numpy(self.data.targets == 1)


def labelled_activations(
    model: Model,
    data: Labelled | Pairs,
    *,
    layers: Layers = None,
    site: Site = DEFAULT_SITE,
    pool: Pool = "last",
    steering: Intervention = UNSTEERED,
    batch_size: int | None = None,
) -> LabelledActivations:
    """Return the activations that `extract` averages and `probe` fits. Attachments are ignored."""
    adapter, data = adapt(model), Labelled.of(data)
    places, read = resolve_places(adapter, layers, site), labelled_readings(adapter, data, pool)
    values = torch.empty(
        len(read), len(places), adapter.width(places[0]), dtype=torch.float32, device="cpu"
    )
    norms: dict[int, Tensor] = {}
    for batch in pooled_batches(adapter, read, places, batch_size, steering=steering, norms=True):
        values[batch.indices] = batch.values
        norms.update(zip(batch.indices, batch.token_norms, strict=True))
        for index, reading in zip(batch.indices, batch.readings, strict=True):
            read[index] = reading
    at_tokens_read = [text[list(read[index].span)].mean(0) for index, text in norms.items()]
    return LabelledActivations(
        data,
        places,
        values,
        block_norms(list(norms.values())),
        torch.stack(at_tokens_read).double().mean(0),
        read,
        origin(adapter, data, read, pool),
        adapter.n_layers,
    )


def extract(
    model: Model,
    pairs: Pairs,
    *,
    layers: Layers = None,
    site: Site = DEFAULT_SITE,
    method: Extractor = "mean_diff",
    pool: Pool = "last",
    batch_size: int | None = None,
) -> VectorSet:
    """Return a steering vector for each of `layers` (default: all), from one pass over the texts.

    Args:
        site: Where in each block to read, and later to steer.
        method: "mean_diff", "whitened", "pca", "logistic", "gradient", or a function from one
            block's positive and negative activations to a vector. The named methods all have the
            mean difference's norm.
        pool: Read the "last" token, the token at an index, or the mean over the "response", a slice
            or some `Tokens`. A list has an index or a mask for each text.
    """
    adapter = adapt(model)
    if not callable(method):
        check_choice("method", method, get_args(MethodName))
    blocks, read = resolve_places(adapter, layers, site), pair_readings(adapter, pairs, pool)
    positive, half = torch.arange(len(read), device="cpu") < len(pairs.positive), halves(pairs)
    shape = (len(blocks), adapter.width(blocks[0]))
    moments, gradients = Moments(positive, half, shape), Moments(positive, half, shape)
    streams = method in ("mean_diff", "gradient")
    kept = None if streams else torch.empty(len(read), *shape, dtype=torch.float32, device="cpu")
    token_norms: list[torch.Tensor] = []
    as_read = dict(enumerate(read))
    for batch in pooled_batches(adapter, read, blocks, batch_size, norms=True):
        moments.add(batch.indices, batch.values)
        token_norms += batch.token_norms
        as_read.update(zip(batch.indices, batch.readings, strict=True))
        if kept is not None:
            kept[batch.indices] = batch.values
    if method == "gradient":
        requests = [Request(text.ids[:1], continuation=text.ids[1:]) for text in read]
        with progress(len(read), "Gradients") as bar:
            for indices, slopes in run(adapter, requests, likelihood_slopes(blocks), batch_size):
                gradients.add(indices, slopes)
                bar.update(len(indices))

    def directions(part: int | None) -> PerBlock:
        if method == "gradient":
            return with_norm_of(gradients.difference(part), moments.difference(part))
        if kept is None:
            return moments.difference(part)
        chosen = torch.ones_like(positive) if part is None else half == part
        sides = kept[chosen & positive].unbind(1), kept[chosen & ~positive].unbind(1)
        return torch.stack(
            [fit(method, *block, pairs.paired) for block in zip(*sides, strict=True)]
        )

    labels = origin(adapter, pairs, list(as_read.values()), pool)
    labels["method"] = method if isinstance(method, str) else getattr(method, "__name__", "custom")
    vectors = vectors_of(blocks, directions, moments, block_norms(token_norms), labels)
    return VectorSet(vectors, adapter.n_layers)


def mean_differences(read: LabelledActivations, pairs: Pairs, norms: Sequence[float]) -> VectorSet:
    """`extract`'s default vectors, from activations that are at hand, with these block norms."""
    moments = Moments(read.positive, halves(pairs), (len(read.places), read.values.shape[-1]))
    moments.add(range(len(read.values)), read.values)
    labels = read.origin | {"method": "mean_diff"}
    return VectorSet(
        vectors_of(read.places, moments.difference, moments, norms, labels), read.n_layers
    )


def vectors_of(
    places: Sequence[Place],
    directions: Callable[[int | None], PerBlock],
    moments: Moments,
    norms: Sequence[float],
    labels: Mapping[str, Any],
) -> list[SteeringVector]:
    """`directions` gives them for one half of the texts, or for None all of them."""
    agreement = [None] * len(places)
    if moments.splits:
        cosines = torch.cosine_similarity(directions(0), directions(1), eps=1e-30)
        agreement = cosines.clamp(-1, 1).tolist()
    each = zip(places, directions(None), norms, moments.std(), agreement, strict=True)
    return [
        SteeringVector(values, layer, site=site, resid_norm=norm, std=std, split_half=cos, **labels)
        for (layer, site), values, norm, std, cos in each
    ]


def calibrate(
    model: Model, vec: Calibrated, texts: Pairs | Iterable[str] | None = None
) -> Calibrated:
    """Return `vec` with the same values, as a vector of `model` that has a strength.

    The block's norm is measured on `texts`; by default, the built-in sentiment sentences.
    """
    adapter = adapt(model)
    vectors = [fitted(adapter, vector.replace(model=adapter.name)) for vector in as_vectors(vec)]
    source = Pairs.builtin("sentiment") if texts is None else texts
    if isinstance(source, Pairs):
        source = [text.without(source.unread_suffix) for text in source.texts]
    read = [Reading(ids, range(1), len(ids)) for ids in encode(adapter, as_texts(source, "text"))]
    batches = pooled_batches(adapter, read, [vector.place for vector in vectors], norms=True)
    norms = block_norms([text for batch in batches for text in batch.token_norms])
    calibrated = [
        vector.replace(resid_norm=norm, architecture=adapter.architecture, n_heads=adapter.n_heads)
        for vector, norm in zip(vectors, norms, strict=True)
    ]
    if isinstance(vec, SteeringVector):
        return calibrated[0]
    return VectorSet(calibrated, n_layers=adapter.n_layers)
