"""Float32 where it matters, for a model that is in half precision."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from torch.overrides import TorchFunctionMode

from steerlens.devices import out_of_memory

Found = TypeVar("Found")

_HALF = (torch.bfloat16, torch.float16)
_WIDENED_AT_ONCE = 2**22  # weights


def float32_linear(x: Tensor, weight: Float[Tensor, "d_out d_in"], bias: Tensor | None) -> Tensor:
    """A product that is never rounded, without a float32 copy of the whole matrix."""
    rows = x.flatten(0, -2).to(weight.device)
    has_kernel = weight.is_cuda and torch.__version__ >= "2.8" and x.dtype == weight.dtype
    if has_kernel and not (rows.requires_grad or is_dual(rows)):
        product = torch.mm(rows, weight.T, out_dtype=torch.float32)
    else:
        parts = weight.split(max(_WIDENED_AT_ONCE // weight.shape[1], 1))
        product = torch.cat([_Widened.apply(rows.float(), part.detach()) for part in parts], -1)
    return (product if bias is None else product + bias).unflatten(0, x.shape[:-1])


def is_dual(x: Tensor) -> bool:
    return torch.autograd.forward_ad.unpack_dual(x).tangent is not None


class _Widened(torch.autograd.Function):
    """Autograd would keep each part's float32 copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        ctx.set_materialize_grads(False)
        return F.linear(x, weight.float())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ ctx.weight.float(), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _of_weight: Tensor | None) -> Tensor:
        return F.linear(tangent, ctx.weight.float())


def rounds_products(device: torch.device) -> bool:
    """Whether autocast or TF32 is on."""
    owner, switch, exact = _tf32_switch()
    return _autocasts(device) or getattr(owner, switch) not in (exact, "none")


def precisely(
    work: Callable[[], Found], dtype: torch.dtype, device: torch.device
) -> tuple[Found, bool]:
    """What `work` gives, and whether it ran in true float32. Some kernels have none."""
    try:
        with _exact_products(device), ExitStack() as modes:
            if dtype in _HALF:
                modes.enter_context(InFloat32())
            return work(), True
    except (RuntimeError, ValueError, TypeError) as error:
        if dtype not in _HALF and not out_of_memory(error):
            raise
        return work(), False


@contextmanager
def _exact_products(device: torch.device) -> Iterator[None]:
    owner, switch, exact = _tf32_switch()
    with ExitStack() as restoring:
        if _autocasts(device):
            restoring.enter_context(torch.autocast(device.type, enabled=False))
        if rounds_products(device):
            restoring.callback(setattr, owner, switch, getattr(owner, switch))
            setattr(owner, switch, exact)
        yield


def _tf32_switch() -> tuple[Any, str, object]:
    """Its owner, its name, and its value when off. torch 2.9 renamed it."""
    if torch.__version__ >= "2.9":
        return torch.backends.cuda.matmul, "fp32_precision", "ieee"
    return torch.backends.cuda.matmul, "allow_tf32", False


def _autocasts(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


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
