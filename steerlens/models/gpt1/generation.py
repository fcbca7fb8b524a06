"""HookedTransformer's `generate`, for a model without BOS or EOS."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor
from tqdm import trange
from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache
from transformer_lens.utilities import sample_logits

from steerlens.errors import InputError, check_choice, check_count
from steerlens.models.gpt1.blocks import TokenIds, Unembed
from steerlens.models.gpt1.text import Mask, Side, Text, TextMethods


@dataclass(frozen=True)
class _Sampler:
    temperature: float
    top_k: int | None
    top_p: float | None
    freq_penalty: float

    def __post_init__(self) -> None:
        if self.top_k is not None:
            check_count("top_k", self.top_k)
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p!r}.")
        for name in ("temperature", "freq_penalty"):
            if not 0 <= (value := getattr(self, name)) < torch.inf:
                raise InputError(f"{name} must be a finite number of at least 0, not {value!r}.")

    def __call__(
        self, logits: Float[Tensor, "batch d_vocab"], tokens: TokenIds, mask: Mask
    ) -> Int[Tensor, " batch"]:
        if self.temperature == 0:
            return logits.argmax(-1)
        logits = logits.float() / self.temperature
        # `sample_logits` would count padding in the penalty, and drop top_p when top_k is set.
        logits = logits.scatter_add(1, tokens, -self.freq_penalty * mask.float())
        if self.top_k is not None:
            floor = logits.topk(min(self.top_k, logits.shape[1])).values[:, -1:]
            logits = logits.masked_fill(logits < floor, -torch.inf)
        return sample_logits(logits, top_p=self.top_p)


class GenerationMethods(TextMethods):
    """The part of `GPT1` that continues prompts."""

    unembed: Unembed
    __call__: Callable[..., Any]

    @torch.no_grad()
    def generate(
        self,
        input: Text | Tensor = "",
        max_new_tokens: int = 10,
        stop_at_eos: bool = True,
        eos_token_id: int | Sequence[int] | None = None,
        do_sample: bool = True,
        top_k: int | None = None,
        top_p: float | None = None,
        temperature: float = 1.0,
        freq_penalty: float = 0.0,
        use_past_kv_cache: bool = True,
        prepend_bos: bool | None = None,
        padding_side: Side | None = None,
        return_type: Literal["input", "str", "tokens"] = "input",
        verbose: bool = True,
        attention_mask: Mask | None = None,
    ) -> Text | TokenIds:
        """Return each prompt with its continuation, as text or as left-padded ids.

        GPT-1 has no EOS, so a row ends early only at a token given as `eos_token_id`.
        """
        check_choice("return_type", return_type, ("input", "str", "tokens"))
        check_count("max_new_tokens", max_new_tokens, low=0)
        sample = _Sampler(temperature if do_sample else 0, top_k, top_p, freq_penalty)
        tokens, mask = _pad_left(
            *self._tokens_and_mask(input, prepend_bos, padding_side, attention_mask)
        )
        if tokens.shape[1] + max_new_tokens > self.cfg.n_ctx:
            raise InputError(
                f"A prompt of {tokens.shape[1]:,} tokens plus {max_new_tokens:,} new ones is past "
                f"GPT-1's {self.cfg.n_ctx} positions. Shorten it or lower max_new_tokens."
            )
        stops = [] if eos_token_id is None or not stop_at_eos else eos_token_id
        stop_ids = torch.as_tensor(stops, dtype=torch.long, device=tokens.device)
        with trange(max_new_tokens, disable=not verbose, delay=2, leave=False) as steps:
            tokens, mask = self._extend(tokens, mask, steps, sample, stop_ids, use_past_kv_cache)
        if return_type == "tokens" or (return_type == "input" and isinstance(input, Tensor)):
            return tokens
        texts = [
            str(self.to_string(row[real])) for row, real in zip(tokens, mask.bool(), strict=True)
        ]
        return texts[0] if len(texts) == 1 and isinstance(input, str | Tensor) else texts

    def _extend(
        self,
        tokens: TokenIds,
        mask: Mask,
        steps: Iterable[int],
        sample: _Sampler,
        stop_ids: Tensor,
        use_cache: bool,
    ) -> tuple[TokenIds, Mask]:
        """Add a token to each row at each step. A row that has stopped gets padding."""
        cache = None
        if use_cache:
            cache = TransformerLensKeyValueCache.init_cache(self.cfg, self.cfg.device, len(tokens))
        pad = getattr(self.tokenizer, "pad_token_id", None)
        running = torch.ones(len(tokens), dtype=torch.bool, device=tokens.device)
        for step in steps:
            unseen = slice(-1 if use_cache and step else 0, None)
            resid = self(
                tokens[:, unseen],
                attention_mask=mask[:, unseen],
                past_kv_cache=cache,
                stop_at_layer=self.cfg.n_layers,
            )
            new = sample(self.unembed(resid[:, -1:])[:, 0], tokens, mask)
            new = torch.where(running, new, tokens[:, -1] if pad is None else pad)
            tokens = torch.column_stack([tokens, new])
            mask = torch.column_stack([mask, running])
            running = running & ~torch.isin(new, stop_ids)
            if not running.any():
                break
        return tokens, mask


def _pad_left(tokens: TokenIds, mask: Mask) -> tuple[TokenIds, Mask]:
    """Move padding to the left, so that the last column holds every row's last token."""
    if not mask.any(1).all():
        raise InputError(
            "A prompt is all padding, and GPT-1 has no BOS to start from. Give a word."
        )
    order = mask.argsort(dim=1, stable=True)
    return tokens.gather(1, order), mask.gather(1, order)
