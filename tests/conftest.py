from functools import cache
from pathlib import Path

import pytest
from hypothesis import Phase, settings

import steerlens as sl

settings.register_profile(
    "quick",
    max_examples=25,
    deadline=None,
    derandomize=True,
    database=None,
    phases=[Phase.explicit, Phase.generate],
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared():
    """The reference data that sits beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("the reference data folder ../shared is absent")
    return folder


@pytest.fixture(scope="session")
def gpt1():
    """GPT-1 with its real weights. A test that changes it must put it back."""
    return sl.load_model("gpt1", device="cpu")


@pytest.fixture(scope="session")
def study_pairs(shared):
    return sl.Pairs.read(shared / "paper/pairs.csv")


@pytest.fixture(scope="session")
def study_prompts(shared):
    return sl.read_prompts(shared / "paper/prompts.txt")


@pytest.fixture(scope="session")
def study_vectors(gpt1, study_pairs):
    return sl.extract(gpt1, study_pairs)


@pytest.fixture(scope="session")
def tiny_model():
    """`tiny_model(family)` returns that family's tiny random model, built once, without hooks."""
    from tests import tiny

    build = cache(tiny.build)

    def get(family="gpt1"):
        model = build(family)
        model.reset_hooks()
        return model

    return get
