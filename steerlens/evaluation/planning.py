"""From the arguments that `sweep` and `evaluate` share to a manifest, checked before any work."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal

from steerlens.data import Pairs
from steerlens.engine.paths import choose_network
from steerlens.errors import InputError
from steerlens.evaluation.controls import Controls
from steerlens.evaluation.scoring import shared_concept
from steerlens.models import Adapter
from steerlens.steering import Intervention
from steerlens.storage.conditions import Grid, check_strengths, conditions_for
from steerlens.storage.identity import ModelRecord
from steerlens.storage.manifest import Manifest


def fitted_all(adapter: Adapter, named: Mapping[str, Intervention]) -> dict[str, Intervention]:
    for name, own in named.items():
        if not any(edit.vector.norm or callable(edit.mode) for edit in own.edits):
            raise InputError(f"The vector {name!r} is all zeros, like the baseline. Leave it out.")
    return {name: own.fitted_to(adapter) for name, own in named.items()}


def as_controls(
    controls: bool | Controls, named: Mapping[str, Intervention], pairs: object
) -> Controls:
    """`pairs` that the call was given serve where nothing else says what the concept is."""
    if isinstance(controls, bool):
        controls = Controls() if controls else Controls(kinds=())
    if not isinstance(controls, Controls):
        raise InputError("controls must be True, False or steerlens.Controls(pairs, kinds).")
    builtin = shared_concept(vec for own in named.values() for vec in own.vectors)
    if controls.pairs is None and builtin is None and isinstance(pairs, Pairs):
        return replace(controls, pairs=pairs)
    return controls


def plan(
    adapter: Adapter,
    kind: Literal["sweep", "evaluation"],
    named: Mapping[str, Intervention],
    strengths: float | Iterable[float] | None,
    controls: Controls,
    prompts: Mapping[str, int],
    chat: bool,
    settings: Mapping[str, Any],
) -> Manifest:
    levels = None if strengths is None else check_strengths(strengths)
    for condition in Grid(conditions_for(named, levels, False), prompts).conditions:
        condition.steering(named)  # An uncalibrated vector fails here.
    prefixes = controls.prompt_prefixes(
        [vec for own in named.values() for vec in own.vectors], chat
    )
    named, draws = dict(named), {}
    for pooled, drawn in controls.interventions(adapter, named, settings["seed"]).items():
        for number, own in enumerate(drawn, 1):
            if {pooled, name := f"{pooled} #{number}"} & named.keys():
                raise InputError(f"{pooled!r} is the name of a control. Rename that vector.")
            named[name], draws[name] = own, pooled
    grid = Grid(conditions_for(named, levels, prefixes is not None), prompts)
    places = [place for own in named.values() for edit in own.edits for place in edit.places]
    record, path = ModelRecord.of(adapter), str(choose_network(adapter, places, 0)[1])
    return Manifest(kind, record, settings, named, (grid,), draws, prefixes, path=path)
