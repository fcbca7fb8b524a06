"""The adapter for a TransformerBridge, which computes with its own pieces of fused matrices."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.metadata import version
from typing import Any
from weakref import WeakValueDictionary

import torch
from jaxtyping import Int
from torch import Tensor, nn

from steerlens.errors import ModelError
from steerlens.models.adapter import Logits, Model
from steerlens.models.copies import Copy, memory_of, named_modules, unwrapped
from steerlens.models.hooked import WithPoints
from steerlens.models.layout import SPLITS
from steerlens.models.passes import Mask, TokenIds
from steerlens.models.plain import PlainAdapter

_OLD_BRIDGE = version("transformer-lens").startswith("3.")
_UPDATE = "_update_kv_cache"

_mends: WeakValueDictionary[int, "_CacheMend"] = WeakValueDictionary()


@dataclass(frozen=True)
class Fused:
    component: Any
    """The bridge's attention or MLP."""
    split: Any
    whole: Any
    pieces: list[Any]

    @property
    def shares_memory(self) -> bool:
        """Whether an edit to a piece is an edit to the whole."""
        return all(
            type(piece) is nn.Linear
            and all(
                memory_of(weight) == memory_of(getattr(self.whole, name)) is not None
                for name, weight in piece.named_parameters()
            )
            for piece in self.pieces
        )

    def compute_from_pieces(self, made: Copy) -> None:
        whole = made.get(self.whole)
        whole._modules["pieces"] = pieces = nn.ModuleList(map(made.add, self.pieces))
        whole._parameters, whole.forward = {}, partial(_side_by_side, pieces, self._order())

    def rejoined(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each of the whole's parameters, and what it would be with the pieces as they are now."""
        for name, stale in self.whole.named_parameters():
            rows = torch.cat([getattr(piece, name).detach() for piece in self.pieces])[
                self._order()
            ]
            yield stale, rows if isinstance(self.whole, nn.Linear) else rows.t().contiguous()

    def _order(self) -> Int[Tensor, " output"]:
        """Which of the pieces' outputs each of the whole's is, found by splitting numbered rows."""
        numbered, weight = Copy(self.component, frozen=True), self.whole.weight
        axis = 0 if isinstance(self.whole, nn.Linear) else 1  # GPT-2's are transposed.
        numbers = torch.arange(weight.shape[axis], dtype=torch.float32, device=weight.device)
        stand_in = numbered.get(self.whole)
        stand_in.weight = nn.Parameter(numbers.unsqueeze(1 - axis).expand(weight.shape), False)
        pieces = self.split(numbered.root)
        return torch.cat([piece.weight[:, 0] for piece in pieces]).argsort()


def fused_layers(modules: Mapping[nn.Module, str]) -> Iterator[Fused]:
    for component, where in modules.items():
        for method in SPLITS.keys() & vars(component).keys():
            pieces = [unwrapped(component._modules[name]) for name in SPLITS[method]]
            size = sum(getattr(piece, "weight").numel() for piece in pieces)  # noqa: B009
            for whole in map(unwrapped, unwrapped(component).children()):
                weight = getattr(whole, "weight", None)
                if not (isinstance(weight, Tensor) and weight.numel() == size):
                    continue
                if any(whole.children()):
                    raise ModelError(
                        f"TransformerLens splits the fused matrix in {where}, and so ignores the "
                        "adapter on it. Give steerlens the PeftModel itself, without a bridge."
                    )
                yield Fused(component, vars(component)[method], whole, pieces)


def _side_by_side(pieces: nn.ModuleList, order: Int[Tensor, " output"], x: Tensor) -> Tensor:
    outputs = torch.cat([piece(x) for piece in pieces], -1)
    return outputs.flatten(0, -2).index_select(1, order).view_as(outputs)


class BridgeAdapter(WithPoints, PlainAdapter):
    """A TransformerBridge: a transformers model, with hook points in it."""

    def __init__(self, model: Model) -> None:
        super().__init__(model, model.original_model)
        self.n_heads, self.n_ctx = model.cfg.n_heads, model.cfg.n_ctx

    @property
    def entries(self) -> list[nn.Module]:  # type: ignore[override]
        return super().entries[1:]

    @property
    def final_norm(self) -> nn.Module | None:
        """The bridge computes it itself, and does not call transformers' module."""
        return None if self.post_norm else getattr(self.model, "ln_final", None)

    @cached_property
    def modules(self) -> dict[nn.Module, str]:
        return named_modules(self.model, self.inner)

    def _hook_dict(self) -> dict[str, Any]:
        from transformer_lens.model_bridge import TransformerBridge

        # SAELens's subclass leaves the aliases, such as hook_resid_post, out of its hook_dict.
        return TransformerBridge.hook_dict.fget(self.model)

    def plain_copy(self, frozen: bool = False) -> Copy:
        copy = super().plain_copy(frozen)
        for fused in self._apart():
            fused.compute_from_pieces(copy)
        return copy

    def weights(self) -> dict[str, Tensor]:
        """Named as in transformers, without the zero bias that TransformerLens 3 gives a head."""
        weights = dict(Copy(self.inner, False).root.named_parameters())
        if self.departure():
            weights |= {f"+{name}": weight for name, weight in self.model.named_parameters()}
        bias = getattr(self.head, "bias", None)
        weights = {name: weight for name, weight in weights.items() if weight is not bias}
        if bias is not None and bias.any():
            weights["lm_head.bias"] = bias
        edited = {id(old): new for fused in self._apart() for old, new in fused.rejoined()}
        return {name: edited.get(id(weight), weight) for name, weight in weights.items()}

    def state(self) -> list[object]:
        return [*super().state(), repr(vars(self.model.cfg))]

    def departure(self) -> str | None:
        if self.model.compatibility_mode or self.model._weights_processed:
            return "TransformerLens has processed its weights"
        if self.layout.eps not in (None, self.model.cfg.eps):
            return "its cfg.eps has been changed"
        return super().departure()

    def _apart(self) -> Iterator[Fused]:
        """The fused layers whose pieces are copies, and so may have been edited by themselves."""
        return (fused for fused in fused_layers(self.modules) if not fused.shares_memory)

    def generate(self, tokens: TokenIds, mask: Mask | None, count: int) -> tuple[TokenIds, Logits]:
        """The prompt with the bridge's own greedy continuation, and the logits behind that."""
        options = {"do_sample": False, "stop_at_eos": False, "verbose": False}
        with self._running():
            found = self.model.generate(
                tokens, count, attention_mask=mask, output_logits=True, **options
            )
        return found.sequences.to(tokens.device), torch.stack(found.logits, 1)

    def mend_cache(self) -> object:
        """Keep the KV cache working for as long as the result is held."""
        if not (_OLD_BRIDGE and "cache" in self._accepted):
            return None
        return _mends.get(id(self.model)) or _mends.setdefault(id(self.model), _CacheMend(self))

    def _call(self, tokens: TokenIds, mask: Mask, options: dict[str, Any]) -> Logits:
        _held_for_this_pass = self.mend_cache() if options.get("use_cache") else None
        return self.model(tokens, attention_mask=mask, **options)


class _CacheMend:
    """transformers 5.24 renamed the cache's argument.

    Version 3's attention then misses the cache, and its `generate` passes it under a name that is
    deprecated.
    """

    def __init__(self, adapter: BridgeAdapter) -> None:
        self._layers = [module for module in adapter.modules if hasattr(type(module), _UPDATE)]
        for layer in self._layers:
            vars(layer)[_UPDATE] = partial(_update_cache, layer)
        inner = adapter.inner
        self._renaming = inner.register_forward_pre_hook(_rename_cache, with_kwargs=True)

    def __del__(self) -> None:
        self._renaming.remove()
        for layer in self._layers:
            vars(layer).pop(_UPDATE, None)


def _rename_cache(_model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    return args, {"cache" if name == "past_key_values" else name: v for name, v in kwargs.items()}


def _update_cache(attention: Any, keys: Tensor, values: Tensor, **kwargs: Any) -> Any:
    renamed = {"past_key_values": kwargs.get("cache")} | kwargs
    return getattr(type(attention), _UPDATE)(attention, keys, values, **renamed)
