"""TransformerLens's hook points, and the adapter for a HookedTransformer."""

import re
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

from jaxtyping import Int
from jinja2 import TemplateError
from torch import Tensor, nn
from transformer_lens import TransformerLensKeyValueCache
from transformer_lens.hook_points import HookPoint

from steerlens.models.adapter import Adapter, Logits, Model, Remove, Resid
from steerlens.models.passes import Mask, TokenIds
from steerlens.sites import Place

_OUTPUT = "hook_sae_output"


class WithPoints(Adapter):
    """What the adapters of TransformerLens's two kinds of model share."""

    @property
    def _full_name(self) -> str | None:
        return self.model.cfg.model_name

    @property
    def _tokenizer(self) -> Any:
        return self.model.tokenizer

    @property
    def lead(self) -> tuple[int, ...]:
        bos = self.tokenizer.bos_token_id
        uses_bos = self.model.cfg.default_prepend_bos and bos is not None and not self.post_norm
        return (bos,) if uses_bos else ()

    @cached_property
    def splices(self) -> list[str]:  # type: ignore[override]
        return [
            name
            for module, name in self.modules.items()
            if not isinstance(module, HookPoint) and name.rpartition(".")[2].startswith("hook_")
        ]

    def anchor(self, place: Place) -> HookPoint | None:
        return self._points.get(place.hook)

    def listen(self, place: Place, hook: Callable[..., Resid], prepend: bool) -> Remove:
        point = self._points[place.hook]
        point.add_hook(hook, prepend=prepend)
        (handle,) = (each for each in point.fwd_hooks if each.user_hook is hook)
        return partial(_remove, point, handle)

    def may_replace(self, place: Place) -> bool:
        return hasattr(type(self.model), "add_sae")

    def listen_at_start(self, hook: Callable[..., Resid]) -> None:
        self._points["hook_embed"].add_hook(hook)

    def listeners(self) -> Iterator[tuple[Any, Remove]]:
        for point in self.modules:
            for handle in vars(point).get("fwd_hooks", ()):
                yield handle.user_hook, partial(_remove, point, handle)

    def _hook_dict(self) -> dict[str, Any]:
        return self.model.hook_dict

    @cached_property
    def _points(self) -> dict[str, HookPoint]:
        """A spliced point's names lead to the autoencoder's output.

        A HookedTransformer drops the point's name. A bridge keeps it, and its aliases lead either
        to the point, which no longer fires, or to the autoencoder itself.
        """
        points = self._hook_dict()
        outputs = {
            name.removesuffix(f".{_OUTPUT}"): point
            for name, point in points.items()
            if name.endswith(f".{_OUTPUT}")
        }
        if not outputs:
            return points
        successors = {points[name]: output for name, output in outputs.items() if name in points}
        live = {
            name: successors.get(point, getattr(point, _OUTPUT, point))
            for name, point in points.items()
        }
        return live | outputs


def _remove(point: HookPoint, handle: Any) -> None:
    """`add_hook` returns no handle to do this with."""
    handle.hook.remove()
    point.fwd_hooks[:] = [other for other in point.fwd_hooks if other is not handle]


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
