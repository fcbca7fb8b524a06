"""One text from a row's cells: a prompt or a conversation, and its response."""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from steerlens.data.choices import letter_in
from steerlens.data.table import Row, Table, column_key, is_blank, named, option
from steerlens.data.texts import Message, Text, as_messages
from steerlens.errors import FileError, SteerlensWarning, brief

PROMPT = ("prompt", "prompts", "question", "questions", "instruction")
CONVERSATION = ("messages", "conversation", "conversations")
TEXT = ("text", "texts", "statement", "sentence", "review", "response", "completion", "answer")

_INVISIBLE = re.compile(r"[\u00a0\u00ad\u200b\ufeff\x00]| \Z")


class Entry(NamedTuple):
    text: str
    place: str
    group: str | None


def prompt_column(table: Table, name: str | None, taken: Iterable[int]) -> int | None:
    """The column that holds the prompts, if one other than those `taken` does."""
    remedy = f"Choose the prompt's column with {option('prompt')}."
    if name is not None:
        return table.require(named(name, "prompt"), remedy)
    used = {column_key(table.columns[index]) for index in taken}
    column = table.find({*PROMPT, *CONVERSATION} - used, remedy)
    empty = column is None or all(is_blank(row.cells[column]) for row in table.rows)
    return None if empty else column


def read_entries(
    table: Table, prompt: int | None, group: str | None, values: Sequence[tuple[Row, int, object]]
) -> list[Entry]:
    """Join prompts to responses. Each of `values` is a row, a column and what it holds there."""
    parts = [_parts(table, prompt, *value) for value in values]
    # A table may hold whole texts beside their prompts.
    whole = all(text.startswith(head) and text[len(head) :].strip() for head, _, text in parts)
    factor = None if group is None else table.require(named(group, "group"), "Check the group.")
    entries = []
    for (row, *_), own in zip(values, parts, strict=True):
        label = None if factor is None else table.text(row, factor)
        place = f"{Path(table.source).name}, {row.place}"
        entries.append(Entry(_joined(*own, whole), place, label))
    _report_invisible(entries)
    return entries


def _report_invisible(entries: Iterable[Entry]) -> None:
    """Warn of characters that change a text's tokens but that its author cannot see."""
    if found := [(e, match[0]) for e in entries if (match := _INVISIBLE.search(e.text))]:
        (text, place, _), character = found[0]
        what = "ends with a space" if character == " " else f"has an invisible {character!r}"
        others = f" (and {len(found) - 1:,} more like it)" * (len(found) > 1)
        warnings.warn(
            f"{place}{others}: {brief(text)} {what}, which changes its "
            "tokens. It is kept; edit the file if that is not meant.",
            SteerlensWarning,
            stacklevel=4,
        )


def _parts(
    table: Table, prompt: int | None, row: Row, column: int, value: object
) -> tuple[str, list[Message], str]:
    """The prompt as plain text and as turns, and the response, which a bare question lacks."""

    def turns(column: int, value: object, role: str) -> list[Message]:
        if isinstance(value, list | Mapping) and value:
            return as_messages(value, f"{table.source}, {row.place}", FileError)
        return [{"role": role, "content": table.text(row, column, value)}]

    asks = prompt is None and column_key(table.columns[column]) in PROMPT
    own = turns(column, value, "user" if asks else "assistant")
    if prompt is not None and all(turn["role"] != "user" for turn in own):
        own = turns(prompt, row.cells[prompt], "user") + own
    reply = (own.pop()["content"] or "") if own[-1]["role"] == "assistant" else ""
    return "\n".join(turn["content"] for turn in own if turn["content"]), own, reply


def _joined(prompt: str, turns: list[Message], reply: str, whole: bool) -> str:
    if not turns:
        return reply
    reply = reply.rstrip() if letter_in(reply) else reply
    spaced = not reply or prompt[-1:].isspace() or reply[0].isspace()
    text = reply if whole else prompt + " " * (not spaced) + reply
    # The joining whitespace goes with the response, since tokenizers attach it to the next word.
    return Text(text, prompt.rstrip(), turns)
