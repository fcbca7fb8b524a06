"""`tune`: the blocks and strength with the largest effect within a budget."""

import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial, reduce
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import pandas as pd

from steerlens.data import Pairs, builtin_prompts
from steerlens.data.texts import as_texts
from steerlens.data.tokenizing import encode
from steerlens.engine import Sampling
from steerlens.engine.sampling import SamplingOptions
from steerlens.errors import InputError, check_count
from steerlens.evaluation.evaluate import evaluate
from steerlens.evaluation.scoring import Scorers, scorers_for
from steerlens.evaluation.sweep import sweep
from steerlens.evaluation.sweep_result import SweepResult
from steerlens.evaluation.tune_result import TuneResult, standings
from steerlens.files import PathLike, sole_writer
from steerlens.models import Model, adapt
from steerlens.steering import Intervention, Positions
from steerlens.storage.conditions import Named, check_size, check_strengths, name_interventions
from steerlens.storage.manifest import Manifest

if TYPE_CHECKING:
    from distributed import Client

STRENGTHS = (0.06, 0.12, 0.25, 0.5, 1.0)
_MIN_PROMPTS = 6
_SHARES = (1 / 4, 1 / 2, 1)  # of the search prompts, by the end of each round
_SURVIVORS = (1 / 4, 1 / 12)  # of the grid, after each round but the last

Measure = Callable[[Sequence[str], Any, str], Any]
"""Runs the named settings on some data, and stores that in the named folder."""


def tune(
    model: Model,
    vectors: Named,
    prompts: Iterable[str] | Pairs | None = None,
    *,
    max_nll_cost: float = 0.3,
    max_kl: float | None = None,
    strengths: Iterable[float] | None = None,
    widths: Iterable[int] = (1,),
    samples: int = 1,
    scorers: Scorers | None = None,
    positions: Positions = "all",
    seed: int = 0,
    batch_size: int | None = None,
    out: PathLike | None = None,
    client: "Client | None" = None,
    **sampling: Unpack[SamplingOptions],
) -> TuneResult:
    """Search vectors × `strengths` for the largest effect whose positive sign is within budget.

    With prompts, the effect is a sweep's, under the first scorer, and the budget `max_nll_cost`.
    With `Pairs`, it is `evaluate`'s shift in margin, and the budget `max_kl` (0.1 by default).
    A third of either is held out to measure the winner. The other arguments are as for `sweep`.

    Args:
        strengths: By default 0.06, 0.12, 0.25, 0.5 and 1, each divided by a band's width.
        widths: Try every band of this many neighbouring blocks, for each of these numbers.
    """
    named, seed = name_interventions(vectors, positions), check_count("seed", seed, 0)
    grid = _grid(named, widths, strengths)
    options: dict[str, Any] = {"seed": seed, "batch_size": batch_size, "client": client}
    search: Any
    held_out: Any
    if isinstance(prompts, Pairs):
        if scorers is not None or sampling or samples != 1:
            raise InputError(
                "With Pairs, tune samples nothing. Leave the scoring and sampling out."
            )
        function: Any = evaluate
        cost, budget, (search, held_out) = (
            "kl",
            0.1 if max_kl is None else max_kl,
            prompts.split(1 / 3, seed),
        )
    else:
        if max_kl is not None:
            raise InputError("max_kl is the budget for Pairs. With prompts, give max_nll_cost.")
        function, cost, budget, (search, held_out) = (
            sweep,
            "nll_cost",
            max_nll_cost,
            _split(prompts, seed),
        )
        encode(adapt(model), search + held_out, room=Sampling.of(sampling).max_new_tokens)
        check_size(len(grid) * 2 * len(search) * check_count("samples", samples))
        chosen = scorers_for([vec for own in named.values() for vec in own.vectors], scorers)
        options |= {"scorers": chosen, "samples": samples, **sampling}
    if not isinstance(budget, Real) or math.isnan(budget):
        raise InputError(f"max_{cost} must be a number of nats, not {budget!r}.")

    def measure(names: Sequence[str], data: Any, folder: str) -> Any:
        path = None if out is None else Path(out) / folder
        return function(model, {name: grid[name][1] for name in names}, data, out=path, **options)

    with nullcontext() if out is None else sole_writer(out):
        searched = (
            [measure(list(grid), search, "search")]
            if cost == "kl"
            else _halving(list(grid), search, budget, measure)
        )
        table = _ranked(searched, cost, budget)
        table, final, tried = _confirmed(
            table, searched, partial(measure, data=held_out, folder="held_out"), cost, budget
        )
    table = table.assign(
        setting=table["vector"], vector=[grid[name][0] for name in table["vector"]]
    )
    count = sum(len(own.rows) for own in (*searched, *tried)) * (cost != "kl")
    return TuneResult(table, final, count, cost, float(budget))


def _grid(
    named: Mapping[str, Intervention], widths: Iterable[int], strengths: Iterable[float] | None
) -> dict[str, tuple[str, Intervention]]:
    """Each setting by its name, with the name of the vector or band that it scales."""
    levels = check_strengths(STRENGTHS if strengths is None else strengths)
    # A block where the two sides do not differ at all has no direction to try.
    usable = {name: own for name, own in named.items() if all(vec.norm for vec in own.vectors)}
    grid = {}
    for width in widths if isinstance(widths, Iterable) else [widths]:
        wide = check_count("A width", width) > 1
        for name, own in (_bands(usable, width) if wide else usable).items():
            for level in levels if own.scales else ():
                strength = level / width if strengths is None else level
                grid[f"{name} at {strength:g}"] = name, own.with_strength(strength)
            if not own.scales:
                grid[name] = name, own
    if not grid:
        raise InputError(
            "There is nothing to search. Give non-zero vectors, and a width that fits."
        )
    return grid


def _bands(named: Mapping[str, Intervention], width: int) -> dict[str, Intervention]:
    by_block = {own.vectors[0].layer: own for own in named.values() if len(own.edits) == 1}
    if len(by_block) < len(named):
        raise InputError("widths needs one vector for each block, as extract returns them.")
    spans = (range(first, first + width) for first in sorted(by_block))
    return {
        f"blocks {span[0]} to {span[-1]}": Intervention.of(
            by_block[block].edits[0] for block in span
        )
        for span in spans
        if by_block.keys() >= set(span)
    }


def _split(prompts: Iterable[str] | None, seed: int) -> tuple[list[str], list[str]]:
    texts = sorted(set(builtin_prompts() if prompts is None else as_texts(prompts, "prompt")))
    if len(texts) < _MIN_PROMPTS:
        raise InputError(
            f"tune holds prompts out, so it needs at least {_MIN_PROMPTS} different ones, not "
            f"{len(texts)}. Give more; 24 or more work well."
        )
    random.Random(seed).shuffle(texts)
    return texts[len(texts) // 3 :], texts[: len(texts) // 3]


def _halving(
    names: list[str], prompts: Sequence[str], budget: float, measure: Measure
) -> list[SweepResult]:
    """Run ever fewer settings on ever more prompts."""
    rounds: list[SweepResult] = []
    alive, seen = names, 0
    for share, survivors in zip(_SHARES, (*_SURVIVORS, 0), strict=True):
        upto = max(math.ceil(share * len(prompts)), seen + 1, 2)
        rounds.append(measure(alive, prompts[seen:upto], "search"))
        seen, table = upto, standings(_joined(rounds))
        # Early on, a setting is given the benefit of the doubt about its cost.
        doubt = (table["nll_cost"] - table["nll_cost_low"]) / 2
        hopeful = table["vector"].isin(alive) & (table["nll_cost"] - doubt <= budget)
        ranked = table[hopeful & ~table["repetitive"]].sort_values(
            "effect", ascending=False, kind="stable"
        )
        # Keep the best, and the best that is surely affordable, in case the others are not.
        count, safe = (
            max(math.ceil(survivors * len(names)), 2),
            ranked[ranked["nll_cost_high"] <= budget],
        )
        if not (alive := list(dict.fromkeys([*ranked["vector"][:count], *safe["vector"][:1]]))):
            break
    return rounds


def _ranked(searched: Sequence[Any], cost: str, budget: float) -> pd.DataFrame:
    """The settings that went all the way within the budget come first, the best of them on top."""
    table = standings(_joined(searched))
    finalists = table["samples"] == table["samples"].max()
    table["eligible"] = finalists & (table[cost] <= budget) & ~table["repetitive"]
    order = ["eligible", "samples", "effect"]
    return table.sort_values(order, ascending=False, kind="stable", ignore_index=True)


def _confirmed(
    table: pd.DataFrame,
    searched: Sequence[Any],
    hold_out: Callable[..., Any],
    cost: str,
    budget: float,
) -> tuple[pd.DataFrame, Any, list[Any]]:
    """Go down the finalists until one is within the budget on all the data, held out or not."""
    tried = []
    for row, name in table.loc[table["eligible"], "vector"].items():
        tried.append(hold_out([name]))
        whole = standings(_joined([*searched, tried[-1]])).set_index("vector")
        if whole.loc[name, cost] <= budget and not whole.loc[name, "repetitive"]:
            return (
                pd.concat([table.loc[[row]], table.drop(row)], ignore_index=True),
                tried[-1],
                tried,
            )
        table.loc[row, "eligible"] = False
    return table, None, tried


def _joined(results: Sequence[Any]) -> Any:
    manifest = reduce(Manifest.joined, (own.manifest for own in results))
    return type(results[0])([own.rows for own in results], manifest)
