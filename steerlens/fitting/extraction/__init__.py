"""From contrasting texts to steering vectors."""

from steerlens.fitting.extraction.calibration import calibrate
from steerlens.fitting.extraction.directions import Method
from steerlens.fitting.extraction.extract import extract
from steerlens.fitting.extraction.labelled_activations import (
    LabelledActivations,
    labelled_activations,
)

__all__ = ["LabelledActivations", "Method", "calibrate", "extract", "labelled_activations"]
