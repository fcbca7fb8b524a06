"""`tune`: the blocks and strength with the largest effect within a budget."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from numbers import Real
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd

from steerlens.data import Pairs, builtin_prompts
from steerlens.data.texts import as_texts
from steerlens.data.tokenizing import encode
from steerlens.drawing import Axes, Canvas, Figure, Shown, View
from steerlens.drawing.sweeps import tune_figure
from steerlens.engine import Sampling
from steerlens.engine.levels import all_ready
from steerlens.engine.sampling import SamplingOptions
from steerlens.errors import InputError, NoEffectError, check_count, warn
from steerlens.evaluation.evaluate import Evaluation, evaluate, fitted_vectors
from steerlens.evaluation.planning import vectors_of
from steerlens.evaluation.running import Client
from steerlens.evaluation.scoring.choosing import Scorers, scorers_for
from steerlens.evaluation.sweep import SweepResult, sweep
from steerlens.files import PathLike, sole_writer
from steerlens.models import Model, adapt
from steerlens.stats.intervals import Interval
from steerlens.steering import Intervention, Positions
from steerlens.storage.conditions import Named, check_size, check_strengths, name_interventions
from steerlens.vectors import SteeringVector, VectorSet, held_out

STRENGTHS = (0.06, 0.12, 0.25, 0.5, 1.0)
DEFAULT_KL = 0.1
_MIN_PROMPTS = 6
_SHARES = (1 / 4, 1 / 2, 1)  # of the search prompts, by the end of each round
_SURVIVORS = (1 / 4, 1 / 12)  # of the grid, after each round but the last

RunSettings = Callable[[Sequence[str], Any, str], Any]
"""Runs the named settings on some data, and stores that in the named folder."""
Budgets = Mapping[str, float]
"""The most that each of the columns "nll_cost" and "kl" may be, in nats."""

_ENDS = ("", "_low", "_high")
_COST_NAMES = {"nll_cost": "fluency", "kl": "KL"}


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
        options.update(sampling, scorers=scorers_for(vectors_of(named), scorers), samples=samples)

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
    table = table.assign(setting=table["vector"], vector=[grid[n][0] for n in table["vector"]])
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
        if isinstance(limit, Real) and not math.isnan(limit):
            budgets[cost] = float(limit)
        elif limit is not None:
            raise InputError(f"max_{cost} must be a number of nats, not {limit!r}.")
    return budgets or {"kl": DEFAULT_KL}


def _grid(
    named: Mapping[str, Intervention], widths: Iterable[int], strengths: Iterable[float] | None
) -> dict[str, tuple[str, Intervention]]:
    """Each setting by its name, with the name of the vector or band that it scales."""
    levels = check_strengths(STRENGTHS if strengths is None else strengths)
    # A block where the two sides do not differ at all has no direction to try.
    usable = {name: each for name, each in named.items() if all(vec.norm for vec in each.vectors)}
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
    by_block = {s.vectors[0].layer: s.edits[0] for s in named.values() if len(s.vectors) == 1}
    if len(by_block) < len(named):
        raise InputError("widths needs one vector for each block, as extract returns them.")
    spans = (range(first, first + width) for first in sorted(by_block))
    whole = {f"blocks {s[0]} to {s[-1]}": s for s in spans if by_block.keys() >= set(s)}
    return {name: Intervention.of([by_block[b] for b in s], band=True) for name, s in whole.items()}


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
    warn(f"{problem}, so tune leaves those out.", stacklevel=3)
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
        seen, table = upto, standings(*rounds)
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
    table = standings(*searched)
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
        whole = standings(*searched, tried[-1]).set_index("vector")
        if _affordable(whole, budgets)[name]:
            winner_first = pd.concat([table.loc[[row]], table.drop(row)], ignore_index=True)
            return winner_first, tried[-1], tried
        table.loc[row, "eligible"] = False
    return table, None, tried


@dataclass(frozen=True, repr=False, eq=False)
class TuneResult(Shown):
    """The search's table, and its winner as measured on data that the search never saw."""

    table: pd.DataFrame
    """A row per setting, measured until it was dropped. A sweep's cost is the worse sign's."""
    held_out: SweepResult | Evaluation | None
    generations: int
    budgets: Budgets

    @property
    def scorer(self) -> str:
        return self.table["scorer"][0]

    @property
    def effect(self) -> Interval | None:
        """The winner's held-out effect."""
        return None if self._finalist is None else Interval.of(self._finalist, "effect")

    @property
    def steers(self) -> bool:
        """Whether the held-out effect is clear, and the sign that is returned has a part in it."""
        row = self._finalist
        return row is not None and bool(row["effect_low"] > 0 and row["positive_shift"] > 0)

    @property
    def intervention(self) -> Intervention:
        """The winner at its strength and positions, ready to attach. Raises if nothing steers."""
        if self.held_out is None or not self.steers:
            raise NoEffectError(f"{self.verdict} Try more data, other vectors, or a larger budget.")
        return self.held_out.interventions[self.table["setting"][0]]

    @property
    def vector(self) -> SteeringVector | VectorSet:
        """The winner's vector or, for a band, its vectors."""
        first, *more = vectors = self.intervention.vectors
        return VectorSet(vectors) if more else first

    @property
    def verdict(self) -> str:
        if (row := self._finalist) is None:
            kinds = " or ".join(_COST_NAMES[cost] for cost in self.budgets)
            return (
                f"Nothing steers under {self.scorer}: every setting is over the {kinds} budget, "
                "or repetitive."
            )
        name = self.table["vector"][0]
        if pd.notna(row["layer"]) and name.startswith(f"block {row['layer']}"):
            name = name.removesuffix(" dense")
        size = "" if pd.isna(row["strength"]) else f" at strength {row['strength']:.3g}"
        costs = " and ".join(f"a {_COST_NAMES[c]} cost of {row[c]:.2f}" for c in self.budgets)
        effect = f"a held-out effect of {self.effect:.2f} under {self.scorer}"
        found = f"{name}{size}, with {effect} at {costs}."
        if self.steers:
            return f"Best: {found}"
        if row["effect_low"] > 0:
            return f"Only the negative sign steers. The best was {found}"
        return f"Nothing steers detectably. The best was {found}"

    def plot(self, *, ax: Axes | None = None, caption: bool = True) -> Figure:
        """Draw every setting's effect against its cost, with the budget and the held-out effect."""
        cost, budget = next(iter(self.budgets.items()))
        held_out = self.table[:0] if self.held_out is None else standings(self.held_out)
        return tune_figure(self.table, cost, budget, held_out, Canvas(ax, caption, self.verdict))

    @cached_property
    def _finalist(self) -> pd.Series | None:
        """The figures of the table's first setting on the held-out data."""
        return None if self.held_out is None else standings(self.held_out).iloc[0]

    def view(self) -> View:
        samples = self.held_out.view().more if self.held_out and self.steers else ()
        return View(self.verdict, self.table[:8], "tune", "The rest is in .table.", more=samples)


def standings(*parts: Any) -> pd.DataFrame:
    """A row per setting: its effect, and the costs of the signs which that effect is made of."""
    result = parts[0].joined(parts) if parts[1:] else parts[0]
    if isinstance(result, SweepResult):
        return result.summary()
    names = {f"shift{end}": f"effect{end}" for end in _ENDS} | {"pairs": "samples"}
    table = result.summary().query("sign == 1").rename(columns=names).reset_index(drop=True)
    kept = ["vector", "layer", "kind", "k", "strength", *names.values(), "steering"]
    return table[[*kept, *(f"kl{end}" for end in _ENDS)]].assign(
        positive_shift=table["effect"], repetitive=False, scorer="margin"
    )
