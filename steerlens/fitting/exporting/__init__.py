"""From a steering to weights: a LoRA, or a whole checkpoint."""
