"""Add scorer columns, and fluency under a second model, to a table of generations."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from steerlens.data.chat import chat_prompts
from steerlens.data.tokenizing import encode_continuations
from steerlens.engine import mean_nll
from steerlens.errors import InputError, warn
from steerlens.evaluation.generating import COLUMNS, FIRED
from steerlens.evaluation.scoring import PairJudge, Scorer
from steerlens.evaluation.scoring.scorer import Scores, gives_again
from steerlens.models import Adapter
from steerlens.storage.identity import ModelRecord
from steerlens.storage.manifest import Manifest, extended

SECOND_NLL, TEMPLATED = "second_nll", "templated"
UNANSWERED = "unanswered by "
"""With a scorer's name, the column that has 1 where it abstained."""

Input = tuple[str, str]
"""A prompt, which is empty for a scorer that reads none, and a text."""


class _Column:
    """One scorer's scores, by what it read."""

    def __init__(self, scorer: Scorer) -> None:
        self.name, self._scorer = scorer.name, scorer
        self.known: dict[Input, float] = {}

    def inputs(self, rows: pd.DataFrame, manifest: Manifest) -> list[Input]:
        prompts = questions(rows, manifest) if self._scorer.sees_prompt else [""] * len(rows)
        return list(zip(prompts, rows["text"].tolist(), strict=True))

    def score(self, inputs: Sequence[Input], manifest: Manifest) -> Scores:
        return self._scorer([text for _, text in inputs], [prompt for prompt, _ in inputs])

    def gives_known_again(self, manifest: Manifest) -> bool:
        inputs = [key for key, score in self.known.items() if not np.isnan(score)]
        stored = np.array([self.known[key] for key in inputs])
        return gives_again(lambda picks: self.score([inputs[n] for n in picks], manifest), stored)


class _FluencyColumn(_Column):
    def __init__(self, second: Adapter) -> None:
        self.name, self._second, self.known = SECOND_NLL, second, {}

    def inputs(self, rows: pd.DataFrame, manifest: Manifest) -> list[Input]:
        return list(zip(rows["prompt"].tolist(), rows["text"].tolist(), strict=True))

    def score(self, inputs: Sequence[Input], manifest: Manifest) -> Scores:
        """Each text's mean NLL a token, or NaN for one without tokens."""
        prompts = {prompt: self._as_read(prompt, manifest) for prompt in dict(inputs)}
        space = " " if manifest.model.architecture == "openai-gpt" else ""  # Its tokens carry none.
        asked, texts = [prompts[p] for p, _ in inputs], [space + text for _, text in inputs]
        starts, ends = encode_continuations(self._second, asked, texts)
        kept, losses = [n for n, ids in enumerate(ends) if ids], np.full(len(inputs), np.nan)
        losses[kept] = mean_nll(self._second, [starts[n] for n in kept], [ends[n] for n in kept])
        return losses

    def _as_read(self, prompt: str, manifest: Manifest) -> str:
        if (facts := manifest.facts.get(prompt)) is None:
            return prompt
        question = {"role": "user", "content": facts["question"]}
        chat = facts.get("chat", {"messages": [question], "options": {}})
        if chat is None or not self._second.tokenizer.chat_template:
            return facts["question"]
        return chat_prompts(self._second.model, [chat["messages"]], **chat["options"])[0]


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
            asked = found.isna() & np.array([key in column.known for key in inputs], bool)
            if asked.any():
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
                unanswered = column.inputs(rows[rows[marks] == 1], manifest)
                column.known |= dict.fromkeys(unanswered, np.nan)
            # A record of its weights settles a model. A result saved after its run has none.
            if column.name == SECOND_NLL and stored_fluency and stored_fluency.weights:
                continue
            if not column.gives_known_again(manifest):
                scorer = f"another scorer under the name {column.name!r}"
                impostors.append("another fluency_model" if column.name == SECOND_NLL else scorer)
        return impostors

    def corrected(self, rows: pd.DataFrame, stored: Manifest, manifest: Manifest) -> pd.DataFrame:
        """A stored part, with what version 2 scored wrongly mended or left to be scored again."""
        for judge in (s for s in self._scorers if isinstance(s, PairJudge) and s.name in rows):
            if not rows[judge.name].dropna().between(*judge.limits).all():
                rows = rows.assign(**{judge.name: rows[judge.name].clip(*judge.limits)})
        # It gave the second model the bare question. Only this call knows that it was a chat.
        bare = [prompt for prompt, facts in stored.facts.items() if "chat" not in facts]
        outdated = {prompt for prompt in bare if manifest.facts.get(prompt, {}).get("chat")}
        if not (outdated and stored.fluency_model and SECOND_NLL in rows):
            return rows
        if self._fluency is None:
            warn(
                f"The stored {SECOND_NLL} of chat prompts was measured without a chat template, "
                "and is dropped. Pass fluency_model= to measure it again."
            )
        is_outdated = np.array([prompt in outdated for prompt in rows["prompt"].tolist()])
        return rows.assign(**{SECOND_NLL: rows[SECOND_NLL].mask(is_outdated)})


def check_column_name(name: str) -> None:
    if not isinstance(name, str) or name in (*COLUMNS, FIRED, SECOND_NLL, TEMPLATED):
        raise InputError(f"{name!r} is already a column, or no text. Give the scorer another name.")


def questions(rows: pd.DataFrame, manifest: Manifest) -> list[str]:
    """Each row's prompt as its user wrote it, without any template."""
    facts = manifest.facts
    return [facts.get(prompt, {}).get("question", prompt) for prompt in rows["prompt"].tolist()]
