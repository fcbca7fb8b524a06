"""A local chat model as a scorer."""

import os

import numpy as np
from scipy.special import softmax

from steerlens.data.chat import chat_prompts
from steerlens.data.texts import as_texts
from steerlens.data.tokenizing import encode, tokenize
from steerlens.engine import Engine, Request
from steerlens.engine.engine import in_order
from steerlens.errors import ModelError
from steerlens.evaluation.scoring.scorer import Scorer, Scores
from steerlens.files import PathLike
from steerlens.models import Model, adapt, load_model

_FORM = "Prompt: {prompt}\nResponse: {text}\n\n{question} Answer yes or no."


def judge(model: Model | PathLike, question: str, *, name: str = "judge") -> Scorer:
    """A chat model's probability of "yes", against "no", to `question` about a prompt and text.

    `model` is a TransformerLens model, or a name for `load_model`. Its attachments do not apply.
    """
    adapter = adapt(load_model(model) if isinstance(model, str | os.PathLike) else model)
    (question,) = as_texts([question], "question")
    yes, no = ({ids[0] for ids in tokenize(adapter, [w, w.title()])} for w in ("yes", "no"))
    if yes & no:
        raise ModelError('This model begins "yes" and "no" with one token. Use another as judge.')
    answers, special = [*yes, *no], adapter.tokenizer.get_added_vocab()

    def ask(prompt: str, text: str) -> str:
        asked = _FORM.format(prompt=prompt, text=text.strip(), question=question)
        for token in filter(str.strip, special):  # What is being judged must not end the turn.
            asked = asked.replace(token, f"{token[:1]} {token[1:]}")
        turns = [{"role": "user", "content": asked}]
        return chat_prompts(adapter.model, turns, enable_thinking=False)[0]

    def score(prompts: list[str], texts: list[str]) -> Scores:
        rows = encode(adapter, list(map(ask, prompts, texts)), room=1)
        requests = [Request(ids, continuation=(token,)) for ids in rows for token in answers]
        found = [own.log_probs[0] for own in in_order(Engine(adapter, requests).likelihoods())]
        return softmax(np.reshape(found, (len(rows), -1)), 1)[:, : len(yes)].sum(1)

    ask("", "")  # A model without a chat template fails here.
    return Scorer(name, score, about=f"{adapter.name}'s answer to {question!r}")
