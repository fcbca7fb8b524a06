"""From what a user passes as `scorers=` to a list of them. Nothing is ever guessed."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from steerlens.data import CONCEPTS, Pairs, builtin_words
from steerlens.errors import InputError, brief
from steerlens.evaluation.scoring.pair_judge import PairJudge, pair_judge
from steerlens.evaluation.scoring.ready_made import classifier, vader, word_list
from steerlens.evaluation.scoring.scorer import Scorer, takes_two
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
    if found and all(pairs.texts == found[0].texts for pairs in found):
        return found[0]
    return None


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
