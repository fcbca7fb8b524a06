"""From a steering to weights: a LoRA, or a whole checkpoint."""

from steerlens.fitting.exporting.export import Export, export
