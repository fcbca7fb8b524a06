"""The explorer's controls, and the panel that they redraw."""

import threading
from dataclasses import replace
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from steerlens.drawing import Column, columns_html, error_html
from steerlens.errors import SteerlensError
from steerlens.exploring.code import Call, line_of_code
from steerlens.exploring.comparison import Comparison
from steerlens.exploring.setting import Choices, Selection
from steerlens.models import Model
from steerlens.steering.intervention import Intervention, rounded

_COLOURS = "Colour is each token's projection, when the text is read without this vector."


class Explorer:
    """A notebook shows it. `.widget` is the box itself, to put inside other widgets."""

    def __init__(
        self, model: Model, choices: Choices, first: Selection, call: Call, has_template: bool
    ) -> None:
        self._model, self._choices, self._first, self._call = model, choices, first, call
        self._controls = controls = _Controls(choices, first, has_template)
        self._panel = widgets.HTML()
        self.widget = widgets.VBox([*controls.rows, self._panel])
        # JupyterLab sends a control's change to another thread than the one that runs the cells.
        self._running, self._latest = threading.Lock(), object()
        controls.generate.on_click(self._run)
        controls.name.observe(self._offer_blocks, "value")
        for control in (controls.block, controls.strength, controls.seed, controls.chat):
            control.observe(self._run, "value")

    @property
    def intervention(self) -> Intervention:
        """The chosen vector at the chosen strength, for `attach`, `sweep` or `save`."""
        setting = self._setting()
        return setting.intervention(self._choices, setting.strength)

    def _ipython_display_(self) -> None:
        display(self.widget)
        self._run()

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

    def _offer_blocks(self, _change: object) -> None:
        """List the new vector's blocks, and keep as near to the old block as they allow."""
        menu, blocks = self._controls.block, self._choices[self._setting().name].blocks
        nearest = min(blocks, key=lambda block: abs(block - menu.value))
        menu.unobserve(self._run, "value")
        menu.options = list(blocks)
        menu.value = nearest
        menu.observe(self._run, "value")
        self._run()

    def _run(self, _event: object = None) -> None:
        this_run = self._latest = object()
        with self._running:
            try:
                setting = self._setting()
                comparison = Comparison(self._model, self._choices, setting)
                code = line_of_code(self._call, self._choices, setting)
                for _ in comparison.steps():
                    if self._latest is not this_run:
                        return
                    self._panel.value = _html(comparison, setting, code)
            except KeyboardInterrupt:
                self._panel.value = error_html("Interrupted. Press Generate to start again.")
                raise
            except SteerlensError as error:
                self._panel.value = error_html(str(error))
            except Exception as error:  # Jupyter would hide it in its log.
                self._panel.value = error_html(f"{type(error).__name__}: {error}")


class _Controls:
    def __init__(self, choices: Choices, first: Selection, has_template: bool) -> None:
        def labelled(description: str, width: str) -> dict[str, Any]:
            style, layout = {"description_width": "initial"}, {"width": width}
            return {"description": description, "style": style, "layout": layout}

        self.prompt = widgets.Textarea(first.prompt, rows=2, **labelled("Prompt", "100%"))
        self.generate = widgets.Button(description="Generate", layout={"flex": "0 0 7em"})
        self.name = widgets.Dropdown(options=map(str, choices), **labelled("Vector", "14em"))
        self.block = widgets.Dropdown(
            options=list(choices[first.name].blocks), value=first.block, **labelled("Block", "8em")
        )
        self.strength = widgets.FloatSlider(
            first.strength,
            max=max(1.0, 2 * first.strength),
            step=0.01,
            continuous_update=False,
            **labelled("Strength", "22em"),
        )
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


def _html(comparison: Comparison, setting: Selection, code: str) -> str:
    titles, note = [f"−{setting.strength:g}", "Unsteered", f"+{setting.strength:g}"], _COLOURS
    if comparison.attached.edits:
        titles[1] = "Attachments only"
        note += f" Attached too, and counted in the KL: {comparison.attached.description}."
    columns = [
        Column(title, [(text, side.projections.get(i)) for i, text in side.pieces], side.kl)
        for title, side in zip(titles, comparison.sides, strict=True)
    ]
    return columns_html(columns, comparison.scale, note, code, busy=not comparison.done)
