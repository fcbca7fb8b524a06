"""From manifests and parts as an earlier release wrote them to today's."""

from collections.abc import Collection
from typing import Any

import pandas as pd

from steerlens.steering import Intervention
from steerlens.vectors import SteeringVector

Fields = dict[str, Any]

VERSION = 3
_RENAMED_KL = "kl_score"  # A scorer could be named "kl" until sweeps had a column of that name.


def migrated(fields: Fields, version: int) -> Fields:
    for step in (_from_version_1, _from_version_2)[version - 1 :]:
        fields = step(fields)
    return fields


def migrated_part(rows: pd.DataFrame, scorers: Collection[str]) -> pd.DataFrame:
    """In a part, scorers' columns come after `repetition`, and the sweep's own `kl` before it."""
    if _RENAMED_KL in scorers and "kl" in rows.loc[:, "repetition":]:
        return rows.rename(columns={"kl": _RENAMED_KL})
    return rows


def _from_version_1(fields: Fields) -> Fields:
    """It had plain vectors, with one mode and one choice of positions for them all."""
    settings = fields["settings"] | {"top_k": None, "repetition_penalty": 1.0}
    mode, positions = settings.pop("mode"), settings.pop("positions")
    if not isinstance(positions, str):
        positions = list(dict.fromkeys(positions))
    interventions = {}
    for name, stored in fields.pop("vectors").items():
        vec = SteeringVector.from_dict(stored)
        interventions[name] = Intervention(vec, mode=mode, positions=positions).to_dict()
    return fields | {
        "settings": settings,
        "interventions": interventions,
        "scorers": {name: {} for name in fields["scorers"]},
        "identity": None,
    }


def _from_version_2(fields: Fields) -> Fields:
    """It kept hashes of each scorer's code beside its description."""
    scorers = {
        _RENAMED_KL if name == "kl" else name: record.get("about", "")
        for name, record in fields["scorers"].items()
    }
    return fields | {"scorers": scorers}
