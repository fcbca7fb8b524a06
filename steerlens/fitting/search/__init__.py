"""One search, for vectors that act as a teacher does: a prompt, a vector, or some pairs."""
