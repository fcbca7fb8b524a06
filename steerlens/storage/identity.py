"""What tells one model from another, and one intervention from another."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
import xxhash

from steerlens.data.tokenizing import encode
from steerlens.models.adapter import Adapter
from steerlens.models.first_use import trial_log_probs
from steerlens.steering import Intervention
from steerlens.steering.edit import Edit
from steerlens.steering.operation import Operation
from steerlens.steering.operations import Function

_SHORTEST_TRIAL, _LONGEST_TRIAL = 4, 8192
_FULL_PRECISION_TOLERANCE, _HALF_PRECISION_TOLERANCE = 2e-3, 0.25
_LABELS = {"token_ids": "tokenizer", "stop_ids": "stop tokens"}
FunctionRecord = list[list[float]]
"""A few numbers for each trial of an intervention's mode functions."""

_FACTORS = (1, -1, 0.1, -10)  # of the vector, since a sweep runs other signs and strengths


@dataclass(frozen=True)
class ModelRecord:
    """A model's weights, and what it computes on fixed tokens, which shows its settings and hooks.

    None stands for what is not known: an older format lacked it, or the record is an `outline`.
    """

    name: str | None
    architecture: str | None
    dtype: str
    token_ids: list[int]
    stop_ids: list[int] | None = None
    weights: str | None = None
    trials: dict[str, list[float]] = field(default_factory=dict)
    """Some log-probabilities, by the number of tokens that they follow."""
    rough: bool = False
    """Whether those were computed in half precision."""

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Self:
        """Until version 4, a record had one trial, in the model's own dtype, beside its config."""
        if "trials" in record:
            return cls(**record)
        kept: Any = map(record.get, ("name", "architecture", "dtype", "token_ids", "stop_ids"))
        # Version 2's hash counted a tied head twice, and version 3's covered splices otherwise.
        weights = record["weights"] if record.get("config") and not record.get("hooks") else None
        trials = {"4": record["log_probs"]} if record.get("log_probs") else {}
        return replace(cls(*kept), weights=weights, trials=trials, rough=True)

    @classmethod
    def outline(cls, adapter: Adapter) -> Self:
        """What can be known without running the model or reading its weights.

        A run that stores nothing keeps only this. The rest cannot be added when its result is
        saved, because nothing shows whether the weights have changed in between.
        """
        sentence = list(encode(adapter, ["It's a test."])[0])
        stops = sorted(adapter.stop_ids)
        return cls(adapter.name, adapter.architecture, str(adapter.dtype), sentence, stops)

    @classmethod
    def of(cls, adapter: Adapter, longest: int = 16) -> Self:
        """The whole record, for texts of up to `longest` tokens."""
        length = min(2 ** (longest - 1).bit_length(), adapter.n_ctx, _LONGEST_TRIAL)
        whole = replace(cls.outline(adapter), weights=_digest(adapter))
        return whole.tried_on(adapter, [_SHORTEST_TRIAL, max(length, _SHORTEST_TRIAL)])

    def tried_on(self, adapter: Adapter, lengths: Iterable[int | str]) -> Self:
        """With trials of these lengths too, so that it can be compared with one that has them."""
        record = self
        for length in {str(length) for length in lengths} - self.trials.keys():
            log_probs, exact = trial_log_probs(adapter, min(int(length), adapter.n_ctx))
            record = replace(record, trials=record.trials | {length: log_probs}, rough=not exact)
        return record

    @property
    def half_precision(self) -> bool:
        return self.dtype not in ("torch.float32", "torch.float64")

    @property
    def tolerance(self) -> float:
        """How far rounding may move a log-probability."""
        return _HALF_PRECISION_TOLERANCE if self.half_precision else _FULL_PRECISION_TOLERANCE

    def differences(self, other: "ModelRecord") -> list[str]:
        """What differs, of what both record."""
        found = []
        for name in ("weights", "dtype", *_LABELS):
            ours, theirs = getattr(self, name), getattr(other, name)
            if ours is not None and theirs is not None and ours != theirs:
                found.append(_LABELS.get(name, name))
        tolerance = self.tolerance if self.rough or other.rough else _FULL_PRECISION_TOLERANCE
        same_outputs = all(
            np.allclose(self.trials[length], other.trials[length], rtol=0, atol=tolerance)
            for length in self.trials.keys() & other.trials.keys()
        )
        return found if found or same_outputs else ["outputs, through a setting or a hook"]


def _digest(adapter: Adapter) -> str:
    digest = xxhash.xxh3_128()
    for name, weight in sorted(adapter.weights().items()):
        if not weight.is_meta:
            digest.update(name.encode())
            digest.update(weight.detach().cpu().flatten().view(torch.uint8).numpy().data)
    for module, name in adapter.modules.items():  # A rare feature would not show in a trial.
        if any(f"{name}.".startswith(f"{splice}.") for splice in adapter.splices):
            digest.update(_numbers_of(module).encode())
    return digest.hexdigest()


def _numbers_of(module: torch.nn.Module) -> str:
    """Those of a spliced autoencoder, such as its thresholds and its k."""
    settings = vars(module) | getattr(vars(module).get("cfg"), "__dict__", {}) | {"training": None}
    numbers = {name: value for name, value in settings.items() if isinstance(value, int | float)}
    sums = [float(x.double().sum()) for x in (*module.buffers(), *module.parameters())]
    return repr([sorted(numbers.items()), sums])


def same_steering(a: Intervention, b: Intervention, half_precision: bool) -> bool:
    """Whether two ready interventions are equal, but for how the model that made them rounds."""
    rounding = 0.03 if half_precision else 1e-3
    return len(a.edits) == len(b.edits) and all(
        _manner(edit) == _manner(other) and close(_numbers(edit), _numbers(other), rounding)
        for edit, other in zip(a.edits, b.edits, strict=True)
    )


def with_stored_numbers(steering: Intervention, stored: Intervention) -> Intervention:
    """`steering`, which holds the functions, with the very numbers of its stored twin."""
    edits = []
    for edit, twin in zip(steering.edits, stored.edits, strict=True):
        operation = edit.operation.replace(**_numeric_fields(twin.operation))
        edits.append(replace(edit, operation=operation, when=twin.when, ceilings=twin.ceilings))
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


def _manner(edit: Edit) -> tuple[object, ...]:
    return edit.places, edit.manner, edit.tokens and edit.tokens.to_dict()


def _numeric_fields(operation: Operation) -> dict[str, Any]:
    return {n: v for n, v in operation.fields.items() if not (callable(v) or isinstance(v, str))}


def _numbers(edit: Edit) -> list[Any]:
    """A strength refers to the block's norm, so that counts where there is a size."""
    operation = edit.operation
    values = [value for value in _numeric_fields(operation).values() if value is not None]
    norms = [vector.resid_norm or 0 for vector in operation.vectors if operation.scales]
    return [*values, *norms, *(edit.when.numbers if edit.when else ())]


def close(first: Sequence[Any], second: Sequence[Any], rounding: float = 1e-3) -> bool:
    def near(x: np.ndarray, y: np.ndarray) -> bool:
        allowed = rounding * np.linalg.norm(x) + 1e-6
        return x.shape == y.shape and bool(np.linalg.norm(x - y) <= allowed)

    arrays = ([np.asarray(numbers, float) for numbers in each] for each in (first, second))
    return len(first) == len(second) and all(map(near, *arrays))
