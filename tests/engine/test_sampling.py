import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import steerlens as sl
from steerlens.engine import sampling
from steerlens.engine.requests import Picked
from steerlens.engine.sampling import Sampling, noise_key, waiting_times
from tests import naive, tiny


def sample(logits, *rest):
    return sampling.sample(Picked(logits, torch.arange(len(logits))), *rest)


def keys(count, prompt="p"):
    return torch.tensor([noise_key(0, prompt, i) for i in range(count)])


@pytest.mark.parametrize(
    ("temperature", "top_p"), [(0.8, 0.9), (1.0, 1.0), (1.5, 0.5), (3.0, 0.95)]
)
def test_the_distribution_is_the_sorted_nucleus(temperature, top_p):
    logits = 2 * torch.randn(150, generator=torch.Generator().manual_seed(0))
    drawn = sample(logits.expand(40_000, -1), keys(40_000), 3, Sampling(1, temperature, top_p))
    counts, expected = drawn.bincount(minlength=150), naive.nucleus(logits, temperature, top_p)
    assert counts[expected == 0].sum() == 0
    assert stats.chisquare(counts[expected > 0], expected[expected > 0] * 40_000).pvalue > 1e-3


@given(
    seed=st.integers(0, 1000),
    d_vocab=st.sampled_from([7, 64, 1000, 4099, 20_011]),
    spread=st.sampled_from([0.1, 2.0, 6.0]),
    top_p=st.sampled_from([0.05, 0.5, 0.9, 1.0]),
)
def test_shortlists_draw_what_a_full_sort_would(seed, d_vocab, spread, top_p):
    logits = spread * torch.randn(40, d_vocab, generator=torch.Generator().manual_seed(seed))
    logits[0, -1] = 20 * spread  # The last few tokens fall outside the groups.
    times = waiting_times(keys(40), seed, torch.arange(d_vocab).expand(40, -1))
    expected = (naive.nucleus(logits, 0.8, top_p) / times).argmax(-1)
    before = logits.clone()
    assert torch.equal(sample(logits, keys(40), seed, Sampling(1, 0.8, top_p)), expected)
    assert torch.equal(logits, before)


def test_noise_is_exponential_and_independent_across_keys_steps_and_tokens():
    tokens = torch.arange(200).expand(200, -1)
    times = waiting_times(keys(200), 0, tokens)
    assert stats.kstest(times.flatten(), "expon").pvalue > 1e-3
    for other in (times.roll(1, 0), times.roll(1, 1), waiting_times(keys(200), 1, tokens)):
        assert abs(stats.spearmanr(times.flatten(), other.flatten()).statistic) < 0.02


def test_tokens_that_tie_at_the_edge_are_all_in():
    drawn = sample(torch.zeros(4000, 100), keys(4000), 0, Sampling(1, 1.0, 0.5))
    assert len(drawn.unique()) == 100


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_nan_logits_are_an_error(tiny_model, temperature):
    with pytest.raises(sl.ModelError, match="NaN"):
        sl.generate(
            tiny_model(),
            "a",
            tiny.vector(),
            mode=lambda x, _: x * torch.nan,
            temperature=temperature,
        )


@given(
    seed=st.integers(0, 1000),
    top_k=st.sampled_from([None, 1, 5, 200, 9000]),
    top_p=st.sampled_from([0.5, 1.0]),
    penalty=st.sampled_from([0.7, 1.0, 3.0]),
)
def test_top_k_and_the_penalty_mean_what_they_do_in_transformers(seed, top_k, top_p, penalty):
    import transformers as hf

    logits = 2 * torch.randn(20, 5000, generator=torch.Generator().manual_seed(seed))
    seen = torch.cat([logits.topk(3).indices, logits.topk(2, largest=False).indices], 1)
    steps = [hf.RepetitionPenaltyLogitsProcessor(penalty), hf.TemperatureLogitsWarper(0.8)]
    steps += [hf.TopKLogitsWarper(top_k or 5000), hf.TopPLogitsWarper(top_p)]
    probs = hf.LogitsProcessorList(steps)(seen, logits.clone()).softmax(-1)
    expected = (probs / waiting_times(keys(20), 0, torch.arange(5000).expand(20, -1))).argmax(-1)
    how = Sampling(1, 0.8, top_p, top_k, penalty)
    assert torch.equal(sample(logits, keys(20), 0, how, [*map(tuple, seen.tolist())]), expected)
