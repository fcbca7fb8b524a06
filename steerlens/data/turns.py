"""Where the turns of a conversation lie, once a chat template has written it."""

from collections.abc import Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from steerlens.data.chat import MARK, has_template, render, template_options, templated
from steerlens.data.texts import Text
from steerlens.data.tokenizing import Ids, matches, shared_start
from steerlens.errors import ModelError
from steerlens.models import Adapter

_TURN_MARK = "STEERLENSTURN"


class _Headers(NamedTuple):
    """What a template writes to begin each role's turn. Empty if it has no such thing."""

    user: str = ""
    assistant: str = ""


class ThisTurn(NamedTuple):
    """Token positions in a prompt. Both are 0 if it is no chat."""

    asked: int = 0
    """The start of the user's last turn or, after a tool call, of the assistant's."""
    answered: int = 0
    """The start of what the assistant writes."""


_headers: WeakKeyDictionary[Adapter, dict[str, _Headers]] = WeakKeyDictionary()


def turn_span(adapter: Adapter, text: Text, role: str) -> tuple[int, int] | None:
    """Where in a templated text the content of this role's last turn lies, if it has one."""
    turns = list(text.messages)
    numbers = [n for n, turn in enumerate(turns) if turn["role"] == role and turn["content"]]
    if role == "assistant" and len(turns) - 1 not in numbers:
        return len(text.prompt), len(text)
    if not numbers:
        return None
    options = template_options(text)
    plain = templated(adapter, turns, None, options)
    turns[numbers[-1]] = turns[numbers[-1]] | {"content": _TURN_MARK}
    # The content itself is not looked for, since a template may trim it or escape it.
    before, found, after = templated(adapter, turns, None, options).partition(_TURN_MARK)
    stop = len(plain) - shared_start(plain[::-1], after[::-1])
    return (shared_start(plain, before), stop) if found else None


def this_turn(adapter: Adapter, prompt: Ids, text: Text) -> ThisTurn:
    """Found from the tokens, since a hook sees nothing else. `text` may bring its own template."""
    options = template_options(text)
    known = _headers.setdefault(adapter, {})
    if (key := repr(options)) not in known:
        known[key] = _headers_of(adapter, options)
    questions, answers = (matches(adapter, prompt, header) for header in known[key])
    if not answers:
        return ThisTurn()
    *earlier, last = answers
    asked = max((found.start for found in questions if found.start < last.start), default=0)
    is_answered = bool(earlier) and earlier[-1].start > asked
    return ThisTurn(last.start if is_answered else asked, last.stop)


def _headers_of(adapter: Adapter, options: Mapping[str, Any]) -> _Headers:
    if not has_template(adapter, options):
        return _Headers()
    turns = [{"role": role, "content": MARK} for role in ("user", "assistant", "user")]
    try:
        _, to_answer, to_question, to_open = render(adapter, turns, options, True).split(MARK)
        closings = [render(adapter, turns[:n], options).rpartition(MARK)[2] for n in (1, 2)]
    except (ModelError, ValueError):  # It takes only one turn, or does not write them all.
        return _Headers()
    headers = to_open[: shared_start(to_answer, to_open)], to_question
    # What closes the turn before depends on whose that is. Some templates have nothing else.
    assistant, user = (
        header.removeprefix(closing.rstrip()).strip() or header.strip()
        for header, closing in zip(headers, closings, strict=True)
    )
    return _Headers(user, assistant)
