"""Discrete steps on quadratic models: tensors in, tensors out."""

import torch
from jaxtyping import Float
from torch import Tensor

Vector = Float[Tensor, " d_model"]
Matrix = Float[Tensor, "d_model d_model"]


def greedy_signs(gradient: Vector, fisher: Matrix, k: int) -> Vector:
    """Add k signs one by one, each the best for g·s / √(sᵀFs)."""
    signs, response = torch.zeros_like(gradient), torch.zeros_like(gradient)
    choices = gradient.new_tensor([[1], [-1]])
    for _ in range(k):
        cost = signs @ response + fisher.diagonal() + 2 * choices * response
        score = (gradient @ signs + choices * gradient) / cost.clamp(min=1e-30).sqrt()
        choice, index = divmod(int(score.masked_fill(signs != 0, -torch.inf).argmax()), len(signs))
        signs[index] = choices[choice, 0]
        response += signs[index] * fisher[index]
    return signs


def swap_signs(values: Vector, gradient: Vector, curvature: Matrix) -> Vector:
    """Move or flip signs, one at a time, for as long as g·Δ − ½ ΔᵀHΔ rises."""
    size, signs, slope = values.abs().max(), values.sign(), gradient.clone()
    choices, diagonal = gradient.new_tensor([1, -1])[:, None, None], curvature.diagonal()
    for _ in range(int(signs.count_nonzero())):
        held = signs.nonzero()[:, 0]
        out = signs[held, None]
        bend = diagonal[held, None] + diagonal - 2 * choices * out * curvature[held]
        rise = size * (choices * slope - out * slope[held, None]) - size**2 * bend / 2
        taken = (signs != 0) & (held[:, None] != torch.arange(len(signs), device=signs.device))
        rise = rise.masked_fill(taken, -torch.inf)
        if rise.max() <= 1e-6:
            break
        choice, slot, index = (int(i) for i in torch.unravel_index(rise.argmax(), rise.shape))
        change = -signs.clone()
        signs[held[slot]] = 0
        signs[index] = choices[choice, 0, 0]
        slope -= size * curvature @ (change + signs)
    return size * signs


def newton_on_support(values: Vector, gradient: Vector, curvature: Matrix) -> Vector:
    """Maximise g·Δ − ½ ΔᵀHΔ over the coordinates that are already non-zero."""
    held = values.nonzero()[:, 0]
    return values.index_add(0, held, torch.linalg.solve(curvature[held][:, held], gradient[held]))


def secant_update(curvature: Matrix, step: Vector, gradient_drop: Vector) -> Matrix:
    """BFGS with Powell's damping: make the model agree with the gradients at a step's two ends."""
    bent = curvature @ step
    modelled, measured = step @ bent, step @ gradient_drop
    if modelled <= 0:
        return curvature
    trust = 1.0 if measured >= 0.2 * modelled else 0.8 * modelled / (modelled - measured)
    drop = trust * gradient_drop + (1 - trust) * bent
    return curvature + drop.outer(drop) / (step @ drop) - bent.outer(bent) / modelled
