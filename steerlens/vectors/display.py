"""How one vector shows itself in a terminal or a notebook."""

from typing import TYPE_CHECKING

import pandas as pd

from steerlens.drawing import table_html
from steerlens.sites import DEFAULT_SITE
from steerlens.vectors import sparsity

if TYPE_CHECKING:
    from steerlens.vectors.vector import SteeringVector

_COORDINATES_SHOWN = 12


def one_line(vec: "SteeringVector") -> str:
    parts = [f"layer={vec.layer}"]
    if vec.site != DEFAULT_SITE:
        parts.append(f"site={vec.site!r}")
    parts += [f"kind={vec.kind!r}", f"k={vec.k}", f"d_model={vec.d_model}", f"norm={vec.norm:.4g}"]
    if vec.resid_norm is not None:
        parts.append(f"strength={vec.strength:.3g}")
    for name in ("model", "concept"):
        if label := getattr(vec, name):
            parts.append(f"{name}={label!r}")
    return f"SteeringVector({', '.join(parts)})"


def html(vec: "SteeringVector", title: str) -> str:
    facts = {name: getattr(vec, name) for name in ("kind", "k", "d_model", "norm")}
    facts["strength"] = None if vec.resid_norm is None else vec.strength
    facts |= {name: getattr(vec, name) for name in ("split_half", "method", "read_at")}
    values = vec.values
    largest = sparsity.by_magnitude(values)[:_COORDINATES_SHOWN].tolist()
    listed = ", ".join(f"{index} ({values[index]:+.3g})" for index in largest if values[index])
    return table_html(
        pd.DataFrame([facts]).dropna(axis="columns"),
        title=title,
        note=f"Largest coordinates: {listed}." if listed else "Every coordinate is zero.",
    )
