import pytest
import torch

import steerlens as sl
from steerlens.data.tokenizing import encode
from steerlens.models import adapt
from tests import naive, tiny

TEXTS = sl.builtin_prompts()[:12]
BIAS = tiny.vector(norm=2).values


def planted():
    """A fine-tune that is exactly one vector, at block 1."""
    tuned = tiny.build("plain-gpt2")
    tuned.transformer.h[1].mlp.c_proj.bias.data += BIAS
    return tuned


def means(plain, rows, layer, span=slice(1, None)):
    return torch.stack([naive.activations(plain, ids, layer)[span].mean(0) for ids in rows]).mean(0)


@pytest.mark.parametrize("base_kind", ["none", "inside", "plain", "bridge"])
def test_diff_is_the_difference_in_plain_transformers(tiny_model, base_kind):
    tuned, plain = tiny.build("peft-llama"), tiny.build("plain-llama")
    bases = {"none": None, "inside": tuned.get_base_model(), "plain": plain}
    before = [weight.requires_grad for weight in tuned.parameters()]
    drift = sl.diff(tuned, bases.get(base_kind, tiny_model("llama")), TEXTS)
    rows = encode(adapt(plain), TEXTS)
    for layer in range(tiny.LAYERS):
        wanted = means(tuned.get_base_model(), rows, layer) - means(plain, rows, layer)
        assert wanted.norm() > 0.1
        assert torch.allclose(drift[layer].values, wanted, atol=2e-5)
    assert [weight.requires_grad for weight in tuned.parameters()] == before
    assert not drift.joint


def test_it_reads_the_tokens_that_are_asked_for(tiny_model):
    tuned, base = tiny_model("peft-gpt2"), tiny_model("plain-gpt2")
    (vec,) = sl.diff(tuned, base, TEXTS, layers=-1, pool=slice(1, 3)).values()
    both = (tuned.get_base_model(), base)
    after, before = (means(each, encode(adapt(base), TEXTS), 2, slice(1, 3)) for each in both)
    assert torch.allclose(vec.values, after - before, atol=2e-5)


def test_a_token_that_is_massive_in_the_base_is_left_out_of_both():
    base, tuned = (
        tiny.with_tokenizer(each) for each in (tiny.with_massive("."), tiny.with_massive("."))
    )
    tuned.get_input_embeddings().weight.data[base.tokenizer.encode(".")[-1], 3] = 0
    assert sl.diff(tuned, base, [f"{text}." for text in TEXTS])[2].norm < 1e-5


def test_a_joint_diff_finds_where_a_bias_was_planted_and_undoes_it(tiny_model):
    tuned, base = planted(), tiny_model("plain-gpt2")
    drift = sl.diff(tuned, base, TEXTS, joint=True)
    assert drift.joint
    assert torch.allclose(drift[1].values, BIAS, atol=1e-5)
    assert max(drift[0].norm, drift[2].norm) < 1e-5 < 1 < sl.diff(tuned, base, TEXTS)[2].norm
    endings = [" was good"] * len(TEXTS)
    with sl.attach(tuned, -drift):
        undone = sl.nll(tuned, TEXTS, endings)
    assert undone == pytest.approx(sl.nll(base, TEXTS, endings), abs=1e-4)


def test_a_joint_diff_gives_the_base_the_tuned_means_at_every_block():
    tuned, base = tiny.build("peft-llama"), tiny.build("plain-llama")
    rows = encode(adapt(base), TEXTS)
    for vec in sl.diff(tuned, base, TEXTS, joint=True).values():
        naive.on_output(tiny.blocks(base)[vec.layer], lambda x, vec=vec: x + vec.values)
        wanted = means(tuned.get_base_model(), rows, vec.layer)
        assert torch.allclose(means(base, rows, vec.layer), wanted, atol=2e-5)


def test_it_works_with_the_lens_similarity_sweeps_and_files_on_both_models(tiny_model, tmp_path):
    tuned, base = planted(), tiny_model("gpt2")
    tuned.config.name_or_path = "my-fine-tune"
    drift = sl.diff(tuned, base, TEXTS, layers=[1, 2])
    known = sl.SteeringVector(BIAS, 1)
    assert list(sl.logit_lens(base, drift[1]).table["token"]) == list(
        sl.logit_lens(base, known).table["token"]
    )
    assert sl.similarity({"found": drift[1], "known": known}).table.min(axis=None) > 0.9999
    for model in (base, tuned):
        assert (
            sl.sweep(model, drift, TEXTS, scorers=tiny.vowels, max_new_tokens=3).summary()["kl"] > 0
        ).all()
    drift.save(tmp_path / "drift.safetensors")
    assert sl.load_vectors(tmp_path / "drift.safetensors") == drift


@pytest.mark.parametrize("layers", [1, None])
def test_distil_recovers_a_planted_bias(tiny_model, layers):
    result = sl.distil(tiny_model("gpt2"), planted(), layers=layers, chat=False, max_new_tokens=8)
    assert result.matched.low > 0.99
    if layers:  # No layer of GPT-2 sees the mean of the coordinates.
        found = result.vectors[1].values
        assert (found - found.mean() - BIAS).norm() < 0.05 * BIAS.norm()


def test_distil_says_that_a_lora_is_more_than_a_vector(tiny_model):
    tuned = tiny_model("peft-llama")
    alone = sl.distil(None, tuned, max_new_tokens=8, steps=1)
    beside = sl.distil(tiny_model("plain-llama"), tuned, max_new_tokens=8, steps=1)
    assert alone.matched == pytest.approx(beside.matched, abs=0.01)
    assert 0 < alone.matched.estimate < alone.matched.high < 0.9


@pytest.mark.parametrize(
    "call",
    [lambda tuned, base: sl.diff(tuned, base, TEXTS), lambda tuned, base: sl.distil(base, tuned)],
)
def test_models_that_cannot_be_compared(tiny_model, call):
    base = tiny_model("plain-llama")
    shallow, other, merged = (tiny.build(f"{kind}-llama") for kind in ("plain", "plain", "peft"))
    del shallow.model.layers[2]
    other.tokenizer = tiny.gpt1_tokenizer()
    merged.merge_adapter()
    for tuned, given, message in (
        (shallow, base, r"are \(3, 32, 500\), and the tuned model's are \(2, 32, 500\)"),
        (other, base, "different tokenizers"),
        (base, None, "no base to compare with"),
        (base, base, "no base to compare with"),
        (merged, None, "no base to compare with"),
    ):
        with pytest.raises(sl.ModelError, match=message):
            call(tuned, given)
