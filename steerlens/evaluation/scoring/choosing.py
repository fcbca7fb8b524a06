"""From what a user passes as `scorers=` to a list of them, and those that need no data."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache

from vaderSentiment.vaderSentiment import SentimentIntensityAnalyzer

from steerlens.data import CONCEPTS, Pairs, builtin_words
from steerlens.engine.text_models import TextModel
from steerlens.errors import InputError, ModelError, brief
from steerlens.evaluation.scoring.pair_judge import PairJudge, pair_judge
from steerlens.evaluation.scoring.scorer import Scorer, Scores, takes_two
from steerlens.files import PathLike
from steerlens.vectors import SteeringVector

Spec = Scorer | Pairs | str | Callable[[str], float] | Callable[[str, str], float]
Scorers = Spec | Sequence[Spec] | Mapping[str, Spec]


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


def scorers_for(vectors: Collection[SteeringVector], scorers: Scorers | None) -> list[Scorer]:
    """Return `scorers`, or else that of the built-in concept which all the vectors are for."""
    chosen = shared_concept(vectors) if scorers is None else scorers
    if chosen is None:
        mixed = len({vec.concept for vec in vectors}) > 1
        raise InputError(
            f"These vectors are for {'different concepts' if mixed else 'a concept of your own'}, "
            "so say what to measure. Pass scorers=pairs for a judge that is learned from your "
            "Pairs, or scorers='vader' for sentiment."
        )
    return as_scorers(chosen)


def judged_pairs(scorers: Iterable[Scorer]) -> Pairs | None:
    """The pairs that the judges among `scorers` were learned from, if those are all the same."""
    found = [scorer.pairs for scorer in scorers if isinstance(scorer, PairJudge)]
    return found[0] if found and all(pairs.texts == found[0].texts for pairs in found) else None


def _as_scorer(spec: object) -> Scorer:
    if isinstance(spec, Scorer):
        return spec
    if isinstance(spec, Pairs):
        return pair_judge(spec)
    if callable(spec):
        name = getattr(spec, "__name__", "score").replace("<lambda>", "score")
        if takes_two(spec):
            return Scorer(name, lambda prompts, texts: list(map(spec, prompts, texts)))
        return Scorer(name, lambda texts: list(map(spec, texts)))
    if isinstance(spec, str):
        if spec in ("vader", "sentiment"):
            return vader()
        if spec in CONCEPTS:
            return word_list(*builtin_words(spec), name=spec)
        if ":" in spec:
            return classifier(*spec.rsplit(":", 1))
    raise InputError(
        f"Unknown scorer {brief(spec)}. Use your Pairs, 'vader', a built-in concept "
        f"({', '.join(CONCEPTS)}), a classifier as 'NAME:LABEL', or a function of a text."
    )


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

    about = f"{config.id2label[index]} under {model}"
    return Scorer(name, score, about=about, follow=reader.follow)
