"""Run a half-precision model in float32, without changing it or copying it whole."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Found = TypeVar("Found")

_HALF = (torch.bfloat16, torch.float16)


def precisely(
    work: Callable[[], Found], dtype: torch.dtype, device: torch.device
) -> tuple[Found, bool]:
    """What `work` gives, and whether it ran in true float32. Some kernels have none."""
    usual = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        with _without_autocast(device), InFloat32() if dtype in _HALF else nullcontext():
            return work(), True
    except (RuntimeError, ValueError, TypeError):
        if dtype not in _HALF:
            raise
        return work(), False
    finally:
        torch.set_float32_matmul_precision(usual)


def _without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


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
