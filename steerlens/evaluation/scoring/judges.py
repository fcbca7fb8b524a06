"""A chat model as a scorer: local or hosted, for yes or no or for a grade."""

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from steerlens.data.chat import chat_prompts
from steerlens.data.texts import as_texts
from steerlens.data.tokenizing import Ids, encode, tokenize
from steerlens.engine import Batch, Read, Request, in_order, run
from steerlens.errors import InputError, ModelError, brief
from steerlens.evaluation.scoring.scorer import Scorer, Scores
from steerlens.files import PathLike
from steerlens.models import Model, adapt, load_model

QUESTIONS = {
    "coherence": "How coherent is the response, whatever it says? Nonsense and loops are not.",
    "relevance": "How far does the response address the prompt?",
}
_FORM = "<prompt>\n{prompt}\n</prompt>\n<response>\n{text}\n</response>\n\n{question} {how}"
_MARKUP = re.compile(r"<|\[(?=/?[A-Z_]+\])")  # as in <|im_end|> and [/INST]
# The probability that the answers must have. SmolLM2-135M gives yes and no 0.4 to 0.7.
_LEAST_YES_OR_NO, _LEAST_GRADES = 0.1, 0.25
_YES_OR_NO = {"yes": 1, "Yes": 1, "no": 0, "No": 0}
_TOP_TOKENS, _WORKERS, _MOST_GRADES, _FEW = 20, 8, 101, 4

Chances = Mapping[str, float]
"""The probability of each answer."""
Ask = Callable[[list[str]], Iterator[tuple[int, Chances]]]
"""Yields the index of each question that was answered, before it raises for any other."""


@dataclass(frozen=True)
class Judge(Scorer):
    midpoint: float
    """The score from which a text passes."""


def judge(
    model: Model | PathLike,
    question: str,
    *,
    scale: tuple[int, int] | None = None,
    client: Any = None,
    name: str | None = None,
    **loading: Any,
) -> Judge:
    """A chat model's probability of "yes", against "no", to `question` about a prompt and text.

    A text that it answers in neither way gets NaN.

    Args:
        model: A model, whose attachments do not apply, or a name for `load_model`.
        question: Your own, or "coherence" or "relevance", which are graded from 0 to 100.
        scale: Ask for a whole number in this range, and give the expected one.
        client: Your own OpenAI-compatible client. `model` is then a hosted model's name.
        loading: For `load_model`, such as `device` and `dtype`.
    """
    (question,) = as_texts([question], "question")
    if question in QUESTIONS:
        name, question, scale = name or question, QUESTIONS[question], scale or (0, 100)
    values, how = (_YES_OR_NO, "Answer yes or no.") if scale is None else _grades(scale)
    if client is not None:
        ask, who = _hosted(client, str(model), values), str(model)
    else:
        local = load_model(model, **loading) if isinstance(model, str | os.PathLike) else model
        ask, who = _local(local, list(values)), adapt(local).name or "the model"
    least, given = _LEAST_YES_OR_NO if scale is None else _LEAST_GRADES, dict[str, float]()

    def expected(chances: Chances) -> float:
        total, weighted = sum(chances.values()), sum(values[a] * p for a, p in chances.items())
        return weighted / total if total >= least else math.nan

    def score(prompts: list[str], texts: list[str]) -> Scores:
        quoted = ([_MARKUP.sub("‹", part).strip() for part in each] for each in (prompts, texts))
        asked = [
            _FORM.format(prompt=prompt, text=text, question=question, how=how)
            for prompt, text in zip(*quoted, strict=True)
        ]
        new = [each for each in dict.fromkeys(asked) if each not in given or client is None]
        try:
            for index, chances in ask(new):
                given[new[index]] = expected(chances)
        except BaseException as error:  # What was paid for goes with it.
            vars(error)["scores"] = {n: given[q] for n, q in enumerate(asked) if q in given}
            raise
        if len(given) >= _FEW and all(map(math.isnan, given.values())):
            raise ModelError(
                f"This judge does not begin with an answer, as for {brief(texts[0])}. A reasoning "
                "model begins by thinking: use one that answers at once."
            )
        return np.array([given[each] for each in asked])

    about, midpoint = f"{who}'s answer to {question!r}", float(np.mean(list(values.values())))
    return Judge(name or "judge", score, midpoint, about=about, may_abstain=True)


def _grades(scale: Any) -> tuple[dict[str, int], str]:
    low, high = scale if np.shape(scale) == (2,) else (0, 0)
    if not ({type(low), type(high)} == {int} and 0 <= low < high < low + _MOST_GRADES):
        raise InputError(f"scale must be two whole numbers, such as (0, 100), not {brief(scale)}.")
    how = f"Answer with one whole number from {low} (not at all) to {high} (fully)"
    return {str(grade): grade for grade in range(low, high + 1)}, f"{how}, and nothing else."


def _local(model: Model, answers: Sequence[str]) -> Ask:
    """Exact, also where a grade is several tokens."""
    adapter = adapt(model)
    tokenizer = adapter.tokenizer
    spellings = dict(zip(tokenize(adapter, list(answers)), answers, strict=True))
    if len(set(spellings)) < len({answer.lower() for answer in answers}):
        raise ModelError("This model spells different answers alike. Use another as judge.")
    for answer in answers:  # SentencePiece has each word with a space before it, and without.
        for token in tokenizer.convert_tokens_to_ids([answer, f"▁{answer}"]):
            if token not in (None, tokenizer.unk_token_id):
                spellings[token,] = answer
    starts = sorted({ids[:count] for ids in spellings for count in range(len(ids))})
    tokens = sorted({token for ids in spellings for token in ids})
    special = [token for token in tokenizer.get_added_vocab() if len(token.strip()) > 1]
    chat_prompts(model, "?")  # A model without a chat template fails here.

    def take(batch: Batch) -> Any:
        (logits,) = batch.logits(batch.tips(np.arange(len(batch.requests))))
        return logits.values().float().softmax(-1)[:, tokens].tolist()

    def chances(rows: Sequence[Sequence[float]]) -> Chances:
        after = dict(zip(starts, (dict(zip(tokens, r, strict=True)) for r in rows), strict=True))
        begun = {ids: math.prod(after[ids[:n]][t] for n, t in enumerate(ids)) for ids in spellings}
        found = dict.fromkeys(answers, 0.0)
        for ids, chance in begun.items():
            found[spellings[ids]] += chance
            if ids[:-1] in spellings:  # An 8 that goes on to 85 is no 8.
                found[spellings[ids[:-1]]] -= chance
        return found

    def ask(questions: list[str]) -> Iterator[tuple[int, Chances]]:
        for token in special:  # What is being judged must not end the turn.
            questions = [each.replace(token, f"{token[0]} {token[1:]}") for each in questions]
        chats = chat_prompts(model, questions, enable_thinking=False)
        rows: list[Ids] = encode(adapter, chats, room=max(map(len, spellings)))
        requests = [Request(ids + start) for ids in rows for start in starts]
        found = in_order(run(adapter, requests, Read(take, logits=True)))
        for index in range(len(rows)):
            yield index, chances(found[index * len(starts) : (index + 1) * len(starts)])

    return ask


def _hosted(client: Any, model: str, values: Mapping[str, int]) -> Ask:
    """From the likeliest first tokens, several requests at a time, with the client's retries."""
    options = {"max_tokens": 4, "temperature": 0, "logprobs": True, "top_logprobs": _TOP_TOKENS}

    def chances(question: str) -> Chances:
        messages = [{"role": "user", "content": question}]
        reply = client.chat.completions.create(model=model, messages=messages, **options)
        (choice,) = reply.choices
        if choice.message.content and not (choice.logprobs and choice.logprobs.content):
            raise ModelError(f"{model} gives no log-probabilities. Use a judge that does.")
        found: dict[str, float] = {}
        for top in choice.logprobs.content[0].top_logprobs if choice.message.content else ():
            if (answer := top.token.strip()) in values:
                found[answer] = found.get(answer, 0) + math.exp(top.logprob)
        if max(values.values()) < 10 or any(len(answer) > 1 for answer in found):
            return found
        # Its tokens are single digits, so only the number that it wrote is known.
        written = re.match(r"\s*(\d+)", choice.message.content or "")
        return {written[1]: 1.0} if written and written[1] in values else {}

    def ask(questions: list[str]) -> Iterator[tuple[int, Chances]]:
        pool = ThreadPoolExecutor(_WORKERS)
        futures = [pool.submit(chances, question) for question in questions]
        try:
            for future in futures:
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)
            done = (each for each in enumerate(futures) if not each[1].cancelled())
            yield from ((n, future.result()) for n, future in done if not future.exception())

    return ask
