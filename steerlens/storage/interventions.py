"""Interventions from their stored records."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

from steerlens.documents import read_document
from steerlens.engine.gates import Gate
from steerlens.files import PathLike
from steerlens.steering import Intervention
from steerlens.steering.alarms import Alarm
from steerlens.steering.edit import Edit
from steerlens.steering.intervention import VERSION
from steerlens.steering.operation import Operation
from steerlens.steering.operations import Ablate, Clamp
from steerlens.steering.tokens import as_tokens, tokens_from_dict

_RENAMED = {"to": "level", "limit": "level"}


def load_intervention(path: PathLike) -> Intervention:
    """Read what `Intervention.save` wrote. No file can run code."""
    return read_document(path, "intervention", VERSION, intervention_from_dict)


def intervention_from_dict(record: Mapping[str, Any]) -> Intervention:
    """What `Intervention.to_dict` described, in any version."""
    edits = record["edits"]
    if "band" in record:
        return Intervention.of(map(_edit, edits), record["band"])
    # Until version 3, a strength went to each vector by itself.
    if all("operation" in edit for edit in edits):
        return Intervention.of((_edit(_from_version_2(edit)) for edit in edits), band=True)
    oldest = [_edit(_from_version_2(_from_version_1(edit))) for edit in edits]
    return Intervention.of(_in_sequence(oldest), band=True)


def _edit(record: Mapping[str, Any]) -> Edit:
    layers, sites = (v if v == "all" else tuple(v) for v in (record["layers"], record["sites"]))
    when = record["when"]
    return Edit(
        Operation.from_dict(record["operation"]),
        layers,
        sites,
        record["tokens"] and tokens_from_dict(record["tokens"]),
        record["keep_norm"],
        when and (Alarm if "threshold" in when else Gate).from_dict(when),
        record["spares_massive"],
        tuple(record["ceilings"]),
    )


def _from_version_2(record: Mapping[str, Any]) -> dict[str, Any]:
    """It spared no massive token but the first, and each operation stored itself in its own way."""
    operation = {_RENAMED.get(name, name): value for name, value in record["operation"].items()}
    if "function" in operation:
        operation["function"] = {"function": operation["function"]}
    for name in operation.keys() & {"readers", "centre"}:
        operation[name] = {"tensor": operation[name], "dtype": "float64"}
    return {**record, "operation": operation, "spares_massive": False, "ceilings": ()}


def _from_version_1(record: Mapping[str, Any]) -> dict[str, Any]:
    """It had a vector, a mode and a limit in place of an operation, and spared no token."""
    mode, positions = record["mode"], record["positions"]
    operation = {"vector": record["vector"]}
    operation |= {"mode": mode} if isinstance(mode, str) else {"mode": "function", **mode}
    if record["limit"] is not None:
        operation["limit"] = record["limit"]
    if isinstance(positions, Mapping):
        positions = slice(positions["start"], positions["stop"], positions["step"])
    return {**record, "operation": operation, "tokens": as_tokens(positions).to_dict()}


def _in_sequence(edits: Sequence[Edit]) -> Sequence[Edit]:
    """Version 1 applied ablations and clamps one after another, where they now form a span."""
    joining = [edit for edit in edits if isinstance(edit.operation, Ablate | Clamp)]
    if not any(_may_meet(*pair) for pair in combinations(joining, 2)):
        return edits
    return [
        replace(edit, operation=edit.operation.replace(joins=False))
        if isinstance(edit.operation, Ablate | Clamp)
        else edit
        for edit in edits
    ]


def _may_meet(a: Edit, b: Edit) -> bool:
    if set(a.sites).isdisjoint(b.sites):
        return False
    if a.layers == "all" or b.layers == "all":
        return True
    return min(*a.layers, *b.layers) < 0 or not set(a.layers).isdisjoint(b.layers)
