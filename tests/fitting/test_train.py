import math
import random

import pytest
import torch

import steerlens as sl
from steerlens.fitting.search import samples, training
from steerlens.fitting.search.rehearsal import Rehearsal
from tests import tiny

WORDS = ["the", "was", "and", "we", "it", "a", "to", "of", "she", "they", "my", "her"]


def texts(words, count, seed=0):
    rng = random.Random(seed)
    return ["so " + " ".join(rng.choices(words, k=5)) + "." for _ in range(count)]


PAIRS = sl.Pairs(texts(WORDS[:6], 12), texts(WORDS[6:], 12))
COUNT = sl.word_list(WORDS[:6], WORDS[6:])


@pytest.fixture
def few_samples(monkeypatch):
    monkeypatch.setattr(samples, "_SAMPLES", 24)


@pytest.mark.parametrize(("family", "k"), [("gpt1", None), ("llama", None), ("gpt2", 8)])
def test_a_dozen_pairs_give_a_vector_that_steers_within_its_budget(tiny_model, family, k):
    model = tiny_model(family)
    vec = sl.train(model, PAIRS, 1, max_nll_cost=0.2, k=k)
    assert (vec.layer, vec.k, vec.method) == (1, k or tiny.WIDTH, "trained")
    result = sl.sweep(model, vec, samples=6, scorers=COUNT)
    assert result.summary()["effect_low"].item() > 0
    assert result.shifts()["nll_cost"].max() == pytest.approx(0.2, abs=0.05)
    if k:
        assert torch.equal(sl.SteeringVector.from_text(vec.to_text()).values, vec.values)


def test_chat_pairs_are_read_over_their_answers_at_any_site(tiny_model, few_samples):
    model = tiny_model("llama")
    pairs = sl.chat_pairs(model, PAIRS, request="and?", system=("be glad", "be sad"))
    vec = sl.train(model, pairs, -2, max_nll_cost=0.2, site="mlp_out", steps=2)
    assert (vec.layer, vec.site, vec.pool) == (1, "mlp_out", "response")
    unseen = sl.Pairs(texts(WORDS[:6], 12, seed=1), texts(WORDS[6:], 12, seed=1))
    table = sl.evaluate(model, vec, sl.chat_pairs(model, unseen), neutral=False).summary()
    assert table.query("sign == 1")["shift_low"].item() > 0


def test_it_is_repeatable_and_ignores_attachments_and_grad_mode(tiny_model, few_samples):
    model = tiny_model()
    expected = sl.train(model, PAIRS, 1, max_nll_cost=0.2, steps=1)
    with sl.attach(model, tiny.vector(0)), torch.inference_mode():
        assert sl.train(model, PAIRS, 1, max_nll_cost=0.2, steps=1) == expected
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(("count", "seed"), [(32, 0), *((12, seed) for seed in range(8))])
def test_pairs_with_nothing_between_them_are_refused(tiny_model, few_samples, count, seed):
    pairs = sl.Pairs(texts(WORDS, count, 2 * seed), texts(WORDS, count, 2 * seed + 1))
    with pytest.raises(sl.NoEffectError, match="labels shuffled"):
        sl.train(tiny_model(), pairs, 1, max_nll_cost=0.2)


def test_too_few_pairs_to_tell_from_noise_are_refused(tiny_model):
    with pytest.raises(sl.InputError, match="at least 7 pairs"):
        sl.train(tiny_model(), PAIRS[:6], 1, max_nll_cost=0.2)


@pytest.mark.parametrize(
    "costs",
    [
        lambda s: (0.45 * s**2, -0.13 * s),
        lambda s: (0.02 * s**2, 0.3 * s**3),
        lambda s: (0.1 * s + 0.15 * s**2, 0.15 * s**2 - 0.1 * s),
        lambda s: (2 * math.tanh(s**2), 0.5 * s),
        lambda s: (0.12 * s**1.5, 0.1 * s**2),
    ],
)
def test_the_scale_takes_the_worse_sign_to_the_budget(costs):
    scale = training._scale(lambda s, _: Rehearsal(s, costs(s), 0), 0.2)
    assert 0.17 < max(costs(scale)) < 0.205


def test_the_scale_stays_below_where_text_loops():
    scale = training._scale(lambda s, _: Rehearsal(s, (0.01 * s**2,) * 2, s > 0.7), 0.2)
    assert 0.4 < scale <= 0.7


@pytest.mark.parametrize("found", [Rehearsal(-1, (0.2, 0.2), 0), Rehearsal(1, (0.2, 0.2), 0.5)])
def test_a_vector_that_goes_backwards_or_only_loops_is_refused(found):
    with pytest.raises(sl.NoEffectError, match="real generations"):
        training._scale(lambda *_: found, 0.2)


@pytest.mark.parametrize("cost", [0, -1, math.nan, math.inf, "0.2"])
def test_a_budget_is_a_positive_number(tiny_model, cost):
    with pytest.raises(sl.InputError, match="max_nll_cost"):
        sl.train(tiny_model(), PAIRS, 1, max_nll_cost=cost)
