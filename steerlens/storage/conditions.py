"""What is run: named interventions × strengths × signs, on prompts × samples."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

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
        own = named[self.vector]
        return self.sign * (own if self.strength is None else own.with_strength(self.strength))


BASELINE = Condition(BASELINE_NAME, 0.0, 0)


@dataclass(frozen=True)
class Grid:
    """`prompts` maps each distinct prompt, or pair, to its number of samples."""

    conditions: tuple[Condition, ...]
    prompts: Mapping[str, int]

    def __post_init__(self) -> None:
        check_size(len(self.conditions) * sum(self.prompts.values()))

    def keys(self) -> pd.DataFrame:
        """A row for everything that is asked for."""
        samples = [(prompt, n) for prompt, count in self.prompts.items() for n in range(count)]
        conditions = pd.DataFrame(self.conditions, columns=Condition._fields)
        both = conditions.merge(pd.DataFrame(samples, columns=["prompt", "sample"]), how="cross")
        return both.astype(KEY)


def conditions_in(rows: pd.DataFrame) -> list[Condition]:
    """The condition of each row."""
    return list(map(Condition.of, *(rows[name].tolist() for name in Condition._fields)))


def conditions_for(
    named: Mapping[str, Intervention], strengths: list[float] | None, prefix: bool
) -> tuple[Condition, ...]:
    """Both signs at each strength. What has no size runs once, with the sign 1."""
    conditions = [BASELINE]
    for name, own in named.items():
        levels = strengths if strengths and own.scales else [own.strength]
        signs = (1, -1) if own.scales else (1,)
        conditions += [Condition(name, level, sign) for level in levels for sign in signs]
    return (*conditions, *(Condition(PREFIX, None, sign) for sign in (1, -1) if prefix))


def check_size(rows: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(
            f"This run has {rows:,} rows, past the limit of {MAX_ROWS:,}. "
            "Use fewer vectors, strengths, prompts or samples, or split it."
        )


def name_interventions(
    vectors: Named, positions: Positions = "all", mode: Mode = "add"
) -> dict[str, Intervention]:
    """A list or set holds separate conditions, and each value of a dict is one."""
    items = as_items(vectors)
    listed = [as_intervention(item, None, positions, mode) for item in items]
    if isinstance(vectors, Mapping) and not isinstance(vectors, VectorSet):
        names = [str(name) for name in vectors]
    else:
        names, seen = [], Counter[str]()
        for item, own in zip(items, listed, strict=True):
            plain = _plain_name(item) if isinstance(item, SteeringVector) else own.description
            seen[plain] += 1
            names.append(f"{plain} #{seen[plain]}" if seen[plain] > 1 else plain)
    if len({*names, BASELINE_NAME, PREFIX}) < len(names) + 2:
        raise InputError(
            f"Give the vectors different names, other than {BASELINE_NAME!r} and {PREFIX!r}."
        )
    return dict(zip(names, listed, strict=True))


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
    site = f" {vec.site}" * (vec.site != "resid_post")
    return f"block {vec.layer}{site} {vec.kind}" + f" {vec.k}" * (vec.k < vec.d_model)
