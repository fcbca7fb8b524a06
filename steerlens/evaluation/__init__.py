"""Measuring interventions: by sampling with `sweep`, and exactly with `evaluate`."""

from steerlens.evaluation.controls import Controls
from steerlens.evaluation.evaluate import evaluate
from steerlens.evaluation.evaluate_result import Evaluation
from steerlens.evaluation.running import SweepInterrupted
from steerlens.evaluation.sweep import SweepResult, sweep
from steerlens.evaluation.tuning import TuneResult, tune
