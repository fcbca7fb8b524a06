"""Put prompts and pairs into a chat model's own template."""

from collections.abc import Iterable

from steerlens.errors import ModelError
from steerlens.models import Model, adapt
from steerlens.models.text import as_texts
from steerlens.pairs import Pairs


def chat_prompts(
    model: Model, prompts: str | Iterable[str], *, system: str | None = None
) -> list[str]:
    """Return each prompt as a user's turn, followed by the opening of the assistant's."""
    tokenizer = adapt(model).tokenizer
    if not getattr(tokenizer, "chat_template", None):
        raise ModelError("This model has no chat template. Use plain text, or a chat model.")
    opening = [] if system is None else [{"role": "system", "content": system}]
    return [
        tokenizer.apply_chat_template(
            [*opening, {"role": "user", "content": text}],
            tokenize=False,
            add_generation_prompt=True,
        )
        for text in as_texts(prompts, "prompt")
    ]


def chat_pairs(
    model: Model, pairs: Pairs, *, request: str = "Tell me something.", system: str | None = None
) -> Pairs:
    """Return the pairs as the assistant's answers: to their own prompts, or else to `request`."""

    def side(texts: tuple[str, ...]) -> tuple[list[str], list[str]]:
        own = pairs.prompts or [""] * len(texts)
        turns = chat_prompts(model, [prompt.strip() or request for prompt in own], system=system)
        answers = [text[len(prompt) :].lstrip() for text, prompt in zip(texts, own, strict=True)]
        return turns, [turn + answer for turn, answer in zip(turns, answers, strict=True)]

    (turns, positive), (_, negative) = side(pairs.positive), side(pairs.negative)
    return Pairs(
        positive,
        negative,
        paired=pairs.paired,
        prompts=turns if pairs.paired else None,
        groups=pairs.groups,
        concept=pairs.concept,
        unread_suffix=pairs.unread_suffix,
    )
