"""The fast path: the model's own layers on a flat list of tokens, which share what they can."""
