"""Add scorer columns, and fluency under a second model, to a table of generations."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from steerlens.data.tokenizing import encode_continuations
from steerlens.engine.generation import mean_nll
from steerlens.errors import InputError
from steerlens.evaluation.generating import COLUMNS
from steerlens.evaluation.scoring import Scorer
from steerlens.models import Adapter
from steerlens.storage.identity import ModelRecord
from steerlens.storage.manifest import Manifest

SECOND_NLL, TEMPLATED = "second_nll", "templated"
_RECHECKED = 16


class ScoreColumns:
    """Each scorer reads each distinct text once, and never one whose score is stored."""

    def __init__(self, scorers: Sequence[Scorer], fluency: Adapter | None) -> None:
        for scorer in scorers:
            check_column_name(scorer.name)
        self._scorers, self._fluency = scorers, fluency
        self._records = {scorer.name: scorer.about for scorer in scorers}
        self._known: dict[str, dict[tuple[str, str], float]] = {own.name: {} for own in scorers}

    def recorded_in(self, manifest: Manifest) -> Manifest:
        """The manifest with these scorers, which come first."""
        fluency = manifest.fluency_model if self._fluency is None else ModelRecord.of(self._fluency)
        scorers = {**self._records, **manifest.scorers, **self._records}
        return replace(manifest, scorers=scorers, fluency_model=fluency)

    def adopt(self, parts: Iterable[pd.DataFrame], stored: Manifest) -> list[str]:
        """Take stored scores over. Return the names under which another scorer made them."""
        impostors, tables = [], list(parts)
        for scorer in self._scorers:
            known = self._known[scorer.name]
            for rows in (own.dropna(subset=scorer.name) for own in tables if scorer.name in own):
                known.update(zip(_inputs(scorer, rows, stored), rows[scorer.name], strict=True))
            if known:
                ranked = sorted(known, key=known.__getitem__)
                picks = np.unique(np.linspace(0, len(ranked) - 1, _RECHECKED).astype(int))
                sample = [ranked[pick] for pick in picks]
                before, noise = [known[own] for own in sample], 0.05 * np.std([*known.values()])
                if not np.allclose(_score(scorer, sample), before, atol=max(noise, 0.01)):
                    impostors.append(f"another scorer under the name {scorer.name!r}")
        return impostors

    def filled(self, rows: pd.DataFrame, manifest: Manifest) -> pd.DataFrame:
        """Return `rows` with every score that they lack."""
        rows = rows.copy()
        for scorer in self._scorers:
            known, inputs = self._known[scorer.name], _inputs(scorer, rows, manifest)
            if new := [own for own in dict.fromkeys(inputs) if own not in known]:
                known.update(zip(new, _score(scorer, new), strict=True))
            found = pd.Series([known[own] for own in inputs], rows.index, float)
            rows[scorer.name] = rows[scorer.name].fillna(found) if scorer.name in rows else found
        if self._fluency is not None and SECOND_NLL not in rows:
            space = " " * (manifest.model.architecture == "openai-gpt")  # Its tokens carry none.
            prompts = questions(rows, manifest)
            starts, ends = encode_continuations(self._fluency, prompts, list(space + rows["text"]))
            losses, kept = np.full(len(rows), np.nan), [i for i, ids in enumerate(ends) if ids]
            losses[kept] = mean_nll(
                self._fluency, [starts[i] for i in kept], [ends[i] for i in kept]
            )
            rows[SECOND_NLL] = losses
        return rows


def check_column_name(name: str) -> None:
    if not isinstance(name, str) or name in (*COLUMNS, SECOND_NLL, TEMPLATED):
        raise InputError(f"{name!r} is already a column, or no text. Give the scorer another name.")


def questions(rows: pd.DataFrame, manifest: Manifest) -> list[str]:
    """Each row's prompt as its user wrote it, without any template."""
    return [manifest.facts.get(own, {}).get("question", own) for own in rows["prompt"].tolist()]


def _inputs(scorer: Scorer, rows: pd.DataFrame, manifest: Manifest) -> list[tuple[str, str]]:
    prompts = questions(rows, manifest) if scorer.sees_prompt else [""] * len(rows)
    return list(zip(prompts, rows["text"].tolist(), strict=True))


def _score(scorer: Scorer, inputs: Sequence[tuple[str, str]]) -> np.ndarray:
    return scorer([text for _, text in inputs], [prompt for prompt, _ in inputs])
