from itertools import combinations, product

import torch
from hypothesis import given
from hypothesis import strategies as st

from steerlens.search.signs import greedy_signs, newton_on_support, secant_update, swap_signs


def problem(seed, width=7):
    rng = torch.Generator().manual_seed(seed)
    root = torch.randn(width, 3 * width, generator=rng)
    return torch.randn(width, generator=rng), root @ root.T / (3 * width)


def every_pattern(width, k):
    for support, signs in product(combinations(range(width), k), product((1.0, -1.0), repeat=k)):
        yield torch.zeros(width).index_put((torch.tensor(support),), torch.tensor(signs))


def test_with_an_identity_fisher_greedy_is_magnitude():
    gradient = torch.tensor([0.1, -3, 2, 0.5])
    assert greedy_signs(gradient, torch.eye(4), 2).tolist() == [0, -1, 1, 0]


def test_greedy_avoids_a_large_coordinate_that_disturbs_more():
    assert greedy_signs(torch.tensor([3.0, 1]), torch.tensor([100.0, 1]).diag(), 1).tolist() == [
        0,
        1,
    ]


@given(seed=st.integers(0, 500))
def test_one_swap_is_the_best_of_all_single_signs(seed):
    gradient, curvature = problem(seed)
    start = 0.5 * torch.eye(7)[0]
    options = [0.5 * signs for signs in every_pattern(7, 1)]
    best = max(
        options, key=lambda v: gradient @ (v - start) - (v - start) @ curvature @ (v - start) / 2
    )
    assert torch.equal(swap_signs(start, gradient, curvature), best)


@given(seed=st.integers(0, 500), k=st.integers(1, 7))
def test_swaps_keep_k_and_never_lower_the_model(seed, k):
    gradient, curvature = problem(seed)
    start = 0.5 * greedy_signs(-gradient, curvature, k)
    end = swap_signs(start, gradient, curvature)
    assert end.abs().sort().values.tolist() == [0] * (7 - k) + [0.5] * k
    assert gradient @ (end - start) - (end - start) @ curvature @ (end - start) / 2 >= 0


def test_newton_zeroes_the_slope_on_the_support():
    gradient, curvature = problem(0)
    start = torch.tensor([1.0, 0, -1, 0, 0, 1, 0])
    step = newton_on_support(start, gradient, curvature) - start
    assert (gradient - curvature @ step)[start != 0].abs().max() < 1e-5
    assert not step[start == 0].any()


def test_the_secant_update_learns_a_step_and_stays_positive_definite():
    step, truth = problem(1)
    torch.testing.assert_close(secant_update(torch.eye(7), step, truth @ step) @ step, truth @ step)
    assert torch.linalg.eigvalsh(secant_update(torch.eye(7), step, -step)).min() > 0
