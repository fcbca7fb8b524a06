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

    def forward(usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with _OneDnn() if wanted() and _enabled() else nullcontext():
            return usual(*args, **kwargs)

    for module in root.modules():
        weights = module.parameters(recurse=False)
        if any(
            w.is_cpu and w.dtype == torch.float32 and w.ndim > 1 for w in weights
        ) and not isinstance(module, nn.Embedding):
            vars(module)["forward"] = partial(forward, module.forward)


def _enabled() -> bool:
    mkldnn = torch.backends.mkldnn
    return mkldnn.is_available() and mkldnn.enabled and not torch.is_autocast_enabled("cpu")


class _OneDnn(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not kwargs and (func is F.linear or func is torch.addmm):
            # GPT-2 and HookedTransformer keep their weights transposed, and call addmm.
            x, weight = args[:2] if func is F.linear else (args[1], args[2].T)
            bias = args[0] if func is torch.addmm else args[2] if len(args) > 2 else None
            if _suits(x, weight, bias):
                product = _Product.apply if torch.is_grad_enabled() else _product
                return product(x, weight, bias)
        return func(*args, **kwargs or {})


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _product(gradient, ctx.weight.T, None), None, None


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    fixed = [weight] if bias is None else [weight, bias]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in fixed):
        return False
    plain = all(type(tensor) in (Tensor, torch.nn.Parameter) for tensor in (x, *fixed))
    exact = all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in (x, *fixed))
    shaped = weight.ndim == 2 and x.ndim > 1 and (bias is None or bias.shape == weight.shape[:1])
    large = weight.numel() >= _SMALLEST and x.numel() > 0
    return plain and exact and shaped and large and _well_laid(weight)


def _well_laid(weight: Tensor) -> bool:
    """Without AVX-512, oneDNN is the slower on transposed weights whose rows share cache sets."""
    if not weight.T.is_contiguous():
        return weight.is_contiguous()
    return len(weight) % 1024 > 0 or torch.backends.cpu.get_cpu_capability() == "AVX512"


def _product(
    x: Float[Tensor, "*row d_in"], weight: Float[Tensor, "d_out d_in"], bias: Tensor | None
) -> Float[Tensor, "*row d_out"]:
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
