"""Scorers that look words up."""

import re
from collections.abc import Iterable
from functools import cache

from vaderSentiment.vaderSentiment import SentimentIntensityAnalyzer

from steerlens.errors import InputError
from steerlens.evaluation.scoring.scorer import Scorer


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
