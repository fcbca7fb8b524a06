"""The `Network` of a TransformerBridge: the transformers model inside it, with our attention."""

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig
from transformers.activations import NewGELUActivation

from steerlens.engine.network import Network, Run, Scoring, Unfit, as_linear
from steerlens.models import Adapter
from steerlens.models.adapter import Enough, Logits, Resid
from steerlens.sites import Place

_IMPLEMENTATION = "steerlens"
_HARMLESS = {"dropout", "position_ids", "use_cache", "is_causal", "cache_position"}
_running: ContextVar["BridgeNetwork"] = ContextVar("running")


class BridgeNetwork(Network):
    """The model's own `forward` runs, with each block wrapped so that it can be skipped."""

    def __init__(self, adapter: Adapter) -> None:
        super().__init__(adapter)
        self._model, self._layer = self._copy.root, 0
        config = self._model.config.get_text_config()
        if not self._model.is_backend_compatible():
            raise Unfit(f"{adapter.architecture} does not use transformers' shared attention")
        self._windows, self.longest = _windows(config, self.n_layers), _longest(config)
        for module in self._model.modules():
            if isinstance(own := vars(module).get("config"), PreTrainedConfig):
                own._attn_implementation = _IMPLEMENTATION
            if type(module) is NewGELUActivation and self.dtype == torch.float32:
                module.forward = partial(F.gelu, approximate="tanh")  # the same, in one kernel
        for layer, bridge in enumerate(adapter.model.blocks):
            block = self._copy.get(bridge)
            block.forward = partial(self._block, layer, block.forward)
        self._wrap: Callable[[Tensor], Any] = lambda output: output
        self._vocabulary: Tensor | None = None
        self._output: Any = None

    def narrow(self, vocabulary: Int[Tensor, " token"]) -> None:
        head = self._model.get_output_embeddings()
        if type(head) is nn.Linear:
            as_linear(
                head, head.weight[vocabulary], None if head.bias is None else head.bias[vocabulary]
            )
        else:
            self._vocabulary = vocabulary

    def listen(self, place: Place) -> None:
        point = self._adapter.point(place)
        for component in self._adapter.modules:
            module = self._copy.get(component)
            if module is not None and component._modules.get("hook_out") is point:
                return self._tap_output(module, place)
            if module is not None and component._modules.get("hook_in") is point:
                module.register_forward_pre_hook(lambda _, a: (self._tap(place, a[0]), *a[1:]))
                return None
        raise Unfit(f"{place.hook} is not the input or output of one of its layers")

    def _blocks(self, run: Run) -> Resid:
        self._stop = True
        with suppress(Enough):
            self._forward(run.tokens, run.positions)
        output, self._output = self._output, None
        return output

    def _head(self, resid: Resid) -> Logits:
        blank = torch.zeros(len(resid), dtype=torch.long, device=resid.device)
        self._run, self._stop = Run(blank, blank, _no_attention, {}, self.n_layers, resid), False
        try:
            logits = self._forward(blank, blank).logits[0]
        finally:
            self._run = None
        return logits if self._vocabulary is None else logits[:, self._vocabulary]

    def _forward(self, tokens: Tensor, positions: Tensor) -> Any:
        token = _running.set(self)
        try:
            return self._model(
                input_ids=tokens[None], position_ids=positions[None], use_cache=False
            )
        finally:
            _running.reset(token)

    def _block(
        self, layer: int, forward: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        run = self._run
        if layer < run.first - 1:
            return self._wrap(x)
        if layer == run.first - 1:
            x = run.resid[None]
        else:
            self._layer = layer
            x = forward(self._tap(Place(layer, "resid_pre"), x), *args, **kwargs)
            if not isinstance(x, Tensor):
                self._wrap, x = (lambda output: (output, None)), x[0]
        x = self._tap(Place(layer), x)
        if self._stop and layer == self.n_layers - 1:
            self._output = x[0]
            raise Enough
        return self._wrap(x)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        scale = options.pop("scaling", None) or q.shape[-1] ** -0.5
        window, cap = options.pop("sliding_window", None), options.pop("softcap", None)
        unknown = [
            n
            for n, own in options.items()
            if n not in _HARMLESS and own is not None and own is not False
        ]
        if unknown or window != self._windows[self._layer]:
            raise Unfit(f"its attention uses {unknown[0] if unknown else 'a mask of its own'}")
        heads = (own[0].transpose(0, 1) for own in (q, k, v))
        return self._run.attend(self._layer, *heads, Scoring(scale, window, cap))[None]


def _attention(
    _module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: object, **options: Any
) -> tuple[Tensor, None]:
    return _running.get().attend(q, k, v, options | {"attention_mask": attention_mask}), None


def _no_attention(*_arguments: object) -> Tensor:
    raise AssertionError("No block runs on the way to the head.")


def _windows(config: Any, n_layers: int) -> list[int | None]:
    """Each block's sliding window, by the rule that transformers' masks and caches follow."""
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None)
    if other := set(kinds or ()) - {"full_attention", "sliding_attention"}:
        raise Unfit(f"it has {min(other)} layers")
    return [
        window if not kinds or kinds[n] == "sliding_attention" else None for n in range(n_layers)
    ]


def _longest(config: Any) -> int | None:
    """Past this length, some rotary embeddings depend on the length of the whole sequence."""
    rope = getattr(config, "rope_parameters", None) or {}
    for own in (rope, *(own for own in rope.values() if isinstance(own, dict))):
        if own.get("rope_type") in ("dynamic", "longrope"):
            return own.get("original_max_position_embeddings", config.max_position_embeddings)
    return None


AttentionInterface.register(_IMPLEMENTATION, _attention)
