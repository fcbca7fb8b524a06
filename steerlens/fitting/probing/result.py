"""`ProbeResult`: the table of a call to `probe`, and the probes behind its rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

import pandas as pd

from steerlens.data.labels import Label
from steerlens.drawing import Axes, Canvas, Figure, Shown, View
from steerlens.drawing.analyses import (
    matrix_figure,
    probe_figure,
    probe_heads_figure,
    probe_sizes_figure,
)
from steerlens.errors import InputError, MissingBlockError, NoEffectError, check_choice, listing
from steerlens.fitting.probing.fitted import SIDES, Probe, has_sides
from steerlens.stats.intervals import Interval
from steerlens.vectors import VectorSet

ProbeKey = int | tuple[int, ...]
"""A block. Then a head, at site "z", and a k, if there are several."""
ProbeView = Literal["scores", "confusion"]

_TOKEN_GAP_LIMIT = 0.2
_ERASED = (
    "The eraser was fitted on some of these texts. If it erased these labels, each training fold "
    "misleads about its test fold, and the score falls below chance. Probe other texts, as from "
    "data.split(0.5)."
)


@dataclass(frozen=True, repr=False, eq=False)
class ProbeResult(Shown):
    """`.table` has a row per block, and per head or k where there are several.

    `result[block]` is that block's `Probe`, fitted on all the texts. With heads or several k, it
    is `result[block, head]`, `result[block, k]` or `result[block, head, k]`.

    Attributes:
        words: each score of a probe that sees only which tokens a text has.
        held_out: what the test texts share with no training text.
        token_gap: how far the labels differ in the tokens read, from 0 (not at all) to 1 (wholly).
    """

    table: pd.DataFrame
    words: dict[str, Interval]
    held_out: str
    token_gap: float
    probes: dict[ProbeKey, Probe]
    _confusions: Mapping[ProbeKey, Callable[[], pd.DataFrame]]
    _n_layers: int
    _erased_on_these: bool
    _limits: str

    def __getitem__(self, key: ProbeKey) -> Probe:
        return self.probes[self._found(key)]

    @property
    def classes(self) -> tuple[Label, ...] | None:
        return next(iter(self.probes.values())).classes

    @property
    def vectors(self) -> VectorSet | dict[Label, VectorSet]:
        """Each block's direction. With named classes, there is a set for each class."""
        if self._key_names != ["block"]:
            raise InputError(f"A block has several probes here. Take one, as {self._key_form}.")
        probes = self.probes.values()
        if self.classes is None or has_sides(self.classes):
            return VectorSet([kept.vector for kept in probes], self._n_layers)
        return {
            label: VectorSet([kept.vectors[label] for kept in probes], self._n_layers)
            for label in self.classes
        }

    @property
    def best(self) -> ProbeKey:
        """The key of the best probe that beats chance. Being chosen flatters its score."""
        if not self.table["clear"].any():
            raise NoEffectError("No probe beats chance, so none is the best. Give more texts.")
        return self.highest

    @property
    def highest(self) -> ProbeKey:
        """`best` or, if no probe beats chance, the one that luck has favoured."""
        order = self.table.sort_values(["clear", self._headline], ascending=False, kind="stable")
        return list(self.probes)[order.index[0]]

    def describe(self, key: ProbeKey) -> str:
        """A key in words, such as "block 8, head 3"."""
        parts = zip(self._key_names, key if isinstance(key, tuple) else (key,), strict=True)
        return ", ".join(f"{name} {number}" for name, number in parts)

    def confusion(self, key: ProbeKey | None = None) -> pd.DataFrame:
        """Return the held-out confusion matrix of one probe, by default the most accurate.

        Its `["share"]` has a row for each true class, which sums to 1, and a column for each
        predicted one. `["low"]` and `["high"]` are the bounds, and `["control"]` is the same
        matrix with shuffled labels.
        """
        if self.classes is None:
            raise InputError("These labels are numbers, which have no confusion matrix.")
        return self._confusions[self._found(key)]()

    @property
    def tokens_differ(self) -> bool:
        """Whether the tokens that were read may alone account for the score."""
        return self.token_gap > _TOKEN_GAP_LIMIT

    @property
    def cautions(self) -> list[str]:
        cautions = []
        if self.tokens_differ:
            cautions.append(
                f"The {self._labels} already differ at the token read, in {self.token_gap:.0%} of "
                "texts, so the probe may read only that token. End the texts alike, for example "
                "with a period, and read there."
            )
        if self._erased_on_these:
            cautions.append(_ERASED)
        return cautions

    def view(self) -> View:
        score, rows = self._headline, self.table
        name, said = "an R²" if self.classes is None else "an accuracy", "No probe beats chance."
        if rows["clear"].any():
            row = rows.iloc[list(self.probes).index(self.best)]
            best = Interval(*row[[score, f"{score}_low", f"{score}_high"]])
            said = f"The best probe, at {self.describe(self.best)}, has {name} of {best:z.2f}."
        said += f" The words alone give {self.words[score]:z.2f}."
        note = (
            f"Test texts are {self.held_out} that were held out. {self._limits} More is in .table."
        )
        rows = rows.nlargest(12, score) if len(self._key_names) > 1 else rows
        return View(said, rows, "probe", note, self.cautions, most=len(rows))

    def plot(
        self,
        view: ProbeView = "scores",
        key: ProbeKey | None = None,
        *,
        ax: Axes | None = None,
        caption: bool = True,
    ) -> Figure:
        """Draw the "scores" by block, head or k, or the "confusion" matrix of the probe `key`.

        For two classes the contrast is drawn below the scores by block, unless `ax` is given.
        """
        check_choice("view", view, get_args(ProbeView))
        canvas, score = Canvas(ax, caption, self.note), self._headline
        if view == "confusion":
            shares = self.confusion(key)["share"]
            label = f"share, at {self.describe(self._found(key))}"
            return matrix_figure(shares, shares.map("{:.2f}".format), label, canvas)
        if "head" in self._key_names:
            chance = 0 if self.classes is None else 1 / len(self.classes)
            return probe_heads_figure(self.table, score, chance, canvas)
        draw = probe_sizes_figure if "k" in self._key_names else probe_figure
        return draw(self.table, score, canvas)

    @property
    def _headline(self) -> str:
        return "r2" if self.classes is None else "accuracy"

    @property
    def _labels(self) -> str:
        if self.classes is None:
            return "larger and smaller numbers"
        return "sides" if self.classes == SIDES else "classes"

    @property
    def _key_names(self) -> list[str]:
        names = ["block", "head"] if "head" in self.table else ["block"]
        return [*names, "k"] if "k" in self.table and self.table["k"].nunique() > 1 else names

    @property
    def _key_form(self) -> str:
        return f"result[{', '.join(self._key_names)}]"

    def _found(self, key: ProbeKey | None) -> ProbeKey:
        """The key as `probes` has it. None is the best one."""
        if key is None:
            return self.highest
        block, *rest = key if isinstance(key, tuple) else (key,)
        if block in range(-self._n_layers, 0):
            block += self._n_layers
        if (found := (block, *rest) if rest else block) not in self.probes:
            raise MissingBlockError(
                f"There is no probe for {key!r}. Use {self._key_form}, with one of "
                f"{listing(self.probes, 12)}."
            )
        return found
