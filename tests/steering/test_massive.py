"""Tokens with massive activations are neither read nor ablated, unless they are asked for."""

import pytest
import torch

import steerlens as sl
from steerlens.data.tokenizing import encode
from steerlens.models import adapt
from tests import naive, tiny

PAIRS = sl.Pairs(["the room was good,", "it was warm,"], ["the room was bad,", "it was cold,"])
TEXT = "so, the room was"


@pytest.fixture(scope="module")
def model():
    return tiny.bridged(tiny.with_massive(","))


def test_reading_steps_past_them(model):
    words = sl.tokens_read(model, PAIRS, pool=-2)
    assert sl.tokens_read(model, PAIRS).equals(words)
    assert set(sl.tokens_read(model, PAIRS, pool=-1)["read"]) == {","}
    for layers in (None, 0, 2):
        found, expected = (sl.extract(model, PAIRS, layers=layers, pool=p) for p in ("last", -2))
        assert all(torch.equal(found[n].values, expected[n].values) for n in found)
    mean, by_hand = (sl.activations(model, PAIRS, pool=p)[1] for p in ("response", slice(-1)))
    torch.testing.assert_close(mean, by_hand)


@pytest.mark.parametrize("positions", [None, "prompt", "all"])
def test_ablation_spares_them_when_attached(model, positions):
    (ids,), vec = encode(adapt(model), [TEXT]), tiny.vector()
    spared = {None: (0, ids.index(12)), "prompt": (ids.index(12),), "all": ()}[positions]
    edited = [position for position in range(len(ids)) if position not in spared]
    expected = naive.log_probs(tiny.with_massive(","), ids, vec, mode="ablate", positions=edited)
    with sl.attach(model, vec, mode="ablate", positions=positions):
        torch.testing.assert_close(model(TEXT)[0].log_softmax(-1), expected, atol=1e-4, rtol=0)


def test_a_sweep_that_spares_them_resumes(model, run, tmp_path):
    options = {"model": model, "mode": "ablate", "prompts": [TEXT], "out": tmp_path}
    assert run(**options).rows.equals(run(**options).rows)


@pytest.mark.weights
def test_pythias_first_period():
    model = sl.load_model("EleutherAI/pythia-160m")
    pairs = sl.Pairs(["The day was good.", "I love it."], ["The day was bad.", "I hate it."])
    assert sl.tokens_read(model, pairs)["read"].tolist() == [" good", " it", " bad", " it"]
    vec = sl.extract(model, sl.Pairs.builtin(), layers=8)[8]
    named = {"default": None, "all but the first": slice(1, None)}
    named = {name: sl.Intervention(vec, mode="ablate", positions=at) for name, at in named.items()}
    spared, ablated = sl.sweep(model, named, sl.builtin_prompts()[:24]).summary()["nll_cost"]
    assert abs(spared) < 0.15 and ablated > 0.3
