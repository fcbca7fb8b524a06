"""What tells one model from another, for stored results and for workers."""

import json
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import xxhash

from steerlens.data.tokenizing import encode
from steerlens.models.adapter import Adapter
from steerlens.models.first_use import trial_tokens
from steerlens.models.user_hooks import user_hooks

_LIBRARIES = ("torch.", "transformers.", "transformer_lens.", "steerlens.")


@dataclass(frozen=True)
class ModelRecord:
    """A model's weights, stop tokens and hooks, and what it computes on a fixed input.

    Version 1 of the stored formats lacks the last three fields.
    """

    name: str | None
    architecture: str | None
    dtype: str
    token_ids: list[int]
    log_probs: list[float]
    weights: str | None = None
    stop_ids: list[int] | None = None
    hooks: list[str] | None = None

    @classmethod
    def of(cls, adapter: Adapter) -> Self:
        tokens = trial_tokens(adapter)
        with torch.no_grad():
            logits = adapter.logits(tokens, torch.ones_like(tokens), keep=2)
        return cls(
            adapter.name,
            adapter.architecture,
            str(adapter.dtype),
            list(encode(adapter, ["It's a test."])[0]),
            logits.float().log_softmax(-1)[0, :, :16].flatten().tolist(),
            _digest(adapter),
            sorted(adapter.stop_ids),
            user_hooks(adapter),
        )

    @property
    def tolerance(self) -> float:
        """How far rounding may move a log-probability."""
        return 1e-3 if self.dtype in ("torch.float32", "torch.float64") else 0.25

    @property
    def conclusive(self) -> bool:
        """Whether a model that matches this record must generate the same texts."""
        return self.weights is not None and not self.hooks

    def differences(self, other: "ModelRecord") -> list[str]:
        """What differs, of what both record."""
        labels = {"dtype": "dtype", "token_ids": "tokenizer", "weights": "weights"}
        labels |= {"stop_ids": "stop tokens", "hooks": "hooks"}
        sides = (
            (label, getattr(self, name), getattr(other, name)) for name, label in labels.items()
        )
        found = [label for label, a, b in sides if a != b and None not in (a, b)]
        alike = np.allclose(self.log_probs, other.log_probs, rtol=0, atol=self.tolerance)
        return found or ["outputs"] * (not alike)


def _digest(adapter: Adapter) -> str:
    """Every weight, by the names that it has in any version of TransformerLens."""
    digest, plain = xxhash.xxh3_128(), adapter.plain_copy().root
    weights = dict(plain.named_parameters())
    if adapter.departure():  # The model then has weights beside these.
        weights |= {f"+{name}": own for name, own in adapter.model.named_parameters()}
    for name, weight in sorted(weights.items()):
        if not weight.is_meta:
            digest.update(name.encode())
            digest.update(weight.detach().cpu().flatten().view(torch.uint8).numpy().data)
    for module in plain.modules():  # An adapter's layer also has a scale, and an off switch.
        if not type(module).__module__.startswith(_LIBRARIES):
            kept = ("scaling", "_active_adapter", "_disable_adapters")
            digest.update(json.dumps([vars(module).get(n) for n in kept], default=str).encode())
    return digest.hexdigest()
