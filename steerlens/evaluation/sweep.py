"""`sweep`: generate under many conditions, score what comes out, and tabulate it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import asdict, replace
from functools import cached_property
from typing import Literal, Unpack, get_args

import numpy as np
import pandas as pd

from steerlens.data import builtin_prompts
from steerlens.data.texts import as_texts
from steerlens.drawing import Axes, Canvas, Figure, View
from steerlens.drawing.sweeps import SweepView, sweep_figure
from steerlens.engine import Sampling
from steerlens.engine.sampling import SamplingOptions
from steerlens.errors import InputError, check_choice, check_count, check_nats, warn
from steerlens.evaluation import generating
from steerlens.evaluation.contrasts import Measurement, Selector
from steerlens.evaluation.controls import Controls
from steerlens.evaluation.equal_cost import Ladder, compared_at, effect_at
from steerlens.evaluation.generating import FIRED, SECOND_NLL, UNANSWERED, ScoreColumns, questions
from steerlens.evaluation.methods import Method, with_halves
from steerlens.evaluation.planning import as_controls, fitted_all, plan, vectors_of
from steerlens.evaluation.results import Result
from steerlens.evaluation.running import Client, Resources, run
from steerlens.evaluation.scoring.choosing import Scorers, as_scorers, judged_pairs, scorers_for
from steerlens.evaluation.scoring.scorer import checked_scores
from steerlens.files import PathLike, write_csv
from steerlens.models import Model, adapt
from steerlens.stats.intervals import Interval, greatest
from steerlens.steering import Mode, Positions
from steerlens.storage.conditions import BASELINE, PREFIX, Condition, Named, Setting

CostMeasure = Literal["nll", "kl"]

_SIGNS = {1: "positive", -1: "negative"}
_EXTRA_REPETITION, _MOST_REPETITION = 0.1, 0.5
REPETITIVE = "A repetitive row's text has collapsed into loops, so its effect and cost mislead."


def sweep(
    model: Model,
    vectors: Named | Method,
    prompts: str | Iterable[str] | None = None,
    *,
    strengths: float | Iterable[float] | None = None,
    amounts: float | Iterable[float] | None = None,
    samples: int = 1,
    scorers: Scorers | None = None,
    controls: bool | Controls = False,
    fluency_model: Model | None = None,
    positions: Positions | None = None,
    mode: Mode = "add",
    seed: int = 0,
    batch_size: int | None = None,
    out: PathLike | None = None,
    client: Client | None = None,
    **sampling: Unpack[SamplingOptions],
) -> SweepResult:
    """Run each vector or intervention at each strength with both signs, and the baseline.

    Args:
        vectors: One, several, or a dict of names. A dict's value is one joint condition. A
            `Method` may stand for any of them.
        prompts: By default, the built-in neutral ones.
        strengths: By default, each runs as it is.
        amounts: Run each ablation at each of these amounts.
        samples: Continuations per prompt and condition.
        scorers: What to measure, such as your `Pairs`. Only a built-in concept has a default.
        controls: Add control conditions; see `Controls`.
        fluency_model: Also measure the fluency cost under this second model.
        positions, mode: For plain vectors, as in `Intervention`.
        out: A folder that stores rows as they finish. The same call resumes from it.
        client: A Dask client whose workers do the generating.
        sampling: As for `generate`.
    """
    adapter = adapt(model)
    how, where = Sampling.of(sampling), Resources(batch_size, out, client)
    settings = asdict(how) | {"seed": check_count("seed", seed, 0)}
    texts = builtin_prompts() if prompts is None else as_texts(prompts, "prompt")
    named, halves = with_halves(vectors, positions, mode, amounts)
    named = fitted_all(adapter, named, texts)
    task = generating.Generating(adapter, texts, samples, how)

    chosen = scorers_for(vectors_of(named), scorers)
    for scorer in chosen:
        if scorer.follow is not None:
            scorer.follow(adapter.device)
    scores = ScoreColumns(chosen, None if fluency_model is None else adapt(fluency_model))

    controls = as_controls(controls, named, judged_pairs(chosen))
    manifest = plan(adapter, task, named, halves, strengths, controls, settings)
    return run(adapter, task, manifest, where, SweepResult, scores)


class SweepResult(Result):
    """`.generations` has a row per sample. Intervals are 95 %, paired, and resample prompts."""

    _KIND, _COLUMNS = "sweep", generating.COLUMNS

    @cached_property
    def generations(self) -> pd.DataFrame:
        """For a chat, `prompt` is the user's question, and `templated` what the model read."""
        more = [*self.scorers, *self._fluencies[1:], *self.rows.columns.intersection([FIRED])]
        table = self.rows.reindex(columns=[*generating.COLUMNS, *more])
        if not any(prompt in self.manifest.facts for prompt in table["prompt"].unique()):
            return table
        asked = questions(table, self.manifest)
        return table.assign(**{generating.TEMPLATED: table["prompt"]}, prompt=asked)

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

        return self._table((s, figures(s, sign)) for s, sign in contrasts.signed)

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
        vectors: dict[str, list[Ladder]] = {}
        for name, sign in dict.fromkeys((s[0], sign) for s, sign in self._contrasts.signed):
            vectors.setdefault(name, []).append(self._ladder(name, sign, column, measure))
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
            warn(" ".join([lead, *lacks]))
        return pd.DataFrame(rows)

    def per_prompt(self, scorer: str | None = None) -> pd.DataFrame:
        """Return each prompt's effect: a row per prompt, and a column per row of the summary."""
        column, contrasts = self._scorer(scorer), self._contrasts
        effects = [contrasts.measure(contrasts.effect(s), column).by_prompt for s in self.settings]
        table = pd.DataFrame(dict(enumerate(effects)), contrasts.prompts.rename("prompt"))
        table = table.dropna(how="all").sort_index().rename_axis(columns=column)
        return table.set_axis(questions(table.reset_index(), self.manifest)).rename_axis("prompt")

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
        scores.measure(self.rows, self.manifest)
        rows = scores.with_known(self.rows.drop(columns=anew, errors="ignore"), self.manifest)
        manifest = scores.recorded_in(self.manifest)
        scored = {name: record for name, record in manifest.scorers.items() if name in rows}
        return SweepResult([rows], replace(manifest, scorers=scored))

    def with_scores(self, name: str, values: Iterable[float]) -> "SweepResult":
        """Return a copy with scores that were made elsewhere, one for each row of `.generations`.

        A Series is matched by its index. The new scorer comes first.
        """
        generating.check_column_name(name)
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

    def view(self, scorer: str | None = None) -> View:
        if unfinished := self._unfinished():
            return unfinished
        column, summary = self._scorer(scorer), self.summary(scorer)
        about, loops = self.manifest.scorers.get(column), bool(summary["repetitive"].any())
        table = summary if loops else summary.drop(columns="repetitive")
        named = f"effect under {column}" + (f" ({about})" if about else "")
        cautions = [REPETITIVE * loops]
        if count := self._unanswered(column):
            cautions.append(f"The scorer gave no answer for {count:,} texts, which are left out.")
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
        contrasts, ladder = self._contrasts, Ladder(sign, [], [], [], None)
        for strength in sorted(size for own, size in self.settings if own == name and size):
            if self._repetitive(setting := (name, strength), [sign]):
                return replace(ladder, looping=strength)
            spent = self._spent(setting, sign, measure)
            shift = contrasts.measure(contrasts.shift(setting, sign), column)
            if (known := spent.known & shift.known).any():  # Rows from an older release have no KL.
                ladder.strengths.append(strength)
                ladder.costs.append(spent.where(known))
                ladder.shifts.append(shift.where(known))
        return ladder


def summary_at_mean_cost(result: SweepResult) -> pd.DataFrame:
    """The summary as the replicated study has it: an NLL cost is the mean of both signs."""
    contrasts, summary = result._contrasts, result.summary()
    signs = {setting: contrasts.signs(setting) for setting in result.settings}
    sides = [[(Condition(*s, sign), 1 / len(own)) for sign in own] for s, own in signs.items()]
    for measure in result._fluencies:
        costs = [contrasts.interval([*both, (BASELINE, -1)], measure) for both in sides]
        columns = pd.DataFrame([cost.columns(_cost_column(measure)) for cost in costs])
        summary = summary.assign(**columns)
    return summary


def _cost_column(measure: str) -> str:
    return "kl" if measure == "kl" else f"{measure}_cost"
