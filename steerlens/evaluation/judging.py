"""Add scorer columns, and fluency under a second model, to a table of generations."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from steerlens.engine.api import encode_continuations
from steerlens.engine.likelihood import mean_nll
from steerlens.errors import InputError
from steerlens.evaluation.jobs import COLUMNS
from steerlens.evaluation.manifest import ModelRecord
from steerlens.evaluation.scorers import Scorer
from steerlens.hooks import set_aside
from steerlens.models import Adapter

SECOND_NLL = "second_nll"


@dataclass(frozen=True)
class Judges:
    """What is measured on a generation's text."""

    scorers: Sequence[Scorer]
    fluency: Adapter | None

    def __post_init__(self) -> None:
        for scorer in self.scorers:
            if scorer.name in (*COLUMNS, SECOND_NLL):
                raise InputError(
                    f"{scorer.name!r} is already a column. Give the scorer another name."
                )
            scorer(["a first try, so that a broken scorer fails before any long work."])

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(scorer.name for scorer in self.scorers)

    def fluency_record(self) -> ModelRecord | None:
        if self.fluency is None:
            return None
        with set_aside(self.fluency):
            return ModelRecord.of(self.fluency)

    def judge(self, table: pd.DataFrame, source: ModelRecord) -> pd.DataFrame:
        """Return `table` with a column per scorer. `source` is the model that wrote the texts."""
        codes, texts = pd.factorize(table["text"])
        table = table.assign(**{scorer.name: scorer(list(texts))[codes] for scorer in self.scorers})
        if self.fluency is None:
            return table
        space = " " if source.architecture == "openai-gpt" else ""  # Its tokens carry no spaces.
        starts, ends = encode_continuations(
            self.fluency, list(table["prompt"]), list(space + table["text"])
        )
        losses, filled = np.full(len(table), np.nan), [i for i, ids in enumerate(ends) if ids]
        with set_aside(self.fluency):
            losses[filled] = mean_nll(
                self.fluency, [starts[i] for i in filled], [ends[i] for i in filled]
            )
        return table.assign(**{SECOND_NLL: losses})

    def disagreements(self, stored: pd.DataFrame) -> list[str]:
        """Score some stored texts again, since a scorer's name does not say what it computes."""
        found = []
        for scorer in self.scorers:
            ranked = stored.sort_values(scorer.name)
            rows = ranked.iloc[np.unique(np.linspace(0, len(ranked) - 1, 64).astype(int))]
            if not np.allclose(scorer(list(rows["text"])), rows[scorer.name], atol=1e-4):
                found.append(f"another scorer under the name {scorer.name!r}")
        return found
