"""A local chat model as a scorer."""

import os
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from steerlens.data.chat import chat_prompts
from steerlens.data.texts import as_texts
from steerlens.data.tokenizing import Ids, encode, tokenize
from steerlens.engine import Request, in_order, likelihoods, run
from steerlens.errors import ModelError, brief
from steerlens.evaluation.scoring.scorer import Scorer, Scores
from steerlens.files import PathLike
from steerlens.models import Adapter, Model, adapt, load_model

_FORM = "Prompt: {prompt}\nResponse: {text}\n\n{question} Answer yes or no."
_LEAST_ANSWERED = 0.1  # SmolLM2-135M-Instruct, a weak judge, gives the two words 0.4 to 0.7.


def judge(model: Model | PathLike, question: str, *, name: str = "judge") -> Scorer:
    """A chat model's probability of "yes", against "no", to `question` about a prompt and text.

    `model` is a model, or a name for `load_model`. Its attachments do not apply.
    """
    adapter = adapt(load_model(model) if isinstance(model, str | os.PathLike) else model)
    (question,) = as_texts([question], "question")
    yes = {ids[0] for ids in tokenize(adapter, ["yes", "Yes"])}
    no = {ids[0] for ids in tokenize(adapter, ["no", "No"])}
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
        probs = np.exp(_next_token_log_probs(adapter, rows, answers))
        answered = probs.sum(axis=1)
        if answered.min() < _LEAST_ANSWERED:
            raise ModelError(
                f'This judge gives "yes" and "no" only {answered.min():.2g} of its probability for '
                f"{brief(texts[answered.argmin()])}, so their ratio means nothing. A reasoning "
                "model begins by thinking: use one that answers at once, and a yes-or-no question."
            )
        return probs[:, : len(yes)].sum(axis=1) / answered

    ask("", "")  # A model without a chat template fails here.
    return Scorer(name, score, about=f"{adapter.name}'s answer to {question!r}")


def _next_token_log_probs(
    adapter: Adapter, rows: Sequence[Ids], tokens: Sequence[int]
) -> Float[np.ndarray, "row token"]:
    requests = [Request(ids, continuation=(token,)) for ids in rows for token in tokens]
    measured = in_order(run(adapter, requests, likelihoods()))
    return np.reshape([found.log_probs[0] for found in measured], (len(rows), len(tokens)))
