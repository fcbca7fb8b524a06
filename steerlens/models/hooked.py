"""The adapter for a HookedTransformer."""

import re
from typing import Any

from jaxtyping import Int
from torch import Tensor
from transformer_lens import TransformerLensKeyValueCache

from steerlens.models.adapter import Adapter, Logits, Mask, TokenIds


class HookedAdapter(Adapter):
    """A HookedTransformer, or steerlens's GPT-1, which has the same interface."""

    @property
    def architecture(self) -> str | None:
        name = self.model.cfg.original_architecture
        if name == "OpenAIGPTLMHeadModel":
            return "openai-gpt"
        return name and re.sub("ForCausalLM|LMHeadModel", "", name).lower()

    def new_cache(self, batch: int) -> Any:
        return TransformerLensKeyValueCache.init_cache(self.model.cfg, self.device, batch)

    def keep_rows(self, cache: Any, rows: Int[Tensor, " row"]) -> None:
        cache.previous_attention_mask = cache.previous_attention_mask[rows]
        for entry in cache.entries:
            kept = rows.to(entry.past_keys.device)
            entry.past_keys, entry.past_values = entry.past_keys[kept], entry.past_values[kept]

    def _forward(self, tokens: TokenIds, mask: Mask, cache: Any) -> Logits:
        new_mask = mask[:, -tokens.shape[1] :]  # The cache remembers the rest.
        return self.model(tokens, attention_mask=new_mask, past_kv_cache=cache)
