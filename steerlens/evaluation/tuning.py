"""`tune`: the blocks and strength with the largest effect within a budget."""

from __future__ import annotations

import math
import random
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial, reduce
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import pandas as pd

from steerlens.data import Pairs, builtin_prompts
from steerlens.data.texts import as_texts
from steerlens.data.tokenizing import encode
from steerlens.engine import Sampling
from steerlens.engine.levels import all_ready
from steerlens.engine.sampling import SamplingOptions
from steerlens.errors import InputError, SteerlensWarning, check_count
from steerlens.evaluation.evaluate import evaluate
from steerlens.evaluation.evaluate_result import fitted_vectors
from steerlens.evaluation.scoring import Scorers, scorers_for
from steerlens.evaluation.sweep import sweep
from steerlens.evaluation.sweep_result import SweepResult
from steerlens.evaluation.tune_result import Budgets, TuneResult, standings
from steerlens.files import PathLike, sole_writer
from steerlens.models import Model, adapt
from steerlens.steering import Intervention, Positions
from steerlens.storage.conditions import Named, check_size, check_strengths, name_interventions
from steerlens.storage.manifest import Manifest
from steerlens.vectors import held_out

if TYPE_CHECKING:
    from distributed import Client

STRENGTHS = (0.06, 0.12, 0.25, 0.5, 1.0)
DEFAULT_KL = 0.1
_MIN_PROMPTS = 6
_SHARES = (1 / 4, 1 / 2, 1)  # of the search prompts, by the end of each round
_SURVIVORS = (1 / 4, 1 / 12)  # of the grid, after each round but the last

RunSettings = Callable[[Sequence[str], Any, str], Any]
"""Runs the named settings on some data, and stores that in the named folder."""


def tune(
    model: Model,
    vectors: Named,
    prompts: Iterable[str] | Pairs | None = None,
    *,
    max_nll_cost: float | None = None,
    max_kl: float | None = None,
    strengths: Iterable[float] | None = None,
    widths: Iterable[int] = (1,),
    samples: int = 1,
    scorers: Scorers | None = None,
    positions: Positions | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    out: PathLike | None = None,
    client: Client | None = None,
    **sampling: Unpack[SamplingOptions],
) -> TuneResult:
    """Search vectors × `strengths` for the largest effect within a budget.

    With prompts, the effect is a sweep's, under the first scorer, and both of its signs are within
    `max_kl`, `max_nll_cost` or both. With `Pairs`, it is the positive sign's shift in `evaluate`,
    and that sign is within `max_kl`. The default budget is a KL of 0.1.
    A third of either is held out to measure the winner. The other arguments are as for `sweep`.

    Args:
        strengths: By default 0.06, 0.12, 0.25, 0.5 and 1, each divided by a band's width.
        widths: Try every band of this many neighbouring blocks, for each of these numbers.
    """
    named, seed = name_interventions(vectors, positions), check_count("seed", seed, 0)
    named = dict(zip(named, all_ready(adapt(model), named.values()), strict=True))
    grid = _grid(named, widths, strengths)
    options: dict[str, Any] = {"seed": seed, "batch_size": batch_size, "client": client}
    on_pairs = isinstance(prompts, Pairs)
    budgets = _budgets(max_nll_cost, max_kl, on_pairs)
    function: Any = evaluate if on_pairs else sweep
    search: Any
    unseen: Any
    if isinstance(prompts, Pairs):
        if scorers is not None or sampling or samples != 1:
            raise InputError(
                "With Pairs, tune samples nothing. Leave the scoring and sampling out."
            )
        search, unseen = _split_pairs(prompts, named, seed)
    else:
        search, unseen = _split_prompts(prompts, seed)
        encode(adapt(model), search + unseen, room=Sampling.of(sampling).max_new_tokens)
        check_size(len(grid) * 2 * len(search) * check_count("samples", samples))
        every_vector = [vec for steering in named.values() for vec in steering.vectors]
        options |= {"scorers": scorers_for(every_vector, scorers), "samples": samples, **sampling}

    def measure(names: Sequence[str], data: Any, folder: str) -> Any:
        path = None if out is None else Path(out) / folder
        return function(model, {name: grid[name][1] for name in names}, data, out=path, **options)

    with nullcontext() if out is None else sole_writer(out):
        if on_pairs:
            searched = [measure(list(grid), search, "search")]
        else:
            searched = _halving(list(grid), search, budgets, measure)
        hold_out = partial(measure, data=unseen, folder="held_out")
        table, final, tried = _confirmed(_ranked(searched, budgets), searched, hold_out, budgets)
    table = table.assign(
        setting=table["vector"], vector=[grid[name][0] for name in table["vector"]]
    )
    generations = 0 if on_pairs else sum(len(result.rows) for result in (*searched, *tried))
    return TuneResult(table, final, generations, budgets)


def _budgets(max_nll_cost: float | None, max_kl: float | None, on_pairs: bool) -> Budgets:
    if on_pairs and max_nll_cost is not None:
        raise InputError(
            "With Pairs, tune generates no text, so there is no NLL cost. Give max_kl instead, or "
            "give prompts and scorers=pairs."
        )
    budgets: dict[str, float] = {}
    for cost, limit in {"nll_cost": max_nll_cost, "kl": max_kl}.items():
        if limit is None:
            continue
        if not isinstance(limit, Real) or math.isnan(limit):
            raise InputError(f"max_{cost} must be a number of nats, not {limit!r}.")
        budgets[cost] = float(limit)
    return budgets or {"kl": DEFAULT_KL}


def _grid(
    named: Mapping[str, Intervention], widths: Iterable[int], strengths: Iterable[float] | None
) -> dict[str, tuple[str, Intervention]]:
    """Each setting by its name, with the name of the vector or band that it scales."""
    levels = check_strengths(STRENGTHS if strengths is None else strengths)
    # A block where the two sides do not differ at all has no direction to try.
    usable = {
        name: steering
        for name, steering in named.items()
        if all(vec.norm for vec in steering.vectors)
    }
    grid = {}
    for width in widths if isinstance(widths, Iterable) else [widths]:
        wide = check_count("A width", width) > 1
        for name, steering in (_bands(usable, width) if wide else usable).items():
            if not steering.scales:
                grid[name] = name, steering
                continue
            for level in levels:
                strength = level / width if strengths is None else level
                grid[f"{name} at {strength:g}"] = name, steering.with_strength(strength)
    if not grid:
        raise InputError(
            "There is nothing to search. Give non-zero vectors, and a width that fits."
        )
    return grid


def _bands(named: Mapping[str, Intervention], width: int) -> dict[str, Intervention]:
    by_block = {
        single.vectors[0].layer: single for single in named.values() if len(single.vectors) == 1
    }
    if len(by_block) < len(named):
        raise InputError("widths needs one vector for each block, as extract returns them.")
    spans = (range(first, first + width) for first in sorted(by_block))
    return {
        f"blocks {span[0]} to {span[-1]}": Intervention.of(
            (by_block[block].edits[0] for block in span), band=True
        )
        for span in spans
        if by_block.keys() >= set(span)
    }


def _split_pairs(pairs: Pairs, named: Mapping[str, Intervention], seed: int) -> tuple[Pairs, Pairs]:
    """Leave out the pairs that a vector came from, on which even noise seems to steer."""
    if not pairs.paired:
        raise InputError(
            "tune compares the two sides of each pair, and these texts are unpaired. "
            "Give prompts and scorers=pairs."
        )
    vectors = [vec for steering in named.values() for vec in fitted_vectors(steering)]
    seen = np.zeros(len(pairs), bool)
    for vec in {vec.fingerprint: vec for vec in vectors}.values():
        verdicts = held_out(pairs, [vec])
        # Where a partial record has some of these pairs, the vector may well have seen the rest.
        if False in verdicts:
            seen |= [verdict is not True for verdict in verdicts]
    if not seen.any():
        return pairs.split(1 / 3, seed)
    units = pairs.relations().units[: len(pairs)]
    seen = np.isin(units, units[seen])
    problem = f"The vectors came from {seen.sum():,} of these {len(pairs):,} pairs"
    if seen.all() or pairs[~seen].divide(1 / 3, seed) is None:
        raise InputError(
            f"{problem}, which leaves none to hold out. Use train, test = pairs.split(0.5), "
            "extract from train and tune on test; or give prompts and scorers=pairs."
        )
    warnings.warn(f"{problem}, so tune leaves those out.", SteerlensWarning, stacklevel=3)
    return pairs[~seen].split(1 / 3, seed)


def _split_prompts(prompts: Iterable[str] | None, seed: int) -> tuple[list[str], list[str]]:
    texts = sorted(set(builtin_prompts() if prompts is None else as_texts(prompts, "prompt")))
    if len(texts) < _MIN_PROMPTS:
        raise InputError(
            f"tune holds prompts out, so it needs at least {_MIN_PROMPTS} different ones, not "
            f"{len(texts)}. Give more; 24 or more work well."
        )
    random.Random(seed).shuffle(texts)
    return texts[len(texts) // 3 :], texts[: len(texts) // 3]


def _halving(
    names: list[str], prompts: Sequence[str], budgets: Budgets, measure: RunSettings
) -> list[SweepResult]:
    """Run ever fewer settings on ever more prompts."""
    rounds: list[SweepResult] = []
    alive, seen = names, 0
    for share, survivors in zip(_SHARES, (*_SURVIVORS, 0), strict=True):
        upto = max(math.ceil(share * len(prompts)), seen + 1, 2)
        rounds.append(measure(alive, prompts[seen:upto], "search"))
        seen, table = upto, standings(_joined(rounds))
        # Early on, a setting is given the benefit of the doubt about its cost.
        doubted = {cost: (table[cost] + table[f"{cost}_low"]) / 2 for cost in budgets}
        hopeful = table["vector"].isin(alive) & _affordable(table.assign(**doubted), budgets)
        ranked = table[hopeful].sort_values("effect", ascending=False, kind="stable")
        # Keep the best, and the best that is surely affordable, in case the others are not.
        count = max(math.ceil(survivors * len(names)), 2)
        feared = {cost: ranked[f"{cost}_high"] for cost in budgets}
        safe = ranked[_affordable(ranked.assign(**feared), budgets)]
        alive = list(dict.fromkeys([*ranked["vector"][:count], *safe["vector"][:1]]))
        if not alive:
            break
    return rounds


def _affordable(table: pd.DataFrame, budgets: Budgets) -> pd.Series:
    """Which settings are within every budget, and not repetitive."""
    if "kl" in budgets and table["kl"].isna().any():
        raise InputError(
            "The rows in out= are from an older release and have no KL, so max_kl cannot hold. "
            "Give a new folder."
        )
    within = table[list(budgets)] <= list(budgets.values())
    return within.all(axis="columns") & ~table["repetitive"]


def _ranked(searched: Sequence[Any], budgets: Budgets) -> pd.DataFrame:
    """The settings that went all the way within the budget come first, the best of them on top."""
    table = standings(_joined(searched))
    finalists = table["samples"] == table["samples"].max()
    table["eligible"] = finalists & _affordable(table, budgets)
    order = ["eligible", "samples", "effect"]
    return table.sort_values(order, ascending=False, kind="stable", ignore_index=True)


def _confirmed(
    table: pd.DataFrame, searched: Sequence[Any], hold_out: Callable[..., Any], budgets: Budgets
) -> tuple[pd.DataFrame, Any, list[Any]]:
    """Go down the finalists until one is within the budget on all the data, held out or not."""
    tried = []
    for row, name in table.loc[table["eligible"], "vector"].items():
        tried.append(hold_out([name]))
        whole = standings(_joined([*searched, tried[-1]])).set_index("vector")
        if _affordable(whole, budgets)[name]:
            winner_first = pd.concat([table.loc[[row]], table.drop(row)], ignore_index=True)
            return winner_first, tried[-1], tried
        table.loc[row, "eligible"] = False
    return table, None, tried


def _joined(results: Sequence[Any]) -> Any:
    manifest = reduce(Manifest.joined, (result.manifest for result in results))
    return type(results[0])([result.rows for result in results], manifest)
