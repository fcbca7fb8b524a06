"""An evaluation's margins, and the tables that follow from them."""

from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np
import pandas as pd
from scipy.special import expit

from steerlens.drawing import Canvas, dose_figure, slopes_figure, table_html
from steerlens.errors import InputError, check_choice
from steerlens.evaluation.comparing import COLUMNS
from steerlens.evaluation.contrasts import Contrast, Contrasts, Selector
from steerlens.evaluation.results import Result
from steerlens.stats.intervals import UNKNOWN, Interval
from steerlens.storage.conditions import BASELINE, PREFIX, Setting
from steerlens.vectors import held_out

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

EvaluationView = Literal["dose", "slopes"]
_MEASURES = ("margin", "probability", "accuracy", "kl")


class Evaluation(Result):
    """`.table` has a row per condition and pair. Intervals are 95 %, paired, and resample pairs."""

    _KIND, _COLUMNS = "evaluation", COLUMNS

    @cached_property
    def table(self) -> pd.DataFrame:
        """`pair` is the pair's index in the `Pairs` that were given."""
        rows = self.rows.dropna(subset="margin").reset_index(drop=True)
        numbered = rows.assign(pair=rows["prompt"].map(self._facts["pair"]))
        return numbered[["vector", "strength", "sign", "pair", "margin"]]

    def summary(self) -> pd.DataFrame:
        """Return a row per signed condition, the baseline first.

        `shift` is the change in margin. `probability` is the positive side's share of the two
        sides' probability, and `accuracy` how often that is over half. Each has its own shift.
        """
        contrasts = self._contrasts

        def figures(setting: Setting, sign: int) -> dict[str, object]:
            side, shift = contrasts.side(setting, sign), contrasts.shift(setting, sign)
            row: dict[str, Any] = {"sign": sign} | contrasts.interval(shift, "margin").columns(
                "shift"
            )
            levels = {
                "probability": Interval(
                    *np.clip(contrasts.interval(side, "probability"), 0, 1).tolist()
                ),
                "accuracy": contrasts.share_of(contrasts.by_prompt(side, "accuracy")),
            }
            for name, level in levels.items():
                row |= level.columns(name)
                row |= contrasts.interval(shift, name).columns(f"{name}_shift")
            row |= (UNKNOWN if setting[0] == PREFIX else contrasts.interval(side, "kl")).columns(
                "kl"
            )
            by_answer = contrasts.by_prompt(shift, "margin").groupby(self._answers).mean()
            row |= {f"shift_if_{answer}": value for answer, value in by_answer.items()}
            row |= {
                "pairs": len(contrasts.values(shift, "margin")),
                "held_out": self._held_out(setting),
            }
            return row | {
                **contrasts.spread(setting, partial(contrasts.shift, sign=sign), "margin", "shift")
            }

        signed = [(own, sign) for own in self.settings for sign in contrasts.signs(own)]
        table = self._table((own, figures(own, sign)) for own, sign in [(BASELINE[:2], 0), *signed])
        return table.astype({"held_out": "boolean"})

    def compare(self, a: Selector, b: Selector, measure: str = "margin") -> Interval:
        """Return a − b in "margin", "probability", "accuracy" or "kl", as `SweepResult` does."""
        check_choice("measure", measure, _MEASURES)
        return self._contrasts.compare(a, b, measure)

    def slopes(self) -> pd.DataFrame:
        """Return each pair's least-squares slope of the margin over a vector's signed strengths."""
        tables = [
            self._facts.loc[own.index, ["pair", "answer"]].assign(vector=name, slope=own)
            for name, own in self._slopes.items()
        ]
        table = pd.concat([own.sort_values("pair") for own in tables], ignore_index=True)
        return table[["vector", "pair", *["answer"] * bool(len(self._answers)), "slope"]]

    def steerability(self) -> pd.DataFrame:
        """Return each vector's mean slope, and the share of pairs that go the `wrong_way`.

        For multiple choice, there is also a row for each answer that matches the behaviour.
        """
        measure, rows = self._contrasts.interval_of, []
        for name, slopes in self._slopes.items():
            for answer, own in [("all", slopes), *slopes.groupby(self._answers)]:
                wrong = self._contrasts.share_of((own <= 0).astype(float))
                row = {"vector": name, "answer": answer, "pairs": len(own)}
                rows.append(row | measure(own).columns("slope") | wrong.columns("wrong_way"))
        return pd.DataFrame(rows)

    @cached_property
    def caution(self) -> str:
        """Why these figures may mislead, or the empty string."""
        said = []
        if seen := {own[0]: None for own in self.settings if self._held_out(own) is False}:
            said.append(
                f"These pairs include some that {', '.join(map(repr, seen))} came from, which "
                "flatters the result. Use train, test = pairs.split(0.25)."
            )
        table = self.steerability() if len(self._answers) and self.settings else None
        for name, rows in (
            () if table is None else table[table["answer"] != "all"].groupby("vector")
        ):
            up, down = rows.loc[rows["slope"].idxmax()], rows.loc[rows["slope"].idxmin()]
            if name in self.interventions and up["slope_low"] > 0 > down["slope_high"]:
                said.append(
                    f"{name!r} pushes an answer, not the behaviour: its slope is "
                    f"{up['slope']:+.3g} where {up['answer']} matches, and "
                    f"{down['slope']:+.3g} where {down['answer']} does."
                )
        return " ".join(said)

    @property
    def note(self) -> str:
        return f"Margins are in nats, with 95 % intervals. {self.caution}".strip()

    def plot(
        self, view: EvaluationView = "dose", *, ax: "Axes | None" = None, caption: bool = True
    ) -> "Figure":
        """Draw the shift in margin by signed strength ("dose"), or each pair's slope ("slopes")."""
        check_choice("view", view, get_args(EvaluationView))
        if view == "slopes":
            return slopes_figure(self.slopes(), self.caution, Canvas(ax, caption))
        steered = self.summary().iloc[1:]
        return dose_figure(steered, "shift in margin (nats)", self.caution, Canvas(ax, caption))

    def __repr__(self) -> str:
        gaps = f", lacking {self._gaps()}" * bool(self.missing)
        caution = f". {self.caution}" * bool(self.caution)
        pairs = self.table["pair"].nunique()
        return f"Evaluation({len(self.settings)} settings, {pairs:,} pairs{gaps}{caution})"

    def _repr_html_(self) -> str | None:
        if not self.settings:
            return None
        summary = self.summary().dropna(axis="columns", how="all")
        shown = summary.drop(columns=summary.filter(regex="(y|kl)_(low|high|shift)").columns)
        title = f"Evaluation on {self.table['pair'].nunique():,} pairs"
        return table_html(shown, title=title, note=self.note) + table_html(self.steerability())

    @cached_property
    def _contrasts(self) -> Contrasts:
        margin = self.rows["margin"]
        derived = {
            "probability": expit(margin),
            "accuracy": (margin > 0).where(margin.notna()).astype(float),
        }
        return Contrasts(self.rows.assign(**derived), self.manifest)

    @cached_property
    def _facts(self) -> pd.DataFrame:
        facts = pd.DataFrame.from_dict(dict(self.manifest.facts), orient="index")
        # A folder may hold several sets of pairs, whose own numbers would clash.
        return facts if facts["pair"].is_unique else facts.assign(pair=range(len(facts)))

    @cached_property
    def _answers(self) -> pd.Series:
        """Each pair's matching answer, if the data is multiple choice and they differ."""
        answers = self._facts["answer"].dropna()
        return answers if 1 < answers.nunique() <= len(answers) / 2 else answers[:0]

    @cached_property
    def _slopes(self) -> dict[str, pd.Series]:
        if not self.settings:
            raise InputError("No steered row is finished yet. Run the same call again.")
        contrasts, slopes = self._contrasts, {}
        for name in dict.fromkeys(name for name, _ in self.settings):
            points: list[tuple[float, Contrast]] = [(0, [(BASELINE, 1)])]
            for own in (own for own in self.settings if own[0] == name):
                points += [
                    (s * (own[1] or 1), contrasts.side(own, s)) for s in contrasts.signs(own)
                ]
            x = np.array([strength for strength, _ in points])
            weights = (x - x.mean()) / np.square(x - x.mean()).sum()
            terms = [
                (c, w * share)
                for w, (_, side) in zip(weights, points, strict=True)
                for c, share in side
            ]
            slopes[name] = contrasts.by_prompt(terms, "margin").round(9)
        return slopes

    def _held_out(self, setting: Setting) -> bool | None:
        """Whether the vectors came from other pairs than these, if they record that."""
        own = self._intervention(setting)
        verdicts = set(held_out(self._facts["digests"], own.vectors if own else ()))
        return False if False in verdicts else verdicts.pop()
