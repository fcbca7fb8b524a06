"""What tells one intervention from another."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from steerlens.steering import Intervention
from steerlens.steering.edit import Edit
from steerlens.steering.operations import Function, Operation

FunctionRecord = list[list[float]]
"""A few numbers for each trial of an intervention's mode functions."""

_ROUNDING = 1e-3
_FACTORS = (1, -1, 0.1, -10)  # of the vector, since a sweep runs other signs and strengths
_ROW_NORMS = (0.1, 0.5, 1, 1, 1, 2, 10, 100)  # as multiples of the block's usual norm


def same_steering(a: Intervention, b: Intervention) -> bool:
    """Whether two fitted interventions are equal but for rounding."""
    first, second = ([(e, step) for e in each.edits for step in e.steps] for each in (a, b))
    return len(first) == len(second) and all(
        step.place == other_step.place
        and _manner(edit) == _manner(other)
        and _close(_numbers(edit, step.operation), _numbers(other, other_step.operation))
        for (edit, step), (other, other_step) in zip(first, second, strict=True)
    )


def with_stored_values(steering: Intervention, stored: Intervention) -> Intervention:
    """`steering`, which holds the functions, with the very numbers of its stored twin."""
    return steering.with_vectors(stored.vectors)


def has_function(steering: Intervention) -> bool:
    return any(isinstance(edit.operation, Function) for edit in steering.edits)


@torch.no_grad()
def function_record(steering: Intervention, device: torch.device) -> FunctionRecord:
    """What its functions do to fixed activations in float32.

    A file holds no code, and in half precision rounding would hide a change in generated text.
    """
    operations = [edit.operation for factor in _FACTORS for edit in (factor * steering).edits]
    return [trial for op in operations if isinstance(op, Function) for trial in _trials(op, device)]


def same_functions(ours: FunctionRecord, theirs: FunctionRecord) -> bool:
    if np.shape(ours) != np.shape(theirs):
        return False
    allowed = 1e-5 + _ROUNDING * np.abs(ours).max(axis=1, keepdims=True)
    return bool((np.abs(np.subtract(ours, theirs)) <= allowed).all())


def _trials(function: Function, device: torch.device) -> FunctionRecord:
    """How far it moves each of some random rows along four directions, for its norm."""
    vec = function.vector
    width, usual_norm = vec.d_model, vec.resid_norm or vec.norm or 1
    random = np.random.RandomState(0)  # NumPy promises that this generator's draws never change.
    norms = usual_norm * np.array(_ROW_NORMS)[:, None]
    rows = (norms * random.randn(len(norms), width) / width**0.5).astype(np.float32)
    edited = function.apply(torch.tensor(rows).to(device)).cpu().numpy()
    return (np.nan_to_num(edited - rows) / norms @ random.randn(width, 4)).tolist()


def _manner(edit: Edit) -> tuple[object, ...]:
    return edit.manner, edit.tokens and edit.tokens.to_dict()


def _numbers(edit: Edit, operation: Operation) -> list[Any]:
    """A strength refers to the block's norm, so that counts where there is a size."""
    norms = [vector.resid_norm or 0 for vector in operation.vectors if operation.scales]
    return [*operation.numbers, *norms, *(edit.when.numbers if edit.when else ())]


def _close(first: Sequence[Any], second: Sequence[Any]) -> bool:
    def close(x: np.ndarray, y: np.ndarray) -> bool:
        return x.shape == y.shape and bool(np.linalg.norm(x - y) <= _ROUNDING * np.linalg.norm(x))

    arrays = ([np.asarray(numbers, float) for numbers in each] for each in (first, second))
    return len(first) == len(second) and all(map(close, *arrays))
