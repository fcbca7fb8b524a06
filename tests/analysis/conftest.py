import pytest

import steerlens as sl
from steerlens.extraction import activations


@pytest.fixture(scope="session")
def few_pairs():
    """Four contexts × three contrasts, without their groups."""
    whole, rows = sl.Pairs.builtin(), [10 * i + j for i in range(4) for j in range(3)]
    return sl.Pairs([whole.positive[i] for i in rows], [whole.negative[i] for i in rows])


@pytest.fixture(scope="session")
def study_activations(gpt1, study_pairs):
    return activations(gpt1, study_pairs)
