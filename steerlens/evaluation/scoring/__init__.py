"""Scorers give each continuation a number."""

from steerlens.evaluation.scoring.chat_judge import judge
from steerlens.evaluation.scoring.choosing import (
    Scorers,
    as_scorers,
    judged_pairs,
    scorers_for,
    shared_concept,
)
from steerlens.evaluation.scoring.classifiers import classifier
from steerlens.evaluation.scoring.pair_judge import PairJudge, pair_judge
from steerlens.evaluation.scoring.scorer import Scorer
from steerlens.evaluation.scoring.words import vader, word_list

__all__ = [
    "PairJudge",
    "Scorer",
    "Scorers",
    "as_scorers",
    "classifier",
    "judge",
    "judged_pairs",
    "pair_judge",
    "scorers_for",
    "shared_concept",
    "vader",
    "word_list",
]
