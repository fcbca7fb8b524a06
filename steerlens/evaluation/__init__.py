"""Measuring interventions: by sampling with `sweep`, and exactly with `evaluate`."""

from steerlens.evaluation.controls import Controls
from steerlens.evaluation.evaluate import Evaluation, evaluate
from steerlens.evaluation.running import SweepInterrupted
from steerlens.evaluation.sweep import SweepResult, sweep
from steerlens.evaluation.tuning import TuneResult, tune
