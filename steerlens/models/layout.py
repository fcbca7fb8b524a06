"""The one map from a place to a module of a transformers model.

TransformerLens's architecture adapters name every part, and give that without building a bridge.
An architecture that it lacks still has a list of blocks, and so the residual sites.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from steerlens.errors import ModelError
from steerlens.models.copies import unwrapped
from steerlens.sites import Place, Site

_ALIASES: dict[Site, str] = {
    "attn_out": "hook_attn_out",
    "resid_mid": "hook_resid_mid",
    "mlp_out": "hook_mlp_out",
}


class Socket(NamedTuple):
    """A module's input or output. What the stream gets from it is `scale` times that."""

    module: nn.Module
    is_input: bool
    scale: float = 1.0

    def listen(self, tap: Callable[[Tensor], Tensor], prepend: bool = False) -> RemovableHandle:
        hook = SocketHook(tap, self.scale)
        if self.is_input:
            hook.handle = self.module.register_forward_pre_hook(
                hook, prepend=prepend, with_kwargs=True
            )
        else:
            hook.handle = self.module.register_forward_hook(hook, prepend=prepend, with_kwargs=True)
        return hook.handle


class SocketHook:
    """A torch hook that passes the activations through `tap`."""

    handle: RemovableHandle

    def __init__(self, tap: Callable[[Tensor], Tensor], scale: float) -> None:
        self.tap, self._scale = tap, scale

    def __call__(self, _module: nn.Module, args: Any, kwargs: dict[str, Any], *output: Any) -> Any:
        if output:
            return self._first_of(output[0])
        if args:
            return self._first_of(args), kwargs
        return args, kwargs | {"hidden_states": self._first_of(kwargs["hidden_states"])}

    def _first_of(self, given: Any) -> Any:
        if not isinstance(given, Tensor):
            return type(given)([self._first_of(given[0]), *given[1:]])
        return self.tap(given) if self._scale == 1 else self.tap(given * self._scale) / self._scale


@dataclass(frozen=True)
class _Names:
    """Paths within the model, and for `parts` within a block."""

    blocks: str
    final_norm: str | None
    parts: dict[str, tuple[str, bool, float]]
    """By site, or by TransformerLens's name for a norm: a path, and the rest of a `Socket`."""
    splits_matrices: bool = False
    eps: float | None = None


_names: WeakKeyDictionary[nn.Module, _Names] = WeakKeyDictionary()


class Layout:
    def __init__(self, model: Any) -> None:
        if model not in _names:
            _names[model] = _known_names(model) or _plain_names(model)
        self._model, self._names = model, _names[model]
        self.blocks = [unwrapped(block) for block in _at(model, self._names.blocks).children()]

    @property
    def stack(self) -> nn.Module:
        """The module that runs the blocks."""
        return _at(self._model, self._names.blocks.rpartition(".")[0])

    @property
    def final_norm(self) -> nn.Module | None:
        return None if (path := self._names.final_norm) is None else _at(self._model, path)

    @property
    def splits_matrices(self) -> bool:
        """Whether a bridge would cut fused matrices apart, and so ignore an adapter on them."""
        return self._names.splits_matrices

    @property
    def eps(self) -> float | None:
        """What a new bridge would have as `cfg.eps`."""
        return self._names.eps

    def socket(self, place: Place) -> Socket | None:
        if place.site in ("resid_pre", "resid_post"):
            return Socket(self.blocks[place.layer], place.site == "resid_pre")
        return self.part(place.layer, place.site)

    def part(self, layer: int, name: str) -> Socket | None:
        if name not in self._names.parts:
            return None
        path, is_input, scale = self._names.parts[name]
        module = _at(self.blocks[layer], path)
        return None if module is None else Socket(module, is_input, scale)


def architecture_name(model: Any) -> str:
    """The name of its class as TransformerLens spells it, which has `PhiMoE` for `Phimoe`."""
    from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES

    name = type(model).__name__
    spellings = [known for known in SUPPORTED_ARCHITECTURES if known.lower() == name.lower()]
    return spellings[0] if spellings and name not in spellings else name


def _known_names(model: Any) -> _Names | None:
    from transformer_lens.factories.architecture_adapter_factory import ArchitectureAdapterFactory
    from transformer_lens.model_bridge.sources import build_bridge_config_from_hf

    try:
        config = build_bridge_config_from_hf(
            model.config, architecture_name(model), "", torch.float32
        )
        mapping = ArchitectureAdapterFactory.select_architecture_adapter(config).component_mapping
        block = mapping["blocks"]
    except Exception:  # It lacks the architecture, or its adapter fails in a way of its own.
        return None
    if not isinstance(_at(model, block.name), nn.ModuleList):
        return None
    aliases: dict[str, Any] = {
        site: block.hook_aliases.get(name) for site, name in _ALIASES.items()
    }
    scales: dict[str, float] = {}
    if scale := getattr(block, "residual_contribution_scale", None):  # as in Granite
        aliases["attn_out"] = f"{block.scaled_attn_submodule}.hook_out"
        aliases["mlp_out"] = f"{block.scaled_mlp_submodule}.hook_out"
        scales = {"attn_out": scale, "mlp_out": getattr(block, "mlp_contribution_scale", scale)}
    named = {**aliases, "z": "attn.o.hook_in", "ln1": "ln1.hook_out", "ln2": "ln2.hook_out"}
    parts = {
        name: (path, alias.endswith("hook_in"), scales.get(name, 1.0))
        for name, alias in named.items()
        if isinstance(alias, str) and (path := _path_of(block, alias))
    }
    splits = any(vars(part).keys() & SPLITS.keys() for part in block.submodules.values())
    final_norm = getattr(mapping.get("ln_final"), "name", None)
    return _Names(block.name, final_norm, parts, splits, config.eps)


SPLITS = {"split_qkv_matrix": ("q", "k", "v"), "split_gate_up_matrix": ("gate", "in")}
"""The functions with which a bridge cuts a fused matrix, and its names for the pieces."""


def _path_of(block: Any, alias: str) -> str | None:
    """From TransformerLens's "attn.o.hook_in" to transformers' "self_attn.o_proj"."""
    part, names = block, []
    for key in alias.split(".")[:-1]:
        if (part := part.submodules.get(key)) is None:
            return None
        names.append(part.name)
    return ".".join(filter(None, names)) if names and names[-1] else None


def _plain_names(model: Any) -> _Names:
    """The blocks are the first list in the decoder that has a module for each layer."""
    depth = getattr(model.config.get_text_config(decoder=True), "num_hidden_layers", None)
    paths = {module: path for path, module in model.named_modules()}
    for owner in (*model.get_decoder().modules(), *paths):
        for blocks in owner.children():
            if isinstance(blocks, nn.ModuleList) and len(blocks) == depth:
                norms = [part for part in owner.children() if "Norm" in type(part).__name__]
                return _Names(paths[blocks], paths[norms[-1]] if norms else None, {})
    raise ModelError(
        f"This model ({model.config.model_type}) has no list of blocks. steerlens needs a "
        "decoder-only language model with one stack of blocks and one residual stream."
    )


def _at(module: Any, path: str) -> Any:
    for name in filter(None, path.split(".")):
        if (module := unwrapped(module)._modules.get(name)) is None:
            return None
    return unwrapped(module)
