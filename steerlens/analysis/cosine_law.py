"""`retention`: whether a sparse vector keeps the share of the effect that its cosine predicts."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import stats

from steerlens.drawing import Canvas, retention_figure, table_html
from steerlens.errors import InputError
from steerlens.evaluation import SweepResult
from steerlens.stats.intervals import UNKNOWN, Interval, interval

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SPARSE_KINDS = ("top_k", "one_bit", "random_k", "compressed", "trained")

Effects = Float[np.ndarray, "prompt variant 2"]
"""Each prompt's effect under each variant, and under that variant's dense vector."""
Ratios = Float[np.ndarray, "draw variant"]


@dataclass(frozen=True, repr=False, eq=False)
class RetentionResult:
    """`.table` has a row per sparse variant and strength. Intervals are 95 % and resample prompts.

    `retained` is NaN where the dense effect's interval contains zero. `r` (Pearson's) and `slope`
    (through the origin) relate `retained` to `cosine` over the other rows.
    """

    table: pd.DataFrame
    r: Interval
    slope: Interval
    _effects: Effects

    @property
    def note(self) -> str:
        """The fit, and which rows it leaves out."""
        fits = {"r": self.r, "Slope through the origin": self.slope}
        said = [f"{n} = {spelled(fit)}." for n, fit in fits.items() if pd.notna(fit.estimate)]
        left_out = self.table[self.table["retained"].isna()]
        for row in left_out.drop_duplicates(["dense", "strength"]).itertuples():
            at = "" if pd.isna(row.strength) else f" at strength {row.strength:g}"
            said.append(
                f"The effect of {row.dense!r}{at} is not distinguishable from zero, so its "
                "variants have no retained share; use more prompts or a higher strength."
            )
        return " ".join(said)

    def estimate(self, statistic: Callable[[Ratios], np.ndarray]) -> Interval:
        """Bootstrap a function of the retained shares, given with a column per row of `.table`."""
        known = self.table["retained"].notna().to_numpy()
        return interval(self._effects, lambda m: statistic(np.where(known, _ratios(m), np.nan)))

    def plot(self, *, ax: "Axes | None" = None, caption: bool = True) -> "Figure":
        """Draw the retained share against the cosine, with the fitted line and the identity."""
        return retention_figure(self.table, self.slope.estimate, self.note, Canvas(ax, caption))

    def __repr__(self) -> str:
        if self.table["retained"].isna().all():
            fit = "the dense effect is not distinguishable from zero"
        else:
            fit = f"r={spelled(self.r)}, slope={spelled(self.slope)}"
            if left_out := self.table["retained"].isna().sum():
                fit += f", {left_out} left out"
        return f"RetentionResult({len(self.table)} variants under {self.table['scorer'][0]}, {fit})"

    def _repr_html_(self) -> str:
        return table_html(self.table.round(3), title=repr(self), note=self.note)


def retention(result: SweepResult, scorer: str | None = None) -> RetentionResult:
    """Divide each sparse variant's effect by that of the dense vector at its block and strength."""
    _check_sweep(result)
    summary, per_prompt = result.summary(scorer), result.per_prompt(scorer).dropna().to_numpy()
    sparse = summary.index[
        summary["kind"].isin(SPARSE_KINDS) & summary["vector"].isin(result.vectors)
    ].tolist()
    if not sparse:
        raise InputError(
            "This sweep has no sparse vector. Sweep a dense one together with variants of it, "
            "such as vec.top_k(12) and vec.one_bit(12)."
        )
    twins = [_dense_twin(result, summary, row) for row in sparse]
    effects = np.stack([per_prompt[:, sparse], per_prompt[:, twins]], axis=-1)
    rows = [
        _row(result, summary.loc[row], summary.loc[twin, "vector"], effects[:, [index]])
        for index, (row, twin) in enumerate(zip(sparse, twins, strict=True))
    ]
    table = pd.DataFrame(rows)
    known = table["retained"].notna().to_numpy()
    fitted = effects[:, known], table["cosine"].to_numpy()[known]
    return RetentionResult(table, _correlation(*fitted), _slope(*fitted), effects)


def spelled(value: Interval) -> str:
    """An estimate and its interval in words."""
    if math.isnan(value.estimate):
        return "unknown"
    bounds = f" ({value.low:z.2f} to {value.high:z.2f})" if value.low <= value.high else ""
    return f"{value.estimate:z.2f}{bounds}"


def _check_sweep(result: SweepResult) -> None:
    if not isinstance(result, SweepResult):
        raise InputError(
            f"retention takes a SweepResult, not {type(result).__name__}. "
            "Give what sweep or SweepResult.load returns."
        )
    if result.missing:
        raise InputError(f"This sweep lacks {result.missing:,} generations. Finish it first.")
    edits = [edit for own in result.interventions.values() for edit in own.edits]
    if others := {edit.mode_name for edit in edits if edit.vector.kind in SPARSE_KINDS} - {"add"}:
        raise InputError(
            f"The cosine law is about adding vectors, not {min(others)!r}. Use mode='add'."
        )


def _dense_twin(result: SweepResult, summary: pd.DataFrame, row: int) -> int:
    """The summary's one dense row with this row's block and strength, or norm if it has none.

    `compress` matches a vector's cost and not its size, so its result may differ in both.
    """
    own = summary.loc[row]
    summary = summary[summary["vector"].isin(result.vectors)]
    dense = summary[(summary["kind"] == "dense") & (summary["steering"] == own["steering"])]
    if own["kind"] in ("compressed", "trained") and len(dense) == 1:
        return dense.index[0]
    if pd.isna(own["strength"]):
        dense = dense[dense["strength"].isna()]
        measure, size = "norm", result.vectors[own["vector"]].norm
        sizes = [result.vectors[name].norm for name in dense["vector"]]
    else:
        measure, size, sizes = "strength", own["strength"], dense["strength"].tolist()
    found = dense[np.isclose(sizes, size, rtol=1e-4, atol=0)]
    place = f"block {own['layer']} and {measure} {size:g}"
    if found.empty:
        raise InputError(
            f"{own['vector']!r} has no dense vector to compare with at {place}. "
            "Add the vector that it was made from to the sweep."
        )
    if len(found) > 1:
        raise InputError(
            f"{own['vector']!r} could come from any of {found['vector'].tolist()}, which all have "
            f"{place}. Sweep each dense vector with its own variants."
        )
    return found.index[0]


def _row(result: SweepResult, own: pd.Series, dense: str, effects: Effects) -> dict[str, object]:
    whole = interval(effects[:, 0, 1])
    retained = interval(effects, lambda m: _ratios(m)[:, 0]) if whole.excludes_zero else UNKNOWN
    return (
        own[["vector", "layer", "kind", "k", "strength", "effect"]].to_dict()
        | {"dense": dense}
        | whole.columns("dense_effect")
        | {"cosine": result.vectors[own["vector"]].cosine(result.vectors[dense])}
        | retained.columns("retained")
        | {"scorer": own["scorer"]}
    )


def _ratios(means: Float[np.ndarray, "draw variant 2"]) -> Ratios:
    # A rare resample has no dense effect. Its ratio must be extreme, and not a NaN that spreads.
    return means[..., 0] / np.where(means[..., 1] == 0, 1e-12, means[..., 1])


def _slope(effects: Effects, cosines: Float[np.ndarray, " variant"]) -> Interval:
    if not cosines.any():
        return UNKNOWN
    return interval(effects, lambda means: _ratios(means) @ cosines / (cosines @ cosines))


def _correlation(effects: Effects, cosines: Float[np.ndarray, " variant"]) -> Interval:
    """Jackknifed on Fisher's scale. A bootstrap adds noise to each point, which drags r down."""
    if len(cosines) < 3 or np.ptp(cosines) < 1e-9:
        return UNKNOWN
    count, total = len(effects), effects.sum(0, keepdims=True)
    ratios = _ratios(np.concatenate([total, total - effects]))
    x, y = cosines - cosines.mean(), ratios - ratios.mean(1, keepdims=True)
    with np.errstate(invalid="ignore"):
        r = (y @ x / np.linalg.norm(y, axis=1) / np.linalg.norm(x)).clip(-1, 1)
    if np.isnan(r[0]):
        return UNKNOWN
    z = np.arctanh(r * (1 - 1e-12))
    reach = stats.t.ppf(0.975, count - 1) * math.sqrt((count - 1) * z[1:].var())
    return Interval(float(r[0]), math.tanh(z[0] - reach), math.tanh(z[0] + reach))
