"""`writers` and `readers` on real weights, against TransformerLens's own helpers."""

import pandas as pd
import pytest
import torch
from transformer_lens import patching

import steerlens as sl

pytestmark = pytest.mark.weights
PAIRS = sl.Pairs.builtin()[::7]


@pytest.fixture(scope="module")
def gpt2():
    model = sl.load_model("openai-community/gpt2", device="cpu")
    return model, sl.extract(model, PAIRS, layers=9)[9].with_strength(0.25)


@torch.no_grad()
def test_writers_match_stack_head_results(gpt2):
    (model, vec), texts = gpt2, ["The film was wonderful.", "The film was truly dreadful."]
    sides = []
    for text in texts:
        _, cache = model.run_with_cache(text)
        heads = cache.stack_head_results(10, pos_slice=-1)[:, 0]
        mlps = torch.stack([cache["mlp_out", layer][0, -1] for layer in range(10)])
        sides.append(torch.cat([heads, mlps, cache["resid_post", 9][:, -1]]) @ vec.unit)
    *expected, gap = (sides[0] - sides[1]).tolist()
    table = sl.writers(model, vec, sl.Pairs(texts[:1], texts[1:])).table
    found = pd.concat([table[table["component"] == kind] for kind in ("head", "mlp")])
    assert found["contribution"].tolist() == pytest.approx(expected, abs=1e-3)
    assert table["contribution"].sum() == pytest.approx(gap, abs=1e-3)


@torch.no_grad()
def test_readers_match_activation_patching(gpt2):
    (model, vec), prompt, answers = gpt2, "I thought that the film was", [" good", " bad"]
    tokens, (good, bad) = model.to_tokens(prompt), map(model.to_single_token, answers)
    _, unsteered = model.run_with_cache(tokens)

    def margin(logits):
        return logits[0, -1, good] - logits[0, -1, bad]

    def whole(activation, _index, clean):
        return clean

    heads = pd.DataFrame([(layer, head) for layer in (10, 11) for head in range(12)])
    patch = [(patching.layer_head_vector_patch_setter, "z", heads)]
    patch += [(whole, "mlp_out", pd.DataFrame([10, 11]))]
    with sl.attach(model, vec):
        steered = margin(model(tokens))
        held = [
            patching.generic_activation_patch(
                model, tokens, unsteered, margin, setter, name, index_df=where
            )
            for setter, name, where in patch
        ]
    expected = (steered - torch.cat(held)).tolist()
    table = sl.readers(model, vec, sl.Pairs(*([prompt + answer] for answer in answers))).table
    found = pd.concat([table[table["component"] == kind] for kind in ("head", "mlp")])
    assert max(map(abs, expected)) > 0.1
    assert found["effect"].tolist() == pytest.approx(expected, abs=1e-3)


def test_on_gpt1_the_rows_add_up_and_the_direct_share_grows_to_all(gpt1):
    vectors, test = sl.extract(gpt1, PAIRS), sl.Pairs.builtin()[1::28]
    total = sl.writers(gpt1, vectors[11], PAIRS).table["contribution"].sum()
    assert total == pytest.approx(vectors[11].norm, abs=1e-3)
    results = [sl.readers(gpt1, vectors[n], test, strength=0.25, layers=[]) for n in (8, 10, 11)]
    early, late, last = (result.direct_share.estimate for result in results)
    assert 0 < early < late < 0.7
    assert last == pytest.approx(1)
