"""Sparse vectors s with a high g·s / √(sᵀFs): tensors in, tensors out."""

import torch
import torch.nn.functional as F

from steerlens.fitting.search.fisher import Fisher, Flat
from steerlens.fitting.search.trials import Values

_SWEEPS = 4


def greedy_signs(gradient: Flat, fisher: Fisher, k: int) -> Flat:
    """Add k signs one by one, each the best beside those before it."""
    signs, response = torch.zeros_like(gradient), torch.zeros_like(gradient)
    for _ in range(k):
        _add_best(signs, response, gradient, fisher)
    return signs


def swap_signs(signs: Flat, gradient: Flat, fisher: Fisher) -> Flat:
    """Take each sign out in turn and put the best one in, until none changes."""
    signs, response = signs.clone(), fisher @ signs
    for _ in range(_SWEEPS):
        before = signs.clone()
        for index in before.nonzero()[:, 0].tolist():
            response -= signs[index] * fisher.column(index)
            signs[index] = 0
            _add_best(signs, response, gradient, fisher)
        if torch.equal(signs, before):
            break
    return signs


def fitted_values(signs: Flat, gradient: Flat, fisher: Fisher) -> Flat:
    """The best real values on the coordinates that `signs` uses, up to their scale."""
    held = signs.nonzero()[:, 0]
    among = torch.stack([fisher.column(index)[held] for index in held.tolist()])
    return signs.index_copy(0, held, torch.linalg.solve(among, gradient[held]))


def largest(values: Values, k: int, one_bit: bool) -> Values:
    """The k coordinates that are largest beside their own place's vector, or their signs."""
    chosen = F.normalize(values).abs().flatten().argsort(descending=True, stable=True)[:k]
    mask = values.new_zeros(values.numel()).index_fill_(0, chosen, 1).view_as(values)
    if not one_bit:
        return mask * values
    signs = mask * values.sign()
    return signs * values.norm() / signs.norm()


def _add_best(signs: Flat, response: Flat, gradient: Flat, fisher: Fisher) -> None:
    """Set one free coordinate to ±1 in place, and keep `response` equal to F·s."""
    choices = gradient.new_tensor([[1], [-1]])
    cost = signs @ response + fisher.diagonal + 2 * choices * response
    score = (gradient @ signs + choices * gradient) / cost.clamp(min=1e-30).sqrt()
    choice, index = divmod(int(score.masked_fill(signs != 0, -torch.inf).argmax()), len(signs))
    signs[index] = choices[choice, 0]
    response += signs[index] * fisher.column(index)
