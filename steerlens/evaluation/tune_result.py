"""What `tune` found."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from steerlens.drawing import Axes, Canvas, Figure, Shown, View
from steerlens.drawing.sweeps import tune_figure
from steerlens.errors import NoEffectError
from steerlens.evaluation.evaluate_result import Evaluation
from steerlens.evaluation.sweep_result import SweepResult
from steerlens.stats.intervals import Interval
from steerlens.steering import Intervention
from steerlens.vectors import SteeringVector, VectorSet

Budgets = Mapping[str, float]
"""The most that each of the columns "nll_cost" and "kl" may be, in nats."""

_ENDS = ("", "_low", "_high")
_COST_NAMES = {"nll_cost": "fluency", "kl": "KL"}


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
        if self._finalist is None:
            return None
        return Interval(*self._finalist[[f"effect{end}" for end in _ENDS]])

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
        found = (
            f"{name}{size}, with a held-out effect of {row['effect']:.2f} "
            f"[{row['effect_low']:.2f}, {row['effect_high']:.2f}] under {self.scorer} at {costs}."
        )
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
        return View(
            self.verdict, self.table.head(8), "tune", "The rest is in .table.", more=samples
        )


def standings(result: SweepResult | Evaluation) -> pd.DataFrame:
    """A row per setting: its effect, and the costs of the signs which that effect is made of."""
    if isinstance(result, SweepResult):
        return result.summary()
    names = {f"shift{end}": f"effect{end}" for end in _ENDS} | {"pairs": "samples"}
    table = result.summary().query("sign == 1").rename(columns=names).reset_index(drop=True)
    kept = ["vector", "layer", "kind", "k", "strength", *names.values(), "steering"]
    return table[[*kept, *(f"kl{end}" for end in _ENDS)]].assign(
        positive_shift=table["effect"], repetitive=False, scorer="margin"
    )
