import math
import random
from functools import partial

import pytest
import torch

import steerlens as sl
from steerlens.fitting.search import training
from steerlens.fitting.search.samples import Settings
from steerlens.fitting.search.search import Search
from steerlens.fitting.search.training import Rehearsal, affordable_scale
from tests import tiny

WORDS = ["the", "was", "and", "we", "it", "a", "to", "of", "she", "they", "my", "her"]


def texts(words, count, seed=0):
    rng = random.Random(seed)
    return ["so " + " ".join(rng.choices(words, k=5)) + "." for _ in range(count)]


PAIRS = sl.Pairs(texts(WORDS[:6], 12), texts(WORDS[6:], 12))
COUNT = sl.word_list(WORDS[:6], WORDS[6:])


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(training, "Settings", partial(Settings, samples=30, rehearsals=32))


def train(model, pairs=PAIRS, layer=1, **options):
    return sl.train(model, pairs, layer, **{"scorer": COUNT} | options)


@pytest.mark.parametrize(("family", "k"), [("gpt1", None), ("llama", None), ("gpt2", 8)])
def test_a_dozen_pairs_give_a_vector_that_steers_within_its_budget(tiny_model, family, k):
    model = tiny_model(family)
    vec = train(model, max_nll_cost=0.2, k=k)
    assert (vec.method, vec.layer, vec.k) == ("trained", 1, k or tiny.WIDTH)
    result = sl.sweep(model, vec, samples=6, scorers=COUNT)
    assert result.summary()["effect_low"].item() > 0
    assert result.shifts()["nll_cost"].max() == pytest.approx(0.2, abs=0.05)
    if k:
        assert torch.equal(sl.SteeringVector.from_text(vec.to_text()).values, vec.values)


@pytest.mark.parametrize("k", [None, 12])
def test_several_blocks_give_a_set_within_a_budget_of_kl(tiny_model, quick, k):
    model = tiny_model("llama")
    vectors = train(model, layer=range(3), max_kl=0.1, k=k)
    assert len(vectors) > 1
    assert {vec.method for vec in vectors.values()} == {"trained"}
    assert sum(vec.k for vec in vectors.values()) == (k or 3 * tiny.WIDTH)
    result = sl.sweep(model, {"set": vectors}, samples=2, scorers=COUNT)
    assert result.summary()["effect_low"].item() > 0
    assert 0.07 < result.shifts()["kl"].max() < 0.11
    if k:
        assert len(torch.cat([vec.values for vec in vectors.values()]).abs().unique()) == 2


def test_the_mean_difference_wins_where_the_search_steers_less(tiny_model, quick, monkeypatch):
    model, find = tiny_model(), Search.find
    good = train(model, max_kl=0.2).replace(method="mean_diff")
    monkeypatch.setattr(training, "extract", lambda *_, **__: sl.VectorSet([good]))
    monkeypatch.setattr(Search, "find", lambda *arguments: find(*arguments).roll(1))
    vec = train(model, max_kl=0.2)
    assert vec.method == "mean_diff"
    assert vec.cosine(good) == pytest.approx(1)


def test_without_a_judge_it_says_that_the_mean_difference_did_not_compete(
    tiny_model, quick, monkeypatch
):
    def refuse(_pairs):
        raise sl.InputError("A judge cannot tell these sides apart.")

    monkeypatch.setattr(training, "pair_judge", refuse)
    with pytest.warns(sl.SteerlensWarning, match="against the mean difference.*cannot tell"):
        vec = train(tiny_model(), max_kl=0.1, scorer=None, steps=0)
    assert vec.method == "trained"


def test_chat_pairs_are_read_over_their_answers_at_any_site(tiny_model, quick):
    model = tiny_model("llama")
    pairs = sl.chat_pairs(model, PAIRS, request="and?", system=("be glad", "be sad"))
    vec = train(model, pairs, -2, max_kl=0.1, site="mlp_out")
    assert (vec.layer, vec.site, vec.pool) == (1, "mlp_out", "response")
    unseen = sl.Pairs(texts(WORDS[:6], 12, seed=1), texts(WORDS[6:], 12, seed=1))
    table = sl.evaluate(model, vec, sl.chat_pairs(model, unseen), neutral=False).summary()
    assert table.query("sign == 1")["shift_low"].item() > 0


def test_it_is_repeatable_and_ignores_attachments_and_grad_mode(tiny_model, quick):
    model = tiny_model()
    expected = train(model, max_kl=0.1, steps=1)
    with sl.attach(model, tiny.vector(0)), torch.inference_mode():
        assert train(model, max_kl=0.1, steps=1) == expected
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(("count", "seed"), [(32, 0), *((12, seed) for seed in range(8))])
def test_pairs_with_nothing_between_them_are_refused(tiny_model, count, seed):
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
    scale = affordable_scale(lambda s, _: Rehearsal(s, [c / 0.2 for c in costs(s)], False), 3)
    assert 0.17 < max(costs(scale)) < 0.205


def test_the_scale_stays_below_where_text_loops():
    scale = affordable_scale(lambda s, _: Rehearsal(s, (0.05 * s**2,) * 2, s > 0.7), 3)
    assert 0.4 < scale <= 0.7


@pytest.mark.parametrize("found", [Rehearsal(-1, (1, 1), False), Rehearsal(1, (1, 1), True)])
def test_a_vector_that_goes_backwards_or_only_loops_is_refused(found):
    with pytest.raises(sl.NoEffectError, match="real generations"):
        affordable_scale(lambda *_: found, 3)


@pytest.mark.parametrize("cost", [0, -1, math.nan, math.inf, "0.2"])
def test_a_budget_is_a_positive_number(tiny_model, cost):
    with pytest.raises(sl.InputError, match="max_nll_cost"):
        sl.train(tiny_model(), PAIRS, 1, max_nll_cost=cost)
