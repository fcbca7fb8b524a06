"""The public names for the built-in concepts."""

from steerlens.data import CONCEPTS, builtin_prefixes, builtin_prompts, builtin_words

__all__ = ["CONCEPTS", "builtin_prefixes", "builtin_prompts", "builtin_words"]
