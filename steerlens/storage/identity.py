"""What tells one model from another, for stored results and for workers."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
import xxhash

from steerlens.data.tokenizing import encode
from steerlens.models.adapter import Adapter
from steerlens.models.first_use import trial_log_probs
from steerlens.storage.migrations import migrated_model

_SHORTEST_TRIAL, _LONGEST_TRIAL = 4, 8192
_FULL_PRECISION_TOLERANCE, _HALF_PRECISION_TOLERANCE = 2e-3, 0.25
_LABELS = {
    "weights": "weights",
    "dtype": "dtype",
    "token_ids": "tokenizer",
    "stop_ids": "stop tokens",
}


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
        return cls(**migrated_model(record))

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
        for name, label in _LABELS.items():
            ours, theirs = getattr(self, name), getattr(other, name)
            if ours is not None and theirs is not None and ours != theirs:
                found.append(label)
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
