"""The two stages of generation. They share one store, so no text is generated twice."""

from collections.abc import Callable
from typing import NamedTuple

import pandas as pd

from steerlens.errors import InputError
from steerlens.evaluation import SweepResult
from steerlens.evaluation.sweep_result import summary_at_mean_cost
from steerlens.replication.design import MAX_NLL_COST, Design
from steerlens.vectors import SteeringVector, VectorSet

Sweeper = Callable[..., SweepResult]
"""`sweep`, with all but the vectors, `strengths` and `samples` filled in."""


class Choice(NamedTuple):
    """A block that goes on to stage B, at its best strength."""

    layer: int
    strength: float


def dense_name(layer: int) -> str:
    return f"block {layer} dense"


def stage_a(run: Sweeper, vectors: VectorSet, design: Design) -> pd.DataFrame:
    """Sweep blocks × strengths, and return the summary."""
    dense = {dense_name(layer): vectors[layer] for layer in design.blocks if vectors[layer].norm}
    if not dense:
        raise InputError("The two sides have the same mean. Check that their texts differ.")
    return summary_at_mean_cost(run(dense, strengths=design.strengths))


def choose(summary: pd.DataFrame, count: int) -> list[Choice]:
    """The best blocks, best first, among the fluent settings whose effect is clearly positive."""
    fit = summary[(summary["nll_cost"] <= MAX_NLL_COST) & (summary["effect_low"] > 0)]
    best = fit.sort_values("effect", ascending=False, kind="stable").drop_duplicates("layer")
    return [Choice(int(row.layer), row.strength) for row in best.head(count).itertuples()]


def stage_b(
    run: Sweeper, vectors: VectorSet, chosen: list[Choice], design: Design, seed: int
) -> None:
    """Sweep the sparse variants of the chosen blocks, and random supports at the best one."""
    for rank, ((layer, strength), samples) in enumerate(zip(chosen, design.samples, strict=False)):
        dense = vectors[layer]
        available = int(dense.values.count_nonzero())
        ks = [k for k in design.ks if k < available]
        variants = [dense.top_k(k) for k in ks]
        if design.full_signs:
            variants.append(dense.one_bit(available))
        variants += [dense.one_bit(k) for k in ks]
        named = {dense_name(layer): dense} | {_name(vec): vec for vec in variants}
        run(named, strengths=strength, samples=samples)
        if rank == 0 and ks:
            run(_random_supports(dense, ks, design.supports, seed), strengths=strength)


def _random_supports(
    dense: SteeringVector, ks: list[int], supports: int, seed: int
) -> dict[str, SteeringVector]:
    # Under one seed, supports are nested. Each gets its own, so that they are independent.
    wanted = [(k, number) for k in ks for number in range(1, supports + 1)]
    named = {}
    for index, (k, number) in enumerate(wanted):
        vec = dense.random_k(k, seed=(seed * len(wanted) + index) % 2**32)
        named[f"{_name(vec)} #{number}"] = vec
    return named


def _name(vec: SteeringVector) -> str:
    return f"block {vec.layer} {vec.kind} {vec.k}"
