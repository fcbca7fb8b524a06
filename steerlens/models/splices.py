"""Modules that stand in the place of a hook point, as SAELens's autoencoders do."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from transformer_lens.hook_points import HookPoint

_OUTPUT = "hook_sae_output"


def spliced(modules: Mapping[nn.Module, str]) -> list[str]:
    """The name of each such module among these."""
    return [
        name
        for module, name in modules.items()
        if not isinstance(module, HookPoint) and name.rpartition(".")[2].startswith("hook_")
    ]


def live_points(points: dict[str, Any]) -> dict[str, HookPoint]:
    """A `hook_dict` in which a spliced point's names lead to the autoencoder's output.

    A HookedTransformer drops the point's name. A bridge keeps it, and its aliases lead either to
    the point, which no longer fires, or to the autoencoder itself.
    """
    outputs = {
        name.removesuffix(f".{_OUTPUT}"): point
        for name, point in points.items()
        if name.endswith(f".{_OUTPUT}")
    }
    if not outputs:
        return points
    successors = {points[name]: output for name, output in outputs.items() if name in points}
    live = {
        name: successors.get(point, getattr(point, _OUTPUT, point))
        for name, point in points.items()
    }
    return live | outputs
