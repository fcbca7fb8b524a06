"""What is run: named interventions × strengths × signs, on prompts × samples."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd

from steerlens.errors import InputError
from steerlens.steering import Intervention, Mode, Positions, Steering, as_intervention
from steerlens.steering.intervention import rounded
from steerlens.vectors import SteeringVector, VectorSet
from steerlens.vectors.fitting import as_items

BASELINE_NAME, PREFIX = "baseline", "prefix"
MAX_ROWS = 2_000_000
KEY = {"vector": "str", "strength": "float64", "sign": "int64", "prompt": "str", "sample": "int64"}
"""The columns that identify a row of results."""

Named = Steering | Mapping[str, Steering]
Setting = tuple[str, float | None]
"""A name and a strength: one row of a summary."""


class Condition(NamedTuple):
    """One signed intervention. `strength` is None for one that has no single strength."""

    vector: str
    strength: float | None
    sign: int

    @classmethod
    def of(cls, vector: str, strength: float | None, sign: int) -> "Condition":
        """From a table's cells, where a missing strength is NaN."""
        return cls(vector, None if pd.isna(strength) else strength, int(sign))

    def steering(self, named: Mapping[str, Intervention]) -> Intervention:
        if self.vector not in named:
            return Intervention.of([])
        steering = named[self.vector]
        if self.strength is not None and steering.scales:
            steering = steering.with_strength(self.strength)
        return steering if self.sign == 1 else -steering


BASELINE = Condition(BASELINE_NAME, 0.0, 0)


@dataclass(frozen=True)
class Grid:
    """`prompts` maps each distinct prompt, or pair, to its number of samples.

    `only` has the prompts of each name that does not run on all of them.
    """

    conditions: tuple[Condition, ...]
    prompts: Mapping[str, int]
    only: Mapping[str, list[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_size(len(self.conditions) * sum(self.prompts.values()))

    def keys(self) -> pd.DataFrame:
        """A row for everything that is asked for."""
        samples = [(prompt, n) for prompt, count in self.prompts.items() for n in range(count)]
        columns = {}
        for name, values in zip(Condition._fields, zip(*self.conditions, strict=True), strict=True):
            columns[name] = pd.array(values, KEY[name]).repeat(len(samples))
        every_sample = np.tile(np.arange(len(samples)), len(self.conditions))
        for name, values in zip(("prompt", "sample"), zip(*samples, strict=True), strict=True):
            columns[name] = pd.array(values, KEY[name]).take(every_sample)
        keys = pd.DataFrame(columns)
        for name, prompts in self.only.items():
            keys = keys[(keys["vector"] != name) | keys["prompt"].isin(prompts)]
        return keys.reset_index(drop=True)


def conditions_in(rows: pd.DataFrame) -> list[Condition]:
    """The condition of each row."""
    return list(map(Condition.of, *(rows[name].tolist() for name in Condition._fields)))


def conditions_for(
    named: Mapping[str, Intervention], strengths: list[float] | None, prefix: bool
) -> tuple[Condition, ...]:
    """Both signs at each strength. What has no sign runs with 1, and what has no size once."""
    conditions = [BASELINE]
    for name, steering in named.items():
        levels = strengths if strengths and steering.scales else [steering.strength]
        signs = (1, -1) if steering.signed else (1,)
        conditions += [Condition(name, level, sign) for level in levels for sign in signs]
    if prefix:
        conditions += [Condition(PREFIX, None, 1), Condition(PREFIX, None, -1)]
    return tuple(conditions)


def check_size(rows: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(
            f"This run has {rows:,} rows, past the limit of {MAX_ROWS:,}. "
            "Use fewer vectors, strengths, prompts or samples, or split it."
        )


def name_interventions(
    vectors: Named,
    positions: Positions | None = None,
    mode: Mode = "add",
    amounts: float | Iterable[float] | None = None,
) -> dict[str, Intervention]:
    """A list or set holds separate conditions. A joint set is one, as is each value of a dict."""
    items = [vectors] if isinstance(vectors, VectorSet) and vectors.joint else as_items(vectors)
    listed = [as_intervention(item, None, positions, mode) for item in items]
    if isinstance(vectors, Mapping) and not isinstance(vectors, VectorSet):
        names = [str(name) for name in vectors]
    else:
        names, seen = [], Counter[str]()
        for item, steering in zip(items, listed, strict=True):
            plain = _plain_name(item) if isinstance(item, SteeringVector) else steering.description
            seen[plain] += 1
            names.append(f"{plain} #{seen[plain]}" if seen[plain] > 1 else plain)
    if len({*names, BASELINE_NAME, PREFIX}) < len(names) + 2:
        raise InputError(
            f"Give the vectors different names, other than {BASELINE_NAME!r} and {PREFIX!r}."
        )
    named = dict(zip(names, listed, strict=True))
    if amounts is None:
        return named
    amounts = list(amounts) if isinstance(amounts, Iterable) else [amounts]
    if not (amounts and any("ablate" in steering.modes for steering in listed)):
        raise InputError('amounts needs some numbers, and an ablation. Use mode="ablate".')
    found: dict[str, Intervention] = {}
    for name, steering in named.items():
        partials = map(steering.with_amount, amounts) if "ablate" in steering.modes else ()
        found |= {f"{name}, amount {each.amount:g}": each for each in partials} or {name: steering}
    return found


def check_strengths(strengths: float | Iterable[float]) -> list[float]:
    """Return the distinct strengths, in the order given."""
    listed = list(strengths) if isinstance(strengths, Iterable) else [strengths]
    if not listed or not all(isinstance(s, Real) and 0 < s < math.inf for s in listed):
        raise InputError(
            f"strengths must be positive numbers, not {listed}. Both signs and the unsteered "
            "baseline are always run."
        )
    return list(dict.fromkeys(rounded(strength) for strength in listed))


def _plain_name(vec: SteeringVector) -> str:
    site = "" if vec.site == "resid_post" else f" {vec.site}"
    size = f" {vec.k}" if vec.k < vec.d_model else ""
    return f"block {vec.layer}{site} {vec.kind}{size}"
