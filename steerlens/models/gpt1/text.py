"""HookedTransformer's methods for text, tokens and `generate`, for a model without BOS or EOS."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from torch import Tensor
from tqdm import trange
from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.utilities import sample_logits
from transformers import PreTrainedTokenizerBase, TopKLogitsWarper

from steerlens.errors import InputError, ModelError, check_choice, check_count
from steerlens.models.gpt1.blocks import GPT1Config, TokenIds, Unembed
from steerlens.models.gpt1.tokenizer import GPT1Tokenizer

Text = str | list[str]
Side = Literal["left", "right"]
Mask = Int[Tensor, "batch pos"]


class TextMethods:
    """The part of `GPT1` that reads and writes text."""

    cfg: GPT1Config
    tokenizer: Any
    unembed: Unembed
    __call__: Callable[..., Any]

    # These know nothing of BOS or of the blocks, so TransformerLens's own serve.
    to_str_tokens = TransformerBridge.to_str_tokens
    get_token_position = TransformerBridge.get_token_position

    def set_tokenizer(
        self, tokenizer: PreTrainedTokenizerBase, default_padding_side: Side | None = None
    ) -> None:
        """Use `tokenizer` as it is. HookedTransformer's version would invent BOS and EOS."""
        if default_padding_side is not None:
            check_choice("default_padding_side", default_padding_side, ("left", "right"))
            tokenizer.padding_side = default_padding_side
        self.tokenizer = tokenizer

    def to_tokens(
        self,
        input: Text,
        prepend_bos: bool | None = None,
        padding_side: Side | None = None,
        move_to_device: bool = True,
        truncate: bool = False,
    ) -> TokenIds:
        """Return padded token ids. Text past the context is cut only if `truncate` asks."""
        _refuse_bos(prepend_bos)
        tokens, _ = self._encode(input, padding_side, truncate)
        return tokens.to(self.cfg.device) if move_to_device else tokens

    def to_string(self, tokens: Tensor | ArrayLike) -> Text:
        """Print a row of tokens, or each row of a batch."""
        ids = torch.as_tensor(tokens)
        if ids.ndim > 2:
            raise InputError(f"tokens has shape {tuple(ids.shape)}. Give one row or a batch.")
        return self._require_tokenizer().decode(ids.tolist(), clean_up_tokenization_spaces=False)

    def to_single_token(self, string: str) -> int:
        """Return the id of a text that is exactly one token."""
        tokens = self.to_tokens(string)
        if tokens.numel() != 1:
            raise InputError(
                f"{string!r} is {tokens.numel()} tokens, not one: {self.to_str_tokens(tokens)}. "
                "Choose another word, or use to_tokens."
            )
        return int(tokens)

    def to_single_str_token(self, int_token: int) -> str:
        return str(self.to_string([int_token]))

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
        sample = _sampler(temperature if do_sample else 0, top_k, top_p, freq_penalty)
        tokens, mask = self._tokens_and_mask(input, prepend_bos, padding_side, attention_mask)
        tokens, mask = self._prompts(tokens, mask, check_count("max_new_tokens", max_new_tokens, 0))
        stops = tokens.new_tensor([] if eos_token_id is None or not stop_at_eos else eos_token_id)
        new_cache = TransformerLensKeyValueCache.init_cache
        cache = new_cache(self.cfg, self.cfg.device, len(tokens)) if use_past_kv_cache else None
        pad, running = getattr(self.tokenizer, "pad_token_id", None), mask[:, -1].bool()
        run = partial(self, past_kv_cache=cache, stop_at_layer=self.cfg.n_layers)
        for step in trange(max_new_tokens, disable=not verbose, delay=2, leave=False):
            unseen = slice(-1 if use_past_kv_cache and step else 0, None)
            resid = run(tokens[:, unseen], attention_mask=mask[:, unseen])
            new = sample(self.unembed(resid[:, -1:])[:, 0], tokens, mask)
            new = torch.where(running, new, tokens[:, -1] if pad is None else pad)
            tokens, mask = torch.column_stack([tokens, new]), torch.column_stack([mask, running])
            if not (running := running & ~torch.isin(new, stops)).any():
                break
        if return_type == "tokens" or (return_type == "input" and isinstance(input, Tensor)):
            return tokens
        texts = [str(self.to_string(row[real > 0])) for row, real in zip(tokens, mask, strict=True)]
        return texts[0] if len(texts) == 1 and isinstance(input, str | Tensor) else texts

    def _prompts(self, tokens: TokenIds, mask: Mask, room: int) -> tuple[TokenIds, Mask]:
        """Move padding to the left, so that the last column holds every row's last token."""
        if not mask.any(1).all():
            raise InputError("A prompt is all padding, and GPT-1 has no BOS. Give a word.")
        if tokens.shape[1] + room > self.cfg.n_ctx:
            raise InputError(
                f"A prompt of {tokens.shape[1]:,} tokens plus {room:,} new ones is past "
                f"GPT-1's {self.cfg.n_ctx} positions. Shorten it or lower max_new_tokens."
            )
        order = mask.argsort(dim=1, stable=True)
        return tokens.gather(1, order), mask.gather(1, order)

    def _tokens_and_mask(
        self,
        input: Text | Tensor,
        prepend_bos: bool | None,
        padding_side: Side | None,
        attention_mask: Mask | None,
    ) -> tuple[TokenIds, Mask]:
        """Turn any input of the model into checked ids and their mask, on the model's device."""
        _refuse_bos(prepend_bos)
        if isinstance(input, Tensor):
            tokens = self._checked_ids(input)
            mask = self._padding_mask(tokens, padding_side)
        else:
            tokens, mask = self._encode(input, padding_side)
        if not tokens.numel() or (not isinstance(input, Tensor) and not mask.any(1).all()):
            raise InputError("The input is empty, and GPT-1 has no BOS to start from. Give a word.")
        if attention_mask is not None:
            mask = torch.atleast_2d(attention_mask)
        if mask.shape != tokens.shape:
            raise InputError(
                f"attention_mask has shape {tuple(mask.shape)}, and the tokens "
                f"{tuple(tokens.shape)}. Give one entry for each of these tokens."
            )
        return tokens.to(self.cfg.device), mask.to(self.cfg.device, torch.long)

    def _encode(self, text: Text, side: Side | None, cut: bool = False) -> tuple[TokenIds, Mask]:
        texts = [text] if isinstance(text, str) else text
        if not (isinstance(texts, Sequence) and texts and all(isinstance(t, str) for t in texts)):
            raise InputError("Give a string, a non-empty list of strings, or a tensor of ids.")
        if side is not None:
            check_choice("padding_side", side, ("left", "right"))
        batch = self._require_tokenizer()(
            list(texts),
            add_special_tokens=False,
            padding=len(texts) > 1,
            padding_side=side,
            truncation=cut,
            max_length=self.cfg.n_ctx if cut else None,
            return_attention_mask=True,
            return_tensors="pt",
            verbose=False,
        )
        return batch["input_ids"].long(), batch["attention_mask"].long()

    def _checked_ids(self, ids: Tensor) -> TokenIds:
        if ids.is_floating_point() or ids.ndim > 2:
            raise InputError(
                f"Token ids must be integers of shape [batch, pos], not {ids.dtype} of shape "
                f"{tuple(ids.shape)}. To run on a residual stream, pass start_at_layer to forward."
            )
        if ((ids < 0) | (ids >= self.cfg.d_vocab)).any():
            raise InputError(
                f"Token ids must be from 0 to {self.cfg.d_vocab - 1:,}. Use this model's tokenizer."
            )
        return torch.atleast_2d(ids).long()

    def _padding_mask(self, tokens: TokenIds, padding_side: Side | None) -> Mask:
        """Recognise padding in ids that came without a mask."""
        if self.tokenizer is None or self.tokenizer.pad_token_id is None:
            return torch.ones_like(tokens)
        real = tokens != self.tokenizer.pad_token_id
        started = real.cumsum(1) > 0
        if isinstance(self.tokenizer, GPT1Tokenizer):
            return started & (real.flip(1).cumsum(1).flip(1) > 0)
        # Another tokenizer's pad token may be a real token too, so trust it only where told to.
        left = (padding_side or self.tokenizer.padding_side) == "left"
        return started if left else torch.ones_like(tokens)

    def _require_tokenizer(self) -> PreTrainedTokenizerBase:
        if self.tokenizer is None:
            raise ModelError("This model has no tokenizer. Give token ids, or call set_tokenizer.")
        return self.tokenizer


def _refuse_bos(prepend_bos: bool | None) -> None:
    if prepend_bos:
        raise ModelError("GPT-1 was trained without a BOS token. Leave prepend_bos out.")


def _sampler(temperature: float, top_k: int | None, top_p: float | None, penalty: float) -> Any:
    if top_k is not None:
        check_count("top_k", top_k)
    if top_p is not None and not 0 < top_p <= 1:
        raise InputError(f"top_p must be above 0 and at most 1, not {top_p!r}.")
    for name, value in {"temperature": temperature, "freq_penalty": penalty}.items():
        if not 0 <= value < torch.inf:
            raise InputError(f"{name} must be a finite number of at least 0, not {value!r}.")

    def sample(logits: Float[Tensor, "batch d_vocab"], tokens: TokenIds, mask: Mask) -> Tensor:
        if temperature == 0:
            return logits.argmax(-1)
        # `sample_logits` would count padding in the penalty, and drop top_p when top_k is set.
        logits = (logits.float() / temperature).scatter_add(1, tokens, -penalty * mask.float())
        if top_k is not None:
            logits = TopKLogitsWarper(int(top_k))(tokens, logits)
        return sample_logits(logits, top_p=top_p)

    return sample
