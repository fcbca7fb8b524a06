"""The built-in concepts and prompts, stored in `builtin/`."""

import tomllib
from importlib.resources import files
from itertools import product
from typing import Any

from steerlens.errors import InputError, check_choice

CONCEPTS = ("sentiment", "formality", "food")


def builtin_prompts() -> list[str]:
    """96 neutral, lower-case story openers."""
    return list(_load("prompts")["prompts"])


def builtin_questions(chat: bool) -> list[str]:
    """Varied things to say to a chat model, or else openers that are not among the prompts."""
    return list(_load("questions")["questions" if chat else "openers"])


def builtin_words(name: str) -> tuple[frozenset[str], frozenset[str]]:
    """The words that count for and against a concept. A topic has none against it."""
    words = _concept(name).get("words")
    if words is None:
        raise InputError(f"{name!r} has no word lists. Score it with VADER.")
    return frozenset(words["positive"].split()), frozenset(words["negative"].split())


def builtin_prefixes(name: str, *, chat: bool = False) -> tuple[str, str]:
    """A positive and a negative sentence to put before a prompt, or to be its system prompt."""
    prefixes = _concept(name)["system_prompts" if chat else "prefixes"]
    return prefixes["positive"], prefixes["negative"]


def neutral_texts() -> list[str]:
    """16 plain statements."""
    return list(_load("prompts")["neutral"])


def fill_templates(name: str) -> tuple[list[str], list[str], list[tuple[str, str]]]:
    """Cross a concept's contexts with its contrasts: positive texts, negative texts, groups."""
    concept = _concept(name)
    grid = list(product(concept["contexts"], concept["contrasts"]))
    return (
        [context.format(positive) for context, (positive, _) in grid],
        [context.format(negative) for context, (_, negative) in grid],
        [(context, " / ".join(contrast)) for context, contrast in grid],
    )


def _concept(name: str) -> dict[str, Any]:
    check_choice("The built-in concept", name, CONCEPTS)
    return _load(name)


def _load(name: str) -> dict[str, Any]:
    return tomllib.loads((files("steerlens.data") / "builtin" / f"{name}.toml").read_text("utf-8"))
