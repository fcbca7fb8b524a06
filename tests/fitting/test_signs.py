from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from steerlens.fitting.search.signs import Fisher, fitted_values, greedy_signs, largest, swap_signs

WIDTH = 7


def problem(seed):
    rng = torch.Generator().manual_seed(seed)
    rows = torch.randn(3 * WIDTH, WIDTH, generator=rng) / (3 * WIDTH) ** 0.5
    fisher = Fisher(rows, torch.full((WIDTH,), 0.1))
    fisher.whole = rows.T @ rows + 0.1 * torch.eye(WIDTH)
    return torch.randn(WIDTH, generator=rng), fisher


def merit(values, gradient, fisher):
    return float(gradient @ values / (values @ fisher.whole @ values).sqrt())


def with_one_more(signs):
    for index, sign in product(range(WIDTH), (1, -1)):
        if not signs[index]:
            yield signs + sign * torch.eye(WIDTH)[index]


def test_with_an_identity_fisher_greedy_is_magnitude():
    gradient = torch.tensor([0.1, -3, 2, 0.5])
    assert greedy_signs(gradient, Fisher(torch.eye(4), torch.zeros(4)), 2).tolist() == [0, -1, 1, 0]


def test_the_largest_coordinates_are_not_all_in_the_block_with_the_largest_norm():
    values = torch.tensor([[0.1, -3, 0.2], [50, 40, 90]])
    assert largest(values, 2, one_bit=False).tolist() == [[0, -3, 0], [0, 0, 90]]


@given(seed=st.integers(0, 500), k=st.integers(1, WIDTH))
def test_greedy_matches_trying_every_addition(seed, k):
    gradient, fisher = problem(seed)
    signs = torch.zeros(WIDTH)
    for _ in range(k):
        signs = max(with_one_more(signs), key=lambda more: merit(more, gradient, fisher))
    assert torch.equal(greedy_signs(gradient, fisher, k), signs)


@given(seed=st.integers(0, 500), k=st.integers(1, WIDTH))
def test_after_swapping_no_single_swap_is_better(seed, k):
    gradient, fisher = problem(seed)
    signs = swap_signs(greedy_signs(-gradient, fisher, k), gradient, fisher)
    assert signs.abs().sort().values.tolist() == [0] * (WIDTH - k) + [1] * k
    fewer = [signs.index_fill(0, index, 0) for index in signs.nonzero()]
    best = max(merit(other, gradient, fisher) for rest in fewer for other in with_one_more(rest))
    assert merit(signs, gradient, fisher) == pytest.approx(best)


@given(seed=st.integers(0, 500))
def test_fitted_values_are_the_best_on_their_support(seed):
    gradient, fisher = problem(seed)
    signs = torch.tensor([1.0, 0, -1, 0, 0, 1, 0])
    values = fitted_values(signs, gradient, fisher)
    assert torch.equal(values != 0, signs != 0)
    others = signs * torch.randn(200, WIDTH, generator=torch.Generator().manual_seed(seed))
    assert merit(values, gradient, fisher) >= max(merit(v, gradient, fisher) for v in others)
