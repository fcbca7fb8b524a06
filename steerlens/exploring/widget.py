"""The explorer's controls, and the three texts that they redraw, with their projections and KL."""

import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, zip_longest
from typing import Any

import ipywidgets as widgets
import numpy as np
from IPython import get_ipython
from IPython.display import display

from steerlens.analysis.projection import ordinary_tokens, projections_and_norms
from steerlens.data.chat import chat_prompts
from steerlens.data.tokenizing import Ids, encode
from steerlens.drawing.views import Scale, render
from steerlens.engine import Request, Sampling, in_order, run
from steerlens.engine.generation import streamed
from steerlens.engine.levels import ready
from steerlens.engine.likelihoods import costs
from steerlens.errors import InputError, SteerlensError
from steerlens.exploring.explore import Selection, blocks_of, choices, explorers, own_strength
from steerlens.models import Model, adapt
from steerlens.steering import UNSTEERED, Intervention
from steerlens.steering.attachments import standing
from steerlens.steering.intervention import rounded
from steerlens.vectors import SteeringVector
from steerlens.vectors.fitting import fitted

_COLOURS = "Colour is each token's projection, when the text is read without this vector."
_PAUSE = 0.2  # seconds, in which the next key or move may still come
_numbers = count(1)
# Measuring reads the whole texts again, so it is not done after every token.
_MEASUREMENTS, _LEAST_BETWEEN = 6, 8


class Explorer:
    """A notebook shows it. `.widget` is the box itself, to put inside other widgets."""

    def __init__(self, model: Model, first: Selection, has_template: bool) -> None:
        self.model, self.offered, self._first = model, first.offered, first
        self._number, self._choices = next(_numbers), choices(first.offered)
        explorers[self._number] = self
        self._controls = controls = _Controls(list(self._choices), first, has_template)
        self._panel = widgets.HTML()
        self.widget = widgets.VBox([*controls.rows, self._panel])
        self._running, self._latest, self._settling = threading.Lock(), object(), False
        self._offer(first.block, first.strength)
        controls.generate.on_click(self._start)
        controls.name.observe(self._choose, "value")
        for name in ("prompt", "block", "strength", "seed", "chat"):
            getattr(controls, name).observe(self._start, "value")

    @property
    def intervention(self) -> Intervention:
        """The chosen vector at the chosen strength, for `attach`, `sweep` or `save`."""
        return self._setting().intervention(1)

    def _ipython_display_(self) -> None:
        display(self.widget)
        self._start()

    def _setting(self) -> Selection:
        controls = self._controls
        return replace(
            self._first,
            prompt=controls.prompt.value,
            name=list(self._choices)[controls.name.index],
            block=controls.block.value,
            strength=rounded(controls.strength.value),
            seed=controls.seed.value,
            chat=controls.chat.value,
        )

    def _choose(self, _change: object) -> None:
        setting = self._setting()
        self._offer(setting.block, own_strength(self._choices[setting.name]) or setting.strength)
        self._start()

    def _offer(self, block: int | None, strength: float) -> None:
        """List the chosen vector's blocks, and keep as near to this block as they allow."""
        menu, slider, self._settling = self._controls.block, self._controls.strength, True
        menu.options = blocks = blocks_of(self._choices[self._setting().name])
        wanted = (self._first.block or 0) if block is None else block
        menu.value = min(blocks, key=lambda own: abs(own - wanted), default=None)
        menu.layout.display = None if blocks else "none"
        slider.max, slider.step = max(1.0, 2 * strength), min(0.01, strength / 10 or 0.01)
        slider.value, slider.disabled = strength, not self._setting().as_given.scales
        self._settling = False

    def _start(self, _event: object = None) -> None:
        """A kernel must stay free to hear the next key or move, which cancels this run."""
        if self._settling:
            return
        this_run = self._latest = object()
        if not hasattr(get_ipython(), "kernel"):
            return self._run(this_run, 0)
        threading.Thread(target=self._run, args=(this_run, _PAUSE), daemon=True).start()

    def _run(self, this_run: object, pause: float) -> None:
        time.sleep(pause)
        with self._running:
            try:
                for html in self._frames() if self._latest is this_run else ():
                    if self._latest is not this_run:
                        return
                    self._panel.value = html
            except KeyboardInterrupt:
                self._fail("Interrupted. Press Generate to start again.")
                raise
            except SteerlensError as error:
                self._fail(str(error))
            except Exception as error:  # Jupyter would hide it in its log.
                self._fail(f"{type(error).__name__}: {error}")

    def _frames(self) -> Any:
        setting = self._setting()
        texts, note = Comparison(self.model, setting), _COLOURS
        if texts.attached.edits:
            note += f" Attached too, and counted in the KL: {texts.attached.description}."
        fixed = {"sides": texts.sides, "note": note, "code": setting.code(self.model, self._number)}
        for _ in texts.steps():
            yield render("explorer.html", **fixed, scale=texts.scale, busy=not texts.done, error="")

    def _fail(self, message: str) -> None:
        self._panel.value = render("explorer.html", busy=False, error=message)


class _Controls:
    def __init__(self, names: list[str | None], first: Selection, has_template: bool) -> None:
        def labelled(description: str, width: str) -> dict[str, Any]:
            style, layout = {"description_width": "initial"}, {"width": width}
            return {"description": description, "style": style, "layout": layout}

        self.prompt = widgets.Textarea(first.prompt, rows=2, **labelled("Prompt", "100%"))
        self.generate = widgets.Button(description="Generate", layout={"flex": "0 0 7em"})
        self.name = widgets.Dropdown(options=map(str, names), **labelled("Vector", "14em"))
        self.block = widgets.Dropdown(**labelled("Block", "8em"))
        self.strength = widgets.FloatSlider(readout_format=".3g", **labelled("Strength", "22em"))
        self.seed = widgets.IntText(first.seed, **labelled("Seed", "8em"))
        self.chat = widgets.Checkbox(first.chat, indent=False, **labelled("Chat template", "10em"))
        options = [self.block, self.strength, self.seed]
        if first.name is not None:
            options.insert(0, self.name)
        if has_template or first.chat:
            options.append(self.chat)
        self.rows = [
            widgets.HBox([self.prompt, self.generate]),
            widgets.HBox(options, layout={"flex_flow": "row wrap", "grid_gap": "0 1em"}),
        ]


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
        stream = partial(streamed, self._adapter, self._prompt)
        streams = [stream(side.steering, self._how, self._seed) for side in self.sides]
        between = max(self._how.max_new_tokens // _MEASUREMENTS, _LEAST_BETWEEN)
        yield
        for step, drawn in enumerate(zip_longest(*streams), 1):
            for side, news in zip(self.sides, drawn, strict=True):
                side.tokens, piece = news or (side.tokens, "")
                if piece:
                    side.pieces.append((len(side.tokens) - 1, piece))
            if step % between == 0 and step < self._how.max_new_tokens:
                self._measure()
            yield
        self._measure()
        self.done = True
        yield

    def _measure(self) -> None:
        (prompt,) = encode(self._adapter, [self._prompt])
        read = partial(Request, prompt, text=self._prompt)
        steered = [read(side.steering, continuation=side.tokens) for side in self.sides]
        found = in_order(run(self._adapter, steered, costs()))
        for side, completion in zip(self.sides, found, strict=True):
            side.kl = completion.kl
        if self._vector is not None:
            self._project([replace(each, steering=self.attached) for each in steered], self._vector)

    def _project(self, requests: list[Request], vec: SteeringVector) -> None:
        """Read without the vector, which would only add its own length to every token of a side."""
        measured = projections_and_norms(self._adapter, requests, {vec.place: vec.unit})
        starts = np.cumsum([0, *(len(request.ids) for request in requests)])
        projections, shown = measured[:, 0, 0], np.zeros(len(measured), bool)
        for side, start in zip(self.sides, starts[:-1] + len(requests[0].prompt), strict=True):
            side.projections = {i: float(projections[start + i]) for i, _ in side.pieces}
            shown[[start + i for i in side.projections]] = True
        usual = projections[shown & ordinary_tokens(measured[..., 1], starts)[:, 0]]
        self.scale = Scale.of(usual) if len(usual) else None
