"""`engine_path`: which of the engine's two backends a model takes, and why."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from steerlens.engine.packed.choosing import choose_network
from steerlens.engine.packed.network import Unfit
from steerlens.models import Adapter, Model, abilities, adapt
from steerlens.sites import Place
from steerlens.steering import UNSTEERED, Steering, as_intervention


class EnginePath(NamedTuple):
    """Whether steerlens takes its fast path on a model, and why."""

    fast: bool
    reason: str

    def __str__(self) -> str:
        return f"{'fast' if self.fast else 'general'} path: {self.reason}"


def engine_path(model: Model, vec: Steering | None = None) -> EnginePath:
    """Say how steerlens would run this model, steered by `vec`."""
    adapter = adapt(model)
    steering = UNSTEERED if vec is None else as_intervention(vec).fitted_to(adapter)
    return path_for(adapter, steering.places)


def path_for(adapter: Adapter, places: Collection[Place]) -> EnginePath:
    try:
        choose_network(adapter, places, 0)
    except Unfit as reason:
        if uncached := abilities(adapter).no_cache:
            return EnginePath(False, f"{reason}; no KV cache, as {uncached}")
        return EnginePath(False, str(reason))
    return EnginePath(True, "its own layers, on a shared tree of tokens, match its forward pass")
