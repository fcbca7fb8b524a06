"""The explorer's three texts as they grow, with their projections and KL."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np

from steerlens.analysis.projection import ordinary_tokens, projections_and_norms
from steerlens.data.chat import chat_prompts
from steerlens.data.tokenizing import Ids, encode
from steerlens.drawing.coloured import Scale
from steerlens.engine import Request, Sampling, in_order, run
from steerlens.engine.generation import streamed
from steerlens.engine.levels import ready
from steerlens.engine.likelihoods import costs
from steerlens.errors import InputError
from steerlens.exploring.selection import Selection
from steerlens.models import Model, adapt
from steerlens.steering import UNSTEERED, Intervention
from steerlens.steering.attachments import standing
from steerlens.vectors import SteeringVector
from steerlens.vectors.fitting import fitted

# Measuring reads the whole texts again, so it is not done after every token.
_MEASUREMENTS, _LEAST_BETWEEN = 6, 8


@dataclass
class Side:
    """One text so far. Its projections and KL may be a few tokens behind."""

    sign: int
    title: str
    steering: Intervention
    tokens: Ids = ()
    pieces: list[tuple[int, str]] = field(default_factory=list)
    """Each piece of text, after the index of the token that completed it."""
    projections: dict[int, float] = field(default_factory=dict)
    kl: float | None = None

    def grow(self, tokens: Ids, piece: str) -> None:
        self.tokens = tokens
        if piece:
            self.pieces.append((len(tokens) - 1, piece))


class Comparison:
    """The negative, unsteered and positive side, each on top of whatever is attached.

    Each is drawn alone, as `generate` would draw it. In one batch, rounding could flip a token.
    """

    def __init__(self, model: Model, setting: Selection) -> None:
        if not setting.prompt.strip():
            raise InputError("The prompt is empty. Type one, and press Generate.")
        self._adapter = adapter = adapt(model)
        self._prompt, self._seed = setting.prompt, setting.seed
        if setting.chat:
            (self._prompt,) = chat_prompts(model, setting.prompt, **setting.chat_options)
        self._how = Sampling.of(setting.sampling)
        self._vector = next((fitted(adapter, vec) for vec in setting.as_given.vectors), None)
        self.attached, self.sides = standing(adapter), list[Side]()
        for sign in setting.signs:
            title, steering = "Attachments only" if self.attached.edits else "Unsteered", UNSTEERED
            if sign:
                steering = ready(adapter, setting.intervention(sign))
                title = f"{sign * setting.strength:+g}" if steering.scales else "Steered"
            self.sides.append(Side(sign, title, self.attached + steering))
        self.scale: Scale | None = None
        self.done = False

    def steps(self) -> Iterator[None]:
        """Pause at the start, after each round of tokens, and when all is measured."""
        streams = [
            streamed(self._adapter, self._prompt, side.steering, self._how, self._seed)
            for side in self.sides
        ]
        between = max(self._how.max_new_tokens // _MEASUREMENTS, _LEAST_BETWEEN)
        yield
        for step, drawn in enumerate(zip_longest(*streams), 1):
            for side, news in zip(self.sides, drawn, strict=True):
                if news is not None:
                    side.grow(*news)
            if step % between == 0 and step < self._how.max_new_tokens:
                self._measure()
            yield
        self._measure()
        self.done = True
        yield

    def _measure(self) -> None:
        (prompt,) = encode(self._adapter, [self._prompt])
        steered = [
            Request(prompt, side.steering, continuation=side.tokens, text=self._prompt)
            for side in self.sides
        ]
        found = in_order(run(self._adapter, steered, costs()))
        for side, completion in zip(self.sides, found, strict=True):
            side.kl = completion.kl
        if self._vector is not None:
            self._project(prompt, self._vector)

    def _project(self, prompt: Ids, vec: SteeringVector) -> None:
        """Read without the vector, which would only add its own length to every token of a side."""
        requests = [
            Request(prompt, self.attached, continuation=side.tokens, text=self._prompt)
            for side in self.sides
        ]
        units = {vec.place: vec.unit}
        measured = projections_and_norms(self._adapter, requests, units)
        starts = np.cumsum([0, *(len(request.ids) for request in requests)])
        projections, shown = measured[:, 0, 0], np.zeros(len(measured), bool)
        for side, start in zip(self.sides, starts[:-1] + len(prompt), strict=True):
            side.projections = {i: float(projections[start + i]) for i, _ in side.pieces}
            shown[[start + i for i in side.projections]] = True
        usual = projections[shown & ordinary_tokens(measured[..., 1], starts)[:, 0]]
        self.scale = Scale.of(usual) if len(usual) else None
