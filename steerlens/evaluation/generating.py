"""A sweep's rows: from their keys to requests for the engine, and from completions to a table."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd

from steerlens.data.tokenizing import Ids, decode, encode
from steerlens.engine import Engine, Request, Sampling, noise_key
from steerlens.engine.engine import Tick
from steerlens.engine.generation import mean_nll
from steerlens.evaluation.controls import prefixed
from steerlens.models import Adapter
from steerlens.storage.conditions import KEY, PREFIX, conditions_in
from steerlens.storage.manifest import Manifest

COLUMNS = KEY | {
    "text": "str",
    "tokens": "int64",
    "nll": "float64",
    "kl": "float64",
    "repetition": "float64",
}


@dataclass(frozen=True)
class GenerationJob:
    """All that a worker needs to make some rows."""

    keys: pd.DataFrame
    requests: list[Request]
    bare_prompts: list[Ids]
    how: Sampling

    def run(self, adapter: Adapter, batch_size: int | None, tick: Tick) -> Iterator[pd.DataFrame]:
        engine = Engine(adapter, self.requests, self.how, batch_size)
        for batch, completions in engine.completions(scored=True, tick=tick):
            rows, tokens = self.keys.iloc[list(batch)], [own.tokens for own in completions]
            losses = np.array([own.nll for own in completions])
            # Fluency is judged on the bare prompt, so that a prefix pays for its shift as well.
            led = np.flatnonzero(rows["vector"] == PREFIX).tolist()
            bare = [self.bare_prompts[batch[i]] for i in led]
            losses[led] = mean_nll(adapter, bare, [tokens[i] for i in led])
            divergences = np.array([own.kl for own in completions], float)
            divergences[led] = np.nan
            yield rows.assign(
                text=[decode(adapter, ids) for ids in tokens],
                tokens=list(map(len, tokens)),
                nll=losses,
                kl=divergences,
                repetition=list(map(repetition, tokens)),
            ).astype(COLUMNS)


class Generating:
    """The `Task` of a sweep."""

    def __init__(
        self,
        adapter: Adapter,
        prompts: Iterable[str],
        prefixes: tuple[str, str] | None,
        how: Sampling,
    ) -> None:
        texts = {(prompt, 0): prompt for prompt in prompts}
        for sign, prefix in zip((1, -1), prefixes or (), strict=False):
            texts |= {
                (own, sign): prefixed(adapter, own, prefix) for own, led in list(texts) if not led
            }
        encoded = encode(adapter, list(texts.values()), room=how.max_new_tokens)
        self.ids: Mapping[tuple[str, int], Ids] = dict(zip(texts, encoded, strict=True))
        self._how = how

    def job(self, keys: pd.DataFrame, manifest: Manifest) -> GenerationJob:
        conditions, prompts = conditions_in(keys), keys["prompt"].tolist()
        steering = {own: own.steering(manifest.interventions) for own in set(conditions)}
        requests = [
            Request(
                self.ids[prompt, own.sign * (own.vector == PREFIX)],
                steering[own],
                noise_key(manifest.settings["seed"], prompt, sample),
            )
            for own, prompt, sample in zip(
                conditions, prompts, keys["sample"].tolist(), strict=True
            )
        ]
        return GenerationJob(keys, requests, [self.ids[prompt, 0] for prompt in prompts], self._how)

    @staticmethod
    def agrees(stored: pd.DataFrame, again: pd.DataFrame, tolerance: float) -> bool:
        """Rounding can flip a near tie: rarely in float32, but soon in half precision."""
        same = stored["text"] == again["text"]
        begun = stored["text"].str[:8] == again["text"].str[:8]
        close = np.allclose(stored["nll"][same], again["nll"][same], rtol=0, atol=tolerance)
        return close and (same.mean() >= 0.75 if tolerance < 0.01 else begun.mean() >= 0.5)


def repetition(tokens: Ids) -> float:
    """The share of a continuation's token pairs that repeat an earlier pair."""
    bigrams = list(pairwise(tokens))
    return 1 - len(set(bigrams)) / len(bigrams) if bigrams else 0.0
