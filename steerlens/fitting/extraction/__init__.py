"""From contrasting texts to steering vectors."""

from steerlens.fitting.extraction.activations import Activations, activations
from steerlens.fitting.extraction.calibration import calibrate
from steerlens.fitting.extraction.directions import Method
from steerlens.fitting.extraction.extract import extract
from steerlens.fitting.extraction.reading import Pool, tokens_read

__all__ = ["Activations", "Method", "Pool", "activations", "calibrate", "extract", "tokens_read"]
