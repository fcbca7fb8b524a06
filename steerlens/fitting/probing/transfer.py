"""`probe_transfer`: each data set's probe on every other."""

from collections.abc import Mapping

import pandas as pd

from steerlens.data import Pairs
from steerlens.engine.reading import Pool
from steerlens.errors import InputError
from steerlens.fitting.probing.by_block import probe
from steerlens.models import Model, adapt
from steerlens.sites import DEFAULT_SITE, Site

_ACCURACY = ["accuracy", "accuracy_low", "accuracy_high"]


def probe_transfer(
    model: Model,
    data: Mapping[str, Pairs],
    layer: int,
    *,
    site: Site = DEFAULT_SITE,
    pool: Pool = "last",
    seed: int = 0,
) -> pd.DataFrame:
    """Return the balanced accuracy for each `train` and `test` set, with its 95 % interval.

    Where the two are the same set, the accuracy is cross-validated.
    """
    if not isinstance(data, Mapping) or len(data) < 2:
        raise InputError("Give a dict of two or more Pairs, each under its name.")
    block, rows = adapt(model).resolve_layer(layer), []
    for train, pairs in data.items():
        result = probe(model, pairs, layers=block, site=site, pool=pool, seed=seed)
        for test, other in data.items():
            if test == train:
                accuracy = tuple(result.table.loc[0, _ACCURACY])
            else:
                accuracy = result[block].score(model, other)
            rows.append([train, test, *accuracy])
    return pd.DataFrame(rows, columns=["train", "test", *_ACCURACY])
