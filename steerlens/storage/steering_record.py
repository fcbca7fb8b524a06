"""What tells one intervention from another."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from steerlens.steering import Intervention
from steerlens.steering.edit import Edit
from steerlens.steering.operation import Operation
from steerlens.steering.operations import Function

FunctionRecord = list[list[float]]
"""A few numbers for each trial of an intervention's mode functions."""

_FACTORS = (1, -1, 0.1, -10)  # of the vector, since a sweep runs other signs and strengths


def same_steering(a: Intervention, b: Intervention, half_precision: bool) -> bool:
    """Whether two ready interventions are equal, but for how the model that made them rounds."""
    rounding = 0.03 if half_precision else 1e-3
    return len(a.edits) == len(b.edits) and all(
        _manner(edit) == _manner(other) and _close(_numbers(edit), _numbers(other), rounding)
        for edit, other in zip(a.edits, b.edits, strict=True)
    )


def with_stored_numbers(steering: Intervention, stored: Intervention) -> Intervention:
    """`steering`, which holds the functions, with the very numbers of its stored twin."""
    edits = [
        replace(
            edit,
            operation=edit.operation.replace(**_numeric_fields(twin.operation)),
            when=twin.when,
            ceilings=twin.ceilings,
        )
        for edit, twin in zip(steering.edits, stored.edits, strict=True)
    ]
    return Intervention.of(edits, steering.band)


@torch.no_grad()
def function_record(steering: Intervention, device: torch.device) -> FunctionRecord:
    """What its mode functions do to fixed activations. Empty if it has none.

    A file holds no code, and in half precision rounding would hide a change in generated text.
    """
    record = []
    for function in (e.operation for e in steering.edits if isinstance(e.operation, Function)):
        x = function.trial_rows()
        for factor in _FACTORS:
            edited = function.replace(vector=factor * function.vector).apply(x.to(device)).cpu()
            record += ((edited - x).nan_to_num() @ x[:4].T / x.norm(dim=1, keepdim=True)).tolist()
    return record


def same_functions(ours: FunctionRecord, theirs: FunctionRecord) -> bool:
    return _close(ours, theirs, 1e-3)


def _manner(edit: Edit) -> tuple[object, ...]:
    return edit.places, edit.manner, edit.tokens and edit.tokens.to_dict()


def _numeric_fields(operation: Operation) -> dict[str, Any]:
    return {
        name: v for name, v in operation.fields.items() if not (callable(v) or isinstance(v, str))
    }


def _numbers(edit: Edit) -> list[Any]:
    """A strength refers to the block's norm, so that counts where there is a size."""
    operation = edit.operation
    values = [value for value in _numeric_fields(operation).values() if value is not None]
    norms = [vector.resid_norm or 0 for vector in operation.vectors if operation.scales]
    return [*values, *norms, *(edit.when.numbers if edit.when else ())]


def _close(first: Sequence[Any], second: Sequence[Any], rounding: float) -> bool:
    def close(x: np.ndarray, y: np.ndarray) -> bool:
        allowed = rounding * np.linalg.norm(x) + 1e-6
        return x.shape == y.shape and bool(np.linalg.norm(x - y) <= allowed)

    arrays = ([np.asarray(numbers, float) for numbers in each] for each in (first, second))
    return len(first) == len(second) and all(map(close, *arrays))
