"""`probe_transfer`: each data set's probe on every other."""

from __future__ import annotations

from collections.abc import Mapping

import pandas as pd

from steerlens.data import Labelled, Pairs
from steerlens.engine.reading import Pool
from steerlens.errors import InputError
from steerlens.fitting.probing.by_block import probe
from steerlens.models import Model, adapt
from steerlens.sites import DEFAULT_SITE, Site


def probe_transfer(
    model: Model,
    data: Mapping[str, Labelled | Pairs],
    layer: int,
    *,
    site: Site = DEFAULT_SITE,
    pool: Pool = "last",
    seed: int = 0,
) -> pd.DataFrame:
    """Return the balanced accuracy, or R², for each `train` and `test` set, with its interval.

    Where the two are the same set, it is cross-validated. At site "z" each head has its rows.
    """
    if not isinstance(data, Mapping) or len(data) < 2:
        raise InputError("Give a dict of two or more Pairs or Labelled, each under its name.")
    block, rows = adapt(model).resolve_layer(layer), []
    for train, examples in data.items():
        result = probe(model, examples, layers=block, site=site, pool=pool, seed=seed)
        name = "r2" if result.classes is None else "accuracy"
        for row, fitted in zip(
            result.table.to_dict("records"), result.probes.values(), strict=True
        ):
            head = {"head": row["head"]} if "head" in row else {}
            for test, other in data.items():
                if test == train:
                    score = {key: row[key] for key in (name, f"{name}_low", f"{name}_high")}
                else:
                    score = fitted.score(model, other, pool=pool).columns(name)
                rows.append({"train": train, "test": test, **head, **score})
    return pd.DataFrame(rows)
