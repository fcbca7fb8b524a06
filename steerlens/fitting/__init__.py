"""Whatever is fitted to a model's activations: vectors, probes and searched signs."""
