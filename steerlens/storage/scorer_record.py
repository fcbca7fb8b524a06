"""What tells one scorer from another of the same name, without scoring stored texts again."""

import hashlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np

from steerlens.evaluation.scoring.scorer import Scorer

_TRIAL = "a first try, so that a broken scorer fails before any long work."
_DEPTH = 3


@dataclass(frozen=True)
class ScorerRecord:
    """Empty for scores that were made elsewhere, or stored by version 1."""

    about: str = ""
    traits: dict[str, str] = field(default_factory=dict)
    """A hash of its code, and of each plain value that the code refers to."""
    trial: float | None = None

    @classmethod
    def of(cls, scorer: Scorer) -> Self:
        traits = {"about": scorer.about} | dict(_traits("score", scorer.score, _DEPTH))
        hashes = {n: hashlib.sha256(own.encode()).hexdigest()[:12] for n, own in traits.items()}
        return cls(scorer.about, hashes, float(scorer([_TRIAL], ["This is"])[0]))

    def recognises(self, other: "ScorerRecord") -> bool:
        if self.trial is None or other.trial is None:
            return False
        alike = np.isclose(self.trial, other.trial, rtol=0.05, atol=0.02)
        return bool(alike) and self.traits.items() <= other.traits.items()


def _traits(name: str, value: Any, depth: int) -> Iterator[tuple[str, str]]:
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    if isinstance(value, np.ndarray):
        value = value.round(3).tolist()
    if isinstance(value, str | int | float | list | tuple | dict):
        if value:  # What starts out empty or zero is a counter or a log, and not a setting.
            yield name, ascii(value)
    elif inspect.isfunction(value) and depth:
        code, found = value.__code__, inspect.getclosurevars(value)
        yield name, _spelled(code) + ascii(value.__defaults__)
        for own, captured in {**found.globals, **found.nonlocals}.items():
            yield from _traits(f"{name}.{own}", captured, depth - 1)
    elif isinstance(value, partial) and depth:
        yield from _traits(name, value.func, depth - 1)
        yield f"{name}()", ascii((value.args, value.keywords))
    else:  # An object, such as a compiled pattern, or a method of one.
        owner = getattr(value, "__self__", value)
        state = getattr(owner, "__dict__", {}) if not inspect.ismodule(owner) else {}
        plain = {n: own for n, own in state.items() if isinstance(own, str | int | float) and own}
        kind = getattr(value, "__qualname__", type(value).__qualname__)
        yield name, ascii((kind, getattr(owner, "pattern", None), plain))


def _spelled(code: Any) -> str:
    constants = [_spelled(own) if inspect.iscode(own) else own for own in code.co_consts]
    return ascii((code.co_code, code.co_names, constants))
