"""The `Network` of a transformers model, in a bridge or not: its own layers, and our attention."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig
from transformers.activations import NewGELUActivation

from steerlens.engine.packed.attention import ScoreRule
from steerlens.engine.packed.network import Network, Unfit, Wave, running, tap
from steerlens.models.adapter import Enough, Logits, Resid
from steerlens.models.plain import PlainAdapter
from steerlens.models.precision import float32_linear
from steerlens.sites import Place

_IMPLEMENTATION = "steerlens"
_HARMLESS = {
    "dropout",
    "position_ids",
    "use_cache",
    "is_causal",
    "cache_position",
    "logits_to_keep",
}


class PlainNetwork(Network):
    """Each block is wrapped, so that it can be skipped, or run on only the first tokens."""

    def __init__(self, adapter: PlainAdapter, frozen: bool) -> None:
        super().__init__(adapter, frozen)
        self._model, self._unembed = self._copy.root, self._copy.get(adapter.head)
        if not self._model.is_backend_compatible():
            raise Unfit(f"{adapter.architecture} does not use transformers' shared attention")
        windows = _windows(self._model.config.get_text_config(), self.n_layers)
        for module in self._model.modules():
            if isinstance(config := vars(module).get("config"), PreTrainedConfig):
                config._attn_implementation = _IMPLEMENTATION
            if type(module) is NewGELUActivation and self.dtype == torch.float32:
                module.forward = partial(F.gelu, approximate="tanh")  # the same, in one kernel
        for layer, block in enumerate(map(self._copy.get, adapter.blocks)):
            block.forward = partial(self._block, layer, block.forward)
            for module in block.modules():
                vars(module)["_steerlens_window"] = windows[layer]
        self._quicken(self._model)
        self._returns_tuples = False
        self._vocabulary: Tensor | None = None
        head = self._unembed
        if type(head) is nn.Linear and self.dtype.itemsize < 4:
            vars(head)["forward"] = lambda x: float32_linear(x, head.weight, head.bias)

    def narrow(self, vocabulary: Int[Tensor, " token"]) -> None:
        if type(head := self._unembed) is nn.Linear:
            rows = vocabulary.to(head.weight.device)
            self._set_head(head, head.weight[rows], None if head.bias is None else head.bias[rows])
        else:
            self._vocabulary = vocabulary

    def _listen(self, adapter: PlainAdapter, place: Place) -> None:  # type: ignore[override]
        if (socket := adapter.layout.socket(place)) is None:
            raise Unfit(f"{place.hook} is not the input or output of one of its layers")
        socket._replace(module=self._copy.get(socket.module)).listen(partial(tap, place))

    def _blocks(self, wave: Wave) -> None:
        wave.stops = True
        self._forward(wave)

    def _head(self, wave: Wave, resid: Resid) -> Logits:
        if self.direct_head and self._final_norm is not None:
            logits = self._unembed(self._final_norm(resid[None]))[0]
        else:
            logits = self._forward(wave).logits[0]
        return logits if self._vocabulary is None else logits[:, self._vocabulary]

    def _forward(self, wave: Wave) -> Any:
        return self._model(
            input_ids=wave.tokens[None], position_ids=wave.positions[None], use_cache=False
        )

    def _block(self, layer: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        wave = running.get()
        x, *args = args or [kwargs.pop("hidden_states")]  # type: ignore[assignment]

        def block(x: Resid) -> Resid:
            others, options = args, kwargs
            if x.shape[1] < len(wave.tokens):
                others, options = _first(x.shape[1], len(wave.tokens), (args, kwargs))
            if isinstance(output := forward(x, *others, **options), Tensor):
                return output
            self._returns_tuples = True
            return output[0]

        x = wave.through(layer, x, block)
        if wave.stops and layer == self.n_layers - 1:
            wave.output = x[0]
            raise Enough
        return (x, None) if self._returns_tuples else x


def _first(count: int, total: int, given: Any) -> Any:
    """With whatever has a column for each token, such as the rotary angles, cut to the first."""
    if isinstance(given, Tensor):
        return given[:, :count] if given.shape[:2] == (1, total) else given
    if type(given) is dict and given:
        return {name: _first(count, total, value) for name, value in given.items()}
    if type(given) in (list, tuple):
        return type(given)(_first(count, total, value) for value in given)
    return given


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: object, **options: Any
) -> tuple[Tensor, None]:
    scale = options.pop("scaling", None) or q.shape[-1] ** -0.5
    window, cap = options.pop("sliding_window", None), options.pop("softcap", None)
    for name, value in options.items():
        if name not in _HARMLESS and value is not None and value is not False:
            raise Unfit(f"its attention uses {name}")
    if attention_mask is not None or window != module._steerlens_window:
        raise Unfit("its attention uses a mask of its own")
    q, k, v = q[0].transpose(0, 1), k[0].transpose(0, 1), v[0].transpose(0, 1)
    read = running.get().attend(q, k, v, ScoreRule(scale, window, cap))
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
