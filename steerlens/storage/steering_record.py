"""What tells one intervention from another. Nothing else in a run looks inside an `Edit`."""

from typing import Any

import numpy as np
import torch

from steerlens.steering import Edit, Intervention

FunctionRecord = list[list[float]]
"""A few numbers for each trial of an intervention's mode functions."""

_ROUNDING = 1e-3
_FACTORS = (1, -1, 0.1, -10)  # of the vector, since a sweep runs other signs and strengths
_ROW_NORMS = (0.1, 0.5, 1, 1, 1, 2, 10, 100)  # as multiples of the block's usual norm


def same_steering(ours: Intervention, theirs: Intervention) -> bool:
    """Equal but for the rounding by which two runs of `extract` or `probe` may differ."""
    return len(ours.edits) == len(theirs.edits) and all(map(_same, ours.edits, theirs.edits))


def with_stored_values(steering: Intervention, stored: Intervention) -> Intervention:
    """`steering`, which holds the functions, with the very numbers of its stored twin."""
    return steering.with_vectors(stored.vectors)


def has_function(steering: Intervention) -> bool:
    return any(callable(edit.mode) for edit in steering.edits)


@torch.no_grad()
def function_record(steering: Intervention, device: torch.device) -> FunctionRecord:
    """What its functions do to fixed activations in float32.

    A file holds no code, and in half precision rounding would hide a change in generated text.
    """
    edits = [edit for factor in _FACTORS for edit in (factor * steering).edits]
    return [trial for edit in edits if callable(edit.mode) for trial in _trials(edit, device)]


def same_functions(ours: FunctionRecord, theirs: FunctionRecord) -> bool:
    if np.shape(ours) != np.shape(theirs):
        return False
    allowed = 1e-5 + _ROUNDING * np.abs(ours).max(axis=1, keepdims=True)
    return bool((np.abs(np.subtract(ours, theirs)) <= allowed).all())


def _trials(edit: Edit, device: torch.device) -> FunctionRecord:
    """How far the edit moves each of some random rows along four directions, for its norm."""
    width, usual_norm = edit.vector.d_model, edit.vector.resid_norm or edit.vector.norm or 1
    random = np.random.RandomState(0)  # NumPy promises that this generator's draws never change.
    norms = usual_norm * np.array(_ROW_NORMS)[:, None]
    rows = (norms * random.randn(len(norms), width) / width**0.5).astype(np.float32)
    edited = edit.apply(torch.tensor(rows).to(device)).cpu().numpy()
    return (np.nan_to_num(edited - rows) / norms @ random.randn(width, 4)).tolist()


def _same(a: Edit, b: Edit) -> bool:
    return (
        a.places == b.places
        and _close(a.vector.values.numpy(), b.vector.values.numpy())
        and (not a.rule.scales or _close(a.vector.resid_norm, b.vector.resid_norm))
        and _close(a.limit, b.limit)
        and _close(_gate(a), _gate(b))
    )


def _gate(edit: Edit) -> list[float] | None:
    return None if edit.when is None else [*edit.when.weights, edit.when.intercept]


def _close(ours: Any, theirs: Any) -> bool:
    if ours is None or theirs is None or np.shape(ours) != np.shape(theirs):
        return ours is theirs
    return bool(np.linalg.norm(np.subtract(ours, theirs)) <= _ROUNDING * np.linalg.norm(ours))
