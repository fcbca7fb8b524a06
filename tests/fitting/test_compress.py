import pytest
import torch

import steerlens as sl
from steerlens.data.tokenizing import encode
from steerlens.fitting.search.search import Search
from steerlens.models import adapt
from tests import naive, tiny

BUILTIN = sl.Pairs.builtin()
PAIRS = sl.Pairs(BUILTIN.positive[::17], BUILTIN.negative[::17])


def signed_log_probs(model, family, vec):
    """Log-probabilities under +vec, no vector and −vec, on text that the model wrote."""
    texts = sl.generate(model, sl.builtin_prompts()[:16])
    rows, plain = encode(adapt(model), [f"so{text}" for text in texts]), tiny.reference(family)
    return [
        torch.cat([naive.log_probs(plain, ids, v)[5:] for ids in rows]) for v in (vec, None, -vec)
    ]


def worse_kl(plus, plain, minus):
    return max(float((side.exp() * (side - plain)).sum()) for side in (plus, minus))


def likeness(found, dense):
    """The cosine between two vectors' changes to each token's mean probability."""
    a, b = ((plus.exp().mean(0) / minus.exp().mean(0)).log() for plus, _, minus in (found, dense))
    return float(torch.cosine_similarity(a, b, 0))


@pytest.mark.parametrize("family", ["gpt1", "llama", tiny.FAMILIES[-1]])
def test_k_equal_signs_that_act_more_like_the_vector_than_its_largest_do(tiny_model, family):
    model, vec = tiny_model(family), tiny.vector(norm=1.5)
    found = sl.compress(model, vec, PAIRS, 6)
    assert (found.k, found.kind, found.layer) == (6, "compressed", 1)
    assert torch.equal(sl.SteeringVector.from_text(found.to_text()).values, found.values)
    dense, sparse, largest = (
        signed_log_probs(model, family, own) for own in (vec, found, vec.one_bit(6))
    )
    assert worse_kl(*sparse) == pytest.approx(worse_kl(*dense), rel=0.25)
    assert likeness(sparse, dense) > likeness(largest, dense)


def test_magnitudes_signs_win_where_the_search_finds_worse(tiny_model, monkeypatch):
    vec = tiny.vector(norm=1.5)
    monkeypatch.setattr(Search, "_choices", lambda *_: [-vec.one_bit(6).values[None]])
    assert sl.compress(tiny_model(), vec, PAIRS, 6).cosine(vec.one_bit(6)) == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.weights
def test_on_gpt1_12_signs_clearly_beat_the_12_largest(gpt1):
    dense = sl.extract(gpt1, BUILTIN, layers=9)[9].with_strength(0.25)
    # At the vector's norm, the largest would have less KL than it has. They get no less than ours.
    largest = 1.3 * dense.one_bit(12)
    named = {"found": sl.compress(gpt1, dense, BUILTIN, 12), "largest": largest}
    result = sl.sweep(gpt1, named)
    assert result.compare("found", "largest").low > 0
    kl = result.shifts().set_index(["vector", "sign"])["kl"]
    assert (kl["found"] < kl["largest"]).all()


def test_it_skips_large_coordinates_that_the_model_never_reads():
    model = tiny.build("gpt1")
    model.unembed.W_U.data[:4] = 0
    values = tiny.vector(2).values
    values[:4] = 10
    vec = sl.SteeringVector(values, 2)
    assert vec.one_bit(4).values[:4].all()
    assert not sl.compress(model, vec, PAIRS, 4, steps=2).values[:4].any()


def test_signs_may_lie_in_other_blocks_and_stand_for_a_set(tiny_model):
    model, dense = tiny_model("llama"), sl.VectorSet([tiny.vector(1, 0, 1), tiny.vector(2, 1, 1)])
    signs = sl.compress(model, dense, PAIRS, 10, layers=[0, 1], steps=1)
    assert set(signs) <= {0, 1}
    assert sum(vec.k for vec in signs.values()) == 10
    named = {"dense": dense, "signs": signs}
    wanted, found = sl.sweep(model, named, scorers=tiny.vowels).summary()["kl"]
    assert found == pytest.approx(wanted, rel=0.25)
    assert sl.compress(model, dense, PAIRS, 4, layers=0, steps=0).layer == 0


def test_signs_remember_the_pairs_of_every_vector_that_they_stand_for(tiny_model):
    model, parts = tiny_model(), [BUILTIN[n::23] for n in range(3)]
    dense = sl.VectorSet(sl.extract(model, parts[n])[n].with_strength(0.3) for n in range(2))
    signs = sl.compress(model, dense, parts[2], 1, steps=0)
    for pairs in parts:
        held_out = sl.evaluate(model, signs, pairs, neutral=False).summary()["held_out"]
        assert list(map(str, held_out[1:])) == ["False", "False"]  # NA, without a fingerprint


def test_real_values_and_prompted_pairs(tiny_model):
    model = tiny_model("gpt2")
    found = sl.compress(
        model, tiny.vector(), sl.chat_pairs(model, PAIRS), 5, one_bit=False, steps=2
    )
    assert found.k == 5
    assert len(found.values.abs().unique()) == 6


def test_it_is_repeatable_and_ignores_attachments_and_grad_mode(tiny_model):
    model = tiny_model()
    expected = sl.compress(model, tiny.vector(), PAIRS, 3, steps=1)
    with sl.attach(model, tiny.vector(0)), torch.inference_mode():
        assert sl.compress(model, tiny.vector(), PAIRS, 3, steps=1) == expected
    assert all(parameter.grad is None for parameter in model.parameters())


def test_it_asks_for_pairs(tiny_model):
    with pytest.raises(sl.InputError, match="Pairs, not list"):
        sl.compress(tiny_model(), tiny.vector(), ["good", "bad"], 3)


@pytest.mark.parametrize(
    ("vec", "k", "message"),
    [
        (tiny.vector(), 33, "k must be"),
        (0 * tiny.vector(), 3, "non-zero"),
        (1e-7 * tiny.vector(), 3, "no measurable"),
    ],
)
def test_bad_input(tiny_model, vec, k, message):
    with pytest.raises(sl.InputError, match=message):
        sl.compress(tiny_model(), vec, PAIRS, k)
