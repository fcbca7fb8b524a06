"""How an encoder makes one embedding from its tokens', as sentence-transformers records it."""

import json
from collections.abc import Callable

import torch
from jaxtyping import Float, Int
from torch import Tensor

from steerlens.errors import FileError, ModelError
from steerlens.files import fetch

States = Float[Tensor, "text token feature"]
Mask = Int[Tensor, "text token"]  # The padding is on the right.
Pooled = Float[Tensor, "text feature"]
Pooler = Callable[[States, Mask], Pooled]


def _mean(states: States, weights: Mask) -> Pooled:
    return (states * weights[..., None]).sum(1) / weights.sum(1, keepdim=True)


_POOLS: dict[str, Pooler] = {
    "cls": lambda states, mask: states[:, 0],
    "max": lambda states, mask: states.masked_fill(mask[..., None] == 0, -torch.inf).amax(1),
    "mean": _mean,
    "mean_sqrt_len": lambda states, mask: _mean(states, mask) * mask.sum(1, keepdim=True).sqrt(),
    "weightedmean": lambda states, mask: _mean(states, mask.cumsum(1) * mask),
    "lasttoken": lambda states, mask: states[torch.arange(len(mask)), mask.sum(1) - 1],
}


def pooling_of(encoder: str) -> Pooler:
    """The encoder's own pooling, or the mean if it records none."""
    try:
        modes = _recorded_modes(encoder)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise FileError(
            f"Cannot read how {encoder} pools its tokens ({error}). Check that its modules.json "
            "and its pooling's config.json are complete."
        ) from error
    if not modes or not _POOLS.keys() >= set(modes):
        raise ModelError(
            f"{encoder} pools its tokens by {modes}. Name an encoder that uses one of "
            f"{', '.join(_POOLS)}."
        )
    return lambda states, mask: torch.cat([_POOLS[mode](states, mask) for mode in modes], -1)


def _recorded_modes(encoder: str) -> list[str]:
    listing = fetch(encoder, ["modules.json"]) / "modules.json"
    modules = json.loads(listing.read_bytes()) if listing.exists() else []
    paths = [module["path"] for module in modules if module["type"].endswith(".Pooling")]
    if not paths:
        return ["mean"]
    file = f"{paths[0]}/config.json"
    config = json.loads((fetch(encoder, [file]) / file).read_bytes())
    if named := config.get("pooling_mode"):
        modes = [named] if isinstance(named, str) else named
    else:  # Older files have a flag for each, such as pooling_mode_cls_token.
        modes = [key for key, used in config.items() if used and key.startswith("pooling_mode_")]
    return [
        mode.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
        for mode in modes
    ]
