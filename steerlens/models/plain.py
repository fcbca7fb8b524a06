"""The adapter for a transformers model, with or without a PEFT adapter around it."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from jaxtyping import Int
from torch import Tensor, nn

from steerlens.errors import ModelError
from steerlens.models.adapter import Adapter, Logits, Model, Remove, Resid
from steerlens.models.copies import Copy, named_modules, unwrapped
from steerlens.models.layout import Layout, Socket, SocketHook
from steerlens.models.passes import Mask, TokenIds, own_pass
from steerlens.models.precision import float32_linear
from steerlens.sites import Place

_NO_LIMIT = 2**31
_tokenizers: WeakKeyDictionary[Model, Any] = WeakKeyDictionary()


class PlainAdapter(Adapter):
    def __init__(self, model: Model, inner: Any) -> None:
        super().__init__(model, next(unwrapped(inner.get_input_embeddings()).parameters()))
        self.inner, self.layout = inner, Layout(inner)
        config = inner.config.get_text_config(decoder=True)
        self.n_layers, self.d_model = len(self.layout.blocks), config.hidden_size
        self.n_heads = _setting(config, "num_attention_heads") or 1
        limit = _setting(config, "max_position_embeddings") or _setting(config, "max_seq_len")
        self.n_ctx = limit if limit and limit > 0 else _NO_LIMIT

    @property
    def entries(self) -> list[nn.Module]:  # type: ignore[override]
        """PEFT calls `forward` itself, which passes the transformers model's hooks by."""
        return list(dict.fromkeys([self.model, self.inner, self.layout.stack]))

    @property
    def architecture(self) -> str | None:
        return self.inner.config.model_type

    @property
    def _full_name(self) -> str | None:
        return self.inner.config.name_or_path

    @property
    def _tokenizer(self) -> Any:
        if (given := getattr(self.model, "tokenizer", None)) is not None:
            return given
        if self.inner not in _tokenizers and self._full_name:
            from transformers import AutoTokenizer

            with suppress(OSError, ValueError):
                found = AutoTokenizer.from_pretrained(self._full_name, trust_remote_code=False)
                # Without its files, a tokenizer loads with only its special tokens.
                _tokenizers[self.inner] = (
                    found if len(found) > len(found.get_added_vocab()) else None
                )
        return _tokenizers.get(self.inner)

    @cached_property
    def lead(self) -> tuple[int, ...]:
        whole, own = (self.tokenizer.encode("a", add_special_tokens=add) for add in (True, False))
        return tuple(whole[: whole.index(own[0])]) if own else ()

    @property
    def stop_ids(self) -> frozenset[int]:
        ids = getattr(getattr(self.inner, "generation_config", None), "eos_token_id", None)
        listed = ids if isinstance(ids, list) else [ids]
        # A bridge invents an EOS for GPT-1, which has none; it would be `<unk>`.
        own = None if self.post_norm else self.tokenizer.eos_token_id
        return frozenset(token for token in (*listed, own) if token is not None)

    @property
    def batch_limit(self) -> int | None:
        config = self.inner.config.get_text_config()
        if getattr(config, "attn_temperature_tuning", False):
            return config.floor_scale - 1  # Queries then grow with their column, padding included.
        if attended := _setting(config, "index_topk") or _setting(config, "keep_window_size"):
            return attended  # Sparse attention then chooses keys, and padding changes its choice.
        rope = getattr(config, "rope_parameters", None) or {}
        for settings in (rope, *(part for part in rope.values() if isinstance(part, dict))):
            if settings.get("rope_type") in ("dynamic", "longrope"):
                usual = config.max_position_embeddings
                return settings.get("original_max_position_embeddings", usual)
        return None

    @property
    def blocks(self) -> list[nn.Module]:
        return self.layout.blocks

    @property
    def final_norm(self) -> nn.Module | None:
        return None if self.post_norm else self.layout.final_norm

    @property
    def head(self) -> Any:
        if (head := self.inner.get_output_embeddings()) is None:
            raise ModelError(
                f"{type(self.inner).__name__} gives no logits. Load it with AutoModelForCausalLM."
            )
        return unwrapped(head)

    @cached_property
    def modules(self) -> dict[nn.Module, str]:
        return named_modules(self.inner, self.model)

    def width(self, place: Place) -> int:
        if place.site != "z" or (socket := self.layout.socket(place)) is None:
            return self.d_model
        joining: Any = getattr(socket.module, "base_layer", socket.module)
        return getattr(joining, "in_features", None) or getattr(joining, "nx", self.d_model)

    def anchor(self, place: Place) -> nn.Module | None:
        socket = self.layout.socket(place)
        return None if socket is None else socket.module

    def listen(self, place: Place, hook: Callable[..., Resid], prepend: bool) -> Remove:
        socket: Any = self.layout.socket(place)
        return socket.listen(hook, prepend).remove

    def may_replace(self, place: Place) -> bool:
        """PEFT wraps linear layers."""
        return hasattr(self.anchor(place), "weight") and place.site != "resid_mid"

    def listen_at_start(self, hook: Callable[..., Resid]) -> None:
        Socket(self.inner.get_input_embeddings(), is_input=False).listen(hook)

    def listeners(self) -> Iterator[tuple[Any, Remove]]:
        for module in self.modules:
            if module._forward_pre_hooks or module._forward_hooks:
                hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
                yield from ((h.tap, h.handle.remove) for h in hooks if isinstance(h, SocketHook))

    def plain_copy(self, frozen: bool = False) -> Copy:
        return Copy(self.inner, frozen)

    def new_cache(self, batch: int) -> Any:
        from transformers import DynamicCache

        config = self.inner.config
        if _setting(config, "sliding_window") and not getattr(config, "layer_types", None):
            return DynamicCache()  # Moshi's cache would keep to a window that its mask does not.
        return DynamicCache(config=config)

    def keep_rows(self, cache: Any, rows: Int[Tensor, " row"]) -> None:
        cache.reorder_cache(rows)

    @cached_property
    def _accepted(self) -> set[str]:
        return set(inspect.signature(type(self.inner).forward).parameters)

    def _forward(self, tokens: TokenIds, mask: Mask, cache: Any) -> Logits:
        offered = {
            "use_cache": cache is not None,
            "cache" if "cache" in self._accepted else "past_key_values": cache,
        }
        if not mask[:, 0].all():  # Otherwise the model counts, and some do not start at 0.
            offered["position_ids"] = (mask.cumsum(-1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        options = {name: value for name, value in offered.items() if name in self._accepted}
        with ExitStack() as hooks:
            if type(self.head) is nn.Linear and self.dtype.itemsize < 4:
                hooks.enter_context(self.head.register_forward_hook(_unrounded, prepend=True))
            return self._call(tokens, mask, options)

    def _call(self, tokens: TokenIds, mask: Mask, options: dict[str, Any]) -> Logits:
        return self.inner(input_ids=tokens, attention_mask=mask, **options).logits


def _unrounded(head: Any, args: tuple[Resid], logits: Logits) -> Logits:
    return float32_linear(args[0], head.weight, head.bias) if own_pass.get() else logits


def _setting(config: Any, name: str) -> Any:
    """None if it is absent, or differs from layer to layer."""
    with suppress(AttributeError, RuntimeError, ValueError):
        if isinstance(value := getattr(config, name), int):
            return value
    return None
