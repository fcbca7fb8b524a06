"""A private copy of a model's modules that shares its weights."""

import copy
from collections import OrderedDict
from collections.abc import Iterable
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

_WRAPPERS = ("transformer_lens.hook_points", "transformer_lens.model_bridge")
_HOOK_RECORDS = ("fwd_hooks", "bwd_hooks", "hook_dict", "mod_dict")  # They lead to the original.


class Observer:
    """A hook, or a stand-in for a method, that changes nothing. A `Copy` leaves it out."""


def unwrapped(module: Any) -> nn.Module:
    """The transformers module inside a bridge's component, or `module` if it is no such thing."""
    inner = module._modules.get("_original_component")
    return module if inner is None else unwrapped(inner)


def named_modules(*roots: nn.Module) -> dict[nn.Module, str]:
    """Every module under these, named within the first root that has it. Quicker than torch's."""
    found: dict[nn.Module, str] = {}
    pending = [(root, "") for root in reversed(roots)]
    while pending:
        module, name = pending.pop()
        if module not in found:
            found[module] = name
            for part, child in reversed(module._modules.items()):
                if child is not None:
                    pending.append((child, f"{name}.{part}" if name else part))
    return found


def state_of(modules: Iterable[nn.Module]) -> list[object]:
    """What a `Copy` of these modules would not follow if it changed. It refers to none of them.

    A copy holds on to the attributes that it took, so no other object can come to have their ids.
    """
    state: list[object] = []
    configs = {}
    for module in modules:
        state += [id(module), kind := type(module)]
        if kind.__module__.startswith(_WRAPPERS):  # Their attributes are notes on the last pass.
            continue
        attributes = vars(module)
        if "generate" in attributes:
            attributes = {k: v for k, v in attributes.items() if not isinstance(v, Observer)}
        state += map(id, attributes.values())
        state += map(id, module._buffers.values())
        for weight in module._parameters.values():
            if weight is not None:
                state += [weight.dtype, weight.device, weight.shape, memory_of(weight)]
        for name in ("config", "cfg"):
            if hasattr(config := attributes.get(name), "__dict__"):
                configs[id(config)] = config
    return state + [repr(vars(config)) for config in configs.values()]


def memory_of(weight: Tensor) -> int | None:
    """Where its numbers lie, unless it is a special kind of tensor that does not say."""
    return weight.untyped_storage().data_ptr() if type(weight) is nn.Parameter else None


def has_own_forward(module: nn.Module) -> bool:
    """Whether it computes what its class does. accelerate's wrappers only move or cast tensors."""
    attributes = vars(module)
    forward = attributes.get("_original_forward", attributes.get("forward"))
    forward = attributes["_old_forward"] if "_hf_hook" in attributes else forward
    return forward is None or getattr(forward, "__self__", None) is module


class Copy:
    """A module tree without hooks, bridges or dropout, whose weights are the original's own.

    It can be rewired, and run from any thread, while the original stays as it is. If `frozen`,
    its weights take no gradients, and do not follow when the original's are moved or replaced.
    """

    def __init__(self, root: nn.Module, frozen: bool) -> None:
        self._frozen = frozen
        self._copies: dict[int, nn.Module] = {}
        self._configs: dict[int, Any] = {}
        self.root: Any = self._copy(root)

    def get(self, module: nn.Module) -> Any:
        """The copy of one of the original's modules, or None if it is not among them."""
        return self._copies.get(id(unwrapped(module)))

    def add(self, module: nn.Module) -> Any:
        """Copy a module that is not under the root."""
        return self._copy(module)

    def _copy(self, module: nn.Module) -> nn.Module:
        module = unwrapped(module)
        if id(module) in self._copies:
            return self._copies[id(module)]
        made = self._copies[id(module)] = object.__new__(type(module))
        state = vars(made)
        for name, value in vars(module).items():
            if isinstance(value, Observer):
                continue
            if isinstance(value, PreTrainedConfig):
                value = copy.deepcopy(value, self._configs)
            elif isinstance(value, MethodType) and value.__self__ is module:
                value = MethodType(value.__func__, made)
            elif isinstance(value, partial) and name == "forward" and "_hf_hook" in vars(module):
                value = partial(value.func, made)
            elif name == "forward" and "_original_forward" in vars(module):  # autocast, by Trainer
                continue
            elif isinstance(value, OrderedDict) and "_hooks" in name:
                value = OrderedDict()
            elif name in _HOOK_RECORDS:
                value = type(value)()
            state[name] = value
        state["training"], state["_buffers"] = False, dict(module._buffers)
        if self._frozen:
            state["_parameters"] = {
                name: nn.Parameter(weight.detach(), False)
                if type(weight) is nn.Parameter
                else weight
                for name, weight in module._parameters.items()
            }
        state["_modules"] = {
            name: None if child is None else self._copy(child)
            for name, child in module._modules.items()
        }
        return made
