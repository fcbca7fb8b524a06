"""`probe`: how well a linear classifier reads the concept at each block."""

import warnings
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from steerlens.data import Pairs
from steerlens.data.relations import Flags, Relations
from steerlens.drawing import Canvas, probe_figure, table_html
from steerlens.engine.pooling import Layers
from steerlens.engine.reading import Pool, Reading
from steerlens.errors import InputError, SteerlensWarning, check_count
from steerlens.fitting.extraction import PairActivations, pair_activations
from steerlens.fitting.extraction.directions import with_norm_of
from steerlens.fitting.probing.accuracy import balanced_accuracy, cross_validated, relations_of
from steerlens.fitting.probing.fitted import Probe
from steerlens.models import Model
from steerlens.progress import progress
from steerlens.sites import DEFAULT_SITE, Site
from steerlens.stats.folds import Fold, make_folds, shuffled
from steerlens.stats.intervals import Interval
from steerlens.stats.resampling import Replicates, Resampler
from steerlens.vectors import SteeringVector, VectorSet

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_TOKEN_GAP_LIMIT = 0.2
_SMALL_FIT = 2_000_000  # Activations in one block, below which threads only slow a fit down.


@dataclass(frozen=True, repr=False, eq=False)
class ProbeResult:
    """`.table` has a row per block. Accuracy is balanced, so chance is always 0.5.

    `result[block]` is that block's `Probe`, fitted on all the texts.

    Attributes:
        held_out: what the test texts share with no training text.
        token_gap: how far the sides differ in the tokens read, from 0 (not at all) to 1 (wholly).
    """

    table: pd.DataFrame
    held_out: str
    token_gap: float
    probes: dict[int, Probe]
    _n_layers: int

    def __getitem__(self, block: int) -> Probe:
        return self.probes[self.vectors[block].layer]

    @property
    def vectors(self) -> VectorSet:
        """Each probe's direction."""
        return VectorSet([kept.vector for kept in self.probes.values()], self._n_layers)

    @property
    def tokens_differ(self) -> bool:
        """Whether the tokens that were read may alone account for the accuracy."""
        return self.token_gap > _TOKEN_GAP_LIMIT

    @property
    def note(self) -> str:
        """What was measured, and any reason for caution."""
        note = f"Balanced accuracy with {self.held_out} held out. Intervals are 95 %."
        return f"{note} {_token_caution(self.token_gap)}" if self.tokens_differ else note

    def plot(self, *, ax: "Axes | None" = None, caption: bool = True) -> "Figure":
        """Draw accuracy and its control by block, above the contrast unless `ax` is given."""
        return probe_figure(self.table, self.note, Canvas(ax, caption))

    def __repr__(self) -> str:
        accuracy, widest = self.table["accuracy"], self.table["contrast"].idxmax()
        caution = ", the sides differ at the token read" if self.tokens_differ else ""
        return (
            f"ProbeResult({len(self.table)} blocks, accuracy {accuracy.min():.2f} to "
            f"{accuracy.max():.2f}, largest contrast at block {self.table['layer'][widest]}"
            f"{caution})"
        )

    def _repr_html_(self) -> str:
        return table_html(self.table.round(4), title=repr(self), note=self.note)


def probe(
    model: Model,
    pairs: Pairs,
    *,
    layers: Layers = None,
    site: Site = DEFAULT_SITE,
    pool: Pool = "last",
    seed: int = 0,
    batch_size: int | None = None,
) -> ProbeResult:
    """Cross-validate a standardised logistic regression on each block's residual.

    Pairs, twins, duplicates and groups, such as a template's, are held out whole.
    `pool` chooses the tokens read, as in `extract`; `seed` draws the folds and the control.
    """
    check_count("seed", seed, 0)
    read = pair_activations(
        model, pairs, layers=layers, site=site, pool=pool, batch_size=batch_size
    )
    return probe_activations(read, pairs, seed)


def probe_activations(read: PairActivations, pairs: Pairs, seed: int) -> ProbeResult:
    """`probe`, for activations that are already at hand."""
    rng = np.random.default_rng(seed)
    related, folds = split(pairs, read.readings, rng)
    resampler, labels = Resampler.of(related), related.positive
    labelings = [labels, shuffled(labels, folds, rng)]
    threads = 1 if read.values[:, 0].numel() < _SMALL_FIT else None
    rows, probes = [], {}
    with threadpool_limits(threads), progress(len(read.layers), "Probing") as bar:
        for index, layer in enumerate(read.layers):
            features = read.values[:, index].double().numpy()
            real, control = _accuracies(features, labelings, folds, resampler)
            probes[layer] = _fitted(read, index, features, labels)
            rows.append(
                {"layer": layer}
                | cross_validated(resampler, real).columns("accuracy")
                | {"control_accuracy": control[0]}
                | _contrast(features, labels, resampler).columns("contrast")
            )
            bar.update()
    unit = "pairs" if pairs.paired else "texts"
    factors = len(related.factors)
    held_out = {0: unit, 1: "whole groups"}.get(factors, f"whole groups of {factors} factors")
    result = ProbeResult(pd.DataFrame(rows), held_out, _token_gap(read), probes, read.n_layers)
    if result.tokens_differ:
        warnings.warn(_token_caution(result.token_gap), SteerlensWarning, stacklevel=3)
    return result


def split(
    pairs: Pairs, readings: list[Reading], rng: np.random.Generator
) -> tuple[Relations, list[Fold]]:
    """Return the texts' relations and the folds for a probe, or raise if these pairs allow none."""
    # A recovered template may be too sparse to hold out. Groups that the caller gave must hold.
    for candidate in (pairs.with_template_groups(), pairs):
        related = relations_of(candidate, readings)
        if folds := make_folds(related, rng):
            return related, folds
    if pairs.groups is not None:
        raise InputError(
            "Holding these groups out leaves nothing to train on. Give each factor at least two "
            "labels that cross the other factors', or leave the groups out."
        )
    raise InputError(
        "A probe needs at least two different texts on each side, in pairs that share no text. "
        "Add some, or pass paired=False to Pairs if texts recur from pair to pair."
    )


def _accuracies(
    features: Float[np.ndarray, "text d_model"],
    labelings: list[Flags],
    folds: list[Fold],
    resampler: Resampler,
) -> list[Replicates]:
    """The held-out balanced accuracy for each labelling."""
    correct = np.zeros((len(labelings), len(features)))
    for train, test in folds:
        scaled = StandardScaler().fit(features[train]).transform(features)
        for hits, labels in zip(correct, labelings, strict=True):
            hits[test] = _predict(scaled[train], labels[train], scaled[test]) == labels[test]
    return [
        balanced_accuracy(resampler, hits, labels)
        for hits, labels in zip(correct, labelings, strict=True)
    ]


def _contrast(
    features: Float[np.ndarray, "text d_model"], labels: Flags, resampler: Resampler
) -> Interval:
    """The length of the mean difference, as a share of the activations' mean length."""
    difference = resampler.means(features, labels) - resampler.means(features, ~labels)
    typical = resampler.means(np.linalg.norm(features, axis=1))
    return resampler.norm_interval(difference / typical[:, None])


def _fitted(
    read: PairActivations, index: int, features: Float[np.ndarray, "text d_model"], labels: Flags
) -> Probe:
    scaler = StandardScaler().fit(features)
    classifier = _regression().fit(scaler.transform(features), labels)
    weights = classifier.coef_[0] / scaler.scale_
    difference = features[labels].mean(0) - features[~labels].mean(0)
    vector = SteeringVector(
        with_norm_of(torch.from_numpy(weights), torch.from_numpy(difference)),
        read.places[index].layer,
        site=read.places[index].site,
        resid_norm=read.block_norms[index],
        method="probe",
        **read.origin,
    )
    centre, intercept = tuple(scaler.mean_.tolist()), float(classifier.intercept_[0])
    return Probe(vector, centre, tuple(weights.tolist()), intercept)


def _regression() -> LogisticRegression:
    return LogisticRegression(class_weight="balanced", max_iter=2000)


def _predict(
    train: Float[np.ndarray, "train d_model"],
    labels: Flags,
    test: Float[np.ndarray, "test d_model"],
) -> Flags:
    if len(set(labels)) == 1:  # Shuffling can leave a very small training set with one label.
        return np.full(len(test), labels[0])
    return _regression().fit(train, labels).predict(test)


def _token_gap(read: PairActivations) -> float:
    """The total variation distance between the two sides' tokens."""
    tokens, count = [reading.tokens for reading in read.readings], int(read.positive.sum())
    plus, minus = Counter(tokens[:count]), Counter(tokens[count:])
    return sum(abs(plus[t] / count - minus[t] / (len(tokens) - count)) for t in plus | minus) / 2


def _token_caution(gap: float) -> str:
    return (
        f"The sides already differ at the token read, in {gap:.0%} of texts, so the probe may read "
        "only that token. End the texts alike, for example with a period, and read there."
    )
