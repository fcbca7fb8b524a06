"""`persona_pairs`: pairs that a chat model writes itself, from two descriptions."""

from collections.abc import Iterable, Iterator
from itertools import compress
from typing import Any

from steerlens.data import Pairs
from steerlens.data.chat import Conversation, chat_prompts
from steerlens.data.texts import Text
from steerlens.engine import Sampling
from steerlens.engine.generation import continued
from steerlens.engine.sampling import SamplingOptions
from steerlens.errors import InputError, check_count
from steerlens.evaluation.scoring.judges import Judge
from steerlens.models import Model, adapt
from steerlens.steering import UNSTEERED

_ANSWER_TOKENS = 48


def persona_pairs(
    model: Model,
    positive: str,
    negative: str,
    questions: Iterable[str | Conversation],
    *,
    samples: int = 1,
    judge: Judge | None = None,
    coherence: Judge | None = None,
    seed: int = 0,
    **options: Any,
) -> Pairs:
    """Have the model answer each question under each system prompt, and pair the answers.

    The pairs are in the chat template; extract from them with `pool="response"`. `options` are
    the sampling options of `generate`, with 48 new tokens by default, and those of the template.

    Args:
        judge: Keep only the pairs in which it passes the positive answer, and fails the negative.
        coherence: Keep only the pairs in which it passes both.
    """
    adapter = adapt(model)
    sampling = {
        name: options.pop(name) for name in SamplingOptions.__annotations__ if name in options
    }
    how = Sampling.of({"max_new_tokens": _ANSWER_TOKENS} | sampling)
    if positive == negative:
        raise InputError("The two system prompts are the same. Describe opposite personas.")
    asked = list(questions) if isinstance(questions, Iterator) else questions
    samples = check_count("samples", samples, 1, 1000)
    prompts = [
        chat_prompts(model, asked, system=system, **options) * samples
        for system in (positive, negative)
    ]
    answers = iter(continued(adapter, prompts[0] + prompts[1], UNSTEERED, how, seed))
    # Each text is what the model wrote, which may end within its reasoning.
    sides = [[Text.of(prompt) + next(answers).rstrip() for prompt in side] for side in prompts]
    answered = [pair for pair in zip(*sides, strict=True) if all(Text.of(t).response for t in pair)]
    if not answered:
        raise InputError("The model's answers are empty. Check that it is a chat model.")
    for scorer, passes_negative in ((judge, False), (coherence, True)):
        if scorer is not None:
            answered = _passed(answered, scorer, passes_negative)
    return Pairs(answered)


def _passed(pairs: list[Any], judge: Judge, passes_negative: bool) -> list[Any]:
    texts = [Text.of(text) for pair in pairs for text in pair]
    scores = judge([text.response for text in texts], [text.question for text in texts])
    positive, negative = scores.reshape(-1, 2).T - getattr(judge, "midpoint", 0.5)
    kept = (positive >= 0) & (negative >= 0 if passes_negative else negative < 0)
    if not kept.any():
        raise InputError(f"The judge {judge.name!r} passes no pair. Try stronger system prompts.")
    return list(compress(pairs, kept))
