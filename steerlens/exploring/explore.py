"""`explore`: what the explorer offers, what is chosen from it, and the code that repeats it."""

from __future__ import annotations

import ast
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal, Unpack
from weakref import WeakValueDictionary

import numpy as np

from steerlens.data.chat import has_template
from steerlens.data.texts import is_templated
from steerlens.engine.sampling import Sampling, SamplingOptions
from steerlens.errors import InputError, SteerlensError, brief, check_choice, check_count
from steerlens.models import Model, adapt
from steerlens.steering import Intervention
from steerlens.vectors import SteeringVector, VectorSet
from steerlens.vectors.checks import check_number

if TYPE_CHECKING:
    from steerlens.exploring.widget import Explorer

Choice = SteeringVector | VectorSet | Intervention
Offered = Choice | Mapping[str, Choice]

explorers: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""By number, so that a line of code can reach what has no name in the notebook."""
_OPENER, _QUESTION = "my cousin moved to the coast and", "How was your weekend?"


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


def explore(
    model: Model,
    vectors: Offered,
    prompt: str | None = None,
    *,
    strength: float | None = None,
    positions: Literal["all", "prompt", "response"] = "all",
    chat: bool | Mapping[str, Any] | None = None,
    seed: int = 0,
    **sampling: Unpack[SamplingOptions],
) -> Explorer:
    """Return a notebook widget that streams negative, unsteered and positive text side by side.

    Its `.intervention` is the current setting. The model runs as it stands, and is left so.

    Args:
        vectors: One vector, a `VectorSet`, an `Intervention`, or a dict of named ones.
        strength: By default, the steering's own, or 0.25 for a set with a vector for each block.
        chat: Whether the prompt goes into the chat template. By default it does, if the model
            has one. A dict has options for `chat_prompts`, such as `system`.
        sampling: As for `generate`.
    """
    if find_spec("ipywidgets") is None:
        raise SteerlensError(
            "explore needs ipywidgets. Run `pip install ipywidgets`, or install steerlens with "
            "its extra [explore], and then restart Jupyter."
        )
    from steerlens.exploring.widget import Explorer

    adapter, offered = adapt(model), choices(vectors)
    if prompt is not None and (not isinstance(prompt, str) or is_templated(prompt)):
        raise InputError(
            f"prompt must be one plain text, not {brief(prompt)}. explore applies the chat "
            'template itself, with any options in chat={"system": ...}.'
        )
    if not isinstance(chat, bool | Mapping | None):
        raise InputError(f"chat must be True, False or a dict of options, not {brief(chat)}.")
    name = next(iter(offered))
    strength = own_strength(offered[name]) or 0.25 if strength is None else strength
    if check_number("strength", strength) < 0:
        raise InputError("Both signs are shown, so give a positive strength.")
    check_choice("positions", positions, ("all", "prompt", "response"))
    Sampling.of(sampling)
    can_chat = has_template(adapter, {})
    is_chat = can_chat if chat is None else chat is not False
    first = Selection(
        offered=vectors,
        prompt=(_QUESTION if is_chat else _OPENER) if prompt is None else str(prompt),
        name=name,
        block=adapter.n_layers * 3 // 4,
        strength=float(strength),
        seed=check_count("seed", seed, 0),
        chat=is_chat,
        positions=positions,
        chat_options=as_literals(chat if isinstance(chat, Mapping) else {}),
        sampling=as_literals(sampling),
    )
    return Explorer(model, first, can_chat)
