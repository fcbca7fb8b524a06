"""`similarity`: how alike some vectors are, and how alike their noise lets them be."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from steerlens.drawing import Axes, Canvas, Figure, Shown, View
from steerlens.drawing.analyses import matrix_figure
from steerlens.errors import InputError
from steerlens.storage.conditions import name_interventions
from steerlens.vectors import SteeringVector, VectorSet
from steerlens.vectors.combining import check_comparable
from steerlens.vectors.fitting import Vectors, as_vectors


@dataclass(frozen=True, repr=False, eq=False)
class SimilarityResult(Shown):
    """`.table` is the matrix of cosines, indexed by name.

    Attributes:
        split_half: Each vector's cosine between two halves of its data, or NaN.
        ceiling: The cosine to expect of two vectors from separate data, if both estimated the same
            direction. Vectors from the same texts share their noise, and can exceed it.
    """

    table: pd.DataFrame
    split_half: pd.Series
    ceiling: pd.DataFrame

    def view(self) -> View:
        others = self.table.mask(np.eye(len(self.table), dtype=bool)).stack().dropna()
        a, b = others.abs().idxmax()
        said = f"The most aligned are {a!r} and {b!r}, at a cosine of {others[a, b]:.2f}."
        note = "In brackets is the ceiling: what two estimates of one direction would reach."
        if self.split_half.isna().all():
            note = "These vectors record no split-half cosine, so their ceiling is unknown."
        return View(f"{said} {note}", self._cells(" ").rename_axis("vector"))

    def plot(self, *, ax: Axes | None = None, caption: bool = True) -> Figure:
        """Draw the matrix, with each cosine and its ceiling written in."""
        canvas = Canvas(ax, caption, self.note)
        return matrix_figure(self.table, self._cells("\n"), "cosine", canvas)

    def _cells(self, space: str) -> pd.DataFrame:
        ceilings = self.ceiling.mask(np.eye(len(self.table), dtype=bool))
        brackets = ceilings.map(lambda most: "" if math.isnan(most) else f"{space}({most:.2f})")
        return self.table.map("{:z.2f}".format) + brackets


def similarity(named_vectors: Mapping[str, SteeringVector] | Vectors) -> SimilarityResult:
    """Return the cosine of every two vectors, from a dict of names, a list or a `VectorSet`."""
    vectors = as_vectors(named_vectors)  # type: ignore[arg-type]
    if len(vectors) < 2:
        raise InputError("similarity needs at least two vectors. Give a dict, a list or a set.")
    check_comparable(vectors, "compare")
    if isinstance(named_vectors, VectorSet):
        names = [f"block {vec.layer}" for vec in vectors]
    elif isinstance(named_vectors, Mapping):
        names = list(map(str, named_vectors))
    else:
        names = list(name_interventions(vectors))
    units = np.array([vec.unit.numpy() for vec in vectors], float)
    units /= np.linalg.norm(units, axis=1, keepdims=True)
    # A sparse vector keeps its dense parent's figure, which says nothing of its own noise.
    halves = np.array([vec.split_half if vec.kind == "dense" else None for vec in vectors], float)
    # By Spearman and Brown, this is the cosine between two vectors that each have all the data.
    reliability = 2 * halves.clip(0) / (1 + halves.clip(0))
    return SimilarityResult(
        pd.DataFrame((units @ units.T).clip(-1, 1), names, names),
        pd.Series(halves, names, name="split_half"),
        pd.DataFrame(np.sqrt(np.outer(reliability, reliability)), names, names),
    )
