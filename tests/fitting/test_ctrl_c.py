from functools import partial
from itertools import count

import pytest

import steerlens as sl
from steerlens.fitting.search import distillation, training
from steerlens.fitting.search.samples import Settings
from steerlens.fitting.search.search import Objective
from tests import tiny
from tests.fitting.test_train import COUNT, PAIRS

SEARCHES = {
    "distil": lambda model: sl.distil(model, "be glad", sl.builtin_prompts(), max_new_tokens=8),
    "train": lambda model: sl.train(model, PAIRS, 1, scorer=COUNT, steps=9, max_kl=0.1),
    "compress": lambda model: sl.compress(model, tiny.vector(norm=1.5), PAIRS, 6, steps=9),
}


@pytest.fixture
def press(monkeypatch):
    """`press(n)` interrupts update n + 1 in the middle."""
    for module in (distillation, training):
        monkeypatch.setattr(module, "Settings", partial(Settings, samples=30, rehearsals=32))

    def after(updates):
        outcome, calls = Objective.outcome, count()

        def interrupted(objective, samples, values, pull=None):
            if pull is not None and next(calls) == updates:
                raise KeyboardInterrupt
            return outcome(objective, samples, values, pull)

        monkeypatch.setattr(Objective, "outcome", interrupted)

    return after


def test_distil_keeps_its_work_measures_it_and_says_so(tiny_model, press):
    model = tiny_model("llama")
    whole = SEARCHES["distil"](model)
    press(10)
    with pytest.warns(sl.SteerlensWarning, match="cut the search short, after 10 of 42 updates"):
        cut = SEARCHES["distil"](model)
    assert 0 < cut.matched.estimate < whole.matched.estimate
    assert (cut.cut_short, whole.cut_short) == (True, False)
    assert "cut short" in repr(cut) and "cut short" not in repr(whole)


@pytest.mark.parametrize("name", ["train", "compress"])
def test_a_vector_that_was_cut_short_still_has_its_kl(tiny_model, press, name):
    model = tiny_model("llama")
    press(5)
    with pytest.warns(sl.SteerlensWarning, match="cut the search short, after 5 of 54 updates"):
        vec = SEARCHES[name](model)
    named = {"found": vec, "dense": tiny.vector(norm=1.5)}
    found, dense = sl.sweep(model, named, scorers=COUNT).summary()["kl"]
    assert found == pytest.approx(0.1 if name == "train" else dense, rel=0.3)
    assert (vec.method, vec.k) == (("trained", tiny.WIDTH) if name == "train" else (None, 6))


@pytest.mark.parametrize("name", ["distil", "compress"])
def test_before_the_first_update_there_is_nothing_to_keep(tiny_model, press, name):
    press(0)
    with pytest.raises(KeyboardInterrupt):
        SEARCHES[name](tiny_model("llama"))
