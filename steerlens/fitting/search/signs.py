"""Sparse vectors s with a high g·s / √(sᵀFs): tensors in, tensors out."""

import torch
from jaxtyping import Float
from torch import Tensor

Vector = Float[Tensor, " d_model"]
Matrix = Float[Tensor, "d_model d_model"]

_SWEEPS = 4


def greedy_signs(gradient: Vector, fisher: Matrix, k: int) -> Vector:
    """Add k signs one by one, each the best beside those before it."""
    signs, response = torch.zeros_like(gradient), torch.zeros_like(gradient)
    for _ in range(k):
        _add_best(signs, response, gradient, fisher)
    return signs


def swap_signs(signs: Vector, gradient: Vector, fisher: Matrix) -> Vector:
    """Take each sign out in turn and put the best one in, until none changes."""
    signs, response = signs.clone(), fisher @ signs
    for _ in range(_SWEEPS):
        before = signs.clone()
        for index in before.nonzero()[:, 0]:
            response -= signs[index] * fisher[index]
            signs[index] = 0
            _add_best(signs, response, gradient, fisher)
        if torch.equal(signs, before):
            break
    return signs


def fitted_values(signs: Vector, gradient: Vector, fisher: Matrix) -> Vector:
    """The best real values on the coordinates that `signs` uses, up to their scale."""
    held = signs.nonzero()[:, 0]
    return signs.index_copy(0, held, torch.linalg.solve(fisher[held][:, held], gradient[held]))


def _add_best(signs: Vector, response: Vector, gradient: Vector, fisher: Matrix) -> None:
    """Set one free coordinate to ±1 in place, and keep `response` equal to F·s."""
    choices = gradient.new_tensor([[1], [-1]])
    cost = signs @ response + fisher.diagonal() + 2 * choices * response
    score = (gradient @ signs + choices * gradient) / cost.clamp(min=1e-30).sqrt()
    choice, index = divmod(int(score.masked_fill(signs != 0, -torch.inf).argmax()), len(signs))
    signs[index] = choices[choice, 0]
    response += signs[index] * fisher[index]
