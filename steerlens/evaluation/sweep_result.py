"""A sweep's generations, and the tables that follow from them."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from steerlens.drawing import Canvas, SweepView, samples_html, sweep_figure, table_html
from steerlens.errors import InputError, check_choice, check_nats
from steerlens.evaluation.contrasts import Selector
from steerlens.evaluation.equal_cost import at_cost
from steerlens.evaluation.generating import COLUMNS
from steerlens.evaluation.results import Result
from steerlens.evaluation.score_columns import (
    SECOND_NLL,
    TEMPLATED,
    ScoreColumns,
    check_column_name,
    questions,
)
from steerlens.evaluation.scoring import Scorers, as_scorers
from steerlens.evaluation.scoring.scorer import checked_scores
from steerlens.files import PathLike, write_csv
from steerlens.models import Model, adapt
from steerlens.stats.intervals import UNKNOWN, Interval, interval
from steerlens.storage.conditions import BASELINE, Condition, Setting

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_EXTRA_REPETITION, _MOST_REPETITION = 0.1, 0.5
REPETITIVE = "A repetitive row's text has collapsed into loops, so its effect and cost mislead."


class SweepResult(Result):
    """`.generations` has a row per sample. Intervals are 95 %, paired, and resample prompts."""

    _KIND, _COLUMNS = "sweep", COLUMNS

    @cached_property
    def generations(self) -> pd.DataFrame:
        """For a chat, `prompt` is the user's question, and `templated` what the model read."""
        table = self.rows.reindex(columns=[*COLUMNS, *self.scorers, *self._fluencies[1:]])
        if not any(own in self.manifest.facts for own in table["prompt"].unique()):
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
        """Return a row per vector and strength: its effect, fluency cost and repetition."""
        column, contrasts = self._scorer(scorer), self._contrasts

        def figures(setting: Setting) -> dict[str, object]:
            effect, mean = contrasts.effect(setting), contrasts.mean(setting)
            row: dict[str, object] = {**contrasts.interval(effect, column).columns("effect")}
            for name in self._fluencies:
                row |= contrasts.interval([*mean, (BASELINE, -1)], name).columns(f"{name}_cost")
            row["repetition"] = contrasts.values(mean, "repetition").mean()
            row["repetitive"] = self._repetitive(setting, contrasts.signs(setting))
            row |= {"samples": len(contrasts.values(effect, column)), "scorer": column}
            return row | {**contrasts.spread(setting, contrasts.effect, column, "effect")}

        return self._table((setting, figures(setting)) for setting in self.settings)

    def shifts(self, scorer: str | None = None) -> pd.DataFrame:
        """Return a row per signed condition: its own shift from the baseline, and its own cost."""
        column, contrasts = self._scorer(scorer), self._contrasts

        def figures(setting: Setting, sign: int) -> dict[str, object]:
            shift = contrasts.shift(setting, sign)
            return {
                "sign": sign,
                **contrasts.interval(shift, column).columns("shift"),
                **contrasts.interval(shift, "nll").columns("nll_cost"),
                "repetition": contrasts.values(contrasts.side(setting, sign), "repetition").mean(),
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
        self, cost: float, scorer: str | None = None, *, versus: str | None = None
    ) -> pd.DataFrame:
        """Return each vector's effect at this NLL cost, interpolated between its strengths.

        It is NaN for a vector that has not reached the cost before its text turns repetitive.
        `versus` names a vector, and adds each one's `difference` from it and `ratio` to it.
        """
        check_nats("cost", cost)
        column, names = self._scorer(scorer), list(dict.fromkeys(n for n, _ in self.settings))
        if versus is not None:
            check_choice("versus", versus, tuple(names))
        curves, rows = {name: self._curve(name, column, cost) for name in names}, []
        for name, curve in curves.items():
            row: dict[str, object] = {"vector": name, "strength": math.nan, "nll_cost": cost}
            if curve is not None:
                costs = curve.mean().unstack()
                points = np.stack([costs["cost"], costs.index], -1)[None]
                row["strength"] = float(at_cost(points, cost)[0])
            row |= _at_cost([curve], cost, lambda own: own).columns("effect")
            if versus is not None:
                row |= _at_cost([curve, curves[versus]], cost, np.subtract).columns("difference")
                row |= _at_cost([curve, curves[versus]], cost, np.divide).columns("ratio")
            rows.append(row | {"scorer": column})
        return pd.DataFrame(rows)

    def per_prompt(self, scorer: str | None = None) -> pd.DataFrame:
        """Return each prompt's effect: a row per prompt, and a column per row of the summary."""
        column, contrasts = self._scorer(scorer), self._contrasts
        effects = [contrasts.by_prompt(contrasts.effect(s), column) for s in self.settings]
        table = pd.concat(effects, axis="columns", ignore_index=True).rename_axis(columns=column)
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
        anew = [own.name for own in chosen] + [SECOND_NLL] * (fluency_model is not None)
        rows = scores.filled(self.rows.drop(columns=anew, errors="ignore"), self.manifest)
        manifest = scores.recorded_in(self.manifest)
        scored = {n: own for n, own in manifest.scorers.items() if n in rows}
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
        ax: "Axes | None" = None,
        caption: bool = True,
    ) -> "Figure":
        """Draw the effect by "strength", "block", "k" or "cost", as a "grid" or as "bars".

        "dose" draws each sign's own shift from the baseline.
        """
        table = self.shifts(scorer) if view == "dose" else self.summary(scorer)
        return sweep_figure(table, view, Canvas(ax, caption))

    def note(self, scorer: str | None = None) -> str:
        """What the effects are measured by, and any reason for caution."""
        column = self._scorer(scorer)
        about = self.manifest.scorers.get(column, "")
        signs = self._contrasts.signs
        looping = any(self._repetitive(own, signs(own)) for own in self.settings)
        return (
            f"Effect under {column}{f' ({about})' * bool(about)}, with 95 % intervals."
            + f" {REPETITIVE}" * looping
        )

    def __repr__(self) -> str:
        gaps = f", lacking {self._gaps()}" * bool(self._gaps())
        return (
            f"SweepResult({len(self.settings)} settings, {len(self.rows):,} generations{gaps}, "
            f"scorers={list(self.scorers)})"
        )

    def _repr_html_(self) -> str | None:
        if not self.settings or self.scorers[0] not in self.rows:
            return None
        summary = self.summary()
        shown = summary.drop(columns=summary.filter(regex="cost_(low|high)|^scorer$").columns)
        note = f"{self.note()} Samples: {self.settings[0][0]}."
        return table_html(shown, title=repr(self), note=note) + samples_html(self.samples())

    @property
    def _fluencies(self) -> list[str]:
        second = self.manifest.fluency_model is not None and SECOND_NLL in self.rows
        return ["nll", *[SECOND_NLL] * second]

    def _gaps(self) -> str:
        unscored = int(self.generations[self.scorers[0]].isna().sum())
        counts = {"generations": self.missing, "scores": unscored}
        return " and ".join(f"{count:,} {what}" for what, count in counts.items() if count)

    def _scorer(self, name: str | None) -> str:
        if name is not None:
            check_choice("scorer", name, (*self.scorers, *self._fluencies, "repetition"))
        if (name := name or self.scorers[0]) not in self.rows and len(self.rows):
            raise InputError(f"No text has a {name!r} score yet. Use result.rescore(scorer).")
        return name

    def _repetitive(self, setting: Setting, signs: Iterable[int]) -> bool:
        contrasts = self._contrasts
        usual = contrasts.column(BASELINE, "repetition").mean()
        found = (contrasts.values(contrasts.side(setting, sign), "repetition") for sign in signs)
        return any(own.mean() > min(usual + _EXTRA_REPETITION, _MOST_REPETITION) for own in found)

    def _curve(self, name: str, column: str, cost: float) -> pd.DataFrame | None:
        """Each prompt's cost and effect at each fluent strength, if those reach `cost`."""
        contrasts, points = self._contrasts, {}
        for setting in sorted(own for own in self.settings if own[0] == name and own[1]):
            if self._repetitive(setting, contrasts.signs(setting)):
                break
            costs = [*contrasts.mean(setting), (BASELINE, -1)]
            points[setting[1], "cost"] = contrasts.by_prompt(costs, "nll")
            points[setting[1], "effect"] = contrasts.by_prompt(contrasts.effect(setting), column)
        curve = pd.DataFrame(points).dropna()
        return curve if len(curve) and curve.iloc[:, ::2].mean().max() >= cost else None


def _at_cost(
    curves: list[pd.DataFrame | None], cost: float, combine: Callable[..., np.ndarray]
) -> Interval:
    """Bootstrap a function of the curves' effects at `cost`, resampling them together."""
    known = [own for own in curves if own is not None]
    if len(known) < len(curves):
        return UNKNOWN
    ends = np.cumsum([own.shape[1] // 2 for own in known])[:-1]
    together = pd.concat(known, axis="columns", join="inner").to_numpy()
    with np.errstate(divide="ignore", invalid="ignore"):
        return interval(
            together.reshape(len(together), -1, 2),
            lambda means: combine(*(at_cost(own, cost) for own in np.split(means, ends, 1))),
        )
