"""Run a half-precision model in float32, without changing it or copying it whole."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_HALF = (torch.bfloat16, torch.float16)


class InFloat32(TorchFunctionMode):
    """Within it, each of this thread's torch operations gets its arguments in float32."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func.__name__ == "__get__":  # A weight's shape or dtype is not worth a copy of it.
            return _widened(func(*args))
        options = {name: _widened(value) for name, value in (kwargs or {}).items()}
        return func(*_widened(args), **options)


def _widened(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_widened, value))
    if isinstance(value, Tensor) and value.dtype in _HALF:
        return value.float()
    if isinstance(value, torch.dtype) and value in _HALF:
        return torch.float32
    return value
