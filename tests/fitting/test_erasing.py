import numpy as np
import pytest
import torch
import torch.nn.functional as F
from concept_erasure import LeaceEraser

import steerlens as sl
from steerlens.data.tokenizing import encode
from steerlens.fitting.erasing import JointMoments, leace
from steerlens.models import adapt
from steerlens.storage.identity import same_steering
from tests import naive, tiny

TEXTS = sl.builtin_prompts()[:60]
THREE = sl.Labelled([f"{text} {'xyz'[n % 3]} ." for n, text in enumerate(TEXTS)], list("xyz") * 20)
NUMBERS = sl.Labelled(THREE.texts, [len(text) / 7 for text in THREE.texts])


def oracle(x, data):
    """With its own covariance estimate, and no threshold on what is worth erasing."""
    targets = torch.from_numpy(data.targets)
    labels = targets if data.classes is None else F.one_hot(targets)
    return LeaceEraser.fit(x.double(), labels.double(), svd_tol=1e-7)


def gap(x, data):
    """The largest distance between a class's mean and the mean of all."""
    means = [x[data.targets == code].mean(0) for code in range(len(data.classes))]
    return float((torch.stack(means) - x.mean(0)).norm(dim=1).max())


@pytest.fixture(scope="module")
def erasing(tiny_model):
    return sl.eraser(tiny_model("llama"), THREE, [0, 1])


@pytest.mark.parametrize(
    ("family", "site", "kind"),
    [
        ("gpt1", "resid_post", "three"),
        ("llama", "z", "numbers"),
        ("llama", "mlp_out", "pairs"),
        ("bloom", "resid_post", "three"),
    ],
)
def test_it_is_concept_erasures_on_every_token(tiny_model, few_pairs, family, site, kind):
    data = {"three": THREE, "numbers": NUMBERS, "pairs": sl.Labelled.of(few_pairs)}[kind]
    model, where = tiny_model(family), {"layers": 1, "site": site}
    expected = oracle(sl.activations(model, data, **where)[1], data)
    with sl.attach(model, tiny.vector(0)):  # which a fit ignores
        made = sl.eraser(model, data, 1, site=site, batch_size=7)
    (plain,) = sl.activations(model, tiny.PROMPTS[1], pool=None, **where)[1]
    (erased,) = sl.activations(model, tiny.PROMPTS[1], pool=None, steering=made, **where)[1]
    wanted = expected(plain.double())
    if family != "gpt1":
        wanted[0] = plain[0]
    assert (erased - plain).abs().max() > 1e-2
    assert (erased - wanted).abs().max() < 1e-4


def test_later_blocks_are_fitted_with_the_earlier_ones_applied(tiny_model, erasing):
    model, plain = tiny_model("llama"), tiny.reference("llama")
    rows = encode(adapt(model), THREE.texts)

    def last(layer):
        return torch.stack([naive.activations(plain, ids, layer)[-1] for ids in rows]).detach()

    first = oracle(last(0), THREE)

    def erased(x):
        return torch.cat([x[:, :1], first(x[:, 1:].double()).float()], dim=1)

    with naive.at_site(plain, 0, "resid_post", erased):
        before = last(1)
    found = sl.activations(model, THREE, steering=erasing)
    assert (found[1] - oracle(before, THREE)(before.double())).abs().max() < 1e-4
    assert max(gap(found[0], THREE), gap(found[1], THREE)) < 1e-5 < 1e-2 < gap(before, THREE)


def test_a_large_mean_and_classes_in_a_line():
    rng = torch.Generator().manual_seed(0)
    classes, noise = torch.arange(90) % 3, torch.randn(30, 8, generator=rng).double()
    x = 1e5 + noise.repeat_interleave(3, 0) + classes[:, None] * torch.arange(8)
    labels, moments = F.one_hot(classes).double() - 1 / 3, JointMoments(8, 3)
    for part in torch.arange(90).split(7):
        moments.add(x[part], labels[part])
    readers, writers, rank = leace(moments)
    assert rank == 1
    assert torch.allclose(
        torch.eye(8) - writers.T @ readers, LeaceEraser.fit(x, labels, svd_tol=1e-7).P, atol=1e-8
    )


@pytest.mark.filterwarnings("ignore:.*already differ")
def test_a_probe_no_longer_reads_the_label(tiny_model):
    model, rng = tiny_model("llama"), np.random.default_rng(0)
    labels = rng.choice(["good", "bad", "very"], 900)
    starts = rng.permutation([f"{a} {b}" for a in TEXTS for b in TEXTS])
    texts = [f"{start} {label}" for start, label in zip(starts, labels, strict=False)]
    fitting, probing = (sl.Labelled(texts[s], labels[s]) for s in (slice(750), slice(750, None)))
    made = sl.eraser(model, fitting, 1)
    before, after = (
        sl.probe(model, probing, layers=1, steering=each).table.iloc[0] for each in (None, made)
    )
    assert before.accuracy_low > 0.5
    assert after.accuracy_low < 1 / 3 < after.accuracy_high
    with pytest.warns(sl.SteerlensWarning, match="eraser was fitted on some of these"):
        assert sl.probe(model, fitting, layers=1, steering=made).table["accuracy"][0] < 1 / 3


def test_it_is_saved_and_fitted_again_the_same(tiny_model, erasing, tmp_path):
    erasing.save(tmp_path / "eraser.safetensors")
    assert sl.load_intervention(tmp_path / "eraser.safetensors") == erasing
    assert same_steering(
        erasing, sl.eraser(tiny_model("llama"), THREE, [1, 0], batch_size=5), False
    )
    assert not same_steering(erasing, sl.eraser(tiny_model("llama"), THREE, [1, 0], pool=-2), False)
    assert erasing.description == "erase at blocks 0, 1, rank 2, sparing massive tokens"


def test_evaluate_gives_its_cost_beside_a_control_of_its_rank(
    tiny_model, erasing, few_pairs, tmp_path
):
    model, controls = tiny_model("llama"), sl.Controls(few_pairs, draws=2)
    result = sl.evaluate(model, {"gone": erasing}, few_pairs, controls=controls, out=tmp_path)
    summary = sl.Evaluation.load(tmp_path).summary().set_index("vector")
    assert list(summary.index.unique().drop("baseline", "ignore")) == [
        "gone",
        "gone: random",
        "prefix",
    ]
    assert summary["kl"]["gone"] > 0 < summary["kl"]["gone: random"]
    assert summary["held_out"]["gone"]
    for edit in result.interventions["gone: random #1"].edits:
        removed = edit.operation.terms.readers.T @ edit.operation.terms.writers
        assert float(removed.trace()) == pytest.approx(2, abs=1e-4)
        assert torch.allclose(removed @ removed.T, removed, atol=1e-5)
    with pytest.warns(sl.SteerlensWarning):
        seen = sl.evaluate(model, sl.eraser(model, few_pairs, 1), few_pairs, neutral=False)
    assert list(map(str, seen.summary()["held_out"][1:])) == ["False"]  # NA, without a fingerprint


def test_attached_it_acts_in_the_models_own_pass(tiny_model, erasing):
    model = tiny_model("llama")
    (ids,) = encode(adapt(model), [THREE.texts[0]])
    with sl.attach(model, erasing):
        _, cache = model.run_with_cache(torch.tensor([ids]))
    found = sl.activations(model, THREE.texts[0], steering=erasing)[2]
    assert torch.allclose(cache["blocks.2.hook_resid_post"][:, -1], found, atol=1e-4)


def test_half_precision_and_the_mean_of_a_chats_response():
    model = tiny.build("llama", torch.bfloat16)
    chats = sl.chat_pairs(model, THREE)
    made = sl.eraser(model, chats, -1, pool="response", positions="all")
    before, after = (
        sl.activations(model, chats, pool="response", steering=each)[-1] for each in (None, made)
    )
    assert gap(after, chats) < 0.02 * gap(before, chats)


def test_what_it_refuses(tiny_model, erasing):
    model = tiny_model("llama")
    with pytest.raises(sl.InputError, match="nothing to erase"):
        sl.eraser(model, THREE, 0, site="resid_pre")  # the embedding of a period
    assert {place.layer for place in sl.eraser(model, THREE, "all", site="resid_pre").places} == {
        1,
        2,
    }
    with pytest.raises(sl.InputError, match="has no size"):
        0.5 * erasing
    with pytest.raises(sl.InputError, match="all have one label"):
        sl.eraser(model, THREE.select(THREE.targets == 0), 1)
