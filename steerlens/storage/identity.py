"""What tells one model from another, for stored results and for workers."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
import xxhash
from transformer_lens.hook_points import HookPoint

from steerlens.data.tokenizing import encode
from steerlens.models.adapter import Adapter
from steerlens.models.bridge import BridgeAdapter
from steerlens.models.first_use import trial_log_probs
from steerlens.models.user_hooks import muted, user_hooks

_LIBRARIES = ("torch.", "transformers.", "transformer_lens.", "steerlens.")
_FULL_PRECISION_TOLERANCE, _HALF_PRECISION_TOLERANCE = 1e-3, 0.25
_LABELS = {
    "dtype": "dtype",
    "token_ids": "tokenizer",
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
    weights_with_bias: str | None = None
    """The hash with the zero bias that TransformerLens 3 adds to a head. Version 2 counted it."""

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
        weights, weights_with_bias = _digests(adapter)
        record = replace(
            cls.outline(adapter),
            log_probs=trial_log_probs(adapter),
            weights=weights,
            weights_with_bias=weights_with_bias,
            hooks=user_hooks(adapter),
        )
        if not record.hooks:
            return record
        with muted(adapter):
            return replace(record, unhooked_log_probs=trial_log_probs(adapter))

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
        found = [] if self._same_weights(other) else ["weights"]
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

    def _same_weights(self, other: "ModelRecord") -> bool:
        if self.weights is None or other.weights is None:
            return True
        return self.weights in (other.weights, other.weights_with_bias) or (
            self.weights_with_bias == other.weights
        )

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


def _digests(adapter: Adapter) -> tuple[str, str]:
    """Hashes of every weight by its name: without and with a bias of zeros on the head."""
    plain = adapter.plain_copy().root
    weights: dict[str, torch.Tensor] = dict(plain.named_parameters())
    if adapter.departure():  # The model then has weights beside these.
        weights |= {f"+{name}": weight for name, weight in adapter.model.named_parameters()}
    spliced = _spliced_modules(adapter)
    for place, module in spliced.items():
        tensors = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        weights |= {f"{place}:{name}": tensor for name, tensor in tensors}
    zero_bias = _zero_head_bias(plain) if isinstance(adapter, BridgeAdapter) else {}
    without_bias, with_bias = xxhash.xxh3_128(), xxhash.xxh3_128()
    for name, weight in sorted((weights | zero_bias).items()):
        if weight.is_meta:
            continue
        data = weight.detach().cpu().flatten().view(torch.uint8).numpy().data
        for digest in [with_bias] if name in zero_bias else [without_bias, with_bias]:
            digest.update(name.encode())
            digest.update(data)
    for module in plain.modules():  # An adapter's layer also has a scale, and an off switch.
        if not type(module).__module__.startswith(_LIBRARIES):
            names = ("scaling", "_active_adapter", "_disable_adapters")
            switches = json.dumps([vars(module).get(name) for name in names], default=str)
            without_bias.update(switches.encode())
            with_bias.update(switches.encode())
    for module in spliced.values():
        without_bias.update(settings := _settings(module).encode())
        with_bias.update(settings)
    return without_bias.hexdigest(), with_bias.hexdigest()


def _spliced_modules(adapter: Adapter) -> dict[str, torch.nn.Module]:
    """The autoencoders that are spliced in, and their parts, by name."""
    return {
        name: module
        for module, name in adapter.modules.items()
        if not isinstance(module, HookPoint)
        and any(f"{name}.".startswith(f"{splice}.") for splice in adapter.splices)
    }


def _settings(module: torch.nn.Module) -> str:
    """Its switches and numbers, such as an autoencoder's k or whether it adds its error back."""
    attributes = vars(module) | getattr(vars(module).get("cfg"), "__dict__", {})
    plain = {
        name.lstrip("_"): value
        for name, value in attributes.items()
        if isinstance(value, int | float | str) and name != "training"
    }
    return json.dumps(dict(_entries(plain)), sort_keys=True)


def _zero_head_bias(plain: Any) -> dict[str, torch.Tensor]:
    """Zeros under the name of a transformers model's last bias, unless it has a real one."""
    head = plain.get_output_embeddings()
    if not isinstance(head, torch.nn.Linear) or head.weight.is_meta:
        return {}
    if head.bias is not None and head.bias.any():
        return {}
    name = next(name for name, module in plain.named_modules() if module is head)
    return {f"{name}.bias": head.weight.new_zeros(head.out_features)}
