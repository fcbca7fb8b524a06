"""The adapter for a HookedTransformer."""

import re
from functools import cached_property
from typing import Any

from jaxtyping import Int
from jinja2 import TemplateError
from torch import Tensor, nn
from transformer_lens import TransformerLensKeyValueCache

from steerlens.models.adapter import Logits, Model
from steerlens.models.passes import Mask, TokenIds
from steerlens.models.points import WithPoints
from steerlens.sites import Place


class HookedAdapter(WithPoints):
    """A HookedTransformer, or steerlens's GPT-1, which has the same interface."""

    def __init__(self, model: Model) -> None:
        super().__init__(model, model.embed.W_E)
        self.n_layers, self.d_model = model.cfg.n_layers, model.cfg.d_model
        self.n_heads, self.n_ctx = model.cfg.n_heads, model.cfg.n_ctx

    @property
    def blocks(self) -> list[nn.Module]:
        return list(self.model.blocks)

    @property
    def final_norm(self) -> nn.Module | None:
        return None if self.post_norm else getattr(self.model, "ln_final", None)

    @property
    def head(self) -> Any:
        return self.model.unembed

    def width(self, place: Place) -> int:
        return self.n_heads * self.model.cfg.d_head if place.site == "z" else self.d_model

    @property
    def architecture(self) -> str | None:
        name = self.model.cfg.original_architecture
        if name == "OpenAIGPTLMHeadModel":
            return "openai-gpt"
        return name and re.sub("ForCausalLM|LMHeadModel", "", name).lower()

    @property
    def stop_ids(self) -> frozenset[int]:
        return self._end_of_turn | ({self.tokenizer.eos_token_id} - {None})

    @cached_property
    def _end_of_turn(self) -> frozenset[int]:
        """The special token with which the chat template closes an answer, if there is one.

        A bridge finds it in the generation config, which a HookedTransformer does not keep.
        """
        tokenizer, answer = self.tokenizer, "The answer."
        if not getattr(tokenizer, "chat_template", None):
            return frozenset()
        turns = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": answer}]
        try:
            ending = tokenizer.apply_chat_template(turns, tokenize=False).partition(answer)[2]
        except (TemplateError, TypeError, ValueError):  # `chat_prompts` reports a bad template.
            return frozenset()
        ids = tokenizer.encode(ending, add_special_tokens=False)
        first = [token for token in ids if tokenizer.decode([token]).strip()][:1]
        return frozenset(() if tokenizer.decode(first, skip_special_tokens=True) else first)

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
