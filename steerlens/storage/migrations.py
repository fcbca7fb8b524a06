"""From manifests and parts as an earlier release wrote them to today's."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import pandas as pd

from steerlens.steering import Intervention
from steerlens.vectors import SteeringVector

Fields = dict[str, Any]

VERSION = 4
_RENAMED_KL = "kl_score"  # A scorer could be named "kl" until sweeps had a column of that name.
REVERSE_KL = "reverse_kl"
"""KL(unsteered ‖ steered), which evaluations measured until version 4, under keys of this form:"""
_OLD_NEUTRAL = "text "


def migrated(fields: Fields, version: int) -> Fields:
    for step in (_from_version_1, _from_version_2, _from_version_3)[version - 1 :]:
        fields = step(fields)
    return fields


def migrated_part(rows: pd.DataFrame, scorers: Collection[str]) -> pd.DataFrame:
    if "margin" in rows and (older := rows["prompt"].str.startswith(_OLD_NEUTRAL)).any():
        return rows.assign(**{"kl": rows["kl"].mask(older), REVERSE_KL: rows["kl"].where(older)})
    # In a sweep, scorers' columns come after `repetition`, and its own `kl` before it.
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
        (edit,) = Intervention(vec, mode=mode, positions=positions).edits
        interventions[name] = Intervention.of([replace(edit, spares_massive=False)]).to_dict()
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


def _from_version_3(fields: Fields) -> Fields:
    """It tried mode functions on other activations."""
    return fields | {"functions": {}}


def migrated_model(record: Fields) -> Fields:
    """Until version 4, a model's record had one trial, in its own dtype, beside its config."""
    if "trials" in record:
        return record
    kept = ("name", "architecture", "dtype", "token_ids", "stop_ids")
    # Version 2's hash counted a tied head twice, and version 3's covered splices in its own way.
    comparable = record.get("config") and not record.get("hooks")
    return {name: record.get(name) for name in kept} | {
        "weights": record["weights"] if comparable else None,
        "trials": {"4": record["log_probs"]} if record.get("log_probs") else {},
        "rough": True,
    }
