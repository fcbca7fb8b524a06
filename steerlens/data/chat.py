"""Writing conversations in a chat template, and finding their turns again."""

import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from jinja2 import TemplateError

from steerlens.data import Labelled, Pairs, check_pairs, texts
from steerlens.data.arguments import check_one_each
from steerlens.data.texts import Message, Text, as_messages, as_texts, is_templated
from steerlens.data.tokenizing import Ids, matches, shared_start
from steerlens.errors import InputError, ModelError, brief, check_choice
from steerlens.models import Adapter, Model, adapt

Conversation = Sequence[Mapping[str, Any]]
Data = TypeVar("Data", Pairs, Labelled)

REQUEST = "Tell me something."
_TODAY = datetime(2024, 7, 26)  # Llama 3.1's own fixed date. The real one would move every result.
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_OPENING_TAG = re.compile(r"\s*(<[^<>/]+>)")
MARK = "STEERLENSMARK"
"""Stands in for a turn's content, to see what the template writes around it."""
_TURN_MARK = "STEERLENSTURN"


def chat_prompts(
    model: Model,
    prompts: str | Conversation | Iterable[str | Conversation],
    *,
    system: str | None = None,
    prefill: str | Iterable[str] | None = None,
    **options: Any,
) -> list[str]:
    """Return each question or conversation, followed by the opening of the assistant's turn.

    A conversation that ends with the assistant's turn is left open, so that the model continues
    it, or its reasoning if that is all that it has. `prefill` begins the answer in the same way:
    one text for all prompts, or one for each.
    `options`, such as `enable_thinking=False` or `tools=`, go to the template.
    """
    adapter, options = adapt(model), _storable(options)
    chats = []
    for prompt in texts_or_conversations(prompts, "prompt"):
        if isinstance(prompt, str):
            _check_plain(adapter, prompt, options)
            chats.append([*Text.of(prompt).messages] or [{"role": "user", "content": str(prompt)}])
        else:
            chats.append(as_messages(prompt, "A conversation"))
    if prefill is not None:
        chats = _prefilled(chats, prefill)
    return [templated(adapter, _with_system(turns, system), None, options) for turns in chats]


def chat_pairs(
    model: Model,
    pairs: Data,
    *,
    request: str = REQUEST,
    system: str | tuple[str | None, str | None] | None = None,
    role: Literal["assistant", "user"] = "assistant",
    **options: Any,
) -> Data:
    """Return pairs or labelled texts as conversations, each ending with the assistant's answer.

    Args:
        request: What the user asks, where a text has no prompt of its own.
        system: One system prompt, or the positive side's and the negative side's.
        role: With "user", texts without a prompt are questions, and have no answer.
        options: For the template, such as `enable_thinking=False`.
    """
    adapter, options = adapt(model), _storable(options)
    if not isinstance(pairs, Labelled):
        check_pairs(pairs)
    check_choice("role", role, ("assistant", "user"))
    systems = [system] * 2 if isinstance(system, str | None) else list(system)
    if len(systems) != 2:
        raise InputError("system must be one text, or two: the positive side's and the other's.")
    record = {"request": request, "system": system, "role": role} | options

    def convert(text: Text, system: str | None) -> Text:
        _check_plain(adapter, text, options)
        asks = role == "user" and not text.prompt
        question = text if asks else text.prompt.strip()
        turns = list(text.messages) or [{"role": "user", "content": str(question or request)}]
        answer = None if asks else text.response.lstrip() or None
        made = templated(adapter, _with_system(turns, system), answer, options, text.reasoning)
        # A request that every text shares is not a question that any of them answers.
        made.chat, made.asked = record, bool(question)
        return made

    if isinstance(pairs, Labelled):
        if systems[0] != systems[1]:
            raise InputError("Labelled texts have no sides. Give one system prompt.")
        return pairs.with_template_groups().with_texts(convert(t, systems[0]) for t in pairs.texts)
    positive = [convert(Text.of(text), systems[0]) for text in pairs.positive]
    negative = [convert(Text.of(text), systems[1]) for text in pairs.negative]
    return pairs.with_texts(positive, negative, pairs.with_template_groups().groups)


def templated(
    adapter: Adapter,
    turns: Sequence[Message],
    answer: str | None,
    options: Mapping[str, Any],
    reasoning: Mapping[str, str] | None = None,
) -> Text:
    """The turns up to where the assistant writes next or, given its `answer`, to the end of it.

    `reasoning` has the fields in which that turn holds its thinking, as `reasoning_of` gives them.
    """
    if turns[-1]["role"] == "assistant":
        if answer is None:
            return _continued(adapter, turns, options)
        raise InputError(
            f"The conversation ends with the assistant's {brief(turns[-1]['content'])}, so no "
            "answer can follow. End it with the user's turn."
        )
    opening = render(adapter, turns, options, open_turn=True)
    if answer is None:
        return Text(opening, opening, turns, dict(options))
    frame = render(adapter, [*turns, {"role": "assistant", "content": MARK}], options)
    before, _, closing = frame.partition(MARK)
    if (written := _opening_its_reasoning(opening, before, answer)) is not None:
        return Text(written, opening, turns, dict(options))
    last = {"role": "assistant", "content": answer, **(reasoning or {})}
    whole = render(adapter, [*turns, last], options)
    if MARK not in frame or not whole.endswith(closing):
        raise ModelError("This chat template does not write an answer out. Use plain text.")
    if not whole.startswith(before):  # The answer brings its own reasoning.
        before = whole[: shared_start(whole, opening)]
    return Text(whole.removesuffix(closing), before, turns, dict(options), closing)


def conversation_text(adapter: Adapter, given: Any, options: Mapping[str, Any]) -> Text:
    """A conversation in the template. If the assistant has the last turn, that is the response."""
    turns = as_messages(given, "A conversation")
    *earlier, last = turns
    if not (earlier and last["role"] == "assistant" and last["content"]):
        return templated(adapter, turns, None, options)
    return templated(adapter, earlier, last["content"], options, texts.reasoning_of(last))


def _opening_its_reasoning(opening: str, before_answer: str, answer: str) -> str | None:
    """The text as the model would write it, if `answer` opens a tag of the template's own.

    Asked to write such an answer, a template would put an empty pair of those tags in front of it.
    """
    if not (tag := _OPENING_TAG.match(answer)):
        return None
    if opening.rstrip().endswith(tag[1]):
        return opening + answer[tag.end() :].lstrip("\n")
    unfinished = f"</{tag[1][1:]}" not in answer
    added = before_answer[shared_start(before_answer, opening) :]
    return opening + answer if unfinished and tag[1] in added else None


def _continued(adapter: Adapter, turns: Sequence[Message], options: Mapping[str, Any]) -> Text:
    """A prompt that stops where the assistant's last turn does, which may be in its reasoning."""
    *earlier, last = turns
    if not earlier or "tool_calls" in last:
        raise InputError(
            f"The assistant's {brief(last)} cannot be continued. Put the user's turn before the "
            "start of an answer, and the tool's reply after a call."
        )
    if last["content"] or not (reasoning := texts.reasoning_of(last)):
        answer = last["content"] or None
        prompt = str(templated(adapter, earlier, answer, options, texts.reasoning_of(last)))
        return Text(prompt, prompt, turns, dict(options))
    marked = {name: thoughts + MARK for name, thoughts in reasoning.items()}
    prompt, found, _ = render(adapter, [*earlier, last | marked], options).partition(MARK)
    if not found:
        raise ModelError(
            f"This chat template does not write {min(reasoning)} out. Give the reasoning as the "
            "start of the answer, as in prefill='<think>Let me see'."
        )
    return Text(prompt, prompt, turns, dict(options))


def prefixed(adapter: Adapter, text: str, prefix: str) -> Text:
    """`text` with `prefix` in its system prompt or, if it has no template, in front of it."""
    bare = Text.of(text)
    if bare.chat is None:
        return Text(f"{prefix} {bare}", f"{prefix} {bare.prompt}" if bare.prompt else "")
    turns = list(bare.messages)
    if turns[0]["role"] == "system":
        prefix = f"{turns.pop(0)['content']}\n\n{prefix}"
    return after_turns(adapter, bare, _with_system(turns, prefix))


def after_turns(adapter: Adapter, text: Text, turns: Sequence[Message]) -> Text:
    """A templated text with other turns before its response, which stays as it was written."""
    options = template_options(text)
    old, new = (templated(adapter, each, None, options) for each in (text.messages, turns))
    answered = partial(templated, adapter, answer=text.response, options=options)
    if not text.startswith(old) and text == answered(text.messages):
        return answered(turns)
    # A finished turn may begin otherwise than an open one, and so lack the end of `old`.
    kept = shared_start(old, text)
    whole = new[: len(new) - len(old) + kept] + text[kept:]
    return Text(whole, whole.removesuffix(text.response), turns, options, text.closing)


def has_template(adapter: Adapter, options: Mapping[str, Any]) -> bool:
    """Whether the model has a chat template, or the template's `options` bring one."""
    return bool(getattr(adapter.tokenizer, "chat_template", None)) or "chat_template" in options


def template_options(text: Text) -> dict[str, Any]:
    """The options that went to the template itself."""
    ours = ("request", "system", "role")
    return {name: value for name, value in (text.chat or {}).items() if name not in ours}


def _storable(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options with each function in `tools` as its schema, which a vector can record."""
    if not options.get("tools"):
        return dict(options)
    from transformers.utils import chat_template_utils as schemas

    try:
        tools = [schemas.get_json_schema(t) if callable(t) else t for t in options["tools"]]
    except (schemas.DocstringParsingException, schemas.TypeHintParsingException) as error:
        raise InputError(f"A tool needs type hints and a docstring with Args: {error}") from error
    return {**options, "tools": tools}


def texts_or_conversations(prompts: Any, what: str) -> list[Any]:
    """One question or conversation, or several, as a list of them."""
    if isinstance(prompts, Mapping) and "role" in prompts:
        raise InputError("This is one message. Put it in a list, which makes it a conversation.")
    if isinstance(prompts, str):
        return as_texts(prompts, what)
    listed = texts.as_list(prompts, f"The {what}s")
    if listed and all(isinstance(item, Mapping) for item in listed):
        return [listed]
    # Conversations are checked later, so a stand-in keeps each one's place in the count.
    as_texts(["…" if isinstance(item, list | tuple) and item else item for item in listed], what)
    return listed


def _prefilled(chats: list[list[Message]], prefill: str | Iterable[str]) -> list[list[Message]]:
    starts = as_texts(prefill, "prefill", allow_blank=True)
    if isinstance(prefill, str):
        starts *= len(chats)
    check_one_each("prefills", starts, len(chats), "prompt")
    if any(turns[-1]["role"] == "assistant" for turns in chats):
        raise InputError("A conversation ends with the assistant's turn already. Drop prefill=.")
    answers = [{"role": "assistant", "content": start} for start in starts]
    return [[*turns, answer] for turns, answer in zip(chats, answers, strict=True)]


def _with_system(turns: Sequence[Message], system: str | None) -> list[Message]:
    if system is None:
        return list(turns)
    as_texts([system], "system prompt", allow_blank=True)
    if turns[0]["role"] == "system":
        raise InputError("This conversation has a system prompt already. Leave system= out.")
    return [{"role": "system", "content": system}, *turns]


def _check_plain(adapter: Adapter, text: str, options: Mapping[str, Any]) -> None:
    frame = render(adapter, [{"role": "user", "content": MARK}], options, open_turn=True)
    opening = frame.rpartition(MARK)[2].strip()
    if is_templated(text) or (opening and opening in text):
        raise InputError(
            f"{brief(text)} is in the chat template already. Use it as it is, or give the plain "
            "question or messages."
        )


def render(
    adapter: Adapter, turns: Sequence[Message], options: Mapping[str, Any], open_turn: bool = False
) -> str:
    if not has_template(adapter, options):
        raise ModelError("This model has no chat template. Use plain text, or a chat model.")
    source = adapter.tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
    system = turns[0]["content"].strip() if turns[0]["role"] == "system" else ""
    remedy = "Put the system prompt's text in the user's turn." if system else "Check the turns."
    try:
        text = adapter.tokenizer.apply_chat_template(
            list(turns),
            tokenize=False,
            add_generation_prompt=open_turn,
            **{**options, "chat_template": _NOW.sub(lambda f: repr(_TODAY.strftime(f[2])), source)},
        )
    except (TemplateError, TypeError) as error:
        raise ModelError(f"This model's chat template refuses: {error}. {remedy}") from error
    if system not in text:
        raise ModelError(f"This model's chat template drops the system prompt. {remedy}")
    return text


class ThisTurn(NamedTuple):
    """Token positions in a prompt. Both are 0 if it is no chat."""

    asked: int = 0
    """The start of the user's last turn or, after a tool call, of the assistant's."""
    answered: int = 0
    """The start of what the assistant writes."""


_headers: WeakKeyDictionary[Adapter, dict[str, tuple[str, str]]] = WeakKeyDictionary()


def turn_span(adapter: Adapter, text: Text, role: str) -> tuple[int, int] | None:
    """Where in a templated text the content of this role's last turn lies, if it has one."""
    turns = text.messages
    numbers = [n for n, turn in enumerate(turns) if turn["role"] == role and turn["content"]]
    if role == "assistant" and len(turns) - 1 not in numbers:
        return len(text.prompt), len(text)
    return content_span(adapter, text, numbers[-1]) if numbers else None


def content_span(adapter: Adapter, text: Text, number: int) -> tuple[int, int] | None:
    """The same for one of its `messages`, if the template writes that."""
    turns, options = list(text.messages), template_options(text)
    plain = templated(adapter, turns, None, options)
    turns[number] = turns[number] | {"content": _TURN_MARK}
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


def _headers_of(adapter: Adapter, options: Mapping[str, Any]) -> tuple[str, str]:
    """What a template writes to begin the user's turn and the assistant's, or nothing."""
    turns = [{"role": role, "content": MARK} for role in ("user", "assistant", "user")]
    try:
        _, to_answer, to_question, to_open = render(adapter, turns, options, True).split(MARK)
        closings = [render(adapter, turns[:n], options).rpartition(MARK)[2] for n in (1, 2)]
    except (ModelError, ValueError):  # There is none, it takes one turn, or it drops some.
        return "", ""
    headers = to_open[: shared_start(to_answer, to_open)], to_question
    # What closes the turn before depends on whose that is. Some templates have nothing else.
    assistant, user = (
        header.removeprefix(closing.rstrip()).strip() or header.strip()
        for header, closing in zip(headers, closings, strict=True)
    )
    return user, assistant
