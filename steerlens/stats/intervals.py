"""The one source of intervals: how far a statistic moves when what was sampled is reweighed.

    resampler = Resampler.of(pairs.relations())
    resampler.intervals(resampler.means(values))             # many columns at once
    resampler.interval([auroc(w) for w in resampler.weights])  # any statistic of weights

The weights are Fay's balanced repeated replication: each replicate raises half of the clusters and
lowers the others, by the rows of a Hadamard matrix. For a mean that gives the textbook standard
error exactly, it also suits ranks and ratios, and no replicate loses a cluster or a class.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from scipy import linalg, sparse, special, stats

from steerlens.data.relations import Relations

Labels = Int[np.ndarray, " row"]
Replicates = Float[np.ndarray, "replicate *column"]
"""A statistic under each row of `Resampler.weights`. The first is the estimate."""
Columns = Float[np.ndarray, "*column"]

_TAIL = 0.025
_ONE_SIDED = special.ndtri(1 - 2 * _TAIL) / special.ndtri(1 - _TAIL)
_STEP = 0.5  # how far a replicate moves a cluster's weight from 1
NUDGE = 0.01  # how far a replicate moves the estimate toward one prompt's gap between halves
_FALSE_DISCOVERIES = 0.05
_MOST_CLUSTERS = 127  # More are dealt into this many, which leaves ample degrees of freedom.


class Interval(NamedTuple):
    """An estimate with its 95 % interval. The bounds are NaN if only one thing was sampled."""

    estimate: float
    low: float
    high: float

    @classmethod
    def of(cls, row: Any, name: str) -> Self:
        """From a table's row that has its `columns`."""
        return cls(*(float(row[name + end]) for end in ("", "_low", "_high")))

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    def __format__(self, style: str) -> str:
        """`f"{interval:.2f}"` gives 0.52 [0.41, 0.63]."""
        if not style:
            return str(self)
        estimate, low, high = (format(number, style) for number in self)
        return estimate if math.isnan(self.low) else f"{estimate} [{low}, {high}]"

    def columns(self, name: str) -> dict[str, float]:
        """The three numbers as table columns: `name`, `name_low` and `name_high`."""
        return {name: self.estimate, f"{name}_low": self.low, f"{name}_high": self.high}


UNKNOWN = Interval(math.nan, math.nan, math.nan)


def greatest(intervals: Iterable[Interval]) -> Interval:
    """The greatest of a few quantities. Any of them may be it, so each bound is the greatest."""
    return Interval(*np.max(list(intervals), axis=0).tolist())


def least(intervals: Iterable[Interval]) -> Interval:
    """The least of a few quantities, as in `greatest`."""
    return Interval(*np.min(list(intervals), axis=0).tolist())


class Resampler:
    """Reweighs rows by what was sampled.

    Args:
        factors: Each has a label for every row, and the rows of one label were sampled together.
            Several factors are crossed, as contexts are with contrasts, or prompts with the draws
            of a control. If one has a single label, every interval's bounds are NaN.
        splits: For a `Method`, the split behind each further replicate that follows `weights`'.
    """

    def __init__(self, *factors: ArrayLike, splits: ArrayLike = ()) -> None:
        self._splits = np.asarray(splits)
        labels = np.stack([np.unique(factor, return_inverse=True)[1] for factor in factors])
        self._factors = [_Clusters(row) for row in labels]
        self._sources = list(self._factors)
        if len(factors) > 1:
            self._sources.append(_Clusters(_cells(labels)))

    @classmethod
    def independent(cls, rows: int) -> Self:
        """For rows that were sampled one by one, such as prompts."""
        return cls(np.arange(rows))

    @classmethod
    def of(cls, relations: Relations) -> Self:
        """For a row per text, the positive ones first."""
        return cls(*sampled_factors(relations))

    @cached_property
    def weights(self) -> Float[np.ndarray, "replicate row"]:
        """Positive weights. The first replicate weighs all rows alike."""
        varied = [source.weights[:, source.labels] for source in self._sources]
        return np.concatenate([np.ones_like(varied[0][:1]), *varied])

    def means(self, values: ArrayLike, among: Bool[np.ndarray, " row"] | None = None) -> Replicates:
        """The mean over axis 0 under each of `weights`, of all rows or of those `among`."""
        table = np.asarray(values, dtype=float)
        chosen = np.ones(len(table), bool) if among is None else among
        flat = table.reshape(len(table), -1)[chosen]
        means = [flat.mean(0, keepdims=True)]
        means += [source.means(flat, chosen) for source in self._sources]
        return np.concatenate(means).reshape(-1, *table.shape[1:])

    def intervals(
        self,
        replicates: ArrayLike,
        low: float = -math.inf,
        high: float = math.inf,
        *,
        unseen: float = 0,
        biased: bool = False,
    ) -> Float[np.ndarray, "3 *column"]:
        """Each column's estimate, lower bound and upper bound.

        Args:
            low, high: The range of what is possible.
            unseen: The size of an event that these data may have missed. The interval leaves room
                for as many of them as could go unseen.
            biased: Whether noise shifts the statistic, as it shrinks a correlation. The interval
                is then centred on the corrected value, and still reaches the estimate.
        """
        values = np.asarray(replicates, dtype=float)
        estimate = values[0].clip(low, high)
        if self.fewest < 2:
            return np.stack([estimate, estimate * math.nan, estimate * math.nan])
        variance, critical = self._uncertainty(values)
        reach = critical * np.sqrt(variance)
        # Toward a long tail, the variance grows with the value. As in Wilson's interval, the bound
        # is where that greater variance puts it. The other side is not shortened: one outlier
        # looks like a long tail too.
        pull = critical**2 * self._skew(values) / 2
        # Between two limits, the variance also falls again as the value nears the other limit.
        limited = math.isfinite(high - low)
        leeway = np.maximum((estimate - low) * (high - estimate), 1e-12) if limited else math.inf
        bend = 1 + reach**2 / leeway
        stretched = np.maximum((np.abs(pull) + np.sqrt(pull**2 + bend * reach**2)) / bend, reach)
        room = unseen * unseen_share(self.fewest)
        below = np.maximum(np.where(pull < 0, stretched, reach), room)
        above = np.maximum(np.where(pull > 0, stretched, reach), room)
        if math.isfinite(low) and math.isinf(high):
            # A few draws of a positive quantity hide its long tail. A log scale allows for that,
            # up to a factor of e², past which it would explode.
            height = np.maximum(estimate - low, np.finfo(float).tiny)
            above = np.maximum(above, height * np.expm1(np.minimum(above, 2 * height) / height))
            below = height * -np.expm1(-np.minimum(below, 50 * height) / height)
        centre = (estimate - self._bias(values)).clip(low, high) if biased else estimate
        bounds = np.minimum(centre - below, estimate), np.maximum(centre + above, estimate)
        return np.stack([estimate, *bounds]).clip(low, high)

    def interval(self, replicates: ArrayLike, *limits: float, **options: Any) -> Interval:
        """`intervals`, for one column."""
        return Interval(*self.intervals(replicates, *limits, **options).tolist())

    def share_intervals(self, replicates: ArrayLike) -> Float[np.ndarray, "3 *column"]:
        """`intervals` from 0 to 1, which stay open at both ends.

        No data rule out a kind of group that is too rare to have been drawn.
        """
        estimate, low, high = self.intervals(np.asarray(replicates).round(12), 0, 1)
        room = unseen_share(self.fewest)
        return np.stack([estimate, np.minimum(low, 1 - room), np.maximum(high, room)])

    def share_interval(self, replicates: ArrayLike) -> Interval:
        """`share_intervals`, for one column."""
        return Interval(*self.share_intervals(replicates).tolist())

    def ratio_interval(self, top: Replicates, bottom: Replicates) -> Interval:
        """Fieller's interval: the ratios r for which `top` − r · `bottom` may be zero.

        The bounds are NaN if `bottom` may be zero, since then they enclose nothing.
        """
        ratio = float(top[0] / bottom[0]) if bottom[0] else math.nan
        if self.fewest < 2 or math.isnan(ratio):
            return Interval(ratio, math.nan, math.nan)
        residual = top - ratio * bottom
        if np.allclose(residual, 0, atol=1e-12 * abs(top[0])):
            return Interval(ratio, ratio, ratio)
        # The variance of residual − step · bottom is a quadratic in the step from the estimate.
        scale = residual.std() / (bottom.std() or 1)
        columns = np.stack([residual, bottom, residual + scale * bottom], axis=1)
        variances, criticals = self._uncertainty(columns)
        joint = variances[2] - variances[0] - scale**2 * variances[1]
        covariance = joint / (2 * scale)
        squared = criticals.max() ** 2
        curvature = bottom[0] ** 2 - squared * variances[1]
        if curvature <= 0:
            return Interval(ratio, math.nan, math.nan)
        centre = ratio - squared * covariance / curvature
        reach = math.sqrt((centre - ratio) ** 2 + squared * variances[0] / curvature)
        return Interval(ratio, float(centre - reach), float(centre + reach))

    def norm_interval(self, vectors: Float[np.ndarray, "replicate width"]) -> Interval:
        """The estimate's length, with an interval for the length of the true vector.

        Noise in every coordinate adds to the squared length, so the lower bound has it taken out.
        """
        lengths = np.linalg.norm(vectors, axis=1)
        length = float(lengths[0])
        if self.fewest < 2:
            return Interval(length, math.nan, math.nan)
        if not length:
            return Interval(0.0, 0.0, 0.0)
        spreads = [variance.sum() for variance in self._variances(vectors)]
        noise = max(float(self._combined(spreads)), 0)
        noisy = min(noise / length**2, 1)
        variance, critical = self._uncertainty(vectors @ vectors[0] / length)
        high = length + float(critical * np.sqrt(variance))
        # The part of the length that is noise varies half as much as a fixed direction does. It
        # also keeps the upper bound from missing, which leaves the lower one all of the 5 %.
        variance = variance * (1 - noisy / 2)
        critical = critical * (1 - noisy * (1 - _ONE_SIDED))
        shortest = max(length - critical * math.sqrt(variance), 0)
        low = math.sqrt(max(shortest**2 - max(noise - variance, 0), 0))
        return Interval(length, low, high)

    def p_values(self, replicates: ArrayLike) -> Columns:
        """For "each column is zero", by the same Student's t as the interval."""
        values = np.asarray(replicates, dtype=float)
        if self.fewest < 2:
            return np.ones_like(values[0])
        variance, critical = self._uncertainty(values)
        freedom = np.where(variance > 0, special.stdtridf(1 - _TAIL, critical), self.fewest - 1)
        error = np.maximum(np.sqrt(variance), np.finfo(np.float32).tiny)
        return 2 * special.stdtr(freedom, -np.abs(values[0]) / error)

    @property
    def fewest(self) -> int:
        """How many labels the smallest factor has."""
        return min(factor.count for factor in self._factors)

    def _changes(self, replicates: Replicates) -> list[Replicates]:
        """For each source, how far its replicates lie from the estimate."""
        ends = np.cumsum([len(source.weights) for source in self._sources])
        return np.split(replicates[1:] - replicates[0], ends)[:-1]

    def _influences(self, replicates: Replicates) -> list[Float[np.ndarray, "cluster *column"]]:
        return list(map(_Clusters.influences, self._sources, self._changes(replicates)))

    def _variances(self, replicates: Replicates) -> list[Columns]:
        return [np.square(influences).sum(0) for influences in self._influences(replicates)]

    @property
    def _spare_freedom(self) -> int:
        """The cells' degrees of freedom that no factor takes."""
        return self._sources[-1].count - 1 - sum(factor.count - 1 for factor in self._factors)

    def _shared(self, by_source: Sequence[Columns]) -> Columns:
        """The part that comes from single cells, which every factor's figure also contains.

        It is the residual of an analysis of variance.
        """
        if self._spare_freedom < 1:  # One factor, or factors that are nested.
            return by_source[-1]
        *factors, cells = (
            figure * (source.count - 1)
            for source, figure in zip(self._sources, by_source, strict=True)
        )
        return (cells - sum(factors)) / self._spare_freedom

    def _combined(self, by_source: Sequence[Columns]) -> Columns:
        """The sum of the factors' figures, with what they share counted once."""
        shared = self._shared(by_source)
        return shared + sum(figure - shared for figure in by_source[: len(self._factors)])

    def _uncertainty(self, replicates: Replicates) -> tuple[Columns, Columns]:
        """The variance, and how many standard errors the interval reaches."""
        variances = self._variances(replicates)
        shared = np.maximum(self._shared(variances), 0)
        parts = [(shared, self._sources[-1].freedom)]
        for factor, variance in zip(self._factors, variances, strict=False):
            parts.append((np.maximum(variance - shared, 0), factor.freedom))
        if len(self._splits):
            parts.append(self._from_halves(replicates, sum(part for part, _ in parts)))
        total = np.sum([part for part, _ in parts], axis=0)
        with np.errstate(invalid="ignore", divide="ignore"):
            # Each part's t counts by its share of the variance (Cochran and Cox), which holds
            # up better than Satterthwaite's pooling when a factor has only five labels.
            critical = sum(part * special.stdtrit(df, 1 - _TAIL) for part, df in parts) / total
        return total, np.where(total > 0, critical, 0)

    def _from_halves(self, replicates: Replicates, rest: Any) -> tuple[Columns, float]:
        """The variance over draws of pairs. Products of two prompts' gaps leave their noise out.

        With the `rest`, it is taken to be at least its own standard error.
        """
        gaps = (replicates[-len(self._splits) :] - replicates[0]) / NUDGE
        by_split = [gaps[self._splits == split] for split in np.unique(self._splits)]
        squares = [
            (np.square(own.sum(0)) - np.square(own).sum(0)) / (len(own) * (len(own) - 1))
            for own in by_split
        ]
        least = np.maximum(stats.sem(squares, axis=0) - rest, 0)
        return np.maximum(np.mean(squares, axis=0), least), len(squares)

    def _skew(self, replicates: Replicates) -> Columns:
        """How fast the variance grows with the statistic."""
        influences = np.concatenate(self._influences(replicates)[: len(self._factors)])
        squares = np.square(influences)
        return (squares * influences).sum(0) / np.maximum(squares.sum(0), np.finfo(float).tiny)

    def _bias(self, replicates: Replicates) -> Columns:
        """The replicates add a known amount of noise, and so show what noise does on average."""
        biases = [
            change.mean(0) / _STEP**2 * (1 + 1 / (source.count - 1))
            for source, change in zip(self._sources, self._changes(replicates), strict=True)
        ]
        return self._combined(biases)


def discoveries(p_values: ArrayLike) -> Bool[np.ndarray, " test"]:
    """Which stand out, if 5 % of those may be false (Benjamini and Hochberg, 1995)."""
    return stats.false_discovery_control(np.nan_to_num(p_values, nan=1)) <= _FALSE_DISCOVERIES


def sampled_factors(relations: Relations) -> tuple[Labels, ...]:
    """The crossed factors of these texts or, without several that vary, their units."""
    varied = tuple(labels for labels in relations.factors if labels.min() < labels.max())
    if len(varied) > 1:
        return varied
    return (replace(relations, factors=varied or relations.factors).independent,)


class _Clusters:
    """One way to group the rows, with a weight for each group in each of its replicates."""

    def __init__(self, labels: Labels) -> None:
        self.count = int(labels.max()) + 1
        kept = min(self.count, _MOST_CLUSTERS)
        if kept < self.count:
            labels = np.random.default_rng(0).permutation(self.count)[labels] % kept
        self.labels = labels
        self._shares = np.bincount(labels) / len(labels)
        # A few large clusters among small ones count as fewer: as Kish's effective number if their
        # rows are all alike, and in full if they are not. This lies between the two.
        self.freedom = math.sqrt(kept / np.square(self._shares).sum()) - 1
        self._signs = _balanced_signs(kept)
        self.weights = 1 + _STEP * self._signs
        rows = np.arange(len(labels))
        self._members = sparse.csc_array((np.ones(len(labels)), labels, np.append(rows, len(rows))))

    def means(
        self, values: Float[np.ndarray, "chosen column"], chosen: Bool[np.ndarray, " row"]
    ) -> Float[np.ndarray, "replicate column"]:
        members = self._members if chosen.all() else self._members[:, chosen]
        sizes = np.bincount(self.labels, chosen)
        return self.weights @ (members @ values) / (self.weights @ sizes)[:, None]

    def influences(self, changes: Replicates) -> Float[np.ndarray, "cluster *column"]:
        """What each cluster adds to the statistic, scaled so that the squares sum to a variance.

        A large cluster draws the estimate toward itself, which the jackknife's scale undoes.
        """
        scales = math.sqrt(1 - 1 / len(self._shares)) / (1 - self._shares)
        return np.tensordot((self._signs * scales).T, changes, 1) / (len(changes) * _STEP)


@cache
def _balanced_signs(clusters: int) -> Float[np.ndarray, "replicate cluster"]:
    """Orthogonal columns of ±1, less each replicate's mean, so that the total weight stays."""
    signs = linalg.hadamard(2 ** max(clusters.bit_length(), 5))[:, 1 : clusters + 1]
    # Without this, the first replicate would raise every cluster, and others every second one.
    signs = signs * np.random.default_rng(0).choice([-1, 1], clusters)
    return signs - signs.mean(1, keepdims=True)


def _cells(labels: Int[np.ndarray, "factor row"]) -> Labels:
    """A label for each combination of the factors' labels."""
    cells = labels[0]
    for factor in labels[1:]:
        cells = np.unique(cells * (factor.max() + 1) + factor, return_inverse=True)[1]
    return cells


def unseen_share(count: int) -> float:
    """The largest share that a kind of case can have, and still be missed by `count` draws."""
    return 1 - _TAIL ** (1 / count)
