"""What an audit found, and the one page on which it or an explanation is reported."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd

import steerlens as sl
from steerlens.drawing import Axes, Canvas, Figure, Shown, View
from steerlens.drawing.sweeps import sweep_figure
from steerlens.drawing.views import page_html
from steerlens.files import PathLike, write_bytes

Sections = dict[str, list[Any]]
"""Views, results and figures, by their heading."""


@dataclass(frozen=True, repr=False, eq=False)
class Audit(Shown):
    """`.table` sets the vector beside its controls, and `.result` has every row behind that."""

    steers: bool
    verdict: str
    table: pd.DataFrame
    methods: str
    """A paragraph for a paper."""
    result: Any
    cautions: list[str]
    explanation: Sections

    @property
    def intervention(self) -> "sl.Intervention":
        """The vector that was measured, at its strength. Raises if it does not steer."""
        if not self.steers:
            raise sl.NoEffectError(f"{self.verdict} Try more pairs, or a larger max_kl.")
        return self.result.interventions["vector"].with_strength(self.table["strength"][0])

    def view(self) -> View:
        note = "Intervals are 95 %, for new test data and a new draw of the pairs."
        return View(self.verdict, self.table, "audit", note, self.cautions)

    def plot(self, *, ax: Axes | None = None, caption: bool = True) -> Figure:
        """Draw the effect beside those of the controls."""
        rows = self.table.assign(vector=self.table["condition"], kind=self.table["condition"])
        rows = rows.assign(layer=None, k=None, strength=None)
        return sweep_figure(rows, "bars", "effect", Canvas(ax, caption, self.verdict))

    def save(self, path: PathLike) -> None:
        """Write one HTML page, which runs no script and loads nothing."""
        sections: Sections = {"": [self, self.plot(caption=False)]}
        if isinstance(self.result, sl.SweepResult):
            samples = self.result.samples(n=6)
            sections["Samples"] = [View("The first prompts, unselected.", samples, prose=True)]
        sections |= self.explanation | {"Methods": [View(self.methods)]}
        save_page(path, "Does it steer?", sections)


def explanation(
    model: Any, steering: "sl.Intervention", pairs: "sl.Pairs", texts: Any, **options: Any
) -> Sections:
    """What writes and reads a vector, and where it goes and fires. `options` are `readers`'."""
    (vec,), size = steering.vectors, options.get("batch_size")

    def section(measure: Callable[[], Any]) -> list[Any]:
        """A part may not suit this model or these texts. The rest of the page is still of use."""
        try:
            result = measure()
        except sl.ModelError as error:
            return [View(f"Not measured. {error}")]
        return [result, result.plot(caption=False)]

    sections = {
        "What reads it": [View("Not measured. These texts are unpaired, so they have no margin.")],
        "What writes it": [View("Not measured. A vector for z is no direction of the stream.")],
    }
    if pairs.paired:  # It comes first, since its options may be wrong.
        sections["What reads it"] = section(lambda: sl.readers(model, steering, pairs, **options))
    if vec.site != "z":
        sections["What writes it"] = section(lambda: sl.writers(model, vec, pairs, batch_size=size))
    sections["Where it goes"] = section(lambda: sl.trace(model, steering, texts, batch_size=size))
    projected = sl.project(model, vec, pairs, batch_size=size)
    return sections | {"Where it fires": [projected.top(8), projected.top(8, lowest=True)]}


def save_page(path: PathLike, title: str, sections: Sections) -> None:
    write_bytes(path, page_html(title, sections).encode())
