"""The adapter for a HookedTransformer."""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle
from transformer_lens import TransformerLensKeyValueCache

from steerlens.models.adapter import Adapter, Logits, Mask, Observer, Resid, Tokens


class HookedAdapter(Adapter):
    """A HookedTransformer, or steerlens's GPT-1, which has the same interface."""

    @property
    def architecture(self) -> str | None:
        name = self.model.cfg.original_architecture
        if name == "OpenAIGPTLMHeadModel":
            return "openai-gpt"
        return name and re.sub("ForCausalLM|LMHeadModel", "", name).lower()

    def modules(self) -> Iterator[nn.Module]:
        return self.model.modules()

    def new_cache(self, batch: int) -> Any:
        return TransformerLensKeyValueCache.init_cache(self.model.cfg, self.device, batch)

    def logits(self, tokens: Tokens, mask: Mask, *, keep: int, cache: Any = None) -> Logits:
        # The model has no option for this, and the unembedding is its largest matrix.
        trim = self.model.unembed.register_forward_pre_hook(lambda _, args: args[0][:, -keep:])
        with trim:
            own_mask = mask[:, -tokens.shape[1] :]  # The cache remembers the rest.
            return self.model(tokens, attention_mask=own_mask, past_kv_cache=cache)

    def _run_from(self, tokens: Tokens, mask: Mask, layer: int, resid: Resid) -> None:
        if getattr(self.model.cfg, "positional_embedding_type", None) == "shortformer":
            super()._run_from(tokens, mask, layer, resid)  # Its blocks need the embedding step.
        else:
            self.model(resid, attention_mask=mask, start_at_layer=layer + 1)

    def observe(self, observer: Observer) -> list[RemovableHandle]:
        embedded: list[Tokens] = []

        def on_embed(_module: nn.Module, args: tuple[Tokens]) -> None:
            embedded[:] = args[:1]

        def on_block(block: nn.Module, _args: object, kwargs: dict[str, Any]) -> None:
            entry = kwargs.get("past_kv_cache_entry")
            past = None if entry is None else entry.past_keys.shape[1]
            observer(embedded[0] if embedded else None, kwargs.get("attention_mask"), past)

        # Every block is watched, because `start_at_layer` may skip the first ones.
        blocks = [
            b.register_forward_pre_hook(on_block, with_kwargs=True) for b in self.model.blocks
        ]
        return [self.model.embed.register_forward_pre_hook(on_embed), *blocks]
