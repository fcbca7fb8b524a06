"""The adapter for a TransformerBridge."""

import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from steerlens.models.adapter import Adapter, Logits, Mask, Model, Observer, Tokens


class BridgeAdapter(Adapter):
    """A TransformerBridge, which delegates to a transformers model."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._accepted = set(inspect.signature(model.original_model.forward).parameters)
        if "cache" in self._accepted and "past_key_values" not in self._accepted:
            # transformers 5.27 renamed this argument, and the bridge's own `generate` then
            # forgets the prompt after one token. Without a cache it is slower, but right.
            model.adapter.supports_kv_cache = False

    @property
    def architecture(self) -> str | None:
        return self.model.original_model.config.model_type

    @property
    def stop_ids(self) -> frozenset[int]:
        config = getattr(self.model.original_model, "generation_config", None)
        ids = getattr(config, "eos_token_id", None)
        listed = frozenset(ids if isinstance(ids, list) else [] if ids is None else [ids])
        # The bridge invents an EOS for GPT-1, which has none; it would be `<unk>`.
        return listed if self.post_norm else listed | super().stop_ids

    def modules(self) -> Iterator[nn.Module]:
        yield from self.model.modules()
        yield from self.model.original_model.modules()

    def new_cache(self, batch: int) -> Any:
        from transformers import DynamicCache

        return DynamicCache(config=self.model.original_model.config)

    def logits(self, tokens: Tokens, mask: Mask, *, keep: int, cache: Any = None) -> Logits:
        offered = {
            "logits_to_keep": keep,
            "use_cache": cache is not None,
            "past_key_values": cache,
            "position_ids": (mask.cumsum(-1) - 1).clamp(min=0)[:, -tokens.shape[1] :],
        }
        options = {name: value for name, value in offered.items() if name in self._accepted}
        inner = self.model.original_model
        training = inner.training
        if training:  # Dropout would make every figure random.
            inner.eval()
        try:
            return self.model(tokens, attention_mask=mask, **options)[:, -keep:]
        finally:
            if training:
                inner.train()

    def observe(self, observer: Observer) -> list[RemovableHandle]:
        def on_forward(_module: nn.Module, args: tuple[Tokens], kwargs: dict[str, Any]) -> None:
            cache = kwargs.get("past_key_values")
            past = cache.get_seq_length() if cache is not None else None
            if past is None and kwargs.get("use_cache"):
                past = 0
            observer(
                args[0] if args else kwargs.get("input_ids"), kwargs.get("attention_mask"), past
            )

        return [self.model.original_model.register_forward_pre_hook(on_forward, with_kwargs=True)]
