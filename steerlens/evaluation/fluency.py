"""The NLL of generated texts under a second model, which reads a chat in its own template."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from steerlens.data.chat import chat_prompts, template_options
from steerlens.data.texts import Text, is_templated, shown
from steerlens.data.tokenizing import encode_continuations
from steerlens.engine import mean_nll
from steerlens.evaluation.scoring.scorer import Scores
from steerlens.models import Adapter
from steerlens.storage.manifest import Manifest


def prompt_facts(prompts: Iterable[str]) -> dict[str, dict[str, Any]]:
    """For each prompt that stands for a conversation: its question, and how to template it anew."""
    return {
        str(prompt): {"question": shown(prompt), "chat": _chat(Text.of(prompt))}
        for prompt in prompts
        if shown(prompt) != prompt
    }


def lacks_chat(facts: Mapping[str, Any]) -> bool:
    """Whether version 2 stored these facts. It gave the second model the bare question."""
    return "chat" not in facts


def second_nll(second: Adapter, rows: pd.DataFrame, manifest: Manifest) -> Scores:
    """Each row's mean NLL a token, or NaN for a text without tokens."""
    asked = rows["prompt"].tolist()
    prompts = {prompt: _as_read_by(second, prompt, manifest) for prompt in set(asked)}
    space = " " if manifest.model.architecture == "openai-gpt" else ""  # Its tokens carry none.
    starts, ends = encode_continuations(
        second, [prompts[prompt] for prompt in asked], [space + text for text in rows["text"]]
    )
    kept = [index for index, ids in enumerate(ends) if ids]
    losses = np.full(len(rows), np.nan)
    losses[kept] = mean_nll(second, [starts[i] for i in kept], [ends[i] for i in kept])
    return losses


def _chat(prompt: Text) -> dict[str, Any] | None:
    if not is_templated(prompt):
        return None
    options = template_options(prompt)
    options.pop("chat_template", None)
    chat = {"messages": prompt.messages, "options": options}
    return json.loads(json.dumps(chat, default=str))


def _as_read_by(second: Adapter, prompt: str, manifest: Manifest) -> str:
    if (facts := manifest.facts.get(prompt)) is None:
        return prompt
    lone_question = {"messages": [{"role": "user", "content": facts["question"]}], "options": {}}
    chat = facts.get("chat", lone_question)
    if chat is None or not second.tokenizer.chat_template:
        return facts["question"]
    return chat_prompts(second.model, [chat["messages"]], **chat["options"])[0]
