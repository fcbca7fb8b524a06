import pytest
import torch

import steerlens as sl
from steerlens.models import adapt
from steerlens.search import objective, samples
from tests import naive, tiny

BUILTIN = sl.Pairs.builtin()
PAIRS = sl.Pairs(BUILTIN.positive[::17], BUILTIN.negative[::17])
DENSE = tiny.vector(norm=1.5)


@pytest.fixture(params=["gpt1", "llama"])
def trial(request, tiny_model, monkeypatch):
    """A bench, and `table(vec)`: transformers' log-probabilities at its measured positions."""
    monkeypatch.setattr(samples, "_SAMPLES", 12)
    adapter, plain = adapt(tiny_model(request.param)), tiny.reference(request.param)
    texts = samples.own_samples(adapter, PAIRS, seed=0)

    def table(vec):
        return torch.cat([naive.log_probs(plain, ids, vec)[start - 1 :] for ids, start in texts])

    return objective.Objective(adapter, DENSE.place, texts, DENSE.values), table


def divergence(steered, plain):
    return float((steered.exp() * (steered - plain)).sum(-1).mean())


def test_gain_and_cost_match_transformers(trial):
    made, table = trial
    scores = objective.token_scores(table(DENSE).exp().mean(0), table(-DENSE).exp().mean(0))
    vec = DENSE.one_bit(5)
    plain, sides = table(None), [table(vec), table(-vec)]
    usual, up, down = ((side / 0.8).softmax(-1) for side in (plain, *sides))
    rise = float(-(((up + down) / 2 - usual) * plain).sum(-1).mean())
    outcome = made.outcome(vec.values)
    assert outcome.gain == pytest.approx(float(((up - down) @ scores).mean()) / 2, rel=1e-3)
    assert outcome.rise == pytest.approx(rise, rel=1e-3)
    expected = sum(divergence(side, plain) for side in sides) / 2 + rise
    assert outcome.cost == pytest.approx(expected, rel=1e-3)


def test_the_gradient_matches_finite_differences(trial):
    made, step = trial[0], tiny.vector(seed=1, norm=0.03).values
    above, below = made.outcome(DENSE.values + step), made.outcome(DENSE.values - step)
    change = (above.gain - 3 * above.cost) - (below.gain - 3 * below.cost)
    slope = made.outcome(DENSE.values, price=3).gradient
    assert float(2 * slope @ step) == pytest.approx(change, rel=0.02)


def test_the_quadratic_model_predicts_a_small_vector(trial, monkeypatch):
    monkeypatch.setattr(objective, "_DRAWS", 100)
    made, table = trial
    gradient, fisher = made.linearise(seed=0)
    for vec in (0.1 * DENSE, tiny.vector(seed=2, norm=0.15).one_bit(3)):
        values = vec.values
        assert float(gradient @ values) == pytest.approx(made.outcome(values).gain, rel=0.03)
        exact = (divergence(table(vec), table(None)) + divergence(table(-vec), table(None))) / 2
        assert float(values @ fisher @ values) / 2 == pytest.approx(exact, rel=0.12)


def test_tokens_score_by_their_change_and_common_ones_count_for_less():
    minus = torch.tensor([1e-4, 0.1, 2e-4, 0.2, 0.6997, 0])
    plus = torch.tensor([2e-4, 0.2, 1e-4, 0.1, 0.6997, 0])
    rare, common, rarer, _, unmoved, never = objective.token_scores(plus, minus).tolist()
    assert rare == pytest.approx(-rarer, abs=1e-5)
    assert rare > 10 * common > 0
    assert [unmoved, never] == pytest.approx([0, 0], abs=1e-5)
