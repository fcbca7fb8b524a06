from contextlib import ExitStack

import pytest
import torch

import steerlens as sl
from steerlens.engine import Request
from steerlens.fitting.search.samples import Examples, Samples, Settings, own_samples
from steerlens.fitting.search.search import Objective, Search, Teacher
from steerlens.fitting.search.signs import Fisher
from steerlens.fitting.search.training import pairs_direction
from steerlens.fitting.search.trials import Trials
from steerlens.models import adapt
from steerlens.sites import Place
from tests import naive, tiny

PAIRS = sl.Pairs.builtin()[::17]
LAYERS = (0, 1)


def values(seed, norm):
    return torch.stack([tiny.vector(seed=seed + layer, norm=norm).values for layer in LAYERS])


TAUGHT, TRIED = values(0, 1), values(5, 0.7)


class Bench:
    """An objective on a tiny model, beside transformers' own log-probabilities."""

    def __init__(self, model, family):
        self.plain = tiny.reference(family)
        self.trials = Trials.at(adapt(model), [*map(Place, LAYERS)])
        # Many begin alike, so the engine shares their first tokens.
        self.texts = own_samples(adapt(model), PAIRS.texts, Settings(0, 0, samples=15)).searched
        self.teacher = Teacher.steered(self.trials, TAUGHT)
        self.objective = Objective(self.trials, self.teacher, self.texts)

    def table(self, added, texts=None):
        with ExitStack() as hooks:
            for layer, row in zip(LAYERS, added, strict=True):
                shift = lambda x, row=row: x + row  # noqa: E731
                hooks.enter_context(naive.at_site(self.plain, layer, "resid_post", shift))
            return torch.cat(
                [
                    naive.log_probs(self.plain, t.ids)[len(t.prompt) - 1 : -1]
                    for t in texts or self.texts
                ]
            )


@pytest.fixture(params=["gpt1", "llama"])
def bench(request, tiny_model):
    return Bench(tiny_model(request.param), request.param)


def kl(first, second):
    return float((first.exp() * (first - second)).sum(-1).mean())


def test_the_loss_and_cost_under_two_poles_match_transformers(bench):
    plain, half = bench.table(0 * TRIED), (bench.table(TAUGHT) - bench.table(-TAUGHT)) / 2
    steered = {sign: bench.table(sign * TRIED) for sign in (1, -1)}
    loss = sum(kl((plain + sign * half).log_softmax(-1), steered[sign]) for sign in steered) / 2
    worse = max(kl(side, plain) for side in steered.values())
    outcome = bench.objective.outcome(bench.texts, TRIED)
    assert (outcome.loss, outcome.kl) == pytest.approx((loss, worse), rel=1e-3)
    assert sum(bench.objective.losses(bench.texts, TRIED)) / len(plain) == pytest.approx(loss, 1e-3)
    assert bench.trials.kl(bench.texts, TRIED) == pytest.approx(worse, rel=1e-3)


def test_the_loss_under_a_prompt_matches_transformers(bench):
    instead = {text.prompt: (*text.prompt[:1], 9, 8, 7, *text.prompt[1:]) for text in bench.texts}
    objective = Objective(bench.trials, Teacher.prompted(bench.trials, [instead]), bench.texts)
    prompted = [Request(instead[t.prompt], continuation=t.continuation) for t in bench.texts]
    expected = kl(bench.table(0 * TRIED, prompted), bench.table(TRIED))
    assert objective.outcome(bench.texts, TRIED).loss == pytest.approx(expected, rel=1e-3)


def test_the_gradients_match_finite_differences(bench):
    step, outcome = values(9, 0.02), bench.objective.outcome
    change = outcome(bench.texts, TRIED + step).loss - outcome(bench.texts, TRIED - step).loss
    slope = outcome(bench.texts, TRIED, pull=1).gradient
    assert float(2 * (slope * step).sum()) == pytest.approx(change, rel=0.02)
    at_zero = outcome(bench.texts, 0 * TRIED, pull=1).gradient
    torch.testing.assert_close(bench.objective.slope(bench.texts), -at_zero, atol=1e-5, rtol=1e-3)


def test_the_fisher_matrix_predicts_the_kl_of_small_vectors_in_two_blocks(bench):
    fisher = Fisher.measured(bench.trials, bench.texts, Settings(0, 0, draws=100, ridge=0))
    plain = bench.table(0 * TRIED)
    for small in (0.1 * TAUGHT, 0.1 * TRIED * (TRIED.abs() > 0.2)):
        exact = (kl(bench.table(small), plain) + kl(bench.table(-small), plain)) / 2
        predicted = small.flatten() @ (fisher @ small.flatten()) / 2
        assert float(predicted) == pytest.approx(exact, rel=0.12)


@pytest.mark.parametrize("k", [None, 5])
def test_the_search_recovers_the_vectors_that_teach_it(bench, k):
    planted = 0.3 * TAUGHT  # Small, so that its two signs do opposite things, as a teacher's do.
    if k:
        planted = 0.1 * TAUGHT.sign() * (TAUGHT.abs() >= TAUGHT.abs().flatten().topk(k).values[-1])
    teacher = Teacher.steered(bench.trials, planted)
    samples = Samples(bench.texts[2:], bench.texts[:2])
    search = Search(bench.trials, teacher, samples, None, Settings(12, 0), lambda _: None)
    found = search.find(torch.full((2,), 5.0), k)
    plain, wanted = bench.table(0 * planted), bench.table(planted)
    assert kl(wanted, bench.table(found)) < 0.1 * kl(wanted, plain)
    assert found.count_nonzero() == planted.count_nonzero()


def test_the_pairs_direction_raises_their_margin_by_one_nat(bench):
    rows = torch.randint(4, (2, 12, 6), generator=torch.Generator().manual_seed(0))
    sides = [
        [Request((3,), continuation=tuple(row)) for row in (side + first).tolist()]
        for side, first in zip(rows, (10, 40), strict=True)
    ]
    direction = pairs_direction(bench.trials, Examples(*sides, paired=True), seed=0)

    def margin(added):
        targets = [torch.tensor([t for text in side for t in text.continuation]) for side in sides]
        each = [bench.table(added, side) for side in sides]
        plus, minus = (
            t.gather(1, ids[:, None]).sum() for t, ids in zip(each, targets, strict=True)
        )
        return float(plus - minus) / 12

    assert (margin(0.05 * direction) - margin(-0.05 * direction)) / 0.1 == pytest.approx(1, 0.02)
