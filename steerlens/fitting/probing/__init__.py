"""Linear probes: cross-validated by block, kept, and applied to new texts."""
