import numpy as np
import pytest
import torch

import steerlens as sl
from steerlens.data.tokenizing import encode
from steerlens.models import adapt
from tests import naive, tiny

TEXTS = sl.builtin_prompts()[:5]


def by_hand(model, family, texts, vec, read=slice(-1, None), **how):
    """The mean change at each block."""
    plain, changes = tiny.reference(family), []
    for ids in encode(adapt(model), texts):
        before = [naive.activations(plain, ids, layer) for layer in range(3)]
        with naive.torch_hook(plain, vec, len(ids), **how):
            after = [naive.activations(plain, ids, layer) for layer in range(3)]
        changes.append((torch.stack(after) - torch.stack(before))[:, read].mean(1))
    return torch.stack(changes).mean(0)


@pytest.mark.parametrize("family", ["gpt1", "gemma2", "bloom", "mamba"])
@pytest.mark.parametrize("how", [{}, {"positions": "response"}, {"mode": "ablate"}], ids=str)
def test_the_change_matches_transformers(tiny_model, family, how):
    model, vec = tiny_model(family), tiny.vector(1)
    expected = by_hand(model, family, TEXTS, vec, **how)
    with sl.attach(model, tiny.vector(0, seed=5)):
        table = sl.trace(model, vec, TEXTS, batch_size=2, **how).table
    assert table["norm"].tolist() == pytest.approx(expected.norm(dim=1).tolist(), abs=1e-4)
    cosines = (expected @ vec.unit / expected.norm(dim=1)).tolist()
    assert table["cosine"].tolist() == pytest.approx(cosines, abs=1e-4, nan_ok=True)
    assert table["norm_low"][2] < table["norm"][2] < table["norm_high"][2]


def test_along_each_blocks_own_vector_on_chats(tiny_model):
    model, vec = tiny_model("llama"), tiny.vector(0, site="z")
    chats, others = sl.chat_prompts(model, TEXTS), [tiny.vector(0, 1), tiny.vector(2, 2)]
    result = sl.trace(model, vec, chats, pool=slice(3, None))
    assert result.table["cosine"].isna().all()
    assert "along=" in result.note
    expected = by_hand(model, "llama", chats, vec, slice(3, None))
    expected /= expected.norm(dim=1, keepdim=True)
    found = sl.trace(model, vec, chats, along=others, pool=slice(3, None)).table["cosine"]
    cosines = [float(expected[0] @ others[0].unit), np.nan, float(expected[2] @ others[1].unit)]
    assert found.tolist() == pytest.approx(cosines, abs=1e-4, nan_ok=True)


def test_the_relative_norm_is_against_the_unsteered_stream(tiny_model, few_pairs):
    model = tiny_model("gpt2")
    usual = sl.activations(model, few_pairs)[1].norm(dim=1).quantile(0.5).item()
    row = sl.trace(model, tiny.vector(1), few_pairs).table.iloc[1]
    assert row[["norm", "cosine", "relative_norm"]].tolist() == pytest.approx([3, 1, 3 / usual])
