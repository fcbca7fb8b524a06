"""Keep some coordinates of a tensor. Given a k, the result has k non-zeros and the input's norm."""

from collections.abc import Iterable

import torch
from jaxtyping import Float, Int
from torch import Tensor

from steerlens.errors import InputError, check_count

Coordinates = Float[Tensor, "d_model"]


def top_k(values: Coordinates, k: int) -> Coordinates:
    """The k coordinates of largest magnitude."""
    return _keep(values, by_magnitude(values)[: _check_k(values, k)], norm(values))


def one_bit(values: Coordinates, k: int | None = None) -> Coordinates:
    """The signs of the k largest coordinates, or of every non-zero one."""
    count = _check_k(values, int(values.count_nonzero()) if k is None else k)
    return _keep(values.sign(), by_magnitude(values)[:count], norm(values))


def random_k(values: Coordinates, k: int, seed: int = 0) -> Coordinates:
    """k non-zero coordinates drawn at random. For one seed, a larger k extends a smaller one."""
    count = _check_k(values, k)
    # The CPU generator reads only the low 32 bits, so larger seeds would repeat smaller ones.
    generator = torch.Generator().manual_seed(check_count("seed", seed, 0, 2**32 - 1))
    order = torch.randperm(len(values), generator=generator, device="cpu")
    return _keep(values, order[values[order] != 0][:count], norm(values))


def at_heads(values: Coordinates, n_heads: int, heads: int | Iterable[int]) -> Coordinates:
    """The coordinates of these heads, as they are."""
    listed = heads.tolist() if isinstance(heads, Tensor) else heads
    listed = listed if isinstance(listed, Iterable) else [listed]
    if not (chosen := [check_count("A head", head, 0, n_heads - 1) for head in listed]):
        raise InputError("There are no heads to keep. Give at least one.")
    by_head = values.view(n_heads, -1)
    kept = torch.zeros_like(by_head)
    kept[chosen] = by_head[chosen]
    return kept.flatten()


def by_magnitude(values: Coordinates) -> Int[Tensor, "d_model"]:
    """Indices from the largest magnitude to the smallest. Ties go to the lower index."""
    return values.abs().argsort(descending=True, stable=True)


def norm(values: Coordinates) -> float:
    """The Euclidean norm, summed in float64 so that it neither overflows nor underflows."""
    return float(values.double().norm())


def is_one_bit(values: Coordinates) -> bool:
    """Whether all non-zero values have the same magnitude."""
    return len(values[values != 0].abs().unique()) <= 1


def _check_k(values: Coordinates, k: int) -> int:
    available = int(values.count_nonzero())
    if not available:
        raise InputError(
            "The vector is all zeros, so it has no coordinates to keep. Check that the positive "
            "and negative texts differ, and that it was not scaled by 0."
        )
    count = check_count("k", k, 1, len(values))
    if count > available:
        raise InputError(
            f"k is {count}, but the vector has only {available} non-zero coordinates. "
            "Lower k, or start from the dense vector."
        )
    return count


def _keep(values: Coordinates, indices: Int[Tensor, "k"], target_norm: float) -> Coordinates:
    kept = torch.zeros_like(values, dtype=torch.float64)
    kept[indices] = values[indices].double()
    return (kept * (target_norm / norm(kept))).to(values.dtype)
