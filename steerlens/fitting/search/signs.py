"""Choosing k coordinates under the Fisher matrix, which says what each choice costs."""

from collections.abc import Sequence
from functools import cached_property
from typing import Self

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from steerlens.engine import Batch, Request
from steerlens.fitting.search.samples import Settings
from steerlens.fitting.search.trials import Trials, Values, positions

Flat = Float[Tensor, " coordinate"]
"""The coordinates of every place, one place after another."""
_SWEEPS = 4


class Fisher:
    """rowsᵀ · rows + diag(ridge). It is never formed, so its size is linear in the blocks."""

    def __init__(self, rows: Float[Tensor, "row coordinate"], ridge: Flat) -> None:
        self._rows, self._ridge = rows, ridge
        self._columns: dict[int, Flat] = {}

    @classmethod
    def measured(cls, trials: Trials, samples: Sequence[Request], settings: Settings) -> Self:
        """From the gradients of tokens that are drawn at each position.

        Gradients summed over a whole sample give F without bias, but are few. Each position's own
        are many, but leave out what positions do together. Half of F comes from each.
        """
        rng, shape = torch.Generator().manual_seed(settings.seed), trials.zeros().shape
        by_sample: list[Float[Tensor, "sample coordinate"]] = []
        folded = torch.zeros(settings.sketch, shape.numel(), dtype=torch.float32, device="cpu")

        def measure(batch: Batch) -> Tensor:
            found = trials.log_probs(batch)
            lengths = [len(batch.read.given(request)) for request in batch.requests]
            every_token = batch.spots([range(length) for length in lengths])
            luck = torch.rand(
                len(found), settings.draws, generator=rng, dtype=found.dtype, device="cpu"
            )
            steps = found.detach().exp().cumsum(-1)[:, :-1].contiguous()
            for drawn in found.gather(1, torch.searchsorted(steps, luck.to(found.device))).sum(0):
                by_token = torch.cat(batch.gradients(drawn, every_token), 1).float().cpu()
                by_sample.append(torch.stack([text.sum(0) for text in by_token.split(lengths)]))
                # Random signs keep the tokens that fall in one row from reinforcing each other.
                signs = torch.randint(2, (len(by_token), 1), generator=rng, device="cpu") * 2 - 1
                rows = torch.randint(settings.sketch, (len(by_token),), generator=rng, device="cpu")
                folded.index_add_(0, rows, signs * by_token)
            return folded.new_zeros(())

        trials.mean(samples, measure, gradients=True, by_token=True)
        whole = torch.cat(by_sample)
        folded *= whole.norm() / folded.norm().clamp(min=1e-30)
        rows = torch.cat([whole, folded]).div_((2 * settings.draws * positions(samples)) ** 0.5)
        diagonal = rows.norm(dim=0).square().view(shape)
        ridge = settings.ridge * diagonal.median(1, keepdim=True).values + 1e-6 * diagonal.max()
        return cls(rows, ridge.expand(shape).flatten())

    @cached_property
    def diagonal(self) -> Flat:
        return self._rows.norm(dim=0).square() + self._ridge

    def column(self, index: int) -> Flat:
        if index not in self._columns:
            self._columns[index] = self._rows[:, index] @ self._rows
            self._columns[index][index] += self._ridge[index]
        return self._columns[index]

    def __matmul__(self, sparse: Flat) -> Flat:
        product = torch.zeros_like(sparse)
        for index in sparse.nonzero()[:, 0].tolist():
            product += sparse[index] * self.column(index)
        return product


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
