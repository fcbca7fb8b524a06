"""The study of sparse and one-bit steering vectors, from extraction to verdicts."""
