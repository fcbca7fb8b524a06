"""From contrasting texts to steering vectors."""

from steerlens.fitting.extraction.calibration import calibrate
from steerlens.fitting.extraction.directions import Method
from steerlens.fitting.extraction.extract import extract
from steerlens.fitting.extraction.pair_activations import PairActivations, pair_activations

__all__ = ["Method", "PairActivations", "calibrate", "extract", "pair_activations"]
