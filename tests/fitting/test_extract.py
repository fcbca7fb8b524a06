import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import steerlens as sl
from steerlens.data.tokenizing import encode
from steerlens.fitting.extraction import fit, labelled_activations
from steerlens.models import adapt
from steerlens.sites import SITES
from tests import naive, tiny

BUILTIN = sl.Pairs.builtin()
PAIRS = sl.Pairs(BUILTIN.positive[::17], BUILTIN.negative[::17])


def naive_residuals(model, family, texts, layer, site="resid_post"):
    plain = tiny.reference(family)
    return [naive.activations(plain, ids, layer, site) for ids in encode(adapt(model), texts)]


def median_norm(residuals):
    return pytest.approx(
        torch.cat([own[1:] for own in residuals]).norm(dim=-1).quantile(0.5).item()
    )


@pytest.mark.parametrize("family", ["gpt1", "llama", "gemma2"])
@pytest.mark.parametrize("site", SITES)
def test_each_site_is_read_where_transformers_has_it(tiny_model, family, site):
    model = tiny_model(family)
    vec = sl.extract(model, PAIRS, site=site)[1]
    last = torch.stack([own[-1] for own in naive_residuals(model, family, PAIRS.texts, 1, site)])
    torch.testing.assert_close(vec.values, last[:12].mean(0) - last[12:].mean(0), atol=1e-4, rtol=0)
    stream = "resid_post" if "out" in site else site
    assert vec.resid_norm == median_norm(naive_residuals(model, family, PAIRS.texts, 1, stream))
    assert vec.hook == ("blocks.1.attn.hook_z" if site == "z" else f"blocks.1.hook_{site}")


@pytest.mark.parametrize("family", [f for f in tiny.FAMILIES if f != "hooked-gpt2"])
@settings(max_examples=3)
@given(pool=st.sampled_from(["last", "response", 1, -2]), batch_size=st.sampled_from([None, 1, 5]))
def test_statistics_match_transformers_at_any_batch_size(tiny_model, family, pool, batch_size):
    model = tiny_model(family)
    vec = sl.extract(model, PAIRS, pool=pool, batch_size=batch_size)[-1]
    where = {
        "last": slice(-1, None),
        "response": slice(1, None),
        1: slice(1, 2),
        -2: slice(-2, -1),
    }[pool]
    whole = naive_residuals(model, family, PAIRS.texts, 2)
    read = [own[where] for own in whole]
    pooled = torch.stack([r.mean(0) for r in read])
    torch.testing.assert_close(
        vec.values, pooled[:12].mean(0) - pooled[12:].mean(0), atol=1e-4, rtol=0
    )
    torch.testing.assert_close(vec.std, pooled.std(0), atol=1e-4, rtol=0)
    assert vec.resid_norm == median_norm(whole)


def test_unequal_sides_weigh_the_same(tiny_model):
    model = tiny_model()
    once = sl.extract(model, sl.Pairs(["good"], ["bad"]), layers=1)[1]
    thrice = sl.extract(model, sl.Pairs(["good"] * 3, ["bad"], paired=False), layers=1)[1]
    torch.testing.assert_close(once.values, thrice.values)
    assert once.split_half is None


def test_attachments_are_set_aside_and_restored(tiny_model):
    model = tiny_model()
    expected = sl.extract(model, PAIRS)[2]
    handle = sl.attach(model, tiny.vector())
    assert sl.extract(model, PAIRS)[2] == expected
    assert sl.attached(model) == {"default": handle}


def test_the_token_read_is_shown_and_a_caa_bracket_is_skipped(tiny_model):
    model, pairs = tiny_model(), sl.Pairs(["Which? (A)"], ["Which? (B)"], unread_suffix=")")
    assert sl.tokens_read(model, pairs)["read"].tolist() == ["A", "B"]
    assert sl.extract(model, pairs)[0].read_at == "last token: 'A', 'B'"


def test_split_half_tells_a_concept_from_noise(tiny_model):
    model, texts = tiny_model(), sl.builtin_prompts()
    signal = sl.Pairs([f"{t} X" for t in texts], [f"{t} Y" for t in texts])
    assert sl.extract(model, signal)[2].split_half > 0.95
    assert abs(sl.extract(model, sl.Pairs(texts[::2], texts[1::2]))[2].split_half) < 0.7


def test_split_half_is_not_flattered_by_a_template(tiny_model):
    """These contrasts have nothing in common, so halves can agree only by sharing them."""
    words, contexts = "abcdefghijklmnop", sl.builtin_prompts()[:12]
    sides = [[f"{text} {word}" for text in contexts for word in words[n::2]] for n in (0, 1)]
    model = tiny_model()
    held, shared = (sl.Pairs(*sides, groups=own) for own in (None, range(96)))
    assert (
        abs(sl.extract(model, held)[0].split_half) < 0.5 < sl.extract(model, shared)[0].split_half
    )


@pytest.fixture
def clouds():
    """Two classes that differ by 1 along axes 0 and 1, where axis 0 is much noisier."""
    noise = torch.randn(2, 4000, 3, generator=torch.Generator().manual_seed(0)) * torch.tensor(
        [3, 0.7, 1]
    )
    return noise[0] + torch.tensor([1.0, 1, 0]), noise[1]


@pytest.mark.parametrize("method", ["whitened", "logistic"])
def test_discriminant_methods_agree_with_lda(clouds, method):
    lda = LinearDiscriminantAnalysis().fit(torch.cat(clouds), [1] * 4000 + [0] * 4000)
    direction = fit(method, *clouds, paired=False)
    assert torch.cosine_similarity(direction, torch.tensor(lda.coef_[0]), 0) > 0.999
    torch.testing.assert_close(
        direction.norm().float(), (clouds[0].mean(0) - clouds[1].mean(0)).norm()
    )


def test_pca_takes_its_sign_from_the_labels(clouds):
    first = torch.tensor(PCA(1).fit(torch.cat(clouds)).components_[0])
    direction = fit("pca", *clouds, paired=False)
    assert torch.cosine_similarity(direction, first * first[0].sign(), 0) > 0.9999
    torch.testing.assert_close(fit("pca", *clouds[::-1], paired=False), -direction)


def test_paired_pca_ignores_what_pairs_share(clouds):
    direction = fit("pca", clouds[1] + torch.tensor([0, 0, -1.0]), clouds[1], paired=True)
    assert direction.tolist() == pytest.approx([0, 0, -1], abs=1e-5)


@pytest.mark.parametrize("method", ["whitened", "pca", "logistic"])
def test_each_method_separates_the_sides(tiny_model, method):
    model = tiny_model("gpt2")
    vec, read = (
        sl.extract(model, PAIRS, layers=[1], method=method)[1],
        labelled_activations(model, PAIRS, layers=1),
    )
    projections = read.values[:, 0] @ vec.values
    assert projections[read.positive].mean() > projections[~read.positive].mean()
    assert vec.method == method


def test_a_callable_method(tiny_model):
    def doubled(positive, negative):
        return 2 * (positive.mean(0) - negative.mean(0))

    vec = sl.extract(tiny_model(), PAIRS, method=doubled)[1]
    torch.testing.assert_close(vec.values, 2 * sl.extract(tiny_model(), PAIRS)[1].values)
    assert vec.method == "doubled"


@pytest.mark.parametrize("family", ["gpt1", "llama"])
def test_the_gradient_method_matches_finite_differences(tiny_model, family):
    model, plain = tiny_model(family), tiny.reference(family)
    pairs = sl.Pairs(["it was good", "a very fine day"], ["it was bad", "a dull day"])
    rows = encode(adapt(model), pairs.positive + pairs.negative)

    def margin(shift):
        losses = [
            naive.nll(plain, r[:1], r[1:], sl.SteeringVector(shift, 1)) * (len(r) - 1) for r in rows
        ]
        return sum(losses[2:]) - sum(losses[:2])

    numeric = torch.tensor([margin(step) - margin(-step) for step in 0.02 * torch.eye(tiny.WIDTH)])
    with torch.no_grad():
        vec = sl.extract(model, pairs, method="gradient")[1]
    assert torch.cosine_similarity(vec.values, numeric, 0) > 0.999
    assert all(parameter.grad is None for parameter in model.parameters())


def test_calibration_gives_an_imported_vector_a_strength(tiny_model):
    model, bare = tiny_model(), sl.SteeringVector(tiny.vector().values, -1, model="other")
    vec = sl.calibrate(model, bare, PAIRS)
    assert (vec.layer, vec.model, vec.norm) == (2, "gpt1", bare.norm)
    assert vec.resid_norm == pytest.approx(sl.extract(model, PAIRS)[2].resid_norm)
    assert sl.calibrate(model, sl.VectorSet([bare]), PAIRS.positive + PAIRS.negative)[2] == vec


@pytest.mark.parametrize(
    ("pairs", "options", "message"),
    [
        (PAIRS, {"layers": [3]}, "has 3 blocks"),
        (PAIRS, {"layers": []}, "layers is empty"),
        (PAIRS, {"pool": 0}, "position 0"),
        (PAIRS, {"pool": 40}, "Position 40 is never reached"),
        (PAIRS, {"method": "mean"}, "method must be"),
        (PAIRS, {"method": lambda p, n: p}, "returned shape"),
        (sl.Pairs(["word " * 99], ["b"]), {}, "past the model's limit"),
        ([("a", "b")], {}, "Expected Pairs"),
    ],
)
def test_bad_input(tiny_model, pairs, options, message):
    with pytest.raises(sl.InputError, match=message):
        sl.extract(tiny_model("gpt2"), pairs, **options)


@pytest.mark.weights
def test_the_studys_vectors_are_reproduced(study_vectors, shared):
    for block in json.loads((shared / "paper/blocks.json").read_text()):
        vec = study_vectors[block["block"]]
        assert vec.norm == pytest.approx(block["vector_norm"], rel=1e-4)
        assert vec.resid_norm == pytest.approx(block["resid_norm"], rel=1e-4)
        if "top12" in block:
            assert vec.values.abs().topk(12).indices.tolist() == block["top12"]
