"""Text to tokens and back, by each model's own conventions."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, takewhile
from operator import eq

from steerlens.data.texts import Text, is_templated
from steerlens.errors import InputError, brief
from steerlens.models.adapter import Adapter

Ids = tuple[int, ...]

_BROKEN = "\N{REPLACEMENT CHARACTER}"


def tokenize(adapter: Adapter, texts: Sequence[str]) -> list[Ids]:
    """Return each text's own tokens, with nothing added or cut."""
    ids = adapter.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]
    return [tuple(row) for row in ids]


def encode(adapter: Adapter, texts: Sequence[str], *, room: int = 0) -> list[Ids]:
    """Tokenize whole texts: plain ones with one BOS if the model uses one, and templated ones
    exactly as their template has them.

    Raises unless each text leaves `room` positions of the context free.
    """
    lead, rows = adapter.lead, []
    for text, ids in zip(texts, tokenize(adapter, texts), strict=True):
        if 2 * unknown_count(adapter, text, ids) > len(ids):
            raise InputError(
                f"{brief(text)} is mostly unknown tokens to this model, which cannot read its "
                "characters. Reword it, or use another model."
            )
        if not ids:
            raise InputError(f"{brief(text)} has no tokens. Remove it or give it text.")
        if isinstance(text, Text) and text.closing:
            ids = _as_in_a_finished_turn(adapter, text, ids)
        rows.append(ids if ids[: len(lead)] == lead or is_templated(text) else lead + ids)
        check_fits(adapter, text, len(rows[-1]), room)
    return rows


def encode_continuations(
    adapter: Adapter, prompts: Sequence[str], continuations: Sequence[str]
) -> tuple[list[Ids], list[Ids]]:
    """Tokenize prompts and their continuations, never merging a token across the boundary."""
    starts, ends = encode(adapter, prompts), tokenize(adapter, continuations)
    if not adapter.post_norm:  # GPT-1's tokens carry no spaces, so its texts simply follow on.
        # SentencePiece puts a space before a text that it tokenizes alone.
        heads = tokenize(adapter, prompts)
        wholes = tokenize(adapter, [p + c for p, c in zip(prompts, continuations, strict=True)])
        ends = [
            whole[len(head) :] if whole[: len(head)] == head else alone
            for head, whole, alone in zip(heads, wholes, ends, strict=True)
        ]
    for prompt, start, end in zip(prompts, starts, ends, strict=True):
        check_fits(adapter, prompt, len(start), len(end))
    return starts, ends


def prompt_lengths(
    adapter: Adapter, texts: Sequence[Text], rows: Sequence[Ids], *, paired: bool = False
) -> list[int]:
    """Where each text's prompt ends among its tokens, which are `rows`.

    A text that was given no prompt is all prompt. But if the two halves of `texts` are `paired`,
    both sides of a pair continue what they have in common.
    """
    prompts = list({Text(text.prompt, chat=text.chat) for text in texts if text.prompt})
    heads = dict[str, Ids](zip(prompts, encode(adapter, prompts), strict=True) if prompts else ())
    each = zip(texts, rows, strict=True)
    lengths = [shared_start(heads.get(text.prompt, ids), ids) or len(ids) for text, ids in each]
    half = len(texts) // 2 if paired else 0
    for plus, minus in zip(range(half), range(half, 2 * half), strict=True):
        if texts[plus].prompt == texts[minus].prompt and texts[plus].response:
            shared = common_start(rows[plus], rows[minus])
            lengths[plus] = lengths[minus] = min(lengths[plus], shared)
    return lengths


def common_start(a: Ids, b: Ids) -> int:
    """How many tokens two sides share. One that the other merely continues keeps its last."""
    return min(shared_start(a, b), len(a) - 1, len(b) - 1)


def shared_start(a: Sequence[object], b: Sequence[object]) -> int:
    """How many items both begin with."""
    return sum(takewhile(bool, map(eq, a, b)))


def unknown_count(adapter: Adapter, text: str, ids: Ids) -> int:
    """How many of a text's tokens stand for characters that the tokenizer lacks."""
    tokenizer = adapter.tokenizer
    if tokenizer.unk_token_id not in ids or tokenizer.unk_token == tokenizer.bos_token:
        return 0
    return ids.count(tokenizer.unk_token_id) - text.count(tokenizer.unk_token)


def _as_in_a_finished_turn(adapter: Adapter, text: Text, alone: Ids) -> Ids:
    """What closes a turn can merge with the response's last token, as "." does with a newline."""
    (whole,) = tokenize(adapter, [text + text.closing])
    count, spell = shared_start(alone, whole), adapter.tokenizer.decode
    while count < len(whole) and len(spell(whole[:count])) < len(spell(alone)):
        count += 1
    return whole[:count]


def check_fits(adapter: Adapter, text: str, length: int, room: int) -> None:
    """Raise if `length` tokens and `room` more would run past the context."""
    if length + room > adapter.n_ctx:
        size = f"{length} tokens plus {room} new ones" if room else f"{length} tokens"
        raise InputError(
            f"{brief(text)} takes {size}, past the model's limit of {adapter.n_ctx}. "
            f"Shorten it{', or ask for fewer new tokens' if room else ''}."
        )


def decode(adapter: Adapter, continuation: Ids) -> str:
    """Return the text of a continuation, without the token that ended it."""
    ended = bool(continuation) and continuation[-1] in adapter.stop_ids
    return spell(adapter, continuation[: len(continuation) - ended])


def spell(adapter: Adapter, ids: Ids) -> str:
    """Return the text of tokens that follow some others."""

    def decoded(tokens: Ids) -> str:
        return adapter.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)

    # SentencePiece drops a leading space unless something comes before it. The real context will
    # not do for that, since its last bytes would join the first of these.
    lead = () if adapter.post_norm else tokenize(adapter, ["a"])[0]
    text = decoded(lead + ids)
    if text.endswith(2 * _BROKEN):  # A character that was cut short spoils the bytes before it.
        shorter = (decoded(lead + ids[:-cut]) for cut in (1, 2, 3))
        text = next((start + _BROKEN for start in shorter if not start.endswith(_BROKEN)), text)
    return text[len(decoded(lead)) :]


def spell_each(adapter: Adapter, ids: Ids) -> list[str]:
    """Each token's text. A character of several tokens goes to the last of them."""
    strings: list[str] = []
    pending: Ids = ()
    for token in ids:
        pending += (token,)
        if pending not in adapter.spellings:
            adapter.spellings[pending] = spell(adapter, pending)
        text = adapter.spellings[pending]
        unfinished = text.endswith(_BROKEN) and len(pending) < 4
        strings.append("" if unfinished else text)
        if not unfinished:
            pending = ()
    return strings


def matches(adapter: Adapter, ids: Ids, string: str) -> list[range]:
    """The positions of the tokens that each occurrence of `string` overlaps."""
    pieces = spell_each(adapter, ids)
    if adapter.post_norm:  # GPT-1's tokens keep neither letter case nor spaces.
        string, *pieces = ("".join(text.lower().split()) for text in (string, *pieces))
    whole = "".join(pieces)
    if not string or string not in whole:
        return []
    ends = list(accumulate(map(len, pieces)))
    found = []
    for match in re.finditer(re.escape(string), whole):
        first = bisect_right(ends, match.start())
        while first and not pieces[first - 1] and not adapter.post_norm:
            first -= 1  # The first bytes of a character are spelled as nothing.
        found.append(range(first, bisect_left(ends, match.end()) + 1))
    return found


def tokens_overlapping(adapter: Adapter, text: str, ids: Ids, start: int, stop: int) -> range:
    """Where in `ids`, which a templated `text` gave, tokens overlap `text[start:stop]`."""
    before, through = tokenize(adapter, [text[:start], text[:stop]])
    whole = shared_start(through, ids)
    # A token that merges with what follows differs from the one that the text alone ends in.
    return range(shared_start(before, ids), whole + (whole < len(through)))
