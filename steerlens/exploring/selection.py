"""What the explorer offers, what has been chosen from it, and the line of code that repeats it."""

import ast
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from steerlens.errors import InputError, brief
from steerlens.steering import Intervention
from steerlens.vectors import SteeringVector, VectorSet

Choice = SteeringVector | VectorSet | Intervention
Offered = Choice | Mapping[str, Choice]

explorers: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""By number, so that a line of code can reach what has no name in the notebook."""


@dataclass(frozen=True)
class Selection:
    """Everything on which the texts depend, apart from the model."""

    offered: Any
    prompt: str
    name: str | None
    block: int | None
    strength: float
    seed: int
    chat: bool
    positions: Any
    chat_options: Mapping[str, Any]
    sampling: Mapping[str, Any]

    @property
    def chosen(self) -> Any:
        given: Any = choices(self.offered)[self.name]
        return given[self.block] if blocks_of(given) else given

    @property
    def as_given(self) -> Intervention:
        if isinstance(self.chosen, Intervention):
            return self.chosen
        return Intervention(self.chosen, positions=self.positions)

    @property
    def signs(self) -> tuple[int, ...]:
        return (-1, 0, 1) if self.as_given.signed and self.as_given.scales else (0, 1)

    def intervention(self, sign: int) -> Intervention:
        steering = self.as_given
        return steering.with_strength(sign * self.strength) if steering.scales else steering

    def code(self, model: object, number: int) -> str:
        """An expression whose value is the texts, in the names that the notebook has for things."""
        package = _name_of(sys.modules["steerlens"], "__import__('steerlens')")
        kept = f"{package}.exploring.explorers[{number}]"
        model = _name_of(model, f"{kept}.model")
        steering = _name_of(self.offered, f"{kept}.offered")
        if self.name is not None:
            steering = _name_of(self.offered[self.name], f"{steering}[{self.name!r}]")
        if self.block is not None:
            steering += f"[{self.block}]"
        if self.positions != "all" and not isinstance(self.chosen, Intervention):
            steering = f"{package}.Intervention({steering}, positions={self.positions!r})"
        sized = ".with_strength({:g})" if self.as_given.scales else ""
        sides = [steering + sized.format(s * self.strength) if s else "None" for s in self.signs]
        prompt = repr(self.prompt)
        if self.chat:
            prompt = f"{package}.chat_prompts({model}, {prompt}{_keywords(self.chat_options)})"
        options = _keywords({"seed": self.seed, **self.sampling})
        call = f"{package}.generate({model}, {prompt}, steering{options})[0]"
        return f"[{call} for steering in ({', '.join(sides)})]"


def choices(offered: Any) -> dict[str | None, Choice]:
    """By name. What was given alone has none."""
    named: Any = offered
    if isinstance(offered, VectorSet) or not isinstance(offered, Mapping):
        named = {None: offered}
    elif not (offered and all(isinstance(name, str) for name in offered)):
        raise InputError("Name each vector by a string. For one at each block, give a VectorSet.")
    if others := [given for given in named.values() if not isinstance(given, Choice)]:
        raise InputError(
            "explore takes a vector, a VectorSet, an Intervention or a dict of named ones, not "
            f'{type(others[0]).__name__}. Give several as in {{"mood": vectors, "food": vec}}.'
        )
    return dict(named)


def blocks_of(given: Choice) -> list[int]:
    """Those to choose from. A joint set is one steering."""
    return list(given) if isinstance(given, VectorSet) and not given.joint else []


def own_strength(given: Choice) -> float | None:
    """That of its strongest vector, unless it is a set to choose from."""
    steering = given if isinstance(given, Intervention) else Intervention(given)
    known = [vec.strength for vec in steering.vectors if vec.resid_norm]
    return max(known) if known and not blocks_of(given) else None


def as_literals(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options as values that a line of code can spell out."""
    try:
        plain = {name: v.item() if isinstance(v, np.generic) else v for name, v in options.items()}
        return ast.literal_eval(repr(plain))
    except (SyntaxError, ValueError):
        raise InputError(
            f"{brief(options)} cannot be written as a line of code. Give plain numbers, strings, "
            "lists and dicts."
        ) from None


def _name_of(thing: object, otherwise: str) -> str:
    names = vars(sys.modules["__main__"]).copy().items()
    return next((n for n, value in names if value is thing and n[0] != "_"), otherwise)


def _keywords(options: Mapping[str, Any]) -> str:
    return "".join(f", {name}={value!r}" for name, value in options.items())
