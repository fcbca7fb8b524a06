"""Text to tokens and back, by each model's own conventions."""

from collections.abc import Iterable, Sequence

import torch

from steerlens.errors import InputError
from steerlens.models.adapter import Adapter, Mask, Tokens

Ids = tuple[int, ...]


def as_texts(texts: str | Iterable[str], what: str, *, allow_blank: bool = False) -> list[str]:
    """Return one text or several as a list, refusing what is not text."""
    if not isinstance(texts, Iterable):
        raise InputError(f"Give the {what}s as a list of strings, not {type(texts).__name__}.")
    listed = [texts] if isinstance(texts, str) else list(texts)
    if not listed:
        raise InputError(f"There are no {what}s. Give at least one.")
    for number, text in enumerate(listed, 1):
        if not isinstance(text, str):
            raise InputError(f"The {what}s must be strings, but number {number} is {text!r}.")
        if not (allow_blank or text.strip()):
            raise InputError(f"The {what} at number {number} is empty. Remove it or give it text.")
    return listed


def tokenize(adapter: Adapter, texts: Sequence[str]) -> list[Ids]:
    """Return each text's own tokens, with nothing added or cut."""
    ids = adapter.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]
    return [tuple(row) for row in ids]


def encode(adapter: Adapter, texts: Sequence[str], *, room: int = 0) -> list[Ids]:
    """Tokenize whole texts, with exactly one BOS if the model uses one.

    Raises unless each text leaves `room` positions of the context free.
    """
    bos = adapter.tokenizer.bos_token_id
    uses_bos = adapter.model.cfg.default_prepend_bos and bos is not None and not adapter.post_norm
    rows = tokenize(adapter, texts)
    for text, ids in zip(texts, rows, strict=True):
        if not ids:
            raise InputError(f"{excerpt(text)} has no tokens. Remove it or give it text.")
    if uses_bos:
        rows = [ids if ids[0] == bos else (bos, *ids) for ids in rows]
    for text, ids in zip(texts, rows, strict=True):
        check_fits(adapter, text, len(ids), room)
    return rows


def check_fits(adapter: Adapter, text: str, length: int, room: int) -> None:
    """Raise if `length` tokens and `room` more would run past the context."""
    if length + room > adapter.n_ctx:
        size = f"{length} tokens plus {room} new ones" if room else f"{length} tokens"
        raise InputError(
            f"{excerpt(text)} takes {size}, past the model's limit of {adapter.n_ctx}. "
            f"Shorten it{', or ask for fewer new tokens' if room else ''}."
        )


def decode(adapter: Adapter, prompt: Ids, continuation: Ids) -> str:
    """Return the text of a continuation, without the token that ended it."""
    if continuation and continuation[-1] in adapter.stop_ids:
        continuation = continuation[:-1]
    # SentencePiece drops a leading space unless it decodes the text in context.
    context = prompt[-4:]
    head, whole = (
        adapter.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)
        for ids in (context, context + continuation)
    )
    if adapter.post_norm or not whole.startswith(head):
        return adapter.tokenizer.decode(list(continuation), clean_up_tokenization_spaces=False)
    return whole[len(head) :]


def pad(adapter: Adapter, rows: Sequence[Ids], *, left: bool = False) -> tuple[Tokens, Mask]:
    """Pad rows into a batch. The mask comes from their lengths, so any token may be the pad."""
    width = max(map(len, rows))

    def fill(row: Ids) -> Ids:
        gap = (0,) * (width - len(row))
        return gap + row if left else row + gap

    tokens = torch.tensor([fill(row) for row in rows], device=adapter.device)
    mask = torch.tensor([fill((1,) * len(row)) for row in rows], device=adapter.device)
    return tokens, mask


def excerpt(text: str) -> str:
    """The start of a text, quoted and with control characters escaped, for a message."""
    return repr(text if len(text) <= 40 else text[:40] + "…")
