"""A sweep's rows: from their keys to requests for the engine, and from completions to a table."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice, pairwise
from typing import Any

import numpy as np
import pandas as pd

from steerlens.data.chat import prefixed, template_options
from steerlens.data.texts import Text, is_templated, shown
from steerlens.data.tokenizing import Ids, decode, encode
from steerlens.engine import Request, Sampling, Tick, check_reached, completions, noise_key, run
from steerlens.engine.completions import own_texts
from steerlens.errors import InputError, brief, check_count
from steerlens.models import Adapter
from steerlens.steering import Intervention
from steerlens.storage.conditions import KEY, PREFIX, conditions_in
from steerlens.storage.manifest import Manifest, RunKind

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
