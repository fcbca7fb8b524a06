"""Sweeps, their scores and their error bars."""

from steerlens.evaluation.controls import Controls
from steerlens.evaluation.result import SweepResult
from steerlens.evaluation.scorers import Scorer, Scorers, classifier, vader, word_list
from steerlens.evaluation.sweeps import SweepInterrupted, sweep

__all__ = [
    "Controls",
    "Scorer",
    "Scorers",
    "SweepInterrupted",
    "SweepResult",
    "classifier",
    "sweep",
    "vader",
    "word_list",
]
