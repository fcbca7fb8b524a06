import pytest

import steerlens as sl
from tests import tiny


@pytest.fixture
def run(tiny_model):
    """A small sweep on the tiny GPT-1, with any argument replaceable."""

    def sweep(**changes):
        arguments = {
            "vectors": {"a": tiny.vector(1), "b": tiny.vector(2, seed=1)},
            "prompts": tiny.PROMPTS,
            "strengths": [0.5, 1],
            "samples": 2,
            "scorers": tiny.vowels,
            "max_new_tokens": 5,
        } | changes
        return sl.sweep(arguments.pop("model", None) or tiny_model(), **arguments)

    return sweep
