"""What `tune` found."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from steerlens.drawing import Canvas, samples_html, table_html, tune_figure
from steerlens.errors import NoEffectError
from steerlens.evaluation.evaluate_result import Evaluation
from steerlens.evaluation.sweep_result import SweepResult
from steerlens.stats.intervals import Interval
from steerlens.steering import Intervention
from steerlens.vectors import SteeringVector, VectorSet

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_ENDS = ("", "_low", "_high")


@dataclass(frozen=True, repr=False, eq=False)
class TuneResult:
    """The search's table, and its winner as measured on data that the search never saw."""

    table: pd.DataFrame
    """A row per setting, measured until it was dropped. The cost is the positive sign's."""
    held_out: SweepResult | Evaluation | None
    generations: int
    _cost: str
    budget: float

    @property
    def scorer(self) -> str:
        return self.table["scorer"][0]

    @property
    def effect(self) -> Interval | None:
        """The winner's held-out effect."""
        if self.held_out is None:
            return None
        return Interval(*standings(self.held_out).loc[0, [f"effect{end}" for end in _ENDS]])

    @property
    def steers(self) -> bool:
        return self.effect is not None and self.effect.low > 0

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
        kind = "fluency" if self._cost == "nll_cost" else "KL"
        if self.held_out is None:
            return (
                f"Nothing steers under {self.scorer}: every setting is over the {kind} budget, "
                "or repetitive."
            )
        row, name = standings(self.held_out).iloc[0], self.table["vector"][0]
        plain = pd.notna(row["layer"]) and name.startswith(f"block {row['layer']}")
        size = "" if pd.isna(row["strength"]) else f" at strength {row['strength']:.3g}"
        found = (
            f"{name.removesuffix(' dense') if plain else name}{size}, with a held-out effect of "
            f"{row['effect']:.2f} [{row['effect_low']:.2f}, {row['effect_high']:.2f}] under "
            f"{self.scorer} at a {kind} cost of {row[self._cost]:.2f}."
        )
        return (
            f"Best: {found}" if self.steers else f"Nothing steers detectably. The best was {found}"
        )

    def plot(self, *, ax: "Axes | None" = None, caption: bool = True) -> "Figure":
        """Draw every setting's effect against its cost, with the budget and the winner."""
        winner = None if self.held_out is None else 0
        return tune_figure(self.table, self._cost, self.budget, winner, Canvas(ax, caption))

    def __repr__(self) -> str:
        return f"TuneResult({self.verdict})"

    def _repr_html_(self) -> str:
        swept = isinstance(self.held_out, SweepResult) and samples_html(self.held_out.samples())
        shown = self.table.drop(columns=["setting", "steering"]).head(8)
        return table_html(shown, title=self.verdict) + (swept or "")


def standings(result: SweepResult | Evaluation) -> pd.DataFrame:
    """A row per setting: its effect, and the cost of its positive sign, which is what gets used."""
    if isinstance(result, SweepResult):
        table, positive = result.summary(), result.shifts().query("sign == 1")
        return table.assign(
            **{f"nll_cost{end}": positive[f"nll_cost{end}"].to_numpy() for end in _ENDS}
        )
    names = {f"shift{end}": f"effect{end}" for end in _ENDS} | {"pairs": "samples"}
    table = result.summary().query("sign == 1").rename(columns=names).reset_index(drop=True)
    kept = ["vector", "layer", "kind", "k", "strength", *names.values(), "steering"]
    return table[[*kept, *(f"kl{end}" for end in _ENDS)]].assign(repetitive=False, scorer="margin")
