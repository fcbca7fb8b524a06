"""Pairs, labelled texts and prompts: the built-in ones, and readers for your own files."""

from steerlens.data.concepts import CONCEPTS, builtin_prefixes, builtin_prompts, builtin_words
from steerlens.data.labelled import Labelled
from steerlens.data.layouts import read_prompts
from steerlens.data.pairs import Pairs, check_pairs
