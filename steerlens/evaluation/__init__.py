"""Measuring interventions: by sampling with `sweep`, and exactly with `evaluate`."""

from steerlens.evaluation.controls import Controls
from steerlens.evaluation.evaluate import evaluate
from steerlens.evaluation.evaluate_result import Evaluation
from steerlens.evaluation.running import SweepInterrupted
from steerlens.evaluation.sweep import sweep
from steerlens.evaluation.sweep_result import SweepResult
from steerlens.evaluation.tune_result import TuneResult
from steerlens.evaluation.tuning import tune
