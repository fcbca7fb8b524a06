"""Scorers that need no data of the user's: word lists and trained classifiers."""

import re
from collections.abc import Iterable
from functools import cache

from vaderSentiment.vaderSentiment import SentimentIntensityAnalyzer

from steerlens.engine.text_models import TextModel
from steerlens.errors import InputError, ModelError
from steerlens.evaluation.scoring.scorer import Scorer, Scores
from steerlens.files import PathLike


@cache
def vader() -> Scorer:
    """VADER's compound sentiment, from −1 to 1."""
    analyzer = SentimentIntensityAnalyzer()
    return Scorer("vader", lambda texts: [analyzer.polarity_scores(t)["compound"] for t in texts])


def word_list(
    positive: Iterable[str], negative: Iterable[str] = (), *, name: str = "words"
) -> Scorer:
    """How many different `positive` words or phrases a text has, less the `negative` ones.

    Each counts once, so that a text gains nothing by repeating itself.
    """

    def entries(words: Iterable[str]) -> set[str]:
        return {_spaced(word) for word in ([words] if isinstance(words, str) else words)}

    plus, minus = entries(positive), entries(negative)
    if not plus | minus or _spaced("") in plus | minus:
        raise InputError("A word list needs words, each with at least one letter or digit.")

    def score(text: str) -> int:
        return sum(word in text for word in plus) - sum(word in text for word in minus)

    return Scorer(name, lambda texts: [score(_spaced(text)) for text in texts])


def _spaced(text: str) -> str:
    """A text's lower-case words between single spaces, with GPT-1's `did n't` joined up."""
    joined = re.sub(r" (n't|'(?:s|m|d|re|ve|ll))\b", r"\1", text.lower().replace("’", "'"))
    return " " + " ".join(re.findall(r"\w+(?:'\w+)?", joined)) + " "


def classifier(
    model: PathLike,
    label: str | None = None,
    *,
    name: str = "classifier",
    device: str | None = None,
) -> Scorer:
    """The probability that a Hub or local text classifier gives to `label`.

    A regression model gives its own output, and needs no `label` if it has only one. In a sweep,
    the classifier runs on the steered model's device unless `device` names another.
    """
    from transformers import AutoModelForSequenceClassification

    reader = TextModel(AutoModelForSequenceClassification, model, "a text classifier", device)
    if reader.missing:
        raise ModelError(f"{model} has no trained classification head. Name a text classifier.")
    config = reader.config
    labels = {str(known).lower(): index for index, known in config.id2label.items()}
    alone = config.num_labels == 1
    index = 0 if alone and not label else labels.get(str(label).lower())
    if index is None:
        raise InputError(
            f"{model} has no label {label!r}. Choose from {list(config.id2label.values())}."
        )
    # transformers trains a single output as a regression, unless the configuration says otherwise.
    kind = config.problem_type or ("regression" if alone else "single_label_classification")

    def score(texts: list[str]) -> Scores:
        blank = [reader.tokenizer.eos_token_id]  # for a tokenizer that gives an empty text no token
        rows = [ids or blank for ids in reader.tokenizer(texts, verbose=False)["input_ids"]]
        if (longest := max(map(len, rows))) > reader.limit:
            raise InputError(
                f"A text has {longest} tokens, and {model} reads {reader.limit}. Generate fewer."
            )
        outputs = reader.run(rows, lambda output, _: output.logits)
        if kind != "regression":
            independent = alone or kind == "multi_label_classification"
            outputs = outputs.sigmoid() if independent else outputs.softmax(-1)
        return outputs[:, index].double().numpy()

    return Scorer(
        name, score, about=f"{config.id2label[index]} under {model}", follow=reader.follow
    )
