from functools import cache

import pytest
import torch

import steerlens as sl
from steerlens.data.tokenizing import encode
from steerlens.engine.packed import runner
from steerlens.models import adapt
from tests import naive, tiny

reference = cache(tiny.reference)


def centred(x, family):
    """HookedTransformer's GPT-2 has had the mean taken out of whatever joins its stream."""
    return x - x.mean(-1, keepdim=True) if family == "hooked-gpt2" else x


@pytest.mark.parametrize("family", dict.fromkeys([*tiny.FAST, *tiny.FAMILIES, "mamba", "opt350"]))
def test_every_family_matches_transformers(tiny_model, family):
    model, vec = tiny_model(family), tiny.vector(0)
    rows = encode(adapt(model), tiny.PROMPTS)
    last = sl.activations(model, tiny.PROMPTS)
    steered = sl.activations(model, tiny.PROMPTS, layers=[0, -1], pool=None, steering=vec)
    assert (list(last), list(steered), last[0].dtype) == ([0, 1, 2], [0, 2], torch.float32)
    for number, ids in enumerate(rows):
        for block in last:
            expected = centred(naive.activations(reference(family), ids, block), family)
            torch.testing.assert_close(last[block][number], expected[-1], atol=1e-4, rtol=0)
        with naive.torch_hook(reference(family), vec, len(ids)):
            expected = centred(naive.activations(reference(family), ids, 2), family)
        torch.testing.assert_close(steered[-1][number], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("general", [False, True])
def test_chat_pairs_over_their_responses_in_small_batches(
    tiny_model, few_pairs, general, monkeypatch
):
    model = tiny_model("llama")
    if general:
        model.add_hook("hook_embed", lambda x, hook: x)
    monkeypatch.setattr(runner, "_CPU_WAVE", 20)
    pairs = sl.chat_pairs(model, few_pairs, system="be kind")
    found = sl.activations(model, pairs, layers=1, site="mlp_out", pool="response", batch_size=5)
    for text, ids, got in zip(
        pairs.texts, encode(adapt(model), pairs.texts), found[1], strict=True
    ):
        start = next(
            n for n in range(99) if len(model.tokenizer.decode(ids[: n + 1])) > len(text.prompt)
        )
        expected = naive.activations(reference("llama"), ids, 1, "mlp_out")[start:].mean(0)
        torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)


def test_what_shows_the_model_runs_it_as_it_stands_and_what_fits_does_not(tiny_model, few_pairs):
    model, vec = tiny_model("llama"), tiny.vector()
    plain = sl.project(model, vec, tiny.PROMPTS).table["projection"]
    before, fitted = sl.activations(model, tiny.PROMPTS)[1], sl.extract(model, few_pairs)
    with sl.attach(model, vec):
        steered = sl.project(model, vec, tiny.PROMPTS).table["projection"]
        torch.testing.assert_close(sl.activations(model, tiny.PROMPTS)[1], before + vec.values)
        assert sl.extract(model, few_pairs) == fitted
    assert (steered - plain).tolist() == pytest.approx([vec.norm] * len(plain), abs=1e-4)


@pytest.mark.parametrize("general", [False, True])
def test_a_prefix_runs_once_and_no_block_runs_past_the_last_that_is_read(
    tiny_model, general, monkeypatch
):
    model, seen = tiny_model("llama"), []
    texts = [f"we sat down for dinner and then {word}" for word in ("it", "we", "the")]
    rows = encode(adapt(model), texts)
    sl.engine_path(model)
    if general:
        model.add_hook("hook_embed", lambda x, hook: x)
    kind = type(reference("llama").model.layers[0].input_layernorm)
    real = kind.forward
    monkeypatch.setattr(
        kind, "forward", lambda self, x: seen.append(x[..., 0].numel()) or real(self, x)
    )
    if general:
        model.add_hook("blocks.1.hook_resid_pre", lambda x, hook: pytest.fail("block 1 ran"))
    sl.activations(model, texts, layers=0, pool=-1)
    assert general or seen == [len({ids[: n + 1] for ids in rows for n in range(len(ids))})] * 2


def test_a_block_that_was_not_read_says_which_were(tiny_model):
    found = sl.activations(tiny_model(), "a b", layers=1)
    assert 0 not in found
    with pytest.raises(KeyError, match=r"Choose from \[1\]"):
        found[0]
