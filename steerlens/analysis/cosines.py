"""Cosines between vectors: `similarity`, and whether they predict the effect, in `retention`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float

from steerlens.drawing import Axes, Canvas, Figure, Shown, View
from steerlens.drawing.analyses import matrix_figure, retention_figure
from steerlens.errors import InputError, check_type
from steerlens.evaluation import SweepResult
from steerlens.stats.intervals import UNKNOWN, Interval, Resampler
from steerlens.storage.conditions import name_interventions
from steerlens.vectors import SteeringVector, VectorSet
from steerlens.vectors.checks import check_comparable
from steerlens.vectors.fitting import Vectors, as_vectors

SPARSE_KINDS = ("top_k", "one_bit", "random_k", "compressed", "trained")

Effects = Float[np.ndarray, "prompt variant 2"]
"""Each prompt's effect under each variant, and under that variant's dense vector."""
Ratios = Float[np.ndarray, "replicate variant"]


@dataclass(frozen=True, repr=False, eq=False)
class SimilarityResult(Shown):
    """`.table` is the matrix of cosines, indexed by name.

    Attributes:
        split_half: Each vector's cosine between two halves of its data, or NaN.
        ceiling: The cosine to expect of two vectors from separate data, if both estimated the same
            direction. Vectors from the same texts share their noise, and can exceed it.
    """

    table: pd.DataFrame
    split_half: pd.Series
    ceiling: pd.DataFrame

    def view(self) -> View:
        others = self.table.mask(np.eye(len(self.table), dtype=bool)).stack().dropna()
        a, b = others.abs().idxmax()
        said = f"The most aligned are {a!r} and {b!r}, at a cosine of {others[a, b]:.2f}."
        note = "In brackets is the ceiling: what two estimates of one direction would reach."
        if self.split_half.isna().all():
            note = "These vectors record no split-half cosine, so their ceiling is unknown."
        return View(f"{said} {note}", self._cells(" ").rename_axis("vector"))

    def plot(self, *, ax: Axes | None = None, caption: bool = True) -> Figure:
        """Draw the matrix, with each cosine and its ceiling written in."""
        canvas = Canvas(ax, caption, self.note)
        return matrix_figure(self.table, self._cells("\n"), "cosine", canvas)

    def _cells(self, space: str) -> pd.DataFrame:
        ceilings = self.ceiling.mask(np.eye(len(self.table), dtype=bool))
        brackets = ceilings.map(lambda most: "" if math.isnan(most) else f"{space}({most:.2f})")
        return self.table.map("{:z.2f}".format) + brackets


def similarity(named_vectors: Mapping[str, SteeringVector] | Vectors) -> SimilarityResult:
    """Return the cosine of every two vectors, from a dict of names, a list or a `VectorSet`."""
    vectors = as_vectors(named_vectors)  # type: ignore[arg-type]
    if len(vectors) < 2:
        raise InputError("similarity needs at least two vectors. Give a dict, a list or a set.")
    check_comparable(vectors, "compare")
    if isinstance(named_vectors, VectorSet):
        names = [f"block {vec.layer}" for vec in vectors]
    elif isinstance(named_vectors, Mapping):
        names = list(map(str, named_vectors))
    else:
        names = list(name_interventions(vectors))
    units = np.array([vec.unit.numpy() for vec in vectors], float)
    units /= np.linalg.norm(units, axis=1, keepdims=True)
    # A sparse vector keeps its dense parent's figure, which says nothing of its own noise.
    halves = np.array([vec.split_half if vec.kind == "dense" else None for vec in vectors], float)
    # By Spearman and Brown, this is the cosine between two vectors that each have all the data.
    reliability = 2 * halves.clip(0) / (1 + halves.clip(0))
    return SimilarityResult(
        pd.DataFrame((units @ units.T).clip(-1, 1), names, names),
        pd.Series(halves, names, name="split_half"),
        pd.DataFrame(np.sqrt(np.outer(reliability, reliability)), names, names),
    )


@dataclass(frozen=True, repr=False, eq=False)
class RetentionResult(Shown):
    """`.table` has a row per sparse variant and strength. Intervals are 95 % and resample prompts.

    `retained` is NaN where the dense effect's interval contains zero. `r` (Pearson's) and `slope`
    (through the origin) relate `retained` to `cosine` over the other rows.
    """

    table: pd.DataFrame
    r: Interval
    slope: Interval
    _effects: Effects

    def view(self) -> View:
        fits = {"a slope of": self.slope, "r =": self.r}
        known = " and ".join(f"{n} {fit:z.2f}" for n, fit in fits.items() if pd.notna(fit.estimate))
        finding = f"The share of the effect that is kept follows the cosine with {known}."
        said = []
        left_out = self.table[self.table["retained"].isna()]
        for row in left_out.drop_duplicates(["dense", "strength"]).itertuples():
            at = "" if pd.isna(row.strength) else f" at strength {row.strength:g}"
            said.append(
                f"The effect of {row.dense!r}{at} is not distinguishable from zero, so its "
                "variants have no retained share; use more prompts or a higher strength."
            )
        return View(finding if known else "There is no fit.", self.table, "retention", "", said)

    def estimate(self, statistic: Callable[[Ratios], np.ndarray]) -> Interval:
        """Resample a function of the retained shares, given with a column per row of `.table`."""
        known = self.table["retained"].notna().to_numpy()
        resampler = Resampler.independent(len(self._effects))
        shares = _ratios(resampler.means(self._effects))
        return resampler.interval(statistic(np.where(known, shares, np.nan)))

    def ratio_of_draws(self, drawn: list[int], others: list[int]) -> Interval:
        """The mean effect of rows that were drawn at random, over that of as many `others`.

        The interval speaks for new draws as well as new prompts.
        """
        prompts, draws = np.indices((len(self._effects), len(drawn)))
        resampler = Resampler(prompts.ravel(), draws.ravel())
        top, bottom = (self._effects[:, rows, 0] for rows in (drawn, others))
        # The `others` differ by design, as in their k. Only what that leaves unexplained is chance.
        design = bottom - bottom.mean(1, keepdims=True)
        top, bottom = top - design * top.sum() / bottom.sum(), bottom - design
        return resampler.ratio_interval(*(resampler.means(part.ravel()) for part in (top, bottom)))

    def plot(self, *, ax: Axes | None = None, caption: bool = True) -> Figure:
        """Draw the retained share against the cosine, with the fitted line and the identity."""
        return retention_figure(self.table, self.slope.estimate, Canvas(ax, caption, self.note))


def retention(result: SweepResult, scorer: str | None = None) -> RetentionResult:
    """Divide each sparse variant's effect by that of the dense vector at its block and strength."""
    check_type(result, SweepResult, "Give what sweep or SweepResult.load returns.")
    if result.missing:
        raise InputError(f"This sweep lacks {result.missing:,} generations. Finish it first.")
    for steering in result.interventions.values():
        if steering.modes - {"add"} and any(vec.kind in SPARSE_KINDS for vec in steering.vectors):
            mode = min(steering.modes - {"add"})
            raise InputError(f"The cosine law is about adding, not {mode!r}. Use mode='add'.")
    summary, per_prompt = result.summary(scorer), result.per_prompt(scorer).to_numpy()
    summary = summary[summary["vector"].isin(result.vectors)]
    if not (sparse := summary.index[summary["kind"].isin(SPARSE_KINDS)].tolist()):
        raise InputError(
            "This sweep has no sparse vector. Sweep a dense one together with variants of it, "
            "such as vec.top_k(12) and vec.one_bit(12)."
        )
    twins = [_dense_twin(result, summary, row) for row in sparse]
    effects = np.stack([per_prompt[:, sparse], per_prompt[:, twins]], axis=-1)
    effects = effects[~np.isnan(effects).any((1, 2))]
    rows = [
        _row(result, summary.loc[row], summary.loc[twin, "vector"], effects[:, [index]])
        for index, (row, twin) in enumerate(zip(sparse, twins, strict=True))
    ]
    return _fitted(pd.DataFrame(rows), effects)


def among(law: RetentionResult, rows: list[int]) -> RetentionResult:
    """The law fitted to only these rows of its table, which keep their index."""
    return _fitted(law.table.iloc[rows], law._effects[:, rows])


def _fitted(table: pd.DataFrame, effects: Effects) -> RetentionResult:
    known = table["retained"].notna().to_numpy()
    fitted = effects[:, known], table["cosine"].to_numpy()[known]
    return RetentionResult(table, _correlation(*fitted), _slope(*fitted), effects)


def _dense_twin(result: SweepResult, summary: pd.DataFrame, row: int) -> int:
    """The summary's one dense row with this row's block and strength, or norm if it has none.

    `compress` matches a vector's cost and not its size, so its result may differ in both.
    """
    variant = summary.loc[row]
    dense = summary[(summary["kind"] == "dense") & (summary["steering"] == variant["steering"])]
    if variant["kind"] in ("compressed", "trained") and len(dense) == 1:
        return dense.index[0]
    if pd.isna(variant["strength"]):
        dense = dense[dense["strength"].isna()]
        measure, size = "norm", result.vectors[variant["vector"]].norm
        sizes = [result.vectors[name].norm for name in dense["vector"]]
    else:
        measure, size, sizes = "strength", variant["strength"], dense["strength"].tolist()
    found = dense[np.isclose(sizes, size, rtol=1e-4, atol=0)]
    place = f"block {variant['layer']} and {measure} {size:g}"
    if found.empty:
        raise InputError(
            f"{variant['vector']!r} has no dense vector to compare with at {place}. "
            "Add the vector that it was made from to the sweep."
        )
    if len(found) > 1:
        raise InputError(
            f"{variant['vector']!r} could come from any of {found['vector'].tolist()}, which all "
            f"have {place}. Sweep each dense vector with its own variants."
        )
    return found.index[0]


def _row(result: SweepResult, variant: pd.Series, dense: str, effects: Effects) -> dict:
    resampler = Resampler.independent(len(effects))
    ours, theirs = resampler.means(effects[:, 0]).T
    whole = resampler.interval(theirs)
    retained = resampler.ratio_interval(ours, theirs) if whole.excludes_zero else UNKNOWN
    return (
        variant[["vector", "layer", "kind", "k", "strength", "effect"]].to_dict()
        | {"dense": dense}
        | whole.columns("dense_effect")
        | {"cosine": result.vectors[variant["vector"]].cosine(result.vectors[dense])}
        | retained.columns("retained")
        | resampler.interval(ours - theirs).columns("difference")
        | {"scorer": variant["scorer"]}
    )


def _ratios(means: Float[np.ndarray, "replicate variant 2"]) -> Ratios:
    # A rare resample has no dense effect. Its ratio must be extreme, and not a NaN that spreads.
    return means[..., 0] / np.where(means[..., 1] == 0, 1e-12, means[..., 1])


def _slope(effects: Effects, cosines: Float[np.ndarray, " variant"]) -> Interval:
    if not cosines.any():
        return UNKNOWN
    resampler = Resampler.independent(len(effects))
    return resampler.interval(_ratios(resampler.means(effects)) @ cosines / (cosines @ cosines))


def _correlation(effects: Effects, cosines: Float[np.ndarray, " variant"]) -> Interval:
    """Noise in each share drags r down, which the interval allows for."""
    if len(cosines) < 3 or np.ptp(cosines) < 1e-9:
        return UNKNOWN
    resampler = Resampler.independent(len(effects))
    ratios = _ratios(resampler.means(effects))
    x, y = cosines - cosines.mean(), ratios - ratios.mean(1, keepdims=True)
    with np.errstate(invalid="ignore"):
        r = y @ x / np.linalg.norm(y, axis=1) / np.linalg.norm(x)
    return resampler.interval(r, -1, 1, biased=True)
