"""Pairs, labelled texts and prompts: the built-in ones, and readers for your own files."""

from steerlens.data.concepts import CONCEPTS, builtin_prefixes, builtin_prompts, builtin_words
from steerlens.data.labelled import Labelled
from steerlens.data.pairs import Pairs, check_pairs
from steerlens.data.text_lists import read_prompts

__all__ = [
    "CONCEPTS",
    "Labelled",
    "Pairs",
    "builtin_prefixes",
    "builtin_prompts",
    "builtin_words",
    "check_pairs",
    "read_prompts",
]
