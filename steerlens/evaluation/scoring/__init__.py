"""Scorers give each continuation a number."""

from steerlens.evaluation.scoring.choosing import as_scorers, classifier, vader, word_list
from steerlens.evaluation.scoring.judges import judge
from steerlens.evaluation.scoring.pair_judge import PairJudge, pair_judge
from steerlens.evaluation.scoring.scorer import Scorer
