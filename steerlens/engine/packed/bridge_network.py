"""The `Network` of a TransformerBridge: the transformers model inside it, with our attention."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig
from transformers.activations import NewGELUActivation

from steerlens.engine.packed.attention import Scoring
from steerlens.engine.packed.network import (
    Flight,
    Network,
    Unfit,
    as_linear,
    flying,
    tap,
    tap_input,
    tap_output,
)
from steerlens.models import Adapter
from steerlens.models.adapter import Enough, Logits
from steerlens.sites import Place

_IMPLEMENTATION = "steerlens"
_HARMLESS = {"dropout", "position_ids", "use_cache", "is_causal", "cache_position"}


class BridgeNetwork(Network):
    """The model's own `forward` runs, with each block wrapped so that it can be skipped."""

    def __init__(self, adapter: Adapter, frozen: bool) -> None:
        super().__init__(adapter, frozen)
        self._model = self._copy.root
        if not self._model.is_backend_compatible():
            raise Unfit(f"{adapter.architecture} does not use transformers' shared attention")
        self._windows = _windows(self._model.config.get_text_config(), self.n_layers)
        for module in self._model.modules():
            if isinstance(config := vars(module).get("config"), PreTrainedConfig):
                config._attn_implementation = _IMPLEMENTATION
            if type(module) is NewGELUActivation and self.dtype == torch.float32:
                module.forward = partial(F.gelu, approximate="tanh")  # the same, in one kernel
        for layer, bridge in enumerate(adapter.model.blocks):
            block = self._copy.get(bridge)
            block.forward = partial(self._block, layer, block.forward)
        self._quicken(self._model)
        self._returns_tuples = False
        self._vocabulary: Tensor | None = None

    def narrow(self, vocabulary: Int[Tensor, " token"]) -> None:
        head = self._model.get_output_embeddings()
        if type(head) is nn.Linear:
            bias = None if head.bias is None else head.bias[vocabulary]
            as_linear(head, head.weight[vocabulary], bias)
            self._quicken(head)
        else:
            self._vocabulary = vocabulary

    def _listen(self, adapter: Adapter, place: Place) -> None:
        point = adapter.point(place)
        for component in adapter.modules:
            for name, listen in (("hook_out", tap_output), ("hook_in", tap_input)):
                if component._modules.get(name) is point and self._copy.get(component) is not None:
                    return listen(self._copy.get(component), place)
        raise Unfit(f"{place.hook} is not the input or output of one of its layers")

    def _blocks(self, flight: Flight) -> None:
        flight.stops = True
        self._forward(flight)

    def _head(self, flight: Flight) -> Logits:
        logits = self._forward(flight).logits[0]
        return logits if self._vocabulary is None else logits[:, self._vocabulary]

    def _forward(self, flight: Flight) -> Any:
        return self._model(
            input_ids=flight.tokens[None], position_ids=flight.positions[None], use_cache=False
        )

    def _block(
        self, layer: int, forward: Callable[..., Any], x: Any, *args: Any, **kwargs: Any
    ) -> Any:
        flight = flying.get()
        if layer >= flight.first:
            flight.layer, flight.window = layer, self._windows[layer]
            x = forward(tap(Place(layer, "resid_pre"), x), *args, **kwargs)
            if not isinstance(x, Tensor):
                self._returns_tuples, x = True, x[0]
            x = tap(Place(layer), x)
        elif layer == flight.first - 1 and flight.resid is not None:
            x = tap(Place(layer), flight.resid[None])
        if flight.stops and layer == self.n_layers - 1:
            flight.output = x[0]
            raise Enough
        return (x, None) if self._returns_tuples else x


def _attention(
    _module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: object, **options: Any
) -> tuple[Tensor, None]:
    flight = flying.get()
    scale = options.pop("scaling", None) or q.shape[-1] ** -0.5
    window, cap = options.pop("sliding_window", None), options.pop("softcap", None)
    for name, value in options.items():
        if name not in _HARMLESS and value is not None and value is not False:
            raise Unfit(f"its attention uses {name}")
    if attention_mask is not None or window != flight.window:
        raise Unfit("its attention uses a mask of its own")
    heads = (part[0].transpose(0, 1) for part in (q, k, v))
    read = flight.attend(flight.layer, *heads, Scoring(scale, window, cap))  # type: ignore[call-arg, arg-type]
    return read[None].contiguous(), None  # as transformers' own attention functions return it


def _windows(config: Any, n_layers: int) -> list[int | None]:
    """Each block's sliding window, by the rule that transformers' masks and caches follow."""
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None)
    if other := set(kinds or ()) - {"full_attention", "sliding_attention"}:
        raise Unfit(f"it has {min(other)} layers")
    return [
        window if not kinds or kinds[n] == "sliding_attention" else None for n in range(n_layers)
    ]


AttentionInterface.register(_IMPLEMENTATION, _attention)
