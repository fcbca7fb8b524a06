"""Where a direction fires, what writes and reads it, and what it does to the logits."""
