"""`Tokens`: which tokens of a text are steered or read. Position 0 is its first token."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Any, ClassVar, Literal

import numpy as np
from jaxtyping import Bool

from steerlens.data.chat import ThisTurn, this_turn, turn_span
from steerlens.data.texts import Text, as_texts
from steerlens.data.tokenizing import Ids, matches, spell_each, tokens_overlapping
from steerlens.errors import InputError, brief, check_choice, check_count
from steerlens.models import Adapter

Chosen = Bool[np.ndarray, " position"]

_ELSEWHERE = "Choose other tokens, or leave this text out."


@dataclass(frozen=True)
class Tokenized:
    """A text's given tokens, of which the first `prompt_length` are its prompt."""

    adapter: Adapter
    ids: Ids
    prompt_length: int
    text: str | None = None
    generated: Ids = ()
    """What the model has written after `ids`."""

    def __str__(self) -> str:
        return brief(self.text or "".join(spell_each(self.adapter, self.ids)))


class Tokens(ABC):
    """A choice of tokens, to steer (`positions=`) or to read (`pool=`).

    Make one with `Tokens.new`, `.matching`, `.after`, `.before`, `.turn` or `.where`.
    """

    kinds: ClassVar[dict[str, type[Tokens]]] = {}
    counts_only: ClassVar[bool] = False
    """Whether the lengths of a text and its prompt are all that it looks at."""

    def __init_subclass__(cls) -> None:
        Tokens.kinds[cls.__name__] = cls

    @property
    def broad(self) -> bool:
        """Whether it names a stretch of the text, and so does not ask for a massive token in it."""
        return self != ALL and isinstance(
            self, Part | AllButFirst | New | After | Turn | Last | Answer
        )

    @staticmethod
    def new(n: int) -> Tokens:
        """The `n` positions that draw the first `n` new tokens."""
        return New(check_count("The number of new tokens", n))

    @staticmethod
    def matching(text: str | Iterable[str]) -> Tokens:
        """The tokens that overlap `text`, wherever it occurs. A list has one for each text."""
        if isinstance(text, str):
            return Matching(_check_string(text))
        return PerText(tuple(Matching(_check_string(string)) for string in as_texts(text, "word")))

    @staticmethod
    def after(text: str) -> Tokens:
        """From the last token of the first `text` on, also when the model writes it.

        In a chat, earlier turns and the system prompt do not count.
        """
        return After(_check_string(text))

    @staticmethod
    def before(text: str) -> Tokens:
        """The assistant's last turn up to where `after(text)` begins, such as its reasoning."""
        return Before(_check_string(text))

    @staticmethod
    def turn(role: Literal["system", "user", "assistant", "tool"]) -> Tokens:
        """The content of this role's last turn in a chat."""
        check_choice("role", role, ("system", "user", "assistant", "tool"))
        return Turn(role)

    @staticmethod
    def where(function: Callable[[list[str]], Any]) -> Tokens:
        """The indices, or the mask, that `function` gives for a text's token strings."""
        if not callable(function):
            raise InputError(f"Tokens.where takes a function, not {brief(function)}.")
        return Where(function)

    @abstractmethod
    def chosen(self, text: Tokenized, length: int) -> Chosen:
        """Whether each of the first `length` positions is chosen."""

    def read(self, text: Tokenized) -> Sequence[int]:
        """The positions that it reads in a whole text, where −1 is the last, as in Python."""
        count = len(text.ids)
        whole = replace(text, prompt_length=count) if isinstance(self, At | Slice) else text
        self.check_reached(whole, count)
        return np.flatnonzero(self.chosen(whole, count)).tolist()

    def check_reached(self, text: Tokenized, length: int) -> None:
        """Raise if a position that was asked for lies past the first `length`."""
        if not self.chosen(text, length).any():
            raise InputError(
                f"{self!r} is never reached in {text}, which has positions 0 to {length - 1} here. "
                + _ELSEWHERE
            )

    def to_dict(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]
        return {"kind": type(self).__name__, **values}


@dataclass(frozen=True, repr=False)
class Part(Tokens):
    name: Literal["all", "prompt", "response"]
    counts_only = True

    def chosen(self, text: Tokenized, length: int) -> Chosen:
        positions = np.arange(length)
        if self.name == "prompt":
            return positions < text.prompt_length
        # The prompt's last position draws the first new token, so a response starts there.
        return positions >= (text.prompt_length - 1 if self.name == "response" else 0)

    def __repr__(self) -> str:
        return repr(self.name)


@dataclass(frozen=True, repr=False)
class AllButFirst(Tokens):
    """Most models park a massive activation on the first token, and break if it is taken away."""

    counts_only = True

    def chosen(self, text: Tokenized, length: int) -> Chosen:
        return np.arange(length) > 0

    def check_reached(self, text: Tokenized, length: int) -> None:
        return None

    def __repr__(self) -> str:
        return "slice(1, None)"


@dataclass(frozen=True, repr=False)
class Last(Tokens):
    """What `pool="last"` reads."""

    def chosen(self, text: Tokenized, length: int) -> Chosen:
        return _mask([len(text.ids) - 1], length)

    def __repr__(self) -> str:
        return "'last'"


@dataclass(frozen=True, repr=False)
class Answer(Tokens):
    """What `pool="response"` reads: the tokens that "response" draws, or all of a plain text."""

    def chosen(self, text: Tokenized, length: int) -> Chosen:
        given = Text.of(text.text or "")
        if given.chat is not None and not given.response:
            raise InputError(
                f"{text} has no response to read. Give prompt + answer, or use pool='last'."
            )
        first = min(text.prompt_length, length - 1) if given.prompt and given.response else 0
        return np.arange(length) >= first

    def __repr__(self) -> str:
        return "'response'"


@dataclass(frozen=True, repr=False)
class Slice(Tokens):
    """Negative ends count from the prompt's end. An open end runs on through what is generated."""

    start: int | None
    stop: int | None
    step: int = 1
    counts_only = True

    def chosen(self, text: Tokenized, length: int) -> Chosen:
        start, stop = (
            end if end is None or end >= 0 else max(text.prompt_length + end, 0)
            for end in (self.start, self.stop)
        )
        return _mask(range(length)[start : stop : self.step], length)

    def __repr__(self) -> str:
        step = "" if self.step == 1 else f", {self.step}"
        return f"slice({self.start}, {self.stop}{step})"


@dataclass(frozen=True, repr=False)
class At(Tokens):
    """Negative indices count from the prompt's end."""

    indices: tuple[int, ...]
    counts_only = True

    def chosen(self, text: Tokenized, length: int) -> Chosen:
        return _mask([i if i >= 0 else text.prompt_length + i for i in self.indices], length)

    def check_reached(self, text: Tokenized, length: int) -> None:
        for index in self.indices:
            if not -text.prompt_length <= index < length:
                raise InputError(
                    f"Position {index} is never reached: {text} has positions "
                    f"{-text.prompt_length} to {length - 1} here. Choose positions within it."
                )

    def __repr__(self) -> str:
        return repr(self.indices)


@dataclass(frozen=True, repr=False)
class Masked(Tokens):
    """One text's own mask. Padding would shift it, so it must be exactly as long as the text."""

    indices: tuple[int, ...]
    length: int

    def chosen(self, text: Tokenized, length: int) -> Chosen:
        if self.length not in (text.prompt_length, len(text.ids)):
            raise InputError(
                f"The mask for {text} has {self.length} entries, but the text has "
                f"{len(text.ids)} tokens. Give each text its own mask, with any BOS and no padding."
            )
        return _mask(self.indices, length)

    def __repr__(self) -> str:
        return repr(self.indices)


@dataclass(frozen=True, repr=False)
class New(Tokens):
    count: int
    counts_only = True

    def chosen(self, text: Tokenized, length: int) -> Chosen:
        first = text.prompt_length - 1
        return _mask(range(first, min(first + self.count, length)), length)

    def __repr__(self) -> str:
        return f"Tokens.new({self.count})"


@dataclass(frozen=True, repr=False)
class Matching(Tokens):
    string: str

    def chosen(self, text: Tokenized, length: int) -> Chosen:
        if not (found := matches(text.adapter, text.ids, self.string)):
            raise InputError(f"{self!r} matches nothing in {text}. {_ELSEWHERE}")
        return _mask([position for match in found for position in match], length)

    def __repr__(self) -> str:
        return f"Tokens.matching({self.string!r})"


@dataclass(frozen=True, repr=False)
class After(Tokens):
    trigger: str

    def chosen(self, text: Tokenized, length: int) -> Chosen:
        return np.arange(length) >= self.start(text, length)

    def start(self, text: Tokenized, length: int) -> int:
        """The position that completes the trigger, or `length` if there is none."""
        ids, first = text.ids + text.generated, self._turn(text).asked
        if ids and ids[0] == text.adapter.tokenizer.bos_token_id:  # It may spell a separator.
            first = max(first, 1)
        found = matches(text.adapter, ids[first:], self.trigger)
        return first + found[0][-1] if found else length

    @staticmethod
    def _turn(text: Tokenized) -> ThisTurn:
        return this_turn(text.adapter, text.ids[: text.prompt_length], Text.of(text.text or ""))

    def is_near_the_end(self, adapter: Adapter, ids: Ids) -> bool:
        """Whether the last token may complete the trigger. A token has at least one byte."""
        return bool(matches(adapter, ids[-len(self.trigger.encode()) :], self.trigger))

    def check_reached(self, text: Tokenized, length: int) -> None:
        return None

    def __repr__(self) -> str:
        return f"Tokens.after({self.trigger!r})"


@dataclass(frozen=True, repr=False)
class Before(After):
    def chosen(self, text: Tokenized, length: int) -> Chosen:
        first = min(self._turn(text).answered, text.prompt_length - 1)
        return _mask(range(first, self.start(text, length)), length)

    def __repr__(self) -> str:
        return f"Tokens.before({self.trigger!r})"


@dataclass(frozen=True, repr=False)
class Turn(Tokens):
    role: str

    def chosen(self, text: Tokenized, length: int) -> Chosen:
        chat = Text.of(text.text or "")
        if chat.chat is None or not chat.messages:
            raise InputError(
                f"{self!r} needs a chat, and {text} has no turns. Give what chat_prompts or "
                "chat_pairs returns to steerlens's own functions, such as steerlens.generate."
            )
        if (span := turn_span(text.adapter, chat, self.role)) is None:
            raise InputError(f"{text} has no {self.role} turn. {_ELSEWHERE}")
        found = tokens_overlapping(text.adapter, chat, text.ids, *span)
        # The assistant's last turn is still open, so it takes in whatever follows.
        return _mask(range(found.start, length) if self.role == "assistant" else found, length)

    def __repr__(self) -> str:
        return f"Tokens.turn({self.role!r})"


@dataclass(frozen=True, repr=False)
class Where(Tokens):
    function: Callable[[list[str]], Any]

    def chosen(self, text: Tokenized, length: int) -> Chosen:
        strings = spell_each(text.adapter, text.ids)
        count, picked = len(strings), as_listed(self.function(strings))
        if is_mask(picked) and len(picked) == count:
            picked = np.flatnonzero(picked).tolist()
        if not picked:
            raise InputError(f"{self!r} picks nothing in {text}. {_ELSEWHERE}")
        if is_mask(picked) or not all(
            isinstance(index, Integral) and -count <= int(index) < count for index in picked
        ):
            raise InputError(
                f"{self!r} gave {brief(picked)} for the {count} tokens of {text}. It must return "
                "their indices, or a boolean for each."
            )
        return _mask([index % count for index in picked], length)

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "Where", "function": function_name(self.function)}

    def __repr__(self) -> str:
        return f"Tokens.where({function_name(self.function)})"


@dataclass(frozen=True, repr=False)
class PerText(Tokens):
    """A choice for each text of a call, in order. `texts` is a hash of those, once known."""

    choices: tuple[Tokens, ...]
    texts: str | None = None

    def chosen(self, text: Tokenized, length: int) -> Chosen:
        raise InputError(
            "These tokens are chosen for each text of a list, and this call has no such list. "
            "Give one choice for all texts."
        )

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"choices": [choice.to_dict() for choice in self.choices]}

    def __repr__(self) -> str:
        return f"a choice for each of {len(self.choices):,} texts"


@dataclass(frozen=True)
class StoredFunction:
    """Stands in for a user's function in a stored run, which holds no code."""

    name: str

    def __call__(self, *_arguments: object) -> Any:
        raise InputError(f"The function {self.name!r} was not stored. Make the Intervention anew.")


ALL, RESPONSE = Part("all"), Part("response")


def function_name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", None) or getattr(function, "name", "a function")


def as_listed(values: Any) -> list[Any]:
    """A tensor, array, iterable or single value as a plain list."""
    plain = values.tolist() if hasattr(values, "tolist") else values
    return list(plain) if isinstance(plain, Iterable) and not isinstance(plain, str) else [plain]


def is_mask(values: Sequence[object]) -> bool:
    return bool(values) and all(isinstance(value, bool | np.bool_) for value in values)


def _mask(positions: Iterable[int], length: int) -> Chosen:
    mask = np.zeros(length, bool)
    mask[[position for position in positions if 0 <= position < length]] = True
    return mask


def _check_string(text: object) -> str:
    if not (isinstance(text, str) and text):
        raise InputError(f"Tokens are found by a string that is not empty, not {brief(text)}.")
    return str(text)


Positions = Literal["all", "prompt", "response"] | int | slice | Sequence[Any] | Tokens


class OtherTexts(InputError):
    """Tokens that were chosen for each of some texts were given others."""


def as_tokens(positions: Any) -> Tokens:
    """A list of indices, or a mask, is for every text. A list of those has one for each text."""
    if isinstance(positions, Tokens):
        return positions
    if isinstance(positions, str):
        check_choice("positions", positions, ("all", "prompt", "response"))
        return Part(positions)  # type: ignore[arg-type]
    if isinstance(positions, slice):
        start, stop = (
            None if end is None else _index(end) for end in (positions.start, positions.stop)
        )
        return Slice(start, stop, check_count("A slice's step", positions.step or 1))
    listed = as_listed(positions)
    if not any(isinstance(item, Tokens | slice | Iterable) for item in listed):
        return _indices(listed)
    if len(listed) == 1:  # as for a batch of one
        return as_tokens(listed[0])
    return per_text(listed)


def per_text(choices: Iterable[Any]) -> PerText:
    def one(choice: Any) -> Tokens:
        if not isinstance(choice, Tokens | slice | str) and is_mask(mask := as_listed(choice)):
            return Masked(_indices(mask).indices, len(mask))
        return as_tokens(choice)

    return PerText(tuple(map(one, choices)))


def for_each(tokens: Tokens, count: int) -> Sequence[Tokens]:
    """The choice for each of `count` texts."""
    if not isinstance(tokens, PerText):
        return [tokens] * count
    if len(tokens.choices) != count:
        raise OtherTexts(
            f"Tokens are chosen for {len(tokens.choices):,} texts, but there are {count:,}. "
            "Give one choice for each, or one for all."
        )
    return tokens.choices


def tied_to(tokens: Tokens, texts: Sequence[str]) -> Tokens:
    """Note which texts a choice for each text is meant for, so that no others get it later."""
    if not isinstance(tokens, PerText):
        return tokens
    for_each(tokens, len(texts))
    digest = hashlib.blake2b("\0".join(texts).encode(), digest_size=8).hexdigest()
    if tokens.texts not in (None, digest):
        raise OtherTexts(
            "These tokens were chosen for each of some other texts. Choose them anew for these."
        )
    return replace(tokens, texts=digest)


def tokens_from_dict(record: Mapping[str, Any]) -> Tokens:
    """What `Tokens.to_dict` described."""
    values: dict[str, Any] = {
        name: tuple(v) if isinstance(v, list) else v for name, v in record.items()
    }
    kind = Tokens.kinds[values.pop("kind")]
    if kind is PerText:
        values["choices"] = tuple(map(tokens_from_dict, values["choices"]))
    if kind is Where:
        values["function"] = StoredFunction(values["function"])
    return kind(**values)


def _indices(listed: list[Any]) -> At:
    indices = tuple(map(_index, np.flatnonzero(listed) if is_mask(listed) else listed))
    if not indices:
        raise InputError("The positions are empty, so no token is chosen. Give at least one.")
    if len(set(indices)) < len(indices):
        raise InputError(
            f"The positions list {Counter(indices).most_common(1)[0][0]} more than once. Give each "
            "index once or, if this is a mask, make it boolean, as with mask.bool()."
        )
    return At(indices)


def _index(value: object) -> int:
    return check_count("A position", value, -(2**31))
