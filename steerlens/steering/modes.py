"""What each mode does to one token's activation x, given a vector v with the direction u.

A new mode is one more entry in `MODES`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from steerlens.errors import InputError, check_choice

Rows = Float[Tensor, "token d_model"]
Values = Float[Tensor, " d_model"]
Mode = str | Callable[[Rows, Values], Rows]


@dataclass(frozen=True)
class Rule:
    apply: Callable[..., Rows]
    """From x in the model's dtype, v in float32 and any limit, to the new x."""
    scales: bool = True
    """Whether the vector's size and sign matter, so that it has a strength and a negative."""
    needs_direction: bool = True
    needs_limit: bool = False


def _add(x: Rows, v: Values) -> Rows:
    return x + v.to(x.dtype)


def _ablate(x: Rows, v: Values) -> Rows:
    return x - _along(x, v) * _unit(v)


def _clamp(x: Rows, v: Values) -> Rows:
    return _ablate(x, v) + v


def _cap(x: Rows, v: Values, limit: float) -> Rows:
    return x - (_along(x, v) - limit).clamp(min=0) * _unit(v)


MODES = {
    "add": Rule(_add, needs_direction=False),
    "ablate": Rule(_ablate, scales=False),
    "clamp": Rule(_clamp),
    "cap": Rule(_cap, scales=False, needs_limit=True),
}


def rule_for(mode: Mode) -> Rule:
    if not callable(mode):
        check_choice("mode", mode, tuple(MODES))
        return MODES[mode]

    def apply(x: Rows, v: Values) -> Rows:
        result = mode(x.to(torch.promote_types(x.dtype, v.dtype), copy=True), v.clone())
        if not isinstance(result, Tensor) or result.shape != x.shape:
            raise InputError(
                "A mode function takes the activations, [tokens, d_model], and the vector's "
                "values, [d_model]. It must return new activations of the same shape."
            )
        return result

    return Rule(apply, needs_direction=False)


def _unit(v: Values) -> Values:
    return torch.nn.functional.normalize(v, dim=0, eps=1e-30)


def _along(x: Rows, v: Values) -> Float[Tensor, "token 1"]:
    return (x * _unit(v)).sum(-1, keepdim=True)
