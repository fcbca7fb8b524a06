"""Quicker float32 matrix products on a CPU.

torch sends them to MKL, which leaves AVX-512 unused on AMD processors. oneDNN, which torch also
carries, computes the same products from the same weights up to twice as fast there.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from steerlens.models.precision import is_dual

_SMALLEST = 2**16  # weights; below this, setting a product up costs more than doing it


def quick_products(
    device: torch.device, dtype: torch.dtype, wanted: bool = True
) -> AbstractContextManager[Any]:
    """Within this context and thread, linear layers with fixed weights use oneDNN."""
    quick = wanted and device.type == "cpu" and dtype == torch.float32 and _enabled()
    return _OneDnn() if quick else nullcontext()


def quicken(root: nn.Module, wanted: Callable[[], bool] = lambda: True) -> None:
    """Give quick products to the layers that hold matrices, and leave other operations alone.

    `quick_products` looks at every operation, which takes a tenth of a one-token step.
    """

    def watched(usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with _OneDnn() if wanted() and _enabled() else nullcontext():
            return usual(*args, **kwargs)

    def linear(usual: Callable[..., Any], layer: Any, x: Tensor) -> Tensor:
        weight, bias = layer.weight.T if type(layer) is Conv1D else layer.weight, layer.bias
        quick = wanted() and _enabled() and _suits(x, weight, bias)
        return _quick(x, weight, bias) if quick else usual(x)

    for module in root.modules():
        large = [w for w in module._parameters.values() if w is not None and w.numel() >= _SMALLEST]
        if not any(w.is_cpu and w.dtype == torch.float32 for w in large):
            continue
        if type(module) in (nn.Linear, Conv1D) and "forward" not in vars(module):
            vars(module)["forward"] = partial(linear, module.forward, module)
        elif not isinstance(module, nn.Embedding):
            vars(module)["forward"] = partial(watched, module.forward)


def _enabled() -> bool:
    mkldnn = torch.backends.mkldnn
    wanted = bool(mkldnn.is_available() and mkldnn.enabled)
    return wanted and not torch.is_autocast_enabled("cpu")


class _OneDnn(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not kwargs and (func is F.linear or func is torch.addmm):
            # GPT-2 and HookedTransformer keep their weights transposed, and call addmm.
            x, weight = args[:2] if func is F.linear else (args[1], args[2].T)
            bias = args[0] if func is torch.addmm else args[2] if len(args) > 2 else None
            if _suits(x, weight, bias):
                return _quick(x, weight, bias)
        return func(*args, **kwargs or {})


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        ctx.set_materialize_grads(False)  # A weight's zero tangent would be as large as it is.
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _product(gradient, ctx.weight.T, None), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_of_weights: Tensor | None) -> Tensor:
        return _product(tangent, ctx.weight, None)


def _quick(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    derived = torch.is_grad_enabled() or is_dual(x)
    return _Product.apply(x, weight, bias) if derived else _product(x, weight, bias)


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if weight.ndim != 2 or weight.numel() < _SMALLEST or x.ndim < 2 or not x.numel():
        return False
    if bias is not None and bias.shape != weight.shape[:1]:
        return False
    for tensor in (x, weight) if bias is None else (x, weight, bias):
        plain = type(tensor) in (Tensor, nn.Parameter)
        if not (plain and tensor.is_cpu and tensor.dtype == torch.float32):
            return False
        if tensor is not x and tensor.requires_grad and torch.is_grad_enabled():
            return False
    return _well_laid(weight)


def _well_laid(weight: Tensor) -> bool:
    """Without AVX-512, oneDNN is the slower on transposed weights whose rows share cache sets."""
    if weight.stride() != (1, len(weight)):
        return weight.is_contiguous()
    return len(weight) % 1024 > 0 or torch.backends.cpu.get_cpu_capability() == "AVX512"


def _product(
    x: Float[Tensor, "*row d_in"], weight: Float[Tensor, "d_out d_in"], bias: Tensor | None
) -> Float[Tensor, "*row d_out"]:
    threads, (d_out, d_in) = torch.get_num_threads(), weight.shape
    if x.numel() == d_in and weight.stride(0) == 1 and d_in % threads == 0:
        # One row waits for memory. So each thread reads one unbroken part of transposed weights.
        parts = torch.bmm(x.reshape(threads, 1, -1), weight.T.view(threads, -1, d_out)).sum(0)
        return (parts if bias is None else parts.add_(bias)).view(*x.shape[:-1], d_out)
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
