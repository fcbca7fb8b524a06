"""Properties that hold for every model, operation, site, token choice and function.

Each law is a function of a case, so that the last test can plant a fault and see it caught.
"""

import random
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch
from scipy import stats

import steerlens as sl
from steerlens.data import tokenizing
from steerlens.data.tokenizing import encode
from steerlens.engine.packed import tree
from steerlens.fitting.search.samples import Settings
from steerlens.models import adapt, first_use
from steerlens.models.bridge import Fused
from steerlens.steering.operations import Levelled
from steerlens.storage import interventions
from tests import tiny
from tests.laws import cases, functions
from tests.laws.cases import ASKED, LABELLED, OPERATIONS, PLAIN, Case

pytestmark = pytest.mark.filterwarnings("ignore::steerlens.SteerlensWarning")


def assert_alike(found, expected, function):
    found, expected = np.asarray(found), np.asarray(expected)
    if found.dtype.kind == "U":
        assert found.tolist() == expected.tolist(), function.__name__
    else:
        np.testing.assert_allclose(found, expected, 1e-4, 2e-4, err_msg=function.__name__)


def some(listed, case, count):
    return random.Random(str(case)).sample(listed, count)


def edits_alike_everywhere(case, among=functions.FUNCTIONS):
    for function in among:
        assert_alike(*function(case, case.pairs), function)


def alone_as_in_a_batch(case, among=functions.BY_TEXT):
    for function in among:
        together = np.asarray(function(case, case.pairs)[0])
        alone = np.asarray(function(case, case.pairs[2:])[0])
        assert_alike(alone, together[2 :: len(case.pairs)], function)


def random_is_like_its_controls(case, trials=10):
    controls, gaps = sl.Controls(kinds=["random"], draws=6), []
    for seed in range(trials):
        steering = replace(case, seed=seed).steering
        options = {"controls": controls, "neutral": cases.LEVELS[:3], "seed": seed}
        rows = sl.evaluate(case.model, {"real": steering}, ASKED[:1], **options).rows
        costs = rows.query("sign == 1").groupby("vector")["kl"].mean()
        real = costs.pop("real")
        assert not np.isclose(costs, real, 1e-7, 0).any(), "a control is the edit itself"
        gaps.append(np.log(real) - np.log(costs).mean())
    assert stats.ttest_1samp(gaps, 0).pvalue > 0.002


def loads_as_itself(case):
    with TemporaryDirectory() as folder:
        case.steering.save(f"{folder}/steering.safetensors")
        loaded = sl.load_intervention(f"{folder}/steering.safetensors")
    assert loaded == case.steering
    reloaded = replace(case)
    vars(reloaded)["steering"] = loaded
    assert_alike(functions.nll(reloaded, ASKED)[0], functions.nll(case, ASKED)[0], functions.nll)


def is_measured_as_returned(model, found):
    whole = sl.Intervention(found)
    for given in (found, sl.VectorSet(map(sl.SteeringVector.from_dict, stored(found)))):
        result = sl.sweep(model, given, tiny.PROMPTS, scorers=len, max_new_tokens=2)
        assert [steering.vectors for steering in result.interventions.values()] == [whole.vectors]
        scaled = torch.stack(
            [vec.values for vec in sl.Intervention(given).with_strength(1).vectors]
        )
        original = torch.stack([vec.values for vec in whole.vectors])
        torch.testing.assert_close(scaled / scaled.norm(), original / original.norm())


@torch.no_grad()
def a_change_shows(family, change):
    def measured(model):
        return sl.sweep(model, tiny.vector(), tiny.PROMPTS, scorers=len, max_new_tokens=3).rows

    used, fresh = (tiny.build(family, device=cases.DEVICE) for _ in "ab")
    before = measured(used)
    for model in (used, fresh):
        change(model)
    assert_alike(measured(used)["nll"], measured(fresh)["nll"], change)
    assert not measured(used).equals(before)
    (ids,) = encode(adapt(fresh), ["it was so"])
    own = fresh(torch.tensor([ids], device=cases.DEVICE))
    expected = -getattr(own, "logits", own)[0, -2].log_softmax(-1)[ids[-1]].cpu()
    assert_alike(
        sl.nll(used, [fresh.tokenizer.decode(ids[:-1])], [fresh.tokenizer.decode(ids[-1])]),
        [expected],
        change,
    )


def stored(vectors):
    return [vec.to_dict() for vec in vectors.values()]


@pytest.mark.parametrize("case", cases.drawn(1), ids=str)
def test_an_intervention_edits_the_same_tokens_alike_in_every_function(case):
    edits_alike_everywhere(case, some(functions.FUNCTIONS, case, 6))


@pytest.mark.parametrize("case", cases.drawn(2), ids=str)
def test_a_text_gives_the_same_alone_as_in_any_batch(case):
    alone_as_in_a_batch(case, some(functions.BY_TEXT, case, 2))


@pytest.mark.parametrize("operation", sorted(OPERATIONS.keys() - {"erase"}))
def test_a_random_vector_does_not_differ_from_its_random_controls(operation):
    """An eraser is fitted to labels, and so is never random."""
    random_is_like_its_controls(Case("bridge", operation, "resid_post", None, ASKED, 0))


@pytest.mark.parametrize("case", [c for c in cases.drawn(4) if c.operation != "function"], ids=str)
def test_what_is_saved_loads_as_itself(case):
    loads_as_itself(replace(case, tokens=None) if case.steering.functions else case)


@pytest.mark.parametrize(("family", "change"), cases.CHANGES)
def test_a_call_after_a_change_equals_that_call_on_a_fresh_copy(family, change):
    a_change_shows(family, change)


def compressed(model):
    dense = sl.extract(model, LABELLED)[1].with_strength(0.5)
    return sl.compress(model, dense, LABELLED, 48, layers=[0, 1, 2], steps=0)


SEARCHES = {
    "compress": compressed,
    "distil": lambda model: (
        sl.distil(
            model, "be glad", cases.LEVELS * 2 + cases.PROMPTS + ["a"], max_new_tokens=4
        ).vectors
    ),
}


@pytest.fixture
def quick_searches(monkeypatch):
    quick = partial(Settings, samples=12)
    monkeypatch.setattr("steerlens.fitting.search.distillation.Settings", quick)


@pytest.mark.usefixtures("quick_searches")
@pytest.mark.parametrize("search", SEARCHES)
def test_what_a_search_returns_is_measured_as_it_was_returned(search):
    model = cases.model_of("bridge")
    found = SEARCHES[search](model)
    assert len(found) > 1
    is_measured_as_returned(model, found)


def pairs_have_no_prompt(patch):
    real = tokenizing.prompt_lengths
    patch.setattr(tokenizing, "prompt_lengths", lambda *given, paired: real(*given))
    edits_alike_everywhere(Case("bridge", "add", "resid_post", "response", PLAIN, 0))


def texts_share_what_they_should_not(patch):
    real = tree.Tree.grow

    def grow(self, level, live):
        self._lanes.tokens[live, 1] = self._lanes.tokens[live, 1].sum() % tiny.VOCAB
        return real(self, level, live)

    patch.setattr(tree.Tree, "grow", grow)
    alone_as_in_a_batch(Case("bridge", "add", "resid_post", None, ASKED, 0))


def controls_keep_the_real_level(patch):
    patch.setattr(
        Levelled, "randomised", lambda op, draw: op.replace(vector=draw.vector(op.vector))
    )
    plain = tiny.reference("llama")
    plain.model.embed_tokens.weight.data += 5 * tiny.vector(seed=50).values
    patch.setitem(cases.MODELS, "off centre", lambda: tiny.bridged(plain))
    random_is_like_its_controls(Case("off centre", "ablate to texts", "resid_post", None, ASKED, 0))


def a_field_is_lost(patch):
    real = interventions._edit
    patch.setattr(interventions, "_edit", lambda record: real(record | {"keep_norm": False}))
    loads_as_itself(Case("bridge", "add, keeping the norm", "resid_post", None, ASKED, 0))


def a_set_falls_apart(patch):
    patch.setattr(sl.VectorSet, "joint", False)
    is_measured_as_returned(cases.model_of("bridge"), compressed(cases.model_of("bridge")))


def an_edited_piece_is_ignored(patch):
    patch.setattr(Fused, "shares_memory", True)
    patch.setattr(first_use, "_faithful", lambda adapter: True)
    a_change_shows("neox", cases.negated_values)


FAULTS = [
    an_edited_piece_is_ignored,
    pairs_have_no_prompt,
    texts_share_what_they_should_not,
    controls_keep_the_real_level,
    a_field_is_lost,
    a_set_falls_apart,
]


@pytest.mark.usefixtures("quick_searches")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_breaks_its_law(fault, monkeypatch):
    with pytest.raises(AssertionError):
        fault(monkeypatch)
