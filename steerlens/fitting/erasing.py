"""Taking something out: all that predicts a label (LEACE; Belrose et al., 2023), or whole parts."""

from collections.abc import Iterable
from typing import Literal, cast

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from steerlens.data import Labelled, Pairs
from steerlens.data.texts import as_list
from steerlens.engine.activations import Texts, listed_texts
from steerlens.engine.levels import ready
from steerlens.engine.pooling import Layers, pooled_batches, resolve_places
from steerlens.engine.reading import Pool, labelled_readings, origin
from steerlens.errors import InputError, check_count
from steerlens.models import Model, adapt
from steerlens.sites import DEFAULT_SITE, Component, Site
from steerlens.steering import UNSTEERED, Erase, Intervention, Positions
from steerlens.steering.edit import Edit
from steerlens.steering.operation import Reference
from steerlens.steering.operations import KnockOut
from steerlens.vectors import SteeringVector

Square = Float[Tensor, "width width"]
Thin = Float[Tensor, "column width"]

_ROUNDING = 1e-6  # of the activations' size; texts that differ by less are alike
_NO_CORRELATION = 1e-7


def eraser(
    model: Model,
    data: Labelled | Pairs,
    layer: int | Iterable[int] | Literal["all"],
    *,
    site: Site = DEFAULT_SITE,
    pool: Pool = "last",
    positions: Positions | None = None,
    batch_size: int | None = None,
) -> Intervention:
    """Return the least change after which no linear probe reads these texts' labels at `layer`.

    Several blocks take a pass each, since each is fitted with the earlier ones applied.

    Args:
        pool: The tokens from which the labels are to be unreadable, as in `extract`.
        positions: The tokens that it edits. By default, all but the massive ones.
    """
    adapter, data = adapt(model), Labelled.of(data)
    data.check_classes(1, "An eraser")
    places = resolve_places(adapter, cast(Layers, layer), site)
    read = labelled_readings(adapter, data, pool)
    labels, erasing, as_read = label_columns(data), UNSTEERED, dict(enumerate(read))
    for place in places:
        moments = JointMoments(adapter.width(place), labels.shape[1])
        for batch in pooled_batches(adapter, read, [place], batch_size, steering=erasing):
            moments.add(batch.values[:, 0], labels[batch.indices])
            as_read.update(zip(batch.indices, batch.readings, strict=True))
        if (solved := leace(moments)) is None:
            continue
        readers, writers, rank = solved
        source = origin(adapter, data, list(as_read.values()), pool)
        vectors = [
            SteeringVector(row, place.layer, site=site, method="leace", **source) for row in writers
        ]
        erase = Erase(tuple(vectors), readers, moments.mean, rank)
        edit = Edit.of(erase, (place.layer,), (site,), positions)
        erasing += Intervention.of([edit]).fitted_to(adapter)
    if not erasing.edits:
        raise InputError(
            "The activations there do not vary with the labels, so there is nothing to erase. "
            "Choose a later block, or other tokens."
        )
    return erasing


def label_columns(data: Labelled) -> Float[Tensor, "text column"]:
    """The numbers, or whether a text is of each class but the first, standardised."""
    targets = torch.from_numpy(data.targets)
    columns = (targets[:, None] if data.classes is None else F.one_hot(targets)[:, 1:]).double()
    return (columns - columns.mean(0)) / columns.std(0)


class JointMoments:
    """The activations' mean and covariance, and their covariance with centred labels.

    The sums are in float64, and about the first batch's mean, which keeps a large one from
    swamping a small variance.
    """

    def __init__(self, width: int, columns: int) -> None:
        self.count = 0
        self._shift, self._sum = torch.zeros(2, width, dtype=torch.float64, device="cpu")
        self._squares = torch.zeros(width, width, dtype=torch.float64, device="cpu")
        self._products = torch.zeros(columns, width, dtype=torch.float64, device="cpu")

    def add(self, rows: Float[Tensor, "text width"], labels: Float[Tensor, "text column"]) -> None:
        if not self.count:
            self._shift = rows.double().mean(0)
        shifted = rows.double() - self._shift
        self.count += len(rows)
        self._sum += shifted.sum(0)
        self._squares.addmm_(shifted.T, shifted)
        self._products.addmm_(labels.T, shifted)

    @property
    def mean(self) -> Float[Tensor, " width"]:
        return self._shift + self._sum / self.count

    @property
    def covariance(self) -> Square:
        offset = self._sum / self.count
        return self._squares / self.count - offset.outer(offset)

    @property
    def with_labels(self) -> Thin:
        return self._products / self.count


def leace(moments: JointMoments) -> tuple[Thin, Thin, int] | None:
    """The readers, the writers and their rank, or None if there is nothing to erase.

    Once the activations are whitened, it removes the span of their covariance with the labels.
    """
    covariance = moments.covariance
    if covariance.trace().clamp(min=0).sqrt() <= _ROUNDING * moments.mean.norm():
        return None
    root = torch.linalg.cholesky(_shrunk(covariance, moments.count))
    whitened = torch.linalg.solve_triangular(root, moments.with_labels.T, upper=False)
    left, correlations, right = torch.linalg.svd(whitened, full_matrices=False)
    if not (kept := correlations > _NO_CORRELATION).any():
        return None
    # Unlike the singular vectors, this product has no free signs, so a second fit gives the same.
    span = left[:, kept] @ right[kept]
    readers = torch.linalg.solve_triangular(root.T, span, upper=True)
    return readers.T, (root @ span).T, int(kept.sum())


def _shrunk(covariance: Square, count: int) -> Square:
    """Toward the identity, by Bodnar, Gupta and Parolya's rule, as LEACE's authors do.

    The weight is over 1 / `count`, so this has an inverse even with fewer texts than coordinates.
    """
    trace, width = covariance.trace(), len(covariance)
    unevenness = (covariance.square().sum() - trace**2 / width).clamp(min=0)
    weight = (trace**2 / count / unevenness).clamp(max=1)
    shrunk = (1 - weight) * covariance
    shrunk.diagonal().add_(weight * trace / width)
    return shrunk


def knock_out(
    model: Model,
    parts: str | Iterable[str],
    texts: Texts | None = None,
    *,
    positions: Positions | None = None,
) -> Intervention:
    """Return an intervention that sets these parts to zero, or to their mean on `texts`.

    Its random control is as many other parts of the same kinds.

    Args:
        parts: Names such as "head 9.6", "attention 9" or "mlp 10", which are the index of the
            tables of `writers` and `readers`.
        positions: As in `Intervention`. By default, every token but the massive ones.
    """
    adapter = adapt(model)
    names = [parts] if isinstance(parts, str) else as_list(parts, "The parts")
    if not names:
        raise InputError("There are no parts to knock out. Give a name such as 'head 9.6'.")
    reference = None if texts is None else Reference(tuple(listed_texts(adapter, texts)))
    edits = []
    for part in dict.fromkeys(map(Component.named, names)):
        check_count(f"In {part}, the head", part.head or 0, 0, adapter.n_heads - 1)
        operation = KnockOut(str(part), adapter.n_heads, reference=reference)
        edits.append(Edit.of(operation, (part.place.layer,), (part.place.site,), positions))
    return ready(adapter, Intervention.of(edits))
