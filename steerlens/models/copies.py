"""A private copy of a model's modules that shares its weights."""

import copy
from collections import OrderedDict
from types import MethodType
from typing import Any

from torch import nn
from transformers import PreTrainedConfig


def unwrapped(module: Any) -> nn.Module:
    """The transformers module inside a bridge's component, or `module` if it is no such thing."""
    inner = module._modules.get("_original_component")
    return module if inner is None else unwrapped(inner)


class Copy:
    """A module tree without hooks, bridges, dropout or gradients for its weights.

    It can be rewired, and run from any thread, while the original stays as it is.
    """

    def __init__(self, root: nn.Module) -> None:
        self._copies: dict[nn.Module, nn.Module] = {}
        self._configs: dict[int, Any] = {}
        self.root: Any = self._copy(root)

    def get(self, module: nn.Module) -> Any:
        """The copy of one of the original's modules, or None if it is not among them."""
        return self._copies.get(unwrapped(module))

    def _copy(self, module: nn.Module) -> nn.Module:
        module = unwrapped(module)
        if module in self._copies:
            return self._copies[module]
        made = self._copies[module] = object.__new__(type(module))
        state = vars(made)
        for name, value in vars(module).items():
            if isinstance(value, PreTrainedConfig):
                value = copy.deepcopy(value, self._configs)
            elif isinstance(value, MethodType) and value.__self__ is module:
                value = MethodType(value.__func__, made)
            elif isinstance(value, OrderedDict) and "_hooks" in name:
                value = OrderedDict()
            state[name] = value
        state["training"], state["_buffers"] = False, dict(module._buffers)
        state["_parameters"] = {
            name: nn.Parameter(own.detach(), False) if type(own) is nn.Parameter else own
            for name, own in module._parameters.items()
        }
        state["_modules"] = {
            name: None if own is None else self._copy(own) for name, own in module._modules.items()
        }
        return made
