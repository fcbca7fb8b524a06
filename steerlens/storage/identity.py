"""What tells one model from another, for stored results and for workers."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
import xxhash

from steerlens.data.tokenizing import encode
from steerlens.models.adapter import Adapter
from steerlens.models.bridge import BridgeAdapter
from steerlens.models.first_use import trial_tokens
from steerlens.models.user_hooks import muted, user_hooks

_LIBRARIES = ("torch.", "transformers.", "transformer_lens.", "steerlens.")
_FULL_PRECISION_TOLERANCE, _HALF_PRECISION_TOLERANCE = 1e-3, 0.25
_LABELS = {
    "dtype": "dtype",
    "token_ids": "tokenizer",
    "weights": "weights",
    "stop_ids": "stop tokens",
    "hooks": "hooks",
}
# Entries of a config that change no logit, or whose effect is recorded in another way.
_HARMLESS = re.compile(
    r"""
    # where it came from, and how it was loaded
    _.* | .*name_or_path | model_name | tokenizer_name | .*checkpoint.* | .*version | architectures
    | auto_map | trust_remote_code | .*dtype | device | n_devices | n_params | .*_implementation
    | tie_word_embeddings | transformers\.js_config
    # how it was trained
    | .*dropout.* | .*drop | init_.* | initializer_.* | seed | .*loss.* | pretraining_tp
    # what it returns or exposes
    | use_cache | return_dict | output_(attentions|hidden_states|router_logits) | use_hook_.*
    | use_attn_(in|result) | use_split_qkv_input | ungroup_.* | chunk_size_feed_forward
    # other tasks, and the tokenizer
    | id2label | label2id | problem_type | summary_.* | task_specific_params
    | .*_token_id | .*prepends?_bos
    """,
    re.VERBOSE,
)


@dataclass(frozen=True)
class ModelRecord:
    """A model's config, weights, stop tokens and hooks, and what it computes on a fixed input.

    None stands for what is not known: an older format lacked it, or the record is an `outline`.
    """

    name: str | None
    architecture: str | None
    dtype: str
    token_ids: list[int]
    log_probs: list[float] | None = None
    weights: str | None = None
    stop_ids: list[int] | None = None
    hooks: list[str] | None = None
    config: dict[str, Any] | None = None
    unhooked_log_probs: list[float] | None = None
    """What a model with hooks of the user's computes without them."""

    @classmethod
    def outline(cls, adapter: Adapter) -> Self:
        """What can be known without running the model or reading its weights.

        A run that stores nothing keeps only this. The rest cannot be added when its result is
        saved, because nothing shows whether the weights have changed in between.
        """
        return cls(
            adapter.name,
            adapter.architecture,
            str(adapter.dtype),
            list(encode(adapter, ["It's a test."])[0]),
            stop_ids=sorted(adapter.stop_ids),
            config=_config(adapter),
        )

    @classmethod
    def of(cls, adapter: Adapter) -> Self:
        """The whole record, which takes a pass of the model and a hash of every weight."""
        record = replace(
            cls.outline(adapter),
            log_probs=_trial_log_probs(adapter),
            weights=_digest(adapter),
            hooks=user_hooks(adapter),
        )
        if not record.hooks:
            return record
        with muted(adapter):
            return replace(record, unhooked_log_probs=_trial_log_probs(adapter))

    @property
    def half_precision(self) -> bool:
        return self.dtype not in ("torch.float32", "torch.float64")

    @property
    def tolerance(self) -> float:
        """How far rounding may move a log-probability."""
        return _HALF_PRECISION_TOLERANCE if self.half_precision else _FULL_PRECISION_TOLERANCE

    def vouches_for(self, other: "ModelRecord") -> bool:
        """Whether `other`, in which no difference was found, must generate the same texts."""
        if self.weights is None or self.hooks or self.config is None or other.config is None:
            return False
        return self.config.keys() == other.config.keys()

    def differences(self, other: "ModelRecord") -> list[str]:
        """What differs, of what both record."""
        found = []
        for field, label in _LABELS.items():
            ours, theirs = getattr(self, field), getattr(other, field)
            if ours is not None and theirs is not None and ours != theirs:
                found.append(label)
        # An upgrade adds and drops entries, so only those that both have can be compared.
        other_config = other.config or {}
        for key, value in (self.config or {}).items():
            if other_config.get(key, value) != value:
                found.append(f"{key}: {value!r}, not {other_config[key]!r}")
        if not found and not self._same_outputs(other):
            found.append("outputs")
        return found[:5]

    def _same_outputs(self, other: "ModelRecord") -> bool:
        if self.log_probs is None or other.log_probs is None:
            return True
        # If the bare model repeats itself to the last bit, rounding cannot excuse its hooks.
        bare = self.unhooked_log_probs
        same_rounding = bare is not None and bare == other.unhooked_log_probs
        tolerance = _FULL_PRECISION_TOLERANCE if same_rounding else self.tolerance
        return np.allclose(self.log_probs, other.log_probs, rtol=0, atol=tolerance)


def _config(adapter: Adapter) -> dict[str, Any]:
    """The settings that shape the model's outputs, flat, and as JSON would give them back."""
    if isinstance(adapter, BridgeAdapter):
        # transformers' cache obeys a window even where the config's class declares none.
        settings = {"sliding_window": None} | adapter.model.original_model.config.to_dict()
    else:
        settings = vars(adapter.model.cfg)
    return json.loads(json.dumps(dict(_entries(settings)), default=_plain))


def _entries(settings: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if _HARMLESS.fullmatch(str(key)):
            continue
        if isinstance(value, Mapping):
            yield from _entries(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _plain(value: Any) -> Any:
    """NumPy's and torch's numbers as Python's. Any other object is known by its class."""
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


@torch.no_grad()
def _trial_log_probs(adapter: Adapter) -> list[float]:
    tokens = trial_tokens(adapter)
    logits = adapter.logits(tokens, torch.ones_like(tokens), keep=2)
    return logits.float().log_softmax(-1)[0, :, :16].flatten().tolist()


def _digest(adapter: Adapter) -> str:
    """Every weight, by the names that it has in any version of TransformerLens."""
    digest, plain = xxhash.xxh3_128(), adapter.plain_copy().root
    weights = dict(plain.named_parameters())
    if adapter.departure():  # The model then has weights beside these.
        weights |= {f"+{name}": weight for name, weight in adapter.model.named_parameters()}
    for name, weight in sorted(weights.items()):
        if not weight.is_meta:
            digest.update(name.encode())
            digest.update(weight.detach().cpu().flatten().view(torch.uint8).numpy().data)
    for module in plain.modules():  # An adapter's layer also has a scale, and an off switch.
        if not type(module).__module__.startswith(_LIBRARIES):
            names = ("scaling", "_active_adapter", "_disable_adapters")
            switches = [vars(module).get(name) for name in names]
            digest.update(json.dumps(switches, default=str).encode())
    return digest.hexdigest()
