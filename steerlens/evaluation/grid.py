"""What a sweep runs: conditions × prompts × samples."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

from steerlens.errors import InputError
from steerlens.hooks import Mode, Vectors
from steerlens.hooks.edits import as_vectors
from steerlens.vectors import SteeringVector, VectorSet

BASELINE = "baseline"
PREFIX = "prefix"
MAX_GENERATIONS = 2_000_000

Named = Vectors | Mapping[str, SteeringVector]
Setting = tuple[str, float | None]
"""A vector's name and strength: one row of a summary."""


class Condition(NamedTuple):
    """One signed vector. `strength` is None for a prefix, or a vector that has none."""

    vector: str
    strength: float | None
    sign: int


class Cell(NamedTuple):
    """One generation."""

    condition: Condition
    prompt: str
    sample: int


UNSTEERED = Condition(BASELINE, 0.0, 0)


@dataclass(frozen=True)
class Grid:
    """`prompts` maps each distinct prompt to its number of samples."""

    conditions: tuple[Condition, ...]
    prompts: Mapping[str, int]

    def __len__(self) -> int:
        return len(self.conditions) * sum(self.prompts.values())

    def __iter__(self) -> Iterator[Cell]:
        for condition in self.conditions:
            for prompt, samples in self.prompts.items():
                yield from (Cell(condition, prompt, sample) for sample in range(samples))


def signs_for(mode: Mode) -> tuple[int, ...]:
    return (1,) if mode == "ablate" else (1, -1)


def check_size(generations: int) -> None:
    if generations > MAX_GENERATIONS:
        raise InputError(
            f"This sweep has {generations:,} generations, past the limit of {MAX_GENERATIONS:,}. "
            "Use fewer vectors, strengths, prompts or samples, or split it."
        )


def name_vectors(vectors: Named) -> dict[str, SteeringVector]:
    """Return the vectors by name, making up names where the caller gave none."""
    listed = as_vectors(vectors)  # type: ignore[arg-type]
    if isinstance(vectors, Mapping) and not isinstance(vectors, VectorSet):
        names = [str(name) for name in vectors]
    else:
        names = []
        for vec in listed:
            plain = f"block {vec.layer} {vec.kind}" + (f" {vec.k}" if vec.k < vec.d_model else "")
            twins = sum(name.partition(" #")[0] == plain for name in names)
            names.append(f"{plain} #{twins + 1}" if twins else plain)
    if len({*names, BASELINE, PREFIX}) < len(names) + 2:
        raise InputError(
            f"Give the vectors different names, other than {BASELINE!r} and {PREFIX!r}."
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


def own_strength(vec: SteeringVector) -> float | None:
    return None if vec.resid_norm is None else rounded(vec.strength)


def rounded(strength: float) -> float:
    """Drop float32 noise, so that 0.25 is one key wherever it came from."""
    return float(f"{strength:.6g}")
