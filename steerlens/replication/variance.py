"""Where the uncertainty of a figure of stage B comes from: prompts, samples or random supports."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike

from steerlens.evaluation import SweepResult

Effects = Float[np.ndarray, "sample prompt variant"]
"""Each text's score under a vector less that under its negative, or NaN if it was not drawn."""
Influences = Float[np.ndarray, "*sample prompt support"]
"""To first order, a figure's error is the mean of these. Most figures have one column."""


@dataclass(frozen=True)
class Parts:
    """The variance that one prompt, one random support and one pairing of the two bring."""

    prompt: float
    support: float = 0
    pairing: float = 0

    @classmethod
    def of(cls, table: Influences) -> Self:
        """A two-way analysis of variance."""
        prompts, supports = table.shape
        by_prompt, by_support = table.mean(1), table.mean(0)
        if supports == 1:
            return cls(by_prompt.var(ddof=1))
        residuals = table - by_prompt[:, None] - by_support + table.mean()
        pairing = np.square(residuals).sum() / ((prompts - 1) * (supports - 1))
        return cls(
            max(by_prompt.var(ddof=1) - pairing / supports, 0),
            max(by_support.var(ddof=1) - pairing / prompts, 0),
            pairing,
        )

    def total(self, prompts: ArrayLike, supports: ArrayLike) -> np.ndarray:
        by_prompt = np.divide(self.prompt + np.divide(self.pairing, supports), prompts)
        return by_prompt + np.divide(self.support, supports)


@dataclass(frozen=True)
class Variance:
    """A figure's variance in this run, and in larger ones.

    Attributes:
        samples: the fewest a prompt that any of its vectors has.
        supports, ks: its random supports for each k, and for how many k. Both are 1 without any.
        sampling, floor: at n samples a prompt, the variance is `floor` + `sampling` ÷ n. One sample
            cannot tell its own noise from its prompt's, and then the floor is too low.
    """

    prompts: int
    samples: int
    supports: int
    ks: int
    parts: Parts
    sampling: float
    floor: float

    @classmethod
    def of(cls, pooled: Influences, by_sample: Influences, ks: int = 1) -> Self:
        """`pooled` is from all samples, and `by_sample` from each, with NaN where one lacks."""
        complete = by_sample[~np.isnan(by_sample).any((1, 2))]
        samples, prompts, supports = complete.shape
        parts = Parts.of(pooled)
        single = float(np.mean([Parts.of(table).total(prompts, supports) for table in complete]))
        floor = parts.support / supports
        if samples > 1:
            averaged = float(Parts.of(complete.mean(0)).total(prompts, supports))
            floor = max((samples * averaged - single) / (samples - 1), 0)
        return cls(prompts, samples, supports // ks, ks, parts, max(single - floor, 0), floor)

    def with_draws(self, prompts: ArrayLike, supports: ArrayLike) -> np.ndarray:
        return self.parts.total(prompts, np.multiply(supports, self.ks))

    def with_samples(self, samples: ArrayLike) -> np.ndarray:
        return self.floor + np.divide(self.sampling, samples)


@dataclass(frozen=True)
class SampledEffects:
    """The effects behind a retention table: each row's own, and those of its dense vector."""

    sparse: Effects
    dense: Effects

    @classmethod
    def of(cls, sweep: SweepResult, table: pd.DataFrame) -> Self:
        rows = sweep.rows
        signed = rows.assign(effect=rows["sign"] * rows[sweep.scorers[0]])
        effects = signed.groupby(["sample", "prompt", "vector", "strength"])["effect"].sum()
        wide = effects.unstack(["vector", "strength"])
        samples, prompts = wide.index.levels
        wide = wide.reindex(pd.MultiIndex.from_product([samples, prompts]))

        def columns(names: pd.Series) -> Effects:
            chosen = wide[list(zip(names, table["strength"], strict=True))]
            return chosen.to_numpy().reshape(len(samples), len(prompts), -1)

        return cls(columns(table["vector"]), columns(table["dense"]))

    def of_shares(self, rows: list[int], weights: Float[np.ndarray, " row"]) -> Variance:
        """The variance of a weighted sum of these rows' retained shares."""
        sparse, dense = self.sparse[..., rows], self.dense[..., rows]
        wholes = _pooled(dense).mean(0)
        shares = _pooled(sparse).mean(0) / wholes

        def influences(sparse: np.ndarray, dense: np.ndarray) -> Influences:
            return (sparse - shares * dense) / wholes @ weights[:, None]

        return Variance.of(influences(_pooled(sparse), _pooled(dense)), influences(sparse, dense))

    def of_ratio(self, drawn: list[int], twins: list[int]) -> Variance:
        """The variance of the random supports' mean effect over that of their top-k twins."""
        random, top = self.sparse[..., drawn], self.sparse[..., twins]
        whole = _pooled(top).mean()
        ratio = _pooled(random).mean() / whole

        def influences(random: np.ndarray, top: np.ndarray) -> Influences:
            # All supports of a k share a twin, so more of them do not average its noise away.
            margins = top.mean(-1, keepdims=True) + top.mean(-2, keepdims=True)
            return (random - ratio * margins) / whole

        pooled = influences(_pooled(random), _pooled(top))
        return Variance.of(pooled, influences(random, top), ks=len(set(twins)))


def _pooled(effects: Effects) -> Float[np.ndarray, "prompt variant"]:
    return np.nanmean(effects, axis=0)
