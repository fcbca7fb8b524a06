"""Texts that remember their parts until they are tokenized, and checks on lists of texts."""

import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, Self

from steerlens.errors import InputError, brief

Message = dict[str, Any]
"""One turn of a conversation: a `role` and its `content`."""

_FILE_NAME = re.compile(r"[^\n]{1,200}\.(txt|csv|tsv|jsonl?|parquet|xlsx)", re.IGNORECASE)
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}  # ShareGPT's and Gemini's
_REASONING = ("reasoning_content", "thinking", "reasoning")
_MAX_CHARACTERS = 5_000_000
_SURROGATE = re.compile("[\ud800-\udfff]")


class Text(str):
    """A string made of a prompt and a response. Either may be empty.

    Attributes:
        prompt: The start of the string, which is not the response.
        messages: The turns that the prompt stands for, if it is a conversation.
        chat: The options with which a chat template wrote the string. None for plain text.
        closing: What that template puts after the response. It is not in the string.
        reasoning: The fields in which the response's turn has its thinking, until it is templated.
        asked: False if the user's turn was supplied, because the data had none.
    """

    prompt: str
    messages: tuple[Message, ...]
    chat: Mapping[str, Any] | None
    closing: str
    asked: bool = True
    reasoning: Mapping[str, str] | None = None

    def __new__(
        cls,
        text: str,
        prompt: str = "",
        messages: Sequence[Message] = (),
        chat: Mapping[str, Any] | None = None,
        closing: str = "",
    ) -> Self:
        made = super().__new__(cls, text)
        vars(made).update(prompt=str(prompt), messages=tuple(messages), chat=chat, closing=closing)
        return made

    @classmethod
    def of(cls, text: str) -> Self:
        return text if isinstance(text, cls) else cls(text)

    def __add__(self, more: str) -> str:
        """`prompt + answer` still knows where its prompt ends."""
        if not (self.prompt and isinstance(more, str)):
            return super().__add__(more)
        return self._with_string(super().__add__(more))

    @property
    def response(self) -> str:
        return self[len(self.prompt) :]

    @property
    def question(self) -> str:
        """What the user last asked, without any markup. Empty if the data had no question."""
        if not self.asked:
            return ""
        turns = [turn["content"] for turn in self.messages if turn["role"] == "user"]
        return (turns[-1] if turns else self.prompt).strip()

    @property
    def system(self) -> str:
        """Its system prompt, or the empty string."""
        return "".join(turn["content"] for turn in self.messages if turn["role"] == "system")

    @property
    def conversation(self) -> list[Message]:
        """Its `messages`, followed by any response as the assistant's turn."""
        answer = {"role": "assistant", "content": self.response.lstrip(), **(self.reasoning or {})}
        return [*self.messages, answer] if self.response or self.reasoning else [*self.messages]

    def without(self, suffix: str) -> "Text":
        """The same text, stopping short of `suffix` if it ends with that."""
        if not (suffix and self.response.endswith(suffix)):
            return self
        return self._with_string(self.removesuffix(suffix))

    def _with_string(self, string: str) -> "Text":
        made = Text(string)
        vars(made).update(vars(self), closing="")
        return made


def reasoning_of(turn: Message) -> dict[str, str]:
    return {name: turn[name] for name in _REASONING if turn.get(name)}


def is_templated(text: str) -> bool:
    """Whether a chat template wrote `text`, with every special token that it needs."""
    return isinstance(text, Text) and text.chat is not None


def shown(prompt: str) -> str:
    """A prompt as tables and scorers see it: the user's question, if it is a conversation."""
    return prompt.question if isinstance(prompt, Text) and prompt.messages else str(prompt)


def as_list(values: Any, what: str) -> list[Any]:
    """Return `values` as a list, refusing what would iterate over the wrong things."""
    if hasattr(values, "columns") or hasattr(values, "column_names"):
        remedy = "Give one column of it, as in table['prompt']."
    elif isinstance(values, Mapping):
        remedy = "Give the list inside it, or its .values()."
    elif isinstance(values, os.PathLike):
        remedy = "Read the file with steerlens.read_prompts(path) or Pairs.read(path)."
    elif isinstance(values, str | bytes) or not isinstance(values, Iterable):
        remedy = "Put a single one in a list, and open files with Pairs.read."
    else:
        return sorted(values, key=str) if isinstance(values, Set) else list(values)
    raise InputError(
        f"{what} must be a list, not {type(values).__name__} {brief(values)}. {remedy}"
    )


def as_texts(texts: str | Iterable[str], what: str, *, allow_blank: bool = False) -> list[str]:
    """Return one text or several as a list, refusing what is not text."""
    if isinstance(texts, str) and not allow_blank and names_a_file(texts):
        raise InputError(
            f"{brief(texts)} is a file's name. Read it with steerlens.read_prompts(path), "
            f"or put it in a list if it really is the {what}."
        )
    listed = [texts] if isinstance(texts, str) else as_list(texts, f"The {what}s")
    if not listed:
        raise InputError(f"There are no {what}s. Give at least one.")
    for number, text in enumerate(listed, 1):
        if not isinstance(text, str):
            message = f"The {what}s must be strings, but number {number} is {brief(text)}."
            if isinstance(text, Mapping | list):
                message += " Pass conversations through chat_prompts."
            raise InputError(message)
        if not (allow_blank or text.strip()):
            raise InputError(f"The {what} at number {number} is empty. Remove it or give it text.")
        check_whole(text, f"The {what} at number {number}")
    return listed


def as_continuations(continuations: str | Iterable[str], count: int) -> list[str]:
    endings = as_texts(continuations, "continuation", allow_blank=True)
    if len(endings) != count:
        raise InputError(
            f"There are {count} prompts but {len(endings)} continuations. Give one for each."
        )
    return endings


def as_messages(value: Any, where: str, error: type[InputError] = InputError) -> list[Message]:
    """Return a conversation in OpenAI's or ShareGPT's form, or one turn, in the first form."""
    turns = []
    for given in [value] if isinstance(value, Mapping) else value:
        # A table gives every turn the fields of all the others, as None.
        fields = given.items() if isinstance(given, Mapping) else ()
        turn = {name: field for name, field in fields if field is not None}
        role = turn.pop("from", turn.get("role"))
        content = _joined_parts(turn.pop("value", turn.get("content")))
        only_calls = content is None and "tool_calls" in turn
        if content is None and reasoning_of(turn) and not only_calls:
            content = ""
        if not (isinstance(role, str) and (isinstance(content, str) or only_calls)):
            raise error(
                f"{where}: {brief(given)} is not a message. Make it one text, or a list of "
                'messages such as {"role": "user", "content": "Hello."}.'
            )
        check_whole(content or "", where, error)
        role = unicodedata.normalize("NFKC", role).strip(" \t\n.:").lower()
        turns.append(turn | {"role": _ROLES.get(role, role), "content": content})
    return turns


def _joined_parts(content: Any) -> Any:
    """A list of parts as one string, if every part is text. Anything else is left as it is."""
    if not (isinstance(content, list) and all(isinstance(part, Mapping) for part in content)):
        return content
    texts: list[Any] = [part.get("text", part.get("value")) for part in content]
    all_text = all("text" in part.get("type", "text") for part in content)
    return "".join(texts) if all_text and all(isinstance(text, str) for text in texts) else content


def check_whole(text: str, where: str, error: type[InputError] = InputError) -> None:
    """Raise if `text` is huge, or has half of a surrogate pair. No tokenizer takes either."""
    if len(text) > _MAX_CHARACTERS:
        raise error(f"{where} is past the limit of {_MAX_CHARACTERS:,} characters. Split it.")
    if half := _SURROGATE.search(text):
        raise error(
            f"{where} has {half[0]!a}, which is half of a character such as an emoji. "
            "Complete it or delete it."
        )


def names_a_file(text: str) -> bool:
    return bool(_FILE_NAME.fullmatch(text)) and (" " not in text or os.path.isfile(text))  # noqa: PTH113
