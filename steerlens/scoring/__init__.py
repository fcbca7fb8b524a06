"""Scorers give each continuation a number."""

from steerlens.scoring.chat_judge import judge
from steerlens.scoring.choosing import Scorers, as_scorers, scorers_for, shared_concept
from steerlens.scoring.classifiers import classifier
from steerlens.scoring.pair_judge import PairJudge, pair_judge
from steerlens.scoring.scorer import Scorer
from steerlens.scoring.words import vader, word_list

__all__ = [
    "PairJudge",
    "Scorer",
    "Scorers",
    "as_scorers",
    "classifier",
    "judge",
    "pair_judge",
    "scorers_for",
    "shared_concept",
    "vader",
    "word_list",
]
