"""Add scorer columns, and fluency under a second model, to a table of generations."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from steerlens.data.chat import chat_prompts
from steerlens.data.tokenizing import encode_continuations
from steerlens.engine import mean_nll
from steerlens.errors import InputError, SteerlensWarning
from steerlens.evaluation.generating import COLUMNS, FIRED
from steerlens.evaluation.scoring import PairJudge, Scorer
from steerlens.evaluation.scoring.scorer import Picks, Scores, gives_again
from steerlens.models import Adapter
from steerlens.storage.identity import ModelRecord
from steerlens.storage.manifest import Manifest, extended


def lacks_chat(facts: Mapping[str, Any]) -> bool:
    """Whether version 2 stored these facts. It gave the second model the bare question."""
    return "chat" not in facts


def second_nll(second: Adapter, rows: pd.DataFrame, manifest: Manifest) -> Scores:
    """Each row's mean NLL a token, or NaN for a text without tokens."""
    asked = rows["prompt"].tolist()
    prompts = {prompt: _as_read_by(second, prompt, manifest) for prompt in set(asked)}
    space = " " if manifest.model.architecture == "openai-gpt" else ""  # Its tokens carry none.
    starts, ends = encode_continuations(
        second, [prompts[prompt] for prompt in asked], [space + text for text in rows["text"]]
    )
    kept = [index for index, ids in enumerate(ends) if ids]
    losses = np.full(len(rows), np.nan)
    losses[kept] = mean_nll(second, [starts[i] for i in kept], [ends[i] for i in kept])
    return losses


def _as_read_by(second: Adapter, prompt: str, manifest: Manifest) -> str:
    if (facts := manifest.facts.get(prompt)) is None:
        return prompt
    lone_question = {"messages": [{"role": "user", "content": facts["question"]}], "options": {}}
    chat = facts.get("chat", lone_question)
    if chat is None or not second.tokenizer.chat_template:
        return facts["question"]
    return chat_prompts(second.model, [chat["messages"]], **chat["options"])[0]


SECOND_NLL, TEMPLATED = "second_nll", "templated"
UNANSWERED = "unanswered by "
"""With a scorer's name, the column that has 1 where it abstained."""

Input = tuple[str, str]
"""A prompt, which is empty for a scorer that reads none, and a text."""


class _Column:
    """One scorer's scores, by what it read."""

    def __init__(self, scorer: Scorer) -> None:
        self.name, self._scorer = scorer.name, scorer
        self._sees_prompt = scorer.sees_prompt
        self.known: dict[Input, float] = {}

    def inputs(self, rows: pd.DataFrame, manifest: Manifest) -> list[Input]:
        prompts = questions(rows, manifest) if self._sees_prompt else [""] * len(rows)
        return list(zip(prompts, rows["text"].tolist(), strict=True))

    def score(self, inputs: Sequence[Input], manifest: Manifest) -> Scores:
        return self._scorer([text for _, text in inputs], [prompt for prompt, _ in inputs])


class _FluencyColumn(_Column):
    def __init__(self, second: Adapter) -> None:
        self.name, self._second, self.known = SECOND_NLL, second, {}

    def inputs(self, rows: pd.DataFrame, manifest: Manifest) -> list[Input]:
        return list(zip(rows["prompt"].tolist(), rows["text"].tolist(), strict=True))

    def score(self, inputs: Sequence[Input], manifest: Manifest) -> Scores:
        return second_nll(self._second, pd.DataFrame(inputs, columns=["prompt", "text"]), manifest)


class ScoreColumns:
    """Each scorer reads each distinct text once. It only ever reads real rows."""

    def __init__(self, scorers: Sequence[Scorer], fluency: Adapter | None) -> None:
        for scorer in scorers:
            check_column_name(scorer.name)
        self._scorers, self._fluency = scorers, fluency
        self._columns = [_Column(scorer) for scorer in scorers]
        if fluency is not None:
            self._columns.append(_FluencyColumn(fluency))

    def recorded_in(self, manifest: Manifest, *, for_storing: bool = False) -> Manifest:
        """The manifest with these scorers, which come first."""
        about = {scorer.name: scorer.about for scorer in self._scorers}
        manifest = replace(manifest, scorers=extended(about, manifest.scorers))
        if self._fluency is None:
            return manifest
        record = ModelRecord.of if for_storing else ModelRecord.outline
        return replace(manifest, fluency_model=record(self._fluency))

    def filled(self, rows: pd.DataFrame, manifest: Manifest) -> pd.DataFrame:
        """Return `rows` with every score that they lack."""
        self.measure(rows, manifest)
        return self.with_known(rows, manifest)

    def measure(self, rows: pd.DataFrame, manifest: Manifest) -> None:
        """Score the texts that are new. `with_known` then puts the scores in the table."""
        for column in self._columns:
            inputs = dict.fromkeys(column.inputs(rows, manifest))
            if new := [key for key in inputs if key not in column.known]:
                try:
                    column.known.update(zip(new, column.score(new, manifest), strict=True))
                except BaseException as error:  # A hosted judge's carries what it had finished.
                    column.known |= {new[n]: v for n, v in getattr(error, "scores", {}).items()}
                    raise

    def with_known(self, rows: pd.DataFrame, manifest: Manifest) -> pd.DataFrame:
        """Return `rows` with the scores that they lack, as far as those have been measured."""
        for column in self._columns:
            stored = rows.get(column.name)
            if not column.known or (stored is not None and not stored.hasnans):
                continue
            inputs = column.inputs(rows, manifest)
            found = pd.Series([column.known.get(key, np.nan) for key in inputs], rows.index, float)
            if (
                asked := found.isna() & np.array([key in column.known for key in inputs], bool)
            ).any():
                rows = rows.assign(**{UNANSWERED + column.name: asked.where(asked).astype(float)})
            rows = rows.assign(**{column.name: found if stored is None else stored.fillna(found)})
        return rows

    def adopt(
        self, rows: pd.DataFrame, manifest: Manifest, stored_fluency: ModelRecord | None
    ) -> list[str]:
        """Take the scores of stored `rows` over, and say which of them another scorer made."""
        impostors = []
        for column in self._columns:
            scored = rows.dropna(subset=column.name) if column.name in rows else rows[:0]
            if scored.empty:
                continue
            inputs = column.inputs(scored, manifest)
            column.known.update(zip(inputs, scored[column.name].tolist(), strict=True))
            if (marks := UNANSWERED + column.name) in rows:
                column.known |= dict.fromkeys(
                    column.inputs(rows[rows[marks] == 1], manifest), np.nan
                )
            if column.name != SECOND_NLL:
                if not _is_given_again(column, manifest):
                    impostors.append(f"another scorer under the name {column.name!r}")
            elif not _same_fluency_model(column, manifest, stored_fluency):
                impostors.append("another fluency_model")
        return impostors

    def corrected(
        self, tables: Sequence[pd.DataFrame], stored: Manifest, manifest: Manifest
    ) -> list[pd.DataFrame]:
        """Stored parts, with what version 2 scored wrongly mended or left to be scored again."""
        judges = [scorer for scorer in self._scorers if isinstance(scorer, PairJudge)]
        corrected = [_saturated(rows, judges) for rows in tables]
        # Only this call can tell whether a prompt was in a template, and from which turns.
        untemplated = {
            prompt
            for prompt, facts in stored.facts.items()
            if lacks_chat(facts) and manifest.facts.get(prompt, {}).get("chat")
        }
        if stored.fluency_model is None or not untemplated:
            return corrected
        if self._fluency is None:
            message = (
                f"The stored {SECOND_NLL} of chat prompts was measured without a chat template, "
                "and is dropped. Pass fluency_model= to measure it again."
            )
            warnings.warn(message, SteerlensWarning, stacklevel=6)
        return [_without_fluency(rows, untemplated) for rows in corrected]


def check_column_name(name: str) -> None:
    if not isinstance(name, str) or name in (*COLUMNS, FIRED, SECOND_NLL, TEMPLATED):
        raise InputError(f"{name!r} is already a column, or no text. Give the scorer another name.")


def questions(rows: pd.DataFrame, manifest: Manifest) -> list[str]:
    """Each row's prompt as its user wrote it, without any template."""
    facts = manifest.facts
    return [facts.get(prompt, {}).get("question", prompt) for prompt in rows["prompt"].tolist()]


def _is_given_again(column: _Column, manifest: Manifest) -> bool:
    inputs = [key for key, score in column.known.items() if not np.isnan(score)]

    def score(picks: Picks) -> Scores:
        return column.score([inputs[pick] for pick in picks], manifest)

    return gives_again(score, np.array([column.known[key] for key in inputs]))


def _same_fluency_model(column: _Column, manifest: Manifest, stored: ModelRecord | None) -> bool:
    """A record of its weights settles it. A result that was saved after the run has none."""
    if stored is not None and stored.weights is not None:
        return True
    return _is_given_again(column, manifest)


def _saturated(rows: pd.DataFrame, judges: Sequence[PairJudge]) -> pd.DataFrame:
    for judge in judges:
        if judge.name in rows and not rows[judge.name].dropna().between(*judge.limits).all():
            rows = rows.assign(**{judge.name: rows[judge.name].clip(*judge.limits)})
    return rows


def _without_fluency(rows: pd.DataFrame, prompts: set[str]) -> pd.DataFrame:
    if SECOND_NLL not in rows:
        return rows
    outdated = [prompt in prompts for prompt in rows["prompt"].tolist()]
    return rows.assign(**{SECOND_NLL: rows[SECOND_NLL].mask(np.array(outdated))})
