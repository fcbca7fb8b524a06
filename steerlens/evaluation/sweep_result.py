"""A sweep's generations, and the tables that follow from them."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Literal, get_args

import numpy as np
import pandas as pd

from steerlens.drawing import Axes, Canvas, Figure, View
from steerlens.drawing.sweeps import SweepView, sweep_figure
from steerlens.errors import InputError, SteerlensWarning, check_choice, check_nats
from steerlens.evaluation.contrasts import Measurement, Selector
from steerlens.evaluation.equal_cost import Ladder, compared_at, effect_at
from steerlens.evaluation.generating import COLUMNS, FIRED
from steerlens.evaluation.results import Result
from steerlens.evaluation.score_columns import (
    SECOND_NLL,
    TEMPLATED,
    UNANSWERED,
    ScoreColumns,
    check_column_name,
    questions,
)
from steerlens.evaluation.scoring import Scorers, as_scorers
from steerlens.evaluation.scoring.scorer import checked_scores
from steerlens.files import PathLike, write_csv
from steerlens.models import Model, adapt
from steerlens.stats.intervals import Interval, greatest
from steerlens.storage.conditions import BASELINE, PREFIX, Condition, Setting

CostMeasure = Literal["nll", "kl"]

_SIGNS = {1: "positive", -1: "negative"}
_EXTRA_REPETITION, _MOST_REPETITION = 0.1, 0.5
REPETITIVE = "A repetitive row's text has collapsed into loops, so its effect and cost mislead."


class SweepResult(Result):
    """`.generations` has a row per sample. Intervals are 95 %, paired, and resample prompts."""

    _KIND, _COLUMNS = "sweep", COLUMNS

    @cached_property
    def generations(self) -> pd.DataFrame:
        """For a chat, `prompt` is the user's question, and `templated` what the model read."""
        more = [*self.scorers, *self._fluencies[1:], *self.rows.columns.intersection([FIRED])]
        table = self.rows.reindex(columns=[*COLUMNS, *more])
        if not any(prompt in self.manifest.facts for prompt in table["prompt"].unique()):
            return table
        return table.assign(
            **{TEMPLATED: table["prompt"], "prompt": questions(table, self.manifest)}
        )

    @property
    def scorers(self) -> tuple[str, ...]:
        """The scorer columns. Tables use the first unless told otherwise."""
        return tuple(self.manifest.scorers)

    def to_csv(self, path: PathLike) -> None:
        """Write the generations for a spreadsheet, which will read no text as a formula."""
        write_csv(self.generations, path)

    def summary(self, scorer: str | None = None) -> pd.DataFrame:
        """Return a row per vector and strength: its effect, costs, and each sign's shift and score.

        Each cost is that of the sign for which it is higher. `clear` marks the effects that are not
        zero, at a false discovery rate of 5 %.
        """
        column, contrasts = self._scorer(scorer), self._contrasts

        def figures(setting: Setting) -> dict[str, object]:
            effect, signs = contrasts.effect(setting), contrasts.signs(setting)
            row: dict[str, object] = {**contrasts.interval(effect, column).columns("effect")}
            for measure in (*self._fluencies, "kl"):
                worse = greatest(self._cost(setting, sign, measure) for sign in signs)
                row |= worse.columns(_cost_column(measure))
            for sign, name in _SIGNS.items():
                shift = contrasts.measure(contrasts.shift(setting, sign), column)
                row[f"{name}_shift"] = shift.mean
            for sign, name in _SIGNS.items():
                row[f"{name}_score"] = contrasts.measure(contrasts.side(setting, sign), column).mean
            if FIRED in self.rows:  # It fires before the signs part, so either serves.
                row[FIRED] = contrasts.measure(contrasts.side(setting, 1), FIRED).mean
            repetitions = [self._repetition(setting, sign) for sign in signs]
            return row | {
                "baseline_score": contrasts.measure([(BASELINE, 1)], column).mean,
                "repetition": sum(repetitions) / len(repetitions),
                "repetitive": self._repetitive(setting, signs),
                "samples": contrasts.count(effect, column),
                "scorer": column,
                **contrasts.spread(effect, column, "effect"),
            }

        effects = [contrasts.measure(contrasts.effect(s), column) for s in self.settings]
        table = self._table((setting, figures(setting)) for setting in self.settings)
        return table.assign(clear=contrasts.plan.stand_out(effects))

    @property
    def table(self) -> pd.DataFrame:
        return self.summary()

    def shifts(self, scorer: str | None = None) -> pd.DataFrame:
        """Return a row per signed condition: its own shift from the baseline, and its own costs."""
        column, contrasts = self._scorer(scorer), self._contrasts

        def figures(setting: Setting, sign: int) -> dict[str, object]:
            return {
                "sign": sign,
                **contrasts.interval(contrasts.shift(setting, sign), column).columns("shift"),
                "score": contrasts.measure(contrasts.side(setting, sign), column).mean,
                **self._cost(setting, sign, "nll").columns("nll_cost"),
                **self._cost(setting, sign, "kl").columns("kl"),
                "repetition": self._repetition(setting, sign),
                "repetitive": self._repetitive(setting, [sign]),
                "scorer": column,
            }

        return self._table(
            (s, figures(s, sign)) for s in self.settings for sign in contrasts.signs(s)
        )

    def compare(self, a: Selector, b: Selector, scorer: str | None = None) -> Interval:
        """Return a − b. `name` or `(name, strength)` is an effect; with a sign, a mean score.

        `"baseline"` is the unsteered mean score.
        """
        return self._contrasts.compare(a, b, self._scorer(scorer))

    def at_cost(
        self,
        cost: float,
        scorer: str | None = None,
        *,
        measure: CostMeasure = "kl",
        versus: str | None = None,
    ) -> pd.DataFrame:
        """Return each vector's effect when each of its signs has this cost, by "kl" or "nll".

        It is interpolated between strengths whose text is not repetitive. Where none enclose the
        cost it is NaN, and a warning names the strengths to add.
        `versus` names a vector, and adds each one's `difference` from it and `ratio` to it.
        """
        check_nats("cost", cost)
        check_choice("measure", measure, get_args(CostMeasure))
        column, plan = self._scorer(scorer), self._contrasts.plan
        signs = {setting[0]: self._contrasts.signs(setting) for setting in self.settings}
        vectors = {
            name: [self._ladder(name, sign, column, measure) for sign in signs[name]]
            for name in signs
        }
        if versus is not None:
            check_choice("versus", versus, tuple(vectors))
        rows, lacks = [], []
        for name, ladders in vectors.items():
            positive, negative, *_ = *ladders, Ladder(-1, [], [], [], None)
            row: dict[str, object] = {
                "vector": name,
                "strength": positive.strength_at(cost),
                "negative_strength": negative.strength_at(cost),
                _cost_column(measure): cost,
                **effect_at(plan, ladders, cost).columns("effect"),
                "positive_shift": positive.shift_at(cost),
                "negative_shift": negative.shift_at(cost),
            }
            if versus is not None:
                difference, ratio = compared_at(plan, ladders, vectors[versus], cost)
                row |= difference.columns("difference") | ratio.columns("ratio")
            rows.append(row | {"scorer": column})
            for ladder in ladders:
                if name != PREFIX and (lack := ladder.lack(cost)):
                    lacks.append(f"The {_SIGNS[ladder.sign]} sign of {name!r} {lack}.")
        if lacks:
            lead = f"at_cost does not extrapolate, so some effects at {cost:g} nats are NaN."
            warnings.warn(" ".join([lead, *lacks]), SteerlensWarning, stacklevel=2)
        return pd.DataFrame(rows)

    def per_prompt(self, scorer: str | None = None) -> pd.DataFrame:
        """Return each prompt's effect: a row per prompt, and a column per row of the summary."""
        column, contrasts = self._scorer(scorer), self._contrasts
        effects = [contrasts.measure(contrasts.effect(s), column).by_prompt for s in self.settings]
        table = pd.DataFrame(dict(enumerate(effects)), contrasts.prompts.rename("prompt"))
        table = table.dropna(how="all").sort_index().rename_axis(columns=column)
        return table.set_axis(
            pd.Index(questions(table.reset_index(), self.manifest), name="prompt")
        )

    def samples(
        self, vector: str | None = None, strength: float | None = None, n: int = 4
    ) -> pd.DataFrame:
        """Return the first `n` prompts' negative, unsteered and positive texts, side by side."""
        setting = self._contrasts.draws(self._contrasts.matching(vector, strength)[0])[0]
        sides = {
            "negative": Condition(*setting, -1),
            "unsteered": BASELINE,
            "positive": Condition(*setting, 1),
        }
        table = pd.DataFrame({side: self._contrasts.column(c, "text") for side, c in sides.items()})
        firsts = self.rows.loc[self.rows["sample"] == 0, "prompt"].unique()[:n]
        table = table.reindex([(prompt, 0) for prompt in firsts]).fillna("")
        table = table.droplevel("sample").reset_index()
        return table.assign(prompt=questions(table, self.manifest))

    def rescore(
        self, scorers: Scorers | None = None, *, fluency_model: Model | None = None
    ) -> "SweepResult":
        """Return a copy with more scorers, which come first, or with a second model's fluency."""
        chosen = [] if scorers is None else as_scorers(scorers)
        scores = ScoreColumns(chosen, None if fluency_model is None else adapt(fluency_model))
        anew = [lead + scorer.name for scorer in chosen for lead in ("", UNANSWERED)]
        if fluency_model is not None:
            anew.append(SECOND_NLL)
        rows = scores.filled(self.rows.drop(columns=anew, errors="ignore"), self.manifest)
        manifest = scores.recorded_in(self.manifest)
        scored = {name: record for name, record in manifest.scorers.items() if name in rows}
        return SweepResult([rows], replace(manifest, scorers=scored))

    def with_scores(self, name: str, values: Iterable[float]) -> "SweepResult":
        """Return a copy with scores that were made elsewhere, one for each row of `.generations`.

        A Series is matched by its index. The new scorer comes first.
        """
        check_column_name(name)
        if isinstance(values, pd.Series):
            values = values.reindex(self.rows.index) if len(values) == len(self.rows) else []
        scores = checked_scores(name, values, self.rows["text"].tolist())
        record = {name: "scores made elsewhere"}
        manifest = replace(self.manifest, scorers={**record, **self.manifest.scorers, **record})
        return SweepResult([self.rows.assign(**{name: scores})], manifest)

    def plot(
        self,
        view: SweepView = "auto",
        scorer: str | None = None,
        *,
        ax: Axes | None = None,
        caption: bool = True,
    ) -> Figure:
        """Draw the effect by "strength", "block", "k" or "cost", as a "grid" or as "bars".

        "dose" draws each sign's own shift from the baseline.
        """
        table = self.shifts(scorer) if view == "dose" else self.summary(scorer)
        label = f"{'shift' if view == 'dose' else 'effect'} ({self._scorer(scorer)})"
        return sweep_figure(table, view, label, Canvas(ax, caption))

    def note(self, scorer: str | None = None) -> str:
        """The finding in words, and any reason for caution."""
        view = self.view(scorer)
        return " ".join([view.finding, *view.cautions])

    def view(self, scorer: str | None = None) -> View:
        if unfinished := self._unfinished():
            return unfinished
        column, summary = self._scorer(scorer), self.summary(scorer)
        about, loops = self.manifest.scorers.get(column), bool(summary["repetitive"].any())
        table = summary if loops else summary.drop(columns="repetitive")
        named = f"effect under {column}" + (f" ({about})" if about else "")
        left_out = (
            f"The scorer gave no answer for {self._unanswered(column):,} texts, which are left out."
        )
        cautions = [REPETITIVE * loops, left_out * bool(self._unanswered(column))]
        samples = View(f"Samples under {self.settings[0][0]!r}:", self.samples(n=3), prose=True)
        return replace(self._view(table, "effect", named, cautions), more=[samples])

    @property
    def _fluencies(self) -> list[str]:
        second = self.manifest.fluency_model is not None and SECOND_NLL in self.rows
        return ["nll", SECOND_NLL] if second else ["nll"]

    def _gaps(self) -> str:
        scored = self.generations[self.scorers[0]].count() if self.scorers else 0
        unscored = len(self.rows) - int(scored) - sum(map(self._unanswered, self.scorers[:1]))
        counts = {"generations": self.missing, "scores": unscored}
        return " and ".join(f"{count:,} {what}" for what, count in counts.items() if count)

    def _unanswered(self, scorer: str) -> int:
        return int(np.nansum(self.rows.get(UNANSWERED + scorer, 0)))

    def _scorer(self, name: str | None) -> str:
        if name is not None:
            check_choice("scorer", name, (*self.scorers, *self._fluencies, "kl", "repetition"))
        elif not self.scorers:
            raise InputError("No text has a score yet. Use result.rescore(scorer).")
        if (name := name or self.scorers[0]) not in self.rows and len(self.rows):
            raise InputError(f"No text has a {name!r} score yet. Use result.rescore(scorer).")
        return name

    def _repetition(self, setting: Setting, sign: int) -> float:
        return self._contrasts.measure(self._contrasts.side(setting, sign), "repetition").mean

    def _repetitive(self, setting: Setting, signs: Iterable[int]) -> bool:
        usual = self._repetition(BASELINE[:2], BASELINE.sign)
        limit = min(usual + _EXTRA_REPETITION, _MOST_REPETITION)
        return any(self._repetition(setting, sign) > limit for sign in signs)

    def _spent(self, setting: Setting, sign: int, measure: str) -> Measurement:
        """A KL is already a distance from the unsteered model. An NLL needs the baseline's."""
        contrast = self._contrasts.side if measure == "kl" else self._contrasts.shift
        return self._contrasts.measure(contrast(setting, sign), measure)

    def _cost(self, setting: Setting, sign: int, measure: str) -> Interval:
        lowest = 0 if measure == "kl" else -math.inf
        return self._contrasts.plan.interval(self._spent(setting, sign, measure), lowest)

    def _ladder(self, name: str, sign: int, column: str, measure: str) -> Ladder:
        contrasts = self._contrasts
        strengths: list[float] = []
        costs: list[Measurement] = []
        shifts: list[Measurement] = []
        for strength in sorted(
            level for vector, level in self.settings if vector == name and level
        ):
            setting = name, strength
            if self._repetitive(setting, [sign]):
                return Ladder(sign, strengths, costs, shifts, strength)
            spent = self._spent(setting, sign, measure)
            shift = contrasts.measure(contrasts.shift(setting, sign), column)
            if (known := spent.known & shift.known).any():  # Rows from an older release have no KL.
                strengths.append(strength)
                costs.append(spent.where(known))
                shifts.append(shift.where(known))
        return Ladder(sign, strengths, costs, shifts, None)


def summary_at_mean_cost(result: SweepResult) -> pd.DataFrame:
    """The summary as the replicated study has it: an NLL cost is the mean of both signs."""
    contrasts, summary = result._contrasts, result.summary()
    for measure in result._fluencies:
        costs = [contrasts.interval(contrasts.mean_shift(s), measure) for s in result.settings]
        columns = pd.DataFrame([cost.columns(_cost_column(measure)) for cost in costs])
        summary = summary.assign(**columns)
    return summary


def _cost_column(measure: str) -> str:
    return "kl" if measure == "kl" else f"{measure}_cost"
