"""What the explorer offers, and what has been chosen from it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from steerlens.errors import InputError, brief
from steerlens.steering import Intervention
from steerlens.vectors import SteeringVector, VectorSet

Offered = SteeringVector | VectorSet | Mapping[str, SteeringVector | VectorSet]


@dataclass(frozen=True)
class Choice:
    """One vector or set that was given."""

    blocks: Mapping[int, SteeringVector]
    is_set: bool


Choices = Mapping[str | None, Choice]
"""By name. What was given alone has none."""


@dataclass(frozen=True)
class Selection:
    """Everything on which the texts depend, apart from the model."""

    prompt: str
    name: str | None
    block: int
    strength: float
    seed: int
    chat: bool
    positions: Literal["all", "prompt", "response"]
    chat_options: Mapping[str, Any]
    sampling: Mapping[str, Any]

    @property
    def strengths(self) -> tuple[float, float, float]:
        """Those of the negative, unsteered and positive text."""
        return -self.strength, 0, self.strength

    def vector(self, choices: Choices) -> SteeringVector:
        return choices[self.name].blocks[self.block]

    def intervention(self, choices: Choices, strength: float) -> Intervention:
        return Intervention(self.vector(choices), positions=self.positions).with_strength(strength)


def offer(vectors: Offered) -> Choices:
    if isinstance(vectors, VectorSet) or not isinstance(vectors, Mapping):
        return {None: _choice(vectors)}
    if not vectors:
        raise InputError("There are no vectors. Give at least one.")
    for name in vectors:
        if not isinstance(name, str):
            raise InputError(
                f"A vector's name must be a string, not {brief(name)}. For one vector at each "
                "block, give a VectorSet."
            )
    return {str(name): _choice(given) for name, given in vectors.items()}


def _choice(given: object) -> Choice:
    if isinstance(given, VectorSet):
        return Choice(dict(given.items()), is_set=True)
    if isinstance(given, SteeringVector):
        return Choice({given.layer: given}, is_set=False)
    raise InputError(
        f"explore takes a vector, a VectorSet or a dict of named ones, not {type(given).__name__}. "
        'Give several as in {"mood": vectors, "food": vec}.'
    )
