"""One text from a row's cells: a prompt or a conversation, and its response."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from steerlens.data.arguments import letter_in
from steerlens.data.tables import Row, Table, column_key, is_blank, named, option
from steerlens.data.texts import Message, Text, as_messages, reasoning_of
from steerlens.errors import FileError, brief, listing, warn

PROMPT = ("prompt", "prompts", "question", "questions", "instruction")
CONVERSATION = ("messages", "conversation", "conversations")
TEXT = ("text", "texts", "statement", "sentence", "review", "response", "completion", "answer")

_PARTS = {"premise", "passage", "context", "input", "paragraph", "article", "story", "hypothesis"}
_SPEAKERS = {
    "system": ("system", "system_prompt"),
    "user": (*PROMPT, *CONVERSATION),
    "assistant": TEXT,
}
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
    if column is None or not _is_used(table, column):
        return None
    check_whole_question(table, column, taken, "prompt")
    return column


def check_whole_question(table: Table, column: int, taken: Iterable[int], flag: str) -> None:
    """Raise if a column that is not read is a part of the questions, as a passage is."""
    for other, name in enumerate(table.columns):
        if other not in (column, *taken) and column_key(name) in _PARTS and _is_used(table, other):
            parts = [f"{{{name}}}", f"{{{(own := table.columns[column])}}}"]
            template = " ".join(parts[::-1] if column_key(name) == "input" else parts)
            raise FileError(
                f"{table.source}: {brief(name)} seems to be a part of each question. Say how they "
                f'join, as in {flag}="{template}", or leave it out with {flag}="{own}".'
            )


def _is_used(table: Table, column: int) -> bool:
    return not all(is_blank(row.cells[column]) for row in table.rows)


def read_entries(
    table: Table,
    prompt: int | None,
    group: str | None,
    values: Sequence[tuple[Row, int, object]],
    role: str = "assistant",
) -> list[Entry]:
    """Join prompts to responses. Each of `values` is a row, a column and what it holds there.

    `role` is the speaker of a value that is a bare text.
    """
    conversations = [_conversation(table, prompt, *value, role) for value in values]
    parts = list(map(_parts, conversations))
    # A table may hold whole texts beside their prompts.
    whole = all(text.startswith(head) and text[len(head) :].strip() for head, _, text in parts)
    factor = None if group is None else table.require(named(group, "group"), "Check the group.")
    entries = []
    for (row, *_), (*_, last), (head, turns, reply) in zip(
        values, conversations, parts, strict=True
    ):
        label = None if factor is None else table.text(row, factor)
        place = f"{Path(table.source).name}, {row.place}"
        text = _joined(head, turns, reply, whole)
        if reasoning := reasoning_of(last):
            text = Text.of(text)
            text.reasoning = reasoning
        entries.append(Entry(text, place, label))
    _report_invisible(entries)
    return entries


def read_questions(table: Table, column: int) -> list[str]:
    """A column of prompts. A conversation is kept up to its last answer."""
    entries = []
    for row, _, cell in table.values(column):
        asked = _after_system(table, row, _turns(table, row, column, cell, "user"))
        alone = _turns(table, row, column, cell, "assistant")
        head, turns, reply = _parts(asked if asked[1:] else alone)
        text = Text(head.rstrip(), head.rstrip(), turns) if turns else reply
        entries.append(Entry(text, f"{Path(table.source).name}, {row.place}", None))
    _report_invisible(entries)
    return [entry.text for entry in entries]


def _report_invisible(entries: Iterable[Entry]) -> None:
    """Warn of characters that change a text's tokens but that its author cannot see."""
    found = [(entry, match[0]) for entry in entries if (match := _INVISIBLE.search(entry.text))]
    if found:
        (text, place, _), character = found[0]
        what = "ends with a space" if character == " " else f"has an invisible {character!r}"
        others = f" (and {len(found) - 1:,} more like it)" if len(found) > 1 else ""
        warn(
            f"{place}{others}: {brief(text)} {what}, which changes its "
            "tokens. It is kept; edit the file if that is not meant.",
            stacklevel=4,
        )


def _conversation(
    table: Table, prompt: int | None, row: Row, column: int, value: object, role: str
) -> list[Message]:
    """A value's turns, after those of the row's prompt unless it has a question of its own."""
    turns = _turns(table, row, column, value, role)
    if "tool_calls" in turns[-1]:
        raise FileError(
            f"{table.source}, {row.place}: the answer is a tool call, which has no text to read. "
            "Write the call out as the answer's content, or delete the entry."
        )
    if prompt is not None and all(turn["role"] != "user" for turn in turns):
        turns = _turns(table, row, prompt, row.cells[prompt], "user") + turns
    return _after_system(table, row, turns)


def _after_system(table: Table, row: Row, turns: list[Message]) -> list[Message]:
    """A question follows the row's system prompt, if there is a column for one."""
    column = table.find(_SPEAKERS["system"], "Keep one.")
    if column is None or is_blank(row.cells[column]) or turns[0]["role"] != "user":
        return turns
    return [{"role": "system", "content": table.text(row, column)}, *turns]


def _turns(table: Table, row: Row, column: int, value: object, role: str) -> list[Message]:
    """A text, some messages, or an object with the fields that a table would have as columns."""
    if isinstance(value, Mapping) and (turns := _nested_turns(table, row, column, value)):
        return turns
    if isinstance(value, list | Mapping) and value:
        return as_messages(value, f"{table.source}, {row.place}", FileError)
    return [{"role": role, "content": table.text(row, column, value)}]


def _nested_turns(table: Table, row: Row, column: int, fields: Mapping) -> list[Message]:
    if {"role", "from"} & fields.keys():  # one message
        return []
    where, turns = f"{table.source}, {row.place}", []
    for role, names in _SPEAKERS.items():
        found = [name for name in fields if column_key(name) in names]
        if len(found) > 1:
            raise FileError(f"{where} has rival fields {listing(found)}. Keep one.")
        if found and not (role == "system" and is_blank(fields[found[0]])):
            turns += _turns(table, row, column, fields[found[0]], role)
    known = {name for names in _SPEAKERS.values() for name in names}
    unread = [name for name in fields if column_key(name) not in known]
    if turns and turns[-1]["role"] != "assistant" and unread:
        raise FileError(
            f"{where} has no response, unless that is {listing(unread)}. Call it 'response', "
            "or delete those fields."
        )
    return turns


def _parts(turns: list[Message]) -> tuple[str, list[Message], str]:
    """The prompt as plain text and as turns, and the response, which a bare question lacks."""
    reply = ""
    if turns[-1]["role"] == "assistant":
        turns, reply = turns[:-1], turns[-1]["content"] or ""
    return "\n".join(turn["content"] for turn in turns if turn["content"]), turns, reply


def _joined(prompt: str, turns: list[Message], reply: str, whole: bool) -> str:
    if not turns:
        return reply
    reply = reply.rstrip() if letter_in(reply) else reply
    spaced = not reply or prompt[-1:].isspace() or reply[0].isspace()
    separator = "" if spaced else " "
    text = reply if whole else prompt + separator + reply
    # The joining whitespace goes with the response, since tokenizers attach it to the next word.
    return Text(text, prompt.rstrip(), turns)
