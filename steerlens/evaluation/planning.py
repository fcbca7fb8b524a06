"""What a run is to make: its task, and a manifest that is checked before any work."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from steerlens.data import Pairs
from steerlens.engine.levels import all_ready
from steerlens.errors import InputError
from steerlens.evaluation.comparing import Comparing, ComparisonJob
from steerlens.evaluation.controls import Controls
from steerlens.evaluation.generating import Generating, GenerationJob
from steerlens.evaluation.methods import SPLITS, dealt
from steerlens.evaluation.scoring.choosing import shared_concept
from steerlens.models import Adapter
from steerlens.steering import Intervention
from steerlens.storage.conditions import Grid, check_size, check_strengths, conditions_for
from steerlens.storage.folder import Manifest
from steerlens.storage.identity import ModelRecord
from steerlens.vectors import SteeringVector

Task = Generating | Comparing
"""What tells a sweep from an evaluation. `Generating` says what each method is for."""
Job = GenerationJob | ComparisonJob
Strengths = float | Iterable[float] | None
Halves = Mapping[str, Sequence[Intervention]]


def vectors_of(named: Mapping[str, Intervention]) -> list[SteeringVector]:
    return [vec for steering in named.values() for vec in steering.vectors]


def fitted_all(
    adapter: Adapter, named: Mapping[str, Intervention], texts: Sequence[str]
) -> dict[str, Intervention]:
    for name, steering in named.items():
        if not (any(vec.norm for vec in steering.vectors) or steering.modes - {"add"}):
            raise InputError(f"The vector {name!r} is all zeros, like the baseline. Leave it out.")
    each = zip(named, all_ready(adapter, named.values()), strict=True)
    return {name: steering.tied_to(texts) for name, steering in each}


def as_controls(
    controls: bool | Controls, named: Mapping[str, Intervention], pairs: Pairs | None
) -> Controls:
    """`pairs` that the call was given serve where nothing else says what the concept is."""
    if isinstance(controls, bool):
        controls = Controls() if controls else Controls(kinds=())
    if not isinstance(controls, Controls):
        raise InputError("controls must be True, False or steerlens.Controls(pairs, kinds).")
    if controls.pairs is None and shared_concept(vectors_of(named)) is None:
        return replace(controls, pairs=pairs)
    return controls


def plan(
    adapter: Adapter,
    task: Task,
    named: Mapping[str, Intervention],
    halves: Halves,
    strengths: Strengths,
    controls: Controls,
    settings: Mapping[str, Any],
) -> Manifest:
    """Check the grid, and only then draw the controls, which may run the model."""
    task.check(named.values())
    levels = None if strengths is None else check_strengths(strengths)
    check_size(len(conditions_for(named, levels, False)) * sum(task.keys.values()))
    if (prefixes := controls.prompt_prefixes(vectors_of(named), task.chat)) is not None:
        task.add_prefixes(prefixes)
    middle = sorted(levels)[len(levels) // 2] if levels else None
    for steering in named.values():
        if middle and steering.scales:
            steering.with_strength(middle)  # An uncalibrated vector fails here.
    seed = settings["seed"]
    added, draws, matched = controls.interventions(adapter, named, seed, task.cost_texts, middle)
    if taken := named.keys() & {*added, *draws.values()}:
        raise InputError(f"{min(taken)!r} is the name of a control. Rename that vector.")
    every, model = {**named, **added}, ModelRecord.outline(adapter)
    grids = (Grid(conditions_for(every, levels, prefixes is not None), task.keys),)
    whole = Manifest(task.kind, model, settings, every, grids, draws, prefixes, task.facts, matched)
    return with_methods(adapter, whole, halves, levels) if halves else whole


def with_methods(
    adapter: Adapter, manifest: Manifest, halves: Halves, strengths: list[float] | None
) -> Manifest:
    """Add the fits on each method's halves, each on its split's prompts."""
    (grid,), marks = manifest.grids, [f"{n + 1}{side}" for n in range(SPLITS) for side in "ab"]
    names = {name: [f"{name}, half {mark}" for mark in marks] for name in halves}
    fits = all_ready(adapter, chain(*halves.values()))
    named = dict(zip(chain(*names.values()), fits, strict=True))
    hands = dealt(list(grid.prompts), manifest.facts)
    only = {half: hands[n // 2] for own in names.values() for n, half in enumerate(own)}
    _, *more = conditions_for(named, strengths, False)
    grids, every = (Grid((*grid.conditions, *more), grid.prompts, only),), manifest.interventions
    return replace(manifest, interventions={**every, **named}, grids=grids, halves=names)
