"""The public names for GPT-1."""

from steerlens.models.gpt1 import GPT1, from_transformers, load_gpt1

__all__ = ["GPT1", "from_transformers", "load_gpt1"]
