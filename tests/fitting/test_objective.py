import pytest
import torch

import steerlens as sl
from steerlens.fitting.search import objective, samples, token_scores
from steerlens.fitting.search.optimiser import ascend, chooser
from steerlens.fitting.search.trials import Trials
from steerlens.models import adapt
from tests import naive, tiny

BUILTIN = sl.Pairs.builtin()
PAIRS = sl.Pairs(BUILTIN.positive[::17], BUILTIN.negative[::17])
DENSE = tiny.vector(norm=1.5)
SCORES = torch.randn(tiny.VOCAB, generator=torch.Generator().manual_seed(0))


class Trial:
    """An objective on a tiny model, beside transformers' own log-probabilities."""

    def __init__(self, model, family):
        self.adapter, self.plain = adapt(model), tiny.reference(family)
        self.texts = samples.own_samples(self.adapter, PAIRS, seed=0)
        self.model = Trials.at(self.adapter, DENSE.place)
        self.objective = objective.Objective(self.model, SCORES)

    def outcome(self, values, price=None, count=None):
        return self.objective.outcome(self.texts[:count], values, price)

    def table(self, vec, count=None):
        texts = self.texts[:count]
        return torch.cat([naive.log_probs(self.plain, ids, vec)[n - 1 :] for ids, n in texts])

    def fisher(self):
        return objective.fisher_matrix(self.model, self.texts, seed=0)


@pytest.fixture(params=["gpt1", "llama"])
def trial(request, tiny_model, monkeypatch):
    monkeypatch.setattr(samples, "_SAMPLES", 12)
    return Trial(tiny_model(request.param), request.param)


def divergence(steered, plain):
    return float((steered.exp() * (steered - plain)).sum(-1).mean())


def test_gain_and_cost_match_transformers(trial):
    vec = DENSE.one_bit(5)
    plain, sides = trial.table(None, 1), [trial.table(vec, 1), trial.table(-vec, 1)]
    usual, up, down = ((side / 0.8).softmax(-1) for side in (plain, *sides))
    rise = float(-(((up + down) / 2 - usual) * plain).sum(-1).mean())
    plus, minus = (0.005 * (1 + own.mean(0) / 0.005).log() @ SCORES for own in (up, down))
    kl = sum(divergence(side, plain) for side in sides) / 2
    outcome = trial.outcome(vec.values, count=1)
    assert outcome.gain == pytest.approx(float(plus - minus) / 2, rel=1e-3)
    worse = max(float(-((side - usual) * plain).sum(-1).mean()) for side in (up, down))
    assert outcome.worse_rise == pytest.approx(worse, rel=1e-3)
    assert outcome.rise == pytest.approx(rise, rel=1e-3)
    assert outcome.cost == pytest.approx((kl + max(rise, kl / 2)) / 2, rel=1e-3)


def test_the_gradient_matches_finite_differences(trial):
    step = tiny.vector(seed=1, norm=0.03).values
    above, below = trial.outcome(DENSE.values + step), trial.outcome(DENSE.values - step)
    change = (above.gain - 3 * above.cost) - (below.gain - 3 * below.cost)
    slope = trial.outcome(DENSE.values, price=3).gradient
    assert float(2 * slope @ step) == pytest.approx(change, rel=0.02)


def test_the_quadratic_model_predicts_a_small_vector(trial, monkeypatch):
    monkeypatch.setattr(objective, "_DRAWS", 100)
    monkeypatch.setattr(objective, "_RIDGE", 0)
    gradient, fisher = trial.objective.slope(trial.texts), trial.fisher()
    for vec in (0.1 * DENSE, tiny.vector(seed=2, norm=0.15).one_bit(3)):
        values, plain = vec.values, trial.table(None)
        assert float(gradient @ values) == pytest.approx(trial.outcome(values).gain, rel=0.03)
        exact = (divergence(trial.table(vec), plain) + divergence(trial.table(-vec), plain)) / 2
        assert float(values @ fisher @ values) / 2 == pytest.approx(exact, rel=0.12)


def test_the_ascent_ends_where_more_gain_needs_more_cost(trial):
    fisher, batches = trial.fisher(), [trial.texts[::2], trial.texts[1::2]]
    steps = ascend(trial.objective, batches, fisher, chooser(fisher, None, False), 0.3)
    first, *_, last = (next(steps) for _ in range(24))

    def angle(values):
        """Between the gradients of gain and of cost, which are parallel at the optimum."""
        of_gain, of_both = (trial.outcome(values, price).gradient for price in (0, 1))
        return float(torch.cosine_similarity(of_gain, of_gain - of_both, 0).acos())

    assert trial.outcome(last).cost == pytest.approx(0.3, rel=0.1)
    assert angle(last) < angle(first) / 2


def test_each_texts_likelihood_slope_matches_transformers(trial):
    texts, step = samples.examples(trial.adapter, PAIRS, 0), tiny.vector(norm=0.02)
    slopes = trial.model.likelihood_slopes(texts.positive + texts.negative)
    for (ids, n), slope in zip(texts.positive + texts.negative, slopes, strict=True):
        down, up = (naive.nll(trial.plain, ids[:n], ids[n:], own) for own in (-step, step))
        expected = (down - up) * (len(ids) - n) / 2
        assert float(slope @ step.values) == pytest.approx(expected, abs=2e-4)


def test_the_pairs_count_by_how_far_they_agree_with_the_vector():
    other = torch.randn(tiny.VOCAB, generator=torch.Generator().manual_seed(1))
    found = [token_scores.relatedness(SCORES, own) for own in (SCORES + other, -SCORES, other)]
    assert found == [1, -1, 0]
