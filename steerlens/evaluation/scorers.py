"""Scorers give each continuation a number."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float
from vaderSentiment.vaderSentiment import SentimentIntensityAnalyzer

from steerlens.errors import InputError, ModelError
from steerlens.files import PathLike
from steerlens.models.batching import by_length
from steerlens.models.text import as_texts, excerpt
from steerlens.pairs import CONCEPTS, builtin_words
from steerlens.vectors import SteeringVector


@dataclass(frozen=True)
class Scorer:
    """A name, for the table's column, and a function from a list of texts to their scores."""

    name: str
    score: Callable[[list[str]], Iterable[float]]

    def __call__(self, texts: Iterable[str]) -> Float[np.ndarray, " text"]:
        listed = as_texts(texts, "text", allow_blank=True)
        returned = self.score(listed)
        try:
            scores = np.array([float(score) for score in returned])
        except (TypeError, ValueError):
            scores = np.empty(0)
        if len(scores) != len(listed):
            raise InputError(
                f"The scorer {self.name!r} must give one number for each text. A plain function "
                "gets one text at a time; wrap one that takes a list as Scorer(name, function)."
            )
        if len(bad := np.flatnonzero(~np.isfinite(scores))):
            raise InputError(
                f"The scorer {self.name!r} gave {scores[bad[0]]} for {excerpt(listed[bad[0]])}. "
                "Make it return a finite number for every text, empty ones included."
            )
        return scores


Spec = Scorer | str | Callable[[str], float]
Scorers = Spec | Sequence[Spec] | Mapping[str, Spec]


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


def classifier(
    model: PathLike, label: str, *, name: str = "classifier", device: str = "cpu"
) -> Scorer:
    """The probability that a Hub or local text classifier gives to `label`."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
        network, report = AutoModelForSequenceClassification.from_pretrained(
            model, trust_remote_code=False, use_kernels=False, output_loading_info=True
        )
    except (OSError, ValueError) as error:
        raise ModelError(
            f"Cannot load the classifier {model}. Check its name and the network connection."
        ) from error
    if report["missing_keys"]:
        raise ModelError(f"{model} has no trained classification head. Name a text classifier.")
    config = network.to(device).eval().config
    labels = {str(own).lower(): index for index, own in config.id2label.items()}
    if (index := labels.get(str(label).lower())) is None:
        raise InputError(
            f"{model} has no label {label!r}. Choose from {list(config.id2label.values())}."
        )
    independent = config.problem_type == "multi_label_classification" or config.num_labels == 1
    limit = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", 10**9))

    @torch.no_grad()
    def score(texts: list[str]) -> Float[np.ndarray, " text"]:
        rows, scores = tokenizer(texts, verbose=False)["input_ids"], np.empty(len(texts))
        if (longest := max(map(len, rows))) > limit:
            raise InputError(
                f"A text has {longest} tokens, and {model} reads {limit}. Generate fewer."
            )
        for batch in by_length(rows, max_tokens=1024):
            inputs = tokenizer([texts[i] for i in batch], padding=True, return_tensors="pt")
            logits = network(**inputs.to(device)).logits.float()
            scores[batch] = (
                (logits.sigmoid() if independent else logits.softmax(-1))[:, index].cpu().numpy()
            )
        return scores

    return Scorer(name, score)


def as_scorers(scorers: Scorers) -> list[Scorer]:
    """Return any accepted form of scorers as a list, with distinct names."""
    if isinstance(scorers, Mapping):
        listed = [replace(_as_scorer(spec), name=str(name)) for name, spec in scorers.items()]
    elif isinstance(scorers, Sequence) and not isinstance(scorers, str):
        listed = [_as_scorer(spec) for spec in scorers]
    else:
        listed = [_as_scorer(scorers)]
    names = [scorer.name for scorer in listed]
    if not names or len(set(names)) < len(names):
        raise InputError(
            f"Give one or more scorers with different names, not {names}. A dict names them."
        )
    return listed


def shared_concept(vectors: Iterable[SteeringVector]) -> str | None:
    """The built-in concept that all the vectors were extracted for, if there is one."""
    concepts = {vec.concept for vec in vectors}
    return concepts.pop() if len(concepts) == 1 and concepts <= set(CONCEPTS) else None


def default_scorer(concept: str | None) -> str:
    """The name of a built-in concept's own scorer, or else VADER's."""
    return concept if concept is not None and concept in CONCEPTS else "vader"


def scorers_for(vectors: Collection[SteeringVector], scorers: Scorers | None) -> list[Scorer]:
    """Return `scorers`, or by default that of the vectors' built-in concept, or else VADER."""
    if scorers is None and len(concepts := {vec.concept for vec in vectors} - {None}) > 1:
        raise InputError(f"These vectors are for different concepts, {concepts}. Give scorers=.")
    return as_scorers(default_scorer(shared_concept(vectors)) if scorers is None else scorers)


def _as_scorer(spec: object) -> Scorer:
    if isinstance(spec, Scorer):
        return spec
    if callable(spec):
        name = getattr(spec, "__name__", "score").replace("<lambda>", "score")
        return Scorer(name, lambda texts: [spec(text) for text in texts])
    if spec in ("vader", "sentiment"):
        return vader()
    if isinstance(spec, str) and spec in CONCEPTS:
        return word_list(*builtin_words(spec), name=spec)
    if isinstance(spec, str) and ":" in spec:
        return classifier(*spec.rsplit(":", 1))
    raise InputError(
        f"Unknown scorer {spec!r}. Use 'vader', a built-in concept ({', '.join(CONCEPTS)}), "
        "a classifier as 'NAME:LABEL', or a function from a text to a number."
    )


def _spaced(text: str) -> str:
    """A text's lower-case words between single spaces, with GPT-1's `did n't` joined up."""
    joined = re.sub(r" (n't|'(?:s|m|d|re|ve|ll))\b", r"\1", text.lower().replace("’", "'"))
    return " " + " ".join(re.findall(r"\w+(?:'\w+)?", joined)) + " "
