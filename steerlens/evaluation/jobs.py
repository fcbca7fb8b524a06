"""Turn a sweep's cells into rows for the engine, and its completions into a table."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from steerlens.engine import Engine, Row, noise_key
from steerlens.engine.likelihood import mean_nll
from steerlens.evaluation.grid import PREFIX, Cell, Condition
from steerlens.evaluation.manifest import Manifest, Settings
from steerlens.hooks import Edit
from steerlens.models.text import Ids, decode, encode

COLUMNS = {
    "vector": "str",
    "strength": "float64",
    "sign": "int64",
    "prompt": "str",
    "sample": "int64",
    "text": "str",
    "tokens": "int64",
    "nll": "float64",
    "repetition": "float64",
}


@dataclass(frozen=True)
class Job:
    """Cells that are steered at one block, with all that a worker needs to generate them."""

    cells: Sequence[Cell]
    layer: int
    shifts: Mapping[Condition, Float[Tensor, " d_model"]]
    prefixes: tuple[str, str] | None
    settings: Settings

    def split(self, size: int) -> list["Job"]:
        """Cut the job into ones of at most `size` cells."""
        jobs = []
        for start in range(0, len(self.cells), size):
            cells = self.cells[start : start + size]
            used = self.shifts.keys() & {cell.condition for cell in cells}
            jobs.append(
                Job(
                    cells,
                    self.layer,
                    {c: self.shifts[c] for c in used},
                    self.prefixes,
                    self.settings,
                )
            )
        return jobs

    def run(
        self, engine: Engine, tick: Callable[[float], object] = lambda _: None
    ) -> Iterator[pd.DataFrame]:
        """Yield the generations a batch at a time."""
        adapter, settings = engine.adapter, self.settings
        inputs = [prefixed(cell.prompt, cell.condition, self.prefixes) for cell in self.cells]
        texts = list({*inputs, *(cell.prompt for cell in self.cells)})
        ids = dict(zip(texts, encode(adapter, texts), strict=True))
        slots = {condition: slot for slot, condition in enumerate(self.shifts, 1)}
        table = torch.stack([torch.zeros(adapter.d_model), *self.shifts.values()]).to(
            adapter.device
        )
        edits = [Edit.of(self.layer, table, settings.mode, settings.positions)]
        rows = [
            Row(
                ids[text],
                noise_key(settings.seed, cell.prompt, cell.sample),
                slots.get(cell.condition, 0),
            )
            for cell, text in zip(self.cells, inputs, strict=True)
        ]
        for indices, completions in engine.run(rows, edits, scored=True, tick=tick):
            cells = [self.cells[i] for i in indices]
            tokens, losses = [c.tokens for c in completions], [c.nll for c in completions]
            # Fluency is judged on the bare prompt, so that a prefix pays for its shift as well.
            led = [i for i, cell in enumerate(cells) if cell.condition.vector == PREFIX]
            bare = mean_nll(adapter, [ids[cells[i].prompt] for i in led], [tokens[i] for i in led])
            for i, loss in zip(led, bare, strict=True):
                losses[i] = loss
            yield table_of(
                (
                    *cell.condition,
                    cell.prompt,
                    cell.sample,
                    decode(adapter, ids[cell.prompt], own),
                    len(own),
                    loss,
                    repetition(own),
                )
                for cell, own, loss in zip(cells, tokens, losses, strict=True)
            )


def plan_jobs(cells: Iterable[Cell], manifest: Manifest) -> list[Job]:
    """Group cells by block. Within one, cells with the same noise are neighbours and share work."""
    vectors = manifest.vectors
    deepest = max(vec.layer for vec in vectors.values())  # The unsteered cost least up there.
    groups: dict[int, list[Cell]] = defaultdict(list)
    for cell in cells:
        vec = vectors.get(cell.condition.vector)
        groups[deepest if vec is None else vec.layer].append(cell)

    def shift(condition: Condition) -> Float[Tensor, " d_model"]:
        vec = vectors[condition.vector]
        scaled = vec if condition.strength is None else vec.with_strength(condition.strength)
        return scaled.values * condition.sign

    return [
        Job(
            sorted(group, key=lambda cell: (cell.prompt, cell.sample)),
            layer,
            {
                c: shift(c)
                for c in dict.fromkeys(cell.condition for cell in group)
                if c.vector in vectors
            },
            manifest.prefixes,
            manifest.settings,
        )
        for layer, group in sorted(groups.items(), reverse=True)
    ]


def prefixed(prompt: str, condition: Condition, prefixes: tuple[str, str] | None) -> str:
    """The text that the model continues under `condition`."""
    if condition.vector != PREFIX or prefixes is None:
        return prompt
    return f"{prefixes[condition.sign < 0]} {prompt}"


def repetition(tokens: Ids) -> float:
    """The share of a continuation's token pairs that repeat an earlier pair."""
    bigrams = list(pairwise(tokens))
    return 1 - len(set(bigrams)) / len(bigrams) if bigrams else 0.0


def table_of(records: Iterable[tuple[object, ...]]) -> pd.DataFrame:
    return pd.DataFrame(list(records), columns=list(COLUMNS)).astype(COLUMNS)


def cells_of(table: pd.DataFrame) -> list[Cell]:
    """The cell behind each row of a table of generations."""
    columns = (table[name].tolist() for name in ("vector", "strength", "sign", "prompt", "sample"))
    return [
        Cell(Condition(vector, None if pd.isna(strength) else strength, sign), prompt, sample)
        for vector, strength, sign, prompt, sample in zip(*columns, strict=True)
    ]
