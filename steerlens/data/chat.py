"""Put prompts and pairs into a chat model's own template."""

import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, Literal

from jinja2 import TemplateError

from steerlens.data import Pairs, check_pairs
from steerlens.data.texts import Message, Text, as_list, as_messages, as_texts, is_templated
from steerlens.data.tokenizing import shared_start
from steerlens.errors import InputError, ModelError, brief, check_choice
from steerlens.models import Adapter, Model, adapt

Conversation = Sequence[Mapping[str, Any]]

REQUEST = "Tell me something."
_TODAY = datetime(2024, 7, 26)  # Llama 3.1's own fixed date. The real one would move every result.
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_MARK = "STEERLENSMARK"


def chat_prompts(
    model: Model,
    prompts: str | Conversation | Iterable[str | Conversation],
    *,
    system: str | None = None,
    **options: Any,
) -> list[str]:
    """Return each question or conversation, followed by the opening of the assistant's turn.

    `options`, such as `enable_thinking=False`, go to the template.
    """
    adapter = adapt(model)
    if isinstance(prompts, Mapping) and "role" in prompts:
        raise InputError("This is one message. Put it in a list, which makes it a conversation.")
    listed: list[Any] = (
        as_texts(prompts, "prompt") if isinstance(prompts, str) else as_list(prompts, "The prompts")
    )
    if listed and all(isinstance(own, Mapping) for own in listed):
        listed = [listed]
    as_texts(["…" if isinstance(own, list | tuple) and own else own for own in listed], "prompt")
    conversations = [_conversation(adapter, own, options) for own in listed]
    return [templated(adapter, _with_system(own, system), None, options) for own in conversations]


def chat_pairs(
    model: Model,
    pairs: Pairs,
    *,
    request: str = REQUEST,
    system: str | tuple[str | None, str | None] | None = None,
    role: Literal["assistant", "user"] = "assistant",
    **options: Any,
) -> Pairs:
    """Return the pairs as conversations, each ending with the assistant's answer.

    Args:
        request: What the user asks, where a text has no prompt of its own.
        system: One system prompt, or the positive side's and the negative side's.
        role: With "user", texts without a prompt are questions, and have no answer.
        options: For the template, such as `enable_thinking=False`.
    """
    adapter = adapt(model)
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
        made = templated(adapter, _with_system(turns, system), answer, options)
        # A request that every text shares is not a question that any of them answers.
        made.chat, made.asked = record, bool(question)
        return made

    sides = zip((pairs.positive, pairs.negative), systems, strict=True)
    positive, negative = ([convert(Text.of(text), own) for text in side] for side, own in sides)
    return pairs.with_texts(positive, negative, pairs.with_template_groups().groups)


def templated(
    adapter: Adapter, turns: Sequence[Message], answer: str | None, options: Mapping[str, Any]
) -> Text:
    """The turns up to where the assistant begins or, given its `answer`, up to where that ends."""
    if turns[-1]["role"] == "assistant":
        raise InputError(
            f"The conversation ends with the assistant's {brief(turns[-1]['content'])}. "
            "End it with the user's turn."
        )
    if answer is None:
        prompt = _render(adapter, turns, options, open_turn=True)
        return Text(prompt, prompt, turns, dict(options))
    whole, frame = (
        _render(adapter, [*turns, {"role": "assistant", "content": own}], options)
        for own in (answer, _MARK)
    )
    before, _, closing = frame.partition(_MARK)
    if _MARK not in frame or not whole.endswith(closing):
        raise ModelError("This chat template does not write an answer out. Use plain text.")
    if not whole.startswith(before):  # The answer brings its own reasoning, say.
        opening = _render(adapter, turns, options, open_turn=True)
        before = whole[: shared_start(whole, opening)]
    return Text(whole.removesuffix(closing), before, turns, dict(options), closing)


def instructed(adapter: Adapter, text: Text, instruction: str) -> Text:
    """A templated text again, with `instruction` added to its system prompt."""
    turns = list(text.messages)
    if turns[0]["role"] == "system":
        instruction = f"{turns.pop(0)['content']}\n\n{instruction}"
    answer = text.response or None
    return templated(adapter, _with_system(turns, instruction), answer, template_options(text))


def template_options(text: Text) -> dict[str, Any]:
    """The options that went to the template itself."""
    return {
        n: own for n, own in (text.chat or {}).items() if n not in ("request", "system", "role")
    }


def _conversation(adapter: Adapter, prompt: Any, options: Mapping[str, Any]) -> list[Message]:
    if not isinstance(prompt, str):
        return as_messages(prompt, "A conversation")
    _check_plain(adapter, prompt, options)
    return list(Text.of(prompt).messages) or [{"role": "user", "content": str(prompt)}]


def _with_system(turns: Sequence[Message], system: str | None) -> list[Message]:
    if system is None:
        return list(turns)
    as_texts([system], "system prompt", allow_blank=True)
    if turns[0]["role"] == "system":
        raise InputError("This conversation has a system prompt already. Leave system= out.")
    return [{"role": "system", "content": system}, *turns]


def _check_plain(adapter: Adapter, text: str, options: Mapping[str, Any]) -> None:
    frame = _render(adapter, [{"role": "user", "content": _MARK}], options, open_turn=True)
    opening = frame.rpartition(_MARK)[2].strip()
    if is_templated(text) or (opening and opening in text):
        raise InputError(
            f"{brief(text)} is in the chat template already. Use it as it is, or give the plain "
            "question or messages."
        )


def _render(
    adapter: Adapter, turns: Sequence[Message], options: Mapping[str, Any], open_turn: bool = False
) -> str:
    if not (getattr(adapter.tokenizer, "chat_template", None) or "chat_template" in options):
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
    except TemplateError as error:
        raise ModelError(f"This model's chat template refuses: {error}. {remedy}") from error
    if system not in text:
        raise ModelError(f"This model's chat template drops the system prompt. {remedy}")
    return text
