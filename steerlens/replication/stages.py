"""The study's grids, scaled to any model, and the two stages of generation that run them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from steerlens.errors import InputError, check_count
from steerlens.evaluation import SweepResult
from steerlens.vectors import SteeringVector, VectorSet

PROMPTS = 24
MAX_NLL_COST = 0.6
CLAIMED_KS = (96, 12)
SAMPLED_CLAIMS = (1, 2, 3, 4)
"""The claims that rest on generated texts."""

_STUDY_BLOCKS, _STUDY_WIDTH = 12, 768
Sweeper = Callable[..., SweepResult]
"""`sweep`, with all but the vectors, `strengths` and `samples` filled in."""


@dataclass(frozen=True)
class Design:
    """What a replication generates.

    Attributes:
        blocks, strengths: stage A's grid.
        samples: for each block that may go on to stage B, best first, its samples per prompt.
        ks: the numbers of coordinates kept, all below the width.
        full_signs: whether the signs of all coordinates are tried too.
        supports: the random supports for each k, at the best block.
    """

    blocks: tuple[int, ...]
    strengths: tuple[float, ...]
    samples: tuple[int, ...]
    ks: tuple[int, ...]
    full_signs: bool
    supports: int
    max_new_tokens: int

    @classmethod
    def of(cls, n_layers: int, d_model: int, quick: bool) -> Self:
        blocks = (9, 11) if quick else (1, 3, 5, 7, 9, 11)
        ks = (96, 12, 3) if quick else (384, 192, 96, 48, 24, 12, 6, 3, 1)
        return cls(
            blocks=tuple(dict.fromkeys(scaled_block(block, n_layers) for block in blocks)),
            strengths=(0.25, 0.5) if quick else (0.06, 0.12, 0.25, 0.5, 1.0),
            samples=(1,) if quick else (2, 1),
            ks=tuple(dict.fromkeys(scaled_k(k, d_model) for k in ks)),
            full_signs=not quick,
            supports=1 if quick else 3,
            max_new_tokens=12 if quick else 24,
        )


@dataclass(frozen=True)
class Size:
    """How much stage B draws, which is at least what its design asks for.

    Attributes:
        samples: for each claim, the least samples a prompt of the vectors that it rests on.
        supports: the random supports for each k.
    """

    samples: Mapping[int, int]
    supports: int

    @classmethod
    def of(
        cls, design: Design, samples: int | Mapping[int, int] = 1, supports: int | None = None
    ) -> Self:
        asked = samples if isinstance(samples, Mapping) else dict.fromkeys(SAMPLED_CLAIMS, samples)
        if others := [claim for claim in asked if claim not in SAMPLED_CLAIMS]:
            raise InputError(
                f"Only claims 1 to 4 rest on samples, not {others[0]!r}. Leave that one out."
            )
        least = {claim: check_count("samples", asked.get(claim, 1)) for claim in SAMPLED_CLAIMS}
        supports = design.supports if supports is None else supports
        return cls(least, check_count("supports", supports, design.supports))


def scaled_block(block: int, n_layers: int) -> int:
    """The block whose output is as deep in this model as `block`'s is in GPT-1."""
    return max(0, round((block + 1) * n_layers / _STUDY_BLOCKS) - 1)


def scaled_k(k: int, d_model: int) -> int:
    """The same share of this model's width as `k` is of GPT-1's, and at least 1."""
    return max(1, round(k * d_model / _STUDY_WIDTH))


class Choice(NamedTuple):
    """A block that goes on to stage B, at its best strength."""

    layer: int
    strength: float


def dense_name(layer: int) -> str:
    return f"block {layer} dense"


def stage_a(run: Sweeper, vectors: VectorSet, design: Design) -> SweepResult:
    """Sweep blocks × strengths."""
    dense = {dense_name(layer): vectors[layer] for layer in design.blocks if vectors[layer].norm}
    if not dense:
        raise InputError("The two sides have the same mean. Check that their texts differ.")
    return run(dense, strengths=design.strengths)


def choose(summary: pd.DataFrame, count: int) -> list[Choice]:
    """The best blocks, best first, among the fluent settings whose effect is clearly positive."""
    fit = summary[(summary["nll_cost"] <= MAX_NLL_COST) & (summary["effect_low"] > 0)]
    best = fit.sort_values("effect", ascending=False, kind="stable").drop_duplicates("layer")
    return [Choice(int(row.layer), row.strength) for row in best.head(count).itertuples()]


def stage_b(
    run: Sweeper, vectors: VectorSet, chosen: list[Choice], design: Design, size: Size, seed: int
) -> list[SweepResult]:
    """Sweep the sparse variants of the chosen blocks, and random supports at the best one."""
    results = []
    for rank, ((layer, strength), samples) in enumerate(zip(chosen, design.samples, strict=False)):
        dense, best = vectors[layer], rank == 0
        available = int(dense.values.count_nonzero())
        ks = [k for k in design.ks if k < available]
        variants = [dense.top_k(k) for k in ks]
        if design.full_signs:
            variants.append(dense.one_bit(available))
        variants += [dense.one_bit(k) for k in ks]
        named = {dense_name(layer): dense} | {_name(vec): vec for vec in variants}
        groups = [(named, samples)]
        if best and ks:
            groups.append((_random_supports(dense, ks, design.supports, size.supports, seed), 1))
        for group, least in groups:
            wanted = {
                name: _samples(vec, best, support_number(name) <= design.supports, size)
                for name, vec in group.items()
            }
            results.append(run(group, strengths=strength, samples=least))
            for count in sorted({count for count in wanted.values() if count > least}):
                raised = {name: vec for name, vec in group.items() if wanted[name] == count}
                results.append(run(raised, strengths=strength, samples=count))
    return results


def support_number(name: str) -> int:
    """Which of its k's random supports a vector is, or 0 if it is of another kind."""
    return int(name.partition(" #")[2] or 0)


def _samples(vec: SteeringVector, at_best_block: bool, in_design: bool, size: Size) -> int:
    """The most samples that any claim which rests on this vector asks for."""
    claimed_ks = [scaled_k(k, vec.d_model) for k in CLAIMED_KS]
    rests_on_it = {
        1: vec.kind == "dense" or (vec.kind == "top_k" and vec.k in claimed_ks),
        2: vec.kind != "random_k",
        3: in_design,
        4: at_best_block and vec.kind in ("top_k", "random_k"),
    }
    return max(count for claim, count in size.samples.items() if rests_on_it[claim])


def _random_supports(
    dense: SteeringVector, ks: list[int], designed: int, supports: int, seed: int
) -> dict[str, SteeringVector]:
    # Under one seed, supports are nested. Each gets its own, so that they are independent, and
    # keeps it however many more are drawn.
    first = [(k, number) for k in ks for number in range(1, designed + 1)]
    seeds = {key: (seed * len(first) + index) % 2**32 for index, key in enumerate(first)}
    for number in range(designed + 1, supports + 1):
        for k in ks:
            seeds[k, number] = int(np.random.SeedSequence([seed, k, number]).generate_state(1)[0])
    drawn = ((dense.random_k(k, own_seed), number) for (k, number), own_seed in seeds.items())
    return {f"{_name(vec)} #{number}": vec for vec, number in drawn}


def _name(vec: SteeringVector) -> str:
    return f"block {vec.layer} {vec.kind} {vec.k}"
