"""A sweep's rows: from their keys to completions, and from those to a table with scores."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice, pairwise
from typing import Any

import numpy as np
import pandas as pd

from steerlens.data.chat import chat_prompts, prefixed, template_options
from steerlens.data.texts import Text, is_templated, shown
from steerlens.data.tokenizing import Ids, decode, encode, encode_continuations
from steerlens.engine import Request, Sampling, Tick, mean_nll, noise_key, run
from steerlens.engine.completions import check_reached, completions, own_texts
from steerlens.errors import InputError, brief, check_count, warn
from steerlens.evaluation.scoring import PairJudge, Scorer
from steerlens.evaluation.scoring.scorer import Scores, gives_again
from steerlens.models import Adapter
from steerlens.steering import Intervention
from steerlens.storage.conditions import KEY, PREFIX, conditions_in
from steerlens.storage.folder import Manifest, RunKind, extended
from steerlens.storage.identity import ModelRecord

COLUMNS = KEY | {
    "text": "str",
    "tokens": "int64",
    "nll": "float64",
    "kl": "float64",
    "repetition": "float64",
}
FIRED = "fired"
"""A further column, for the rows with a `when=`."""
_COST_TEXTS = 24
SECOND_NLL, TEMPLATED = "second_nll", "templated"
UNANSWERED = "unanswered by "
"""With a scorer's name, the column that has 1 where it abstained."""

Input = tuple[str, str]
"""A prompt, which is empty for a scorer that reads none, and a text."""


@dataclass(frozen=True)
class GenerationJob:
    """All that a worker needs to make some rows."""

    keys: pd.DataFrame
    requests: list[tuple[Request]]
    how: Sampling

    def run(self, adapter: Adapter, batch_size: int | None, tick: Tick) -> Iterator[pd.DataFrame]:
        read = completions(self.how, costs=True, tick=tick)
        requests = [only for (only,) in self.requests]
        gated = np.array([any(edit.when for edit in each.steering.edits) for each in requests])
        for indices, found in run(adapter, requests, read, batch_size):
            rows = self.keys.iloc[list(indices)].assign(
                text=[decode(adapter, completion.tokens) for completion in found],
                tokens=[len(completion.tokens) for completion in found],
                nll=[completion.nll for completion in found],
                kl=[completion.kl for completion in found],
                repetition=[repetition(completion.tokens) for completion in found],
            )
            if gated.any():
                fired = [completion.fired for completion in found]
                rows[FIRED] = np.where(gated[list(indices)], fired, np.nan)
            yield rows.astype(COLUMNS)


class Generating:
    """The task of a sweep over `prompts`, which may repeat. `keys` has each one's samples."""

    kind: RunKind = "sweep"

    def __init__(
        self, adapter: Adapter, prompts: Sequence[str], samples: int, how: Sampling
    ) -> None:
        self._adapter, self._prompts, self._how = adapter, prompts, how
        self._numbers = {prompt: number for number, prompt in enumerate(prompts)}
        samples = check_count("samples", samples)
        self.keys = {text: copies * samples for text, copies in Counter(prompts).items()}
        self.chat = is_templated(prompts[0])
        self.facts = {str(p): _facts(Text.of(p)) for p in self.keys if shown(p) != p}
        self._ids: dict[tuple[str, int], Ids] = {}
        self._encode(list(self.keys), 0)

    @property
    def longest(self) -> int:
        """How many tokens a row may have."""
        return max(map(len, self._ids.values())) + self._how.max_new_tokens

    def add_prefixes(self, prefixes: tuple[str, str]) -> None:
        for sign, prefix in zip((1, -1), prefixes, strict=True):
            self._encode([prefixed(self._adapter, text, prefix) for text in self.keys], sign)

    def cost_texts(self) -> list[Request]:
        """Unsteered texts, like those on which the run measures its KL."""
        prompts = [self._ids[prompt, 0] for prompt in islice(cycle(self.keys), _COST_TEXTS)]
        return own_texts(self._adapter, prompts, self._how, seed=0)

    def _encode(self, texts: Sequence[str], sign: int) -> None:
        rows = encode(self._adapter, texts, room=self._how.max_new_tokens)
        self._ids |= {(prompt, sign): ids for prompt, ids in zip(self.keys, rows, strict=True)}

    def check(self, steerings: Iterable[Intervention]) -> None:
        """Raise unless every text has the tokens that are to be steered."""
        requests = []
        for steering in steerings:
            each = steering.for_each(len(self._prompts))
            for prompt, edits in zip(self._prompts, each, strict=True):
                if edits is not (last := each[self._numbers[prompt]]) and edits != last:
                    raise InputError(
                        f"{brief(prompt)} is listed twice with different tokens, and a sweep "
                        "knows a prompt by its text. Sweep those choices one by one."
                    )
                requests.append(Request(self._ids[prompt, 0], edits, text=prompt))
        check_reached(self._adapter, requests, completions(self._how))

    def job(self, keys: pd.DataFrame, manifest: Manifest) -> GenerationJob:
        conditions, seed = conditions_in(keys), manifest.settings["seed"]
        named, count = manifest.interventions, len(self._prompts)
        steerings = {each: each.steering(named).for_each(count) for each in set(conditions)}
        requests = []
        rows = zip(conditions, keys["prompt"].tolist(), keys["sample"].tolist(), strict=True)
        for condition, prompt, sample in rows:
            number, ids = self._numbers[prompt], self._ids[prompt, 0]
            key, text = noise_key(seed, prompt, sample), self._prompts[number]
            if condition.vector == PREFIX:
                # The costs are those against the bare prompt, so that a prefix pays for its shift.
                request = Request(self._ids[prompt, condition.sign], key=key, plain_prompt=ids)
            else:
                request = Request(ids, steerings[condition][number], key, text=text)
            requests.append((request,))
        return GenerationJob(keys, requests, self._how)

    @staticmethod
    def agrees(stored: pd.DataFrame, again: pd.DataFrame, tolerance: float) -> bool:
        """Rows that are made again may flip a near tie: rarely in float32, but soon in half."""
        same = stored["text"] == again["text"]
        begun = stored["text"].str[:8] == again["text"].str[:8]
        close = np.allclose(stored["nll"][same], again["nll"][same], rtol=0, atol=tolerance)
        return close and (same.mean() >= 0.75 if tolerance < 0.01 else begun.mean() >= 0.5)


def _facts(prompt: Text) -> dict[str, Any]:
    """Of a prompt that stands for a conversation: its question, and how to template it anew."""
    options = template_options(prompt)
    options.pop("chat_template", None)
    chat = {"messages": prompt.messages, "options": options} if is_templated(prompt) else None
    return {"question": shown(prompt), "chat": json.loads(json.dumps(chat, default=str))}


def repetition(tokens: Ids) -> float:
    """The share of a continuation's token pairs that repeat an earlier pair."""
    bigrams = list(pairwise(tokens))
    return 1 - len(set(bigrams)) / len(bigrams) if bigrams else 0.0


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
