"""`evaluate`: each pair's exact log-probability margin under many conditions, with no sampling."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from scipy.special import expit

from steerlens.data import Pairs, check_pairs
from steerlens.drawing import Axes, Canvas, Figure, View
from steerlens.drawing.sweeps import slopes_figure, sweep_figure
from steerlens.errors import InputError, check_choice, check_count, warn
from steerlens.evaluation.comparing import COLUMNS, Comparing, facts_table
from steerlens.evaluation.contrasts import Contrasts, Measurement, Selector
from steerlens.evaluation.controls import Controls
from steerlens.evaluation.methods import Method, with_halves
from steerlens.evaluation.planning import as_controls, fitted_all, plan
from steerlens.evaluation.results import Result
from steerlens.evaluation.running import Client, Resources, run
from steerlens.files import PathLike
from steerlens.models import Adapter, Model, adapt
from steerlens.stats.intervals import UNKNOWN, Interval
from steerlens.steering import Intervention, Mode, Positions
from steerlens.storage.conditions import BASELINE, KEY, PREFIX, Condition, Grid, Named, Setting
from steerlens.storage.folder import REVERSE_KL
from steerlens.vectors import SteeringVector, held_out

EvaluationView = Literal["dose", "slopes"]
_SHARES = ("probability", "accuracy")
_MEASURES = ("margin", *_SHARES, "kl")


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
        sides' probability. `accuracy` is the share of questions whose right answer is likelier
        than every wrong one. Each has its own shift.
        """
        contrasts, plan = self._contrasts, self._contrasts.plan

        def figures(setting: Setting, sign: int) -> dict[str, object]:
            side, shift = contrasts.side(setting, sign), contrasts.shift(setting, sign)
            moved = contrasts.measure(shift, "margin")
            row: dict[str, Any] = {"sign": sign} | plan.interval(moved).columns("shift")
            for name in _SHARES:
                row |= plan.share_interval(contrasts.measure(side, name)).columns(name)
                change = np.clip(contrasts.interval(shift, name), -1, 1)
                row |= Interval(*change.tolist()).columns(f"{name}_shift")
            kl = UNKNOWN if setting[0] == PREFIX else contrasts.interval(side, "kl", low=0)
            row |= kl.columns("kl")
            if REVERSE_KL in self.rows and setting[0] != PREFIX:
                row |= contrasts.interval(side, REVERSE_KL, low=0).columns(REVERSE_KL)
            for letter, chosen in self._letters.items():
                row[f"shift_if_{letter}"] = moved.where(chosen).mean
            return row | {
                "pairs": contrasts.count(shift, "margin"),
                "questions": contrasts.count(shift, "accuracy"),
                "held_out": self._held_out(setting),
                **contrasts.spread(shift, "margin", "shift"),
            }

        signed = [(BASELINE[:2], BASELINE.sign), *contrasts.signed]
        table = self._table((setting, figures(setting, sign)) for setting, sign in signed)
        shifts = [contrasts.measure(contrasts.shift(*each), "margin") for each in signed[1:]]
        return table.astype({"held_out": "boolean"}).assign(clear=[False, *plan.stand_out(shifts)])

    def compare(self, a: Selector, b: Selector, measure: str = "margin") -> Interval:
        """Return a − b in "margin", "probability", "accuracy" or "kl", as `SweepResult` does."""
        check_choice("measure", measure, _MEASURES)
        return self._contrasts.compare(a, b, measure)

    def slopes(self) -> pd.DataFrame:
        """Return each pair's least-squares slope of the margin over a vector's signed strengths."""
        facts = self._facts.reindex(self._contrasts.prompts)
        tables = [
            facts.assign(vector=name, slope=slopes.by_prompt)[slopes.known].sort_values("pair")
            for name, slopes in self._slopes.items()
        ]
        table = pd.concat(tables, ignore_index=True).astype({"pair": int})
        answer = ["answer"] if self._letters else []
        return table[["vector", "pair", *answer, "slope"]]

    def steerability(self) -> pd.DataFrame:
        """Return each vector's mean slope, and the share of pairs that go the `wrong_way`.

        Where the answers are letters, there is also a row for each letter that is the right one.
        """
        plan, rows = self._contrasts.plan, []
        for name, slopes in self._slopes.items():
            wrong = Measurement((slopes.values <= 0).astype(float), slopes.draws)
            for answer, chosen in {"all": slopes.known, **self._letters}.items():
                counted = chosen & slopes.known
                rows.append(
                    {"vector": name, "answer": answer, "pairs": int(counted.sum())}
                    | plan.interval(slopes.where(counted)).columns("slope")
                    | plan.share_interval(wrong.where(counted)).columns("wrong_way")
                )
        return pd.DataFrame(rows)

    @cached_property
    def caution(self) -> str:
        """Why these figures may mislead, or the empty string."""
        said = []
        if seen := dict.fromkeys(s[0] for s in self.settings if self._held_out(s) is False):
            said.append(
                f"These pairs include some that {', '.join(map(repr, seen))} came from, which "
                "flatters the result. Use train, test = pairs.split(0.25)."
            )
        if self._letters and self.settings:
            by_letter = self.steerability().query("answer != 'all' and pairs > 0")
            for name, rows in by_letter.groupby("vector"):
                up, down = rows.loc[rows["slope"].idxmax()], rows.loc[rows["slope"].idxmin()]
                if name in self.interventions and up["slope_low"] > 0 > down["slope_high"]:
                    said.append(
                        f"{name!r} pushes an answer, not the behaviour: its slope is "
                        f"{up['slope']:+.3g} where {up['answer']} matches, and "
                        f"{down['slope']:+.3g} where {down['answer']} does."
                    )
        return " ".join(said)

    def plot(
        self, view: EvaluationView = "dose", *, ax: Axes | None = None, caption: bool = True
    ) -> Figure:
        """Draw the shift in margin by signed strength ("dose"), or each pair's slope ("slopes")."""
        check_choice("view", view, get_args(EvaluationView))
        canvas = Canvas(ax, caption, self.caution)
        if view == "slopes":
            return slopes_figure(self.slopes(), canvas)
        return sweep_figure(self.summary().iloc[1:], "dose", "shift in margin (nats)", canvas)

    def view(self) -> View:
        named = f"shift in margin on {self.table['pair'].nunique():,} pairs"
        return self._unfinished() or self._view(self.summary(), "shift", named, [self.caution])

    @cached_property
    def _contrasts(self) -> Contrasts:
        derived = {"probability": expit(self.rows["margin"]), "accuracy": self._top_1()}
        # A KL is never negative, but for rounding.
        rows = self.rows.assign(**derived, kl=self.rows["kl"].clip(lower=0))
        return Contrasts(rows, self.manifest, ["accuracy"], self._facts["factors"].to_dict())

    def _top_1(self) -> pd.Series:
        """On each question's first row, whether its right answer beats every wrong one."""
        questions = self._facts["question_key"]
        rows = self.rows.assign(prompt=self.rows["prompt"].map(questions))
        margins = rows.groupby(list(KEY), sort=False, dropna=False)["margin"]
        whole = margins.transform("count") == rows["prompt"].map(questions.value_counts())
        right = (margins.transform("min") > 0).astype(float)
        first = self.rows["prompt"].isin(questions.drop_duplicates().index)
        return right.where(whole & first)

    @cached_property
    def _facts(self) -> pd.DataFrame:
        """Of the pairs that the grids ask for."""
        asked = {key for grid in self.manifest.grids for key in grid.prompts}
        return facts_table({k: facts for k, facts in self.manifest.facts.items() if k in asked})

    @cached_property
    def _letters(self) -> dict[str, np.ndarray]:
        """For each letter, which of the contrasts' prompts have it as their right answer."""
        answers = self._facts["answer"].reindex(self._contrasts.prompts)
        return {letter: (answers == letter).to_numpy() for letter in sorted({*answers.dropna()})}

    @cached_property
    def _slopes(self) -> dict[str, Measurement]:
        if not self.settings:
            raise InputError("No steered row is finished yet. Run the same call again.")
        contrasts, slopes = self._contrasts, {}
        for name in dict.fromkeys(name for name, _ in self.settings):
            own = [Condition(*s, sign) for s, sign in contrasts.signed if s[0] == name]
            conditions = [BASELINE, *own]
            doses = np.array([c.sign * (c.strength or 1) for c in conditions])
            weights = (doses - doses.mean()) / np.square(doses - doses.mean()).sum()
            found = contrasts.measure(list(zip(conditions, weights, strict=True)), "margin")
            slopes[name] = Measurement(found.values.round(9), found.draws)
        return slopes

    def _held_out(self, setting: Setting) -> bool | None:
        """Whether the vectors came from other pairs than these, if they record that."""
        if (intervention := self._intervention(setting)) is None:
            return None
        verdicts = held_out(self._facts["digests"], fitted_vectors(intervention))
        return False if False in verdicts else all(verdicts) or None


def fitted_vectors(intervention: Intervention) -> list[SteeringVector]:
    """All that was learned from texts: the vectors, and the probes that say when they act."""
    return [*intervention.vectors, *(e.when.vector for e in intervention.edits if e.when)]


def evaluate(
    model: Model,
    vectors: Named | Method,
    pairs: Pairs,
    *,
    strengths: float | Iterable[float] | None = None,
    amounts: float | Iterable[float] | None = None,
    controls: bool | Controls = False,
    neutral: Iterable[str] | bool = True,
    positions: Positions | None = None,
    mode: Mode = "add",
    seed: int = 0,
    batch_size: int | None = None,
    out: PathLike | None = None,
    client: Client | None = None,
) -> Evaluation:
    """Measure log p(positive) − log p(negative) for each held-out pair, under each condition.

    The margin is over the tokens after those that both sides begin with. `neutral` is the text on
    which the KL divergence is measured: built-in sentences, your own, or False for none. `seed`
    draws the controls, and the other arguments are as for `sweep`.
    """
    adapter, where = adapt(model), Resources(batch_size, out, client)
    check_pairs(pairs)
    named, halves = with_halves(vectors, positions, mode, amounts)
    named = fitted_all(adapter, named, pairs.positive)
    task = Comparing(adapter, pairs, neutral)
    settings, extra = {"seed": check_count("seed", seed, 0)}, as_controls(controls, named, pairs)
    manifest = plan(adapter, task, named, halves, strengths, extra, settings)
    result = run(adapter, task, manifest, where, Evaluation)
    if result.caution:
        warn(result.caution)
    return result


def evaluate_as_given(
    adapter: Adapter, named: Mapping[str, Intervention], pairs: Pairs, where: Resources
) -> Evaluation:
    """Only the margins, under fitted interventions that are neither rescaled nor negated."""
    task = Comparing(adapter, pairs, False)
    manifest = plan(adapter, task, named, {}, None, Controls(kinds=()), {"seed": 0})
    conditions = (BASELINE, *(Condition(name, None, 1) for name in named))
    manifest = replace(manifest, grids=(Grid(conditions, task.keys),))
    return run(adapter, task, manifest, where, Evaluation)
