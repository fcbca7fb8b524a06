from collections import defaultdict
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


def pytest_collection_modifyitems(config, items):
    """Leave out the exhaustive tests unless `-m` names them. Any `-m` would undo an `addopts`."""
    if "exhaustive" not in config.option.markexpr:
        left_out = [item for item in items if item.get_closest_marker("exhaustive")]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]


def pytest_terminal_summary(terminalreporter):
    """List the tests by the `outcome` that they recorded, if any did."""
    names = defaultdict(list)
    for report in terminalreporter.getreports("passed"):
        if outcome := dict(report.user_properties).get("outcome"):
            names[outcome].append(report.nodeid.partition("[")[2].removesuffix("]"))
    for outcome, found in sorted(names.items()):
        terminalreporter.write_line(f"{len(found)} {outcome}: {' '.join(sorted(found))}")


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
def study_vectors(study_activations, study_pairs):
    """With the study's block norms, as `replicate` has them."""
    from steerlens.fitting.extraction import mean_differences

    return mean_differences(study_activations, study_pairs, study_activations.read_norms.tolist())


@pytest.fixture(scope="session")
def tiny_model():
    """`tiny_model(family)` returns that family's tiny random model, built once, without hooks."""
    from tests import tiny

    build = cache(tiny.build)

    def get(family="gpt1"):
        model = build(family)
        model.reset_hooks() if hasattr(model, "cfg") else sl.detach(model)
        return model

    return get


@pytest.fixture(scope="session")
def few_pairs():
    """Four contexts × three contrasts, without their groups."""
    whole, rows = sl.Pairs.builtin(), [10 * i + j for i in range(4) for j in range(3)]
    return sl.Pairs([whole.positive[i] for i in rows], [whole.negative[i] for i in rows])


@pytest.fixture(scope="session")
def study_activations(gpt1, study_pairs):
    from steerlens.fitting.extraction import labelled_activations

    return labelled_activations(gpt1, study_pairs)


@pytest.fixture
def run(tiny_model):
    """A small sweep on the tiny GPT-1, with any argument replaceable."""

    from tests import tiny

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
