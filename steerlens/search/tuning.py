"""`tune`: the block and strength with the largest effect within a fluency budget."""

import math
import random
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import reduce
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from steerlens.drawing import samples_html, sweep_figure, table_html
from steerlens.engine import Sampling
from steerlens.errors import InputError, NoEffectError, check_count
from steerlens.evaluation import Scorers, SweepResult, sweep
from steerlens.evaluation.grid import Named, check_size, check_strengths, name_vectors
from steerlens.evaluation.intervals import Interval
from steerlens.evaluation.manifest import Manifest
from steerlens.evaluation.scorers import scorers_for
from steerlens.evaluation.store import sole_writer
from steerlens.files import PathLike
from steerlens.hooks import Positions
from steerlens.models import Model, adapt
from steerlens.models.text import as_texts, encode
from steerlens.pairs import builtin_prompts
from steerlens.vectors import SteeringVector

if TYPE_CHECKING:
    from distributed import Client
    from matplotlib.figure import Figure

STRENGTHS = (0.06, 0.12, 0.25, 0.5, 1.0)
_MIN_PROMPTS = 6
_SHARES = (1 / 4, 1 / 2, 1)  # of the search prompts, by the end of each round
_SURVIVORS = (1 / 4, 1 / 12)  # of the grid, after each round but the last
_EXTRA_REPETITION = 0.1


@dataclass(frozen=True, repr=False, eq=False)
class TuneResult:
    """The search's table, and its winner as measured on prompts that the search never saw."""

    table: pd.DataFrame
    """A row per setting, measured on the search prompts until it was dropped."""
    held_out: SweepResult | None
    generations: int
    scorer: str
    winner: SteeringVector | None

    @property
    def effect(self) -> Interval | None:
        """The winner's held-out effect."""
        if self.held_out is None:
            return None
        return Interval(*self.held_out.summary().loc[0, ["effect", "effect_low", "effect_high"]])

    @property
    def steers(self) -> bool:
        return self.effect is not None and self.effect.low > 0

    @property
    def vector(self) -> SteeringVector:
        """The winner at its strength, ready to attach. Raises if nothing steers."""
        if self.winner is None or not self.steers:
            raise NoEffectError(
                f"{self.verdict} Try more prompts, other vectors, or a larger budget."
            )
        return self.winner

    @property
    def verdict(self) -> str:
        if self.winner is None or self.held_out is None:
            return "Nothing steers: every setting is over the fluency budget, or repetitive."
        row = self.held_out.summary().iloc[0]
        found = (
            f"block {self.winner.layer} at strength {row['strength']:g}, with a held-out effect of "
            f"{row['effect']:.2f} [{row['effect_low']:.2f}, {row['effect_high']:.2f}]"
            f" at an NLL cost of {row['nll_cost']:.2f}."
        )
        return (
            f"Best: {found}" if self.steers else f"Nothing steers detectably. The best was {found}"
        )

    def plot(self) -> "Figure":
        """Draw every setting's effect against its fluency cost."""
        return sweep_figure(self.table, "cost", scorer=self.scorer)

    def __repr__(self) -> str:
        return f"TuneResult({self.verdict})"

    def _repr_html_(self) -> str:
        samples = "" if self.held_out is None else samples_html(self.held_out.samples())
        return table_html(self.table.head(8), title=self.verdict) + samples


def tune(
    model: Model,
    vectors: Named,
    prompts: Iterable[str] | None = None,
    *,
    max_nll_cost: float = 0.3,
    strengths: Iterable[float] = STRENGTHS,
    samples: int = 1,
    scorers: Scorers | None = None,
    positions: Positions = "all",
    max_new_tokens: int = Sampling.max_new_tokens,
    temperature: float = Sampling.temperature,
    top_p: float = Sampling.top_p,
    seed: int = 0,
    batch_size: int | None = None,
    out: PathLike | None = None,
    client: "Client | None" = None,
) -> TuneResult:
    """Search vectors × `strengths` for the largest effect that costs at most `max_nll_cost`.

    A third of the prompts is held out to measure the winner. The first scorer decides, and the
    other arguments are as for `sweep`.
    """
    named, levels = name_vectors(vectors), check_strengths(strengths)
    if not isinstance(max_nll_cost, Real) or math.isnan(max_nll_cost):
        raise InputError(f"max_nll_cost must be a number of nats, not {max_nll_cost!r}.")
    search, held_out = _split(prompts, check_count("seed", seed, 0))
    encode(adapt(model), search + held_out, room=check_count("max_new_tokens", max_new_tokens))
    check_size(len(named) * len(levels) * 2 * len(search) * check_count("samples", samples))
    # A block where the two sides do not differ at all has no direction to try.
    grid = {f"{n} at {s:g}": v.with_strength(s) for n, v in named.items() if v.norm for s in levels}
    options: dict[str, Any] = {
        "scorers": scorers_for(named.values(), scorers),
        "samples": samples,
        "positions": positions,
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "seed": seed,
        "batch_size": batch_size,
        "client": client,
    }

    def run(names: Sequence[str], texts: Sequence[str], folder: str) -> SweepResult:
        path = None if out is None else Path(out) / folder
        return sweep(model, {name: grid[name] for name in names}, texts, out=path, **options)

    with nullcontext() if out is None else sole_writer(out):
        table, searched = _search(
            list(grid), search, max_nll_cost, lambda n, t: run(n, t, "search")
        )
        best = table.iloc[0]
        final = run([best["vector"]], held_out, "held_out") if best["eligible"] else None
    winner = None if final is None else final.vectors[best["vector"]]
    count = searched + (0 if final is None else len(final.generations))
    return TuneResult(table, final, count, options["scorers"][0].name, winner)


def _split(prompts: Iterable[str] | None, seed: int) -> tuple[list[str], list[str]]:
    texts = sorted(set(builtin_prompts() if prompts is None else as_texts(prompts, "prompt")))
    if len(texts) < _MIN_PROMPTS:
        raise InputError(
            f"tune holds prompts out, so it needs at least {_MIN_PROMPTS} different ones, not "
            f"{len(texts)}. Give more; 24 or more work well."
        )
    random.Random(seed).shuffle(texts)
    return texts[len(texts) // 3 :], texts[: len(texts) // 3]


def _search(
    names: list[str],
    prompts: Sequence[str],
    budget: float,
    run: Callable[[Sequence[str], Sequence[str]], SweepResult],
) -> tuple[pd.DataFrame, int]:
    """Successive halving. Return the table, with the winner first, and the generations used."""
    parts: list[SweepResult] = []
    alive, seen = names, 0
    for share, survivors in zip(_SHARES, (*_SURVIVORS, 0), strict=True):
        upto = max(math.ceil(share * len(prompts)), seen + 1, 2)
        parts.append(run(alive, prompts[seen:upto]))
        seen, table = upto, _standings(parts, budget)
        # Early on, a setting is given the benefit of the doubt about its cost.
        doubt = (table["nll_cost"] - table["nll_cost_low"]) / 2
        hopeful = table["vector"].isin(alive) & (table["nll_cost"] - doubt <= budget)
        ranked = table[hopeful & ~table["repetitive"]].sort_values(
            "effect", ascending=False, kind="stable"
        )
        alive = _keep(ranked, max(math.ceil(survivors * len(names)), 2))
        if not alive:
            break
    table["eligible"] &= table["samples"] == table["samples"].max()
    order = table.sort_values(["eligible", "samples", "effect"], ascending=False, kind="stable")
    return order.reset_index(drop=True), sum(len(part.generations) for part in parts)


def _keep(ranked: pd.DataFrame, count: int) -> list[str]:
    """The best `count`, and the best one that is surely affordable, in case the others are not."""
    safe = ranked[ranked["eligible"]]
    return list(dict.fromkeys([*ranked["vector"][:count], *safe["vector"][:1]]))


def _standings(parts: Sequence[SweepResult], budget: float) -> pd.DataFrame:
    manifest = reduce(Manifest.joined, (part.manifest for part in parts))
    result = SweepResult([part.generations for part in parts], manifest)
    table, rows = result.summary(), result.generations
    usual = rows.loc[rows["sign"] == 0, "repetition"].mean()
    worst = rows.groupby(["vector", "sign"])["repetition"].mean().groupby("vector").max()
    table["repetitive"] = table["vector"].map(worst) > usual + _EXTRA_REPETITION
    table["eligible"] = (table["nll_cost"] <= budget) & ~table["repetitive"]
    return table
