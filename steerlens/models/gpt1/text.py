"""HookedTransformer's methods between text and tokens, for a model without BOS or EOS."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from jaxtyping import Int
from numpy.typing import ArrayLike
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from steerlens.errors import InputError, ModelError, check_choice
from steerlens.models.gpt1.blocks import GPT1Config, TokenIds
from steerlens.models.gpt1.tokenizer import GPT1Tokenizer

Text = str | list[str]
Side = Literal["left", "right"]
Mask = Int[Tensor, "batch pos"]


class TextMethods:
    """The part of `GPT1` that uses its tokenizer."""

    cfg: GPT1Config
    tokenizer: Any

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

    def to_str_tokens(
        self,
        input: Any,
        prepend_bos: bool | None = None,
        padding_side: Side | None = None,
    ) -> list[Any]:
        """Print each token of a text or a row of ids; given a list, do so for each item."""
        if isinstance(input, list):
            return [self.to_str_tokens(item, prepend_bos, padding_side) for item in input]
        if isinstance(input, str):
            input = self.to_tokens(input, prepend_bos, padding_side)
        ids = torch.as_tensor(input).squeeze()
        if ids.ndim > 1:
            raise InputError(
                f"input has shape {tuple(ids.shape)}. Give one row, or a list of rows."
            )
        return [self.to_single_str_token(token) for token in ids.reshape(-1).tolist()]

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
        """Print one token."""
        return str(self.to_string([int_token]))

    def get_token_position(
        self,
        single_token: str | int,
        input: str | Tensor,
        mode: Literal["first", "last"] = "first",
        prepend_bos: bool | None = None,
        padding_side: Side | None = None,
    ) -> int:
        """Return where a token first or last occurs in one text or row of ids."""
        check_choice("mode", mode, ("first", "last"))
        row = self.to_tokens(input, prepend_bos, padding_side) if isinstance(input, str) else input
        if row.numel() != row.shape[-1]:
            raise InputError(f"input has shape {tuple(row.shape)}. Give one row.")
        token = (
            self.to_single_token(single_token) if isinstance(single_token, str) else single_token
        )
        found = (row.flatten() == token).nonzero()
        if not len(found):
            raise InputError(f"{single_token!r} is not in the input. See to_str_tokens(input).")
        return int(found[0 if mode == "first" else -1])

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

    def _encode(
        self, text: Text, padding_side: Side | None, truncate: bool = False
    ) -> tuple[TokenIds, Mask]:
        texts = [text] if isinstance(text, str) else text
        if not (isinstance(texts, Sequence) and texts and all(isinstance(t, str) for t in texts)):
            raise InputError("Give a string, a non-empty list of strings, or a tensor of ids.")
        if padding_side is not None:
            check_choice("padding_side", padding_side, ("left", "right"))
        batch = self._require_tokenizer()(
            list(texts),
            add_special_tokens=False,
            padding=len(texts) > 1,
            padding_side=padding_side,
            truncation=truncate,
            max_length=self.cfg.n_ctx if truncate else None,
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
