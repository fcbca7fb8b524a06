"""From contrasting texts to steering vectors."""

from steerlens.extraction.activations import Activations, activations
from steerlens.extraction.calibration import calibrate
from steerlens.extraction.directions import Method
from steerlens.extraction.extract import extract
from steerlens.extraction.reading import Pool, tokens_read

__all__ = ["Activations", "Method", "Pool", "activations", "calibrate", "extract", "tokens_read"]
