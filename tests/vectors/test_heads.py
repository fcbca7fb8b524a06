"""Vectors for the heads' outputs: `site="z"`."""

import pytest
import torch

import steerlens as sl
from steerlens.data.tokenizing import encode
from steerlens.models import adapt
from tests import naive, tiny


@pytest.fixture(scope="module")
def wide(tiny_model, few_pairs):
    """Four heads of 12 share two keys, in a stream of 32."""
    return sl.extract(tiny_model("wide_heads"), few_pairs, site="z")[1]


def test_heads_need_not_be_as_wide_as_the_stream(tiny_model, few_pairs, wide):
    model, plain = tiny_model("wide_heads"), tiny.reference("wide_heads")
    texts = encode(adapt(model), few_pairs.texts)
    expected = torch.stack([naive.activations(plain, ids, 1, "z")[-1] for ids in texts])
    found = sl.activations(model, few_pairs, site="z")[1]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert (wide.d_model, wide.n_heads) == (48, 4)

    vec = 20 * wide.at_heads([1, 3])
    with sl.attach(model, vec):
        steered = model(torch.tensor([texts[0]]))[0].log_softmax(-1)
    torch.testing.assert_close(steered, naive.log_probs(plain, texts[0], vec), atol=1e-4, rtol=0)
    unseen = vec.replace(fingerprint=None)
    table = sl.evaluate(model, unseen, few_pairs[:3], neutral=False, controls=False).table
    margins = naive.margins(plain, adapt(model), few_pairs[:3], vec)
    assert table.query("sign == 1")["margin"].tolist() == pytest.approx(margins, abs=1e-3)


def test_a_sweep_with_controls_is_stored(tiny_model, few_pairs, wide, run, tmp_path):
    controls = sl.Controls(few_pairs, ["random", "shuffled"], draws=2)
    result = run(model=tiny_model("wide_heads"), vectors=wide, controls=controls, out=tmp_path)
    assert sl.SweepResult.load(tmp_path).vectors == result.vectors
    assert {vec.place for vec in result.vectors.values()} == {(1, "z")}


def test_at_heads_zeroes_the_others_and_keeps_these(wide):
    kept = wide.at_heads([3, 0]).values.view(4, 12)
    assert torch.equal(kept[[0, 3]], wide.values.view(4, 12)[[0, 3]])
    assert not kept[1:3].any()
    assert wide.at_heads(2) == wide.at_heads(torch.tensor([2]))
    assert (wide.at_heads(2).k, wide.at_heads(2).resid_norm) == (12, wide.resid_norm)


def test_files_and_the_printable_form_keep_the_site(tiny_model, wide, tmp_path):
    wide.save(tmp_path / "z.safetensors")
    assert sl.load_vectors(tmp_path / "z.safetensors")[1] == wide
    with pytest.raises(sl.InputError, match="safetensors"):
        wide.save(tmp_path / "z.gguf")
    signs = wide.one_bit(20)
    typed = sl.SteeringVector.from_text(signs.to_text())
    with pytest.raises(sl.InputError, match="calibrate"):
        typed.at_heads(0)
    calibrated = sl.calibrate(tiny_model("wide_heads"), typed)
    assert torch.equal(calibrated.at_heads(0).values, signs.at_heads(0).values)


STREAM, HEADS = tiny.vector(), tiny.vector(site="z").replace(n_heads=4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: sl.Intervention(STREAM, sites="z"), "different spaces"),
        (lambda _: sl.Intervention(HEADS, sites="resid_post"), "different spaces"),
        (lambda _: sl.Intervention(HEADS, sites="all", mode="ablate"), "different spaces"),
        (lambda _: sl.Intervention(HEADS, layers="all"), "another space"),
        (lambda model: sl.project(model, HEADS, "it was", layers="all"), "another space"),
        (lambda model: sl.logit_lens(model, HEADS), "residual stream"),
        (lambda _: STREAM.cosine(HEADS), "different spaces"),
        (lambda _: HEADS.without(HEADS.replace(layer=2)), "different spaces"),
        (lambda _: STREAM.at_heads(0), "has no heads"),
        (lambda _: HEADS.at_heads(4), "from 0 to 3"),
        (lambda _: HEADS.at_heads([]), "at least one"),
        (lambda _: HEADS.replace(n_heads=5), "cannot share"),
        (lambda model: sl.attach(model, HEADS.replace(n_heads=2)), "for 2 heads"),
    ],
)
def test_another_space_is_refused_even_at_the_same_width(tiny_model, call, message):
    with pytest.raises(sl.SteerlensError, match=message):
        call(tiny_model())


def test_a_model_without_heads_says_so(tiny_model, few_pairs):
    with pytest.raises(sl.ModelError, match=r"no blocks\.0\.attn\.hook_z"):
        sl.extract(tiny_model("mamba"), few_pairs, site="z")
