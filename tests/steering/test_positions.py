import numpy as np
import pytest
import torch

import steerlens as sl
from steerlens.data.tokenizing import encode
from steerlens.models import adapt
from tests import naive, tiny

FAMILIES = ["gpt1", "gpt2", "llama", *["hooked-gpt2"] * tiny.TL3]
POSITIONS = ["all", "prompt", "response", [0, 1], [-1]]
TEXTS = ["the room was", "we sat down for dinner and then"]
needs_own_cache = pytest.mark.skipif(tiny.LOSES_CACHE, reason="this bridge loses its own cache")


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("mode", ["add", "ablate", "clamp"])
def test_log_probabilities_match_a_plain_torch_hook(tiny_model, family, mode):
    model, vec, ids = tiny_model(family), tiny.vector(), [5, 9, 2, 7]
    with sl.attach(model, vec, mode=mode):
        got = model(torch.tensor([ids]))[0].log_softmax(-1)
    expected = naive.log_probs(tiny.reference(family), ids, vec, mode=mode)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("positions", POSITIONS)
@pytest.mark.parametrize("padding", ["left", "right", "right, from text"])
def test_padding_moves_no_position(tiny_model, family, positions, padding):
    model, vec, plain = tiny_model(family), tiny.vector(), tiny.reference(family)
    rows = encode(adapt(model), TEXTS)
    tokens, mask = naive.padded(rows, left=padding == "left")
    with sl.attach(model, vec, positions=positions):
        logits = (
            model(TEXTS, padding_side="right")
            if "text" in padding
            else model(tokens, attention_mask=mask)
        )
    for ids, got, real in zip(rows, logits.log_softmax(-1), mask.bool(), strict=True):
        torch.testing.assert_close(
            got[real], naive.log_probs(plain, ids, vec, positions=positions), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("positions", [*POSITIONS, [6]])
@pytest.mark.parametrize("cached", [True, False])
def test_the_models_own_generate(tiny_model, family, positions, cached):
    model, vec, plain = tiny_model(family), tiny.vector(norm=8), tiny.reference(family)
    expected = [
        naive.greedy(plain, ids, 5, vec, positions=positions) for ids in encode(adapt(model), TEXTS)
    ]
    how = {"max_new_tokens": 5, "do_sample": False, "stop_at_eos": False, "verbose": False}
    with sl.attach(model, vec, positions=positions):
        for texts in (TEXTS, TEXTS[:1]):
            tokens = model.generate(texts, use_past_kv_cache=cached, return_type="tokens", **how)
            assert [tuple(row) for row in tokens[:, -5:].tolist()] == expected[: len(texts)]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("place", [(0, "resid_pre"), (1, "resid_post")])
@pytest.mark.parametrize("positions", ["prompt", [3]])
@needs_own_cache
def test_a_hand_written_cached_loop_with_fresh_hooks(tiny_model, family, place, positions):
    model, vec, ids = tiny_model(family), tiny.vector(place[0], site=place[1]), [5, 9, 2, 7]
    keyword = "past_key_values" if hasattr(model, "original_model") else "past_kv_cache"
    cache = {keyword: adapt(model).new_cache(1)}
    for part in (ids[:3], ids[3:]):
        with model.hooks(fwd_hooks=sl.steering_hooks(vec, positions=positions, model=model)):
            got = model(torch.tensor([part]), **cache)
    expected = naive.log_probs(tiny.reference(family), ids, vec, 3, positions=positions)
    torch.testing.assert_close(got[0].log_softmax(-1), expected[-1:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("positions", ["prompt", "response"])
@pytest.mark.parametrize("method", ["generate", "hf_generate"])
@needs_own_cache
def test_a_recurrent_models_own_generate(tiny_model, positions, method):
    model, vec, ids = tiny_model("mamba"), tiny.vector(0, norm=8), (5, 9, 2, 7)
    how = {"max_new_tokens": 5, "do_sample": False, "stop_at_eos": False}
    with sl.attach(model, vec, positions=positions):
        got = getattr(model, method)(torch.tensor([ids]), **how)[0, -5:]
    assert tuple(got.tolist()) == naive.greedy(
        tiny.reference("mamba"), ids, 5, vec, positions=positions
    )


MASK = [False, False, True, True]


@pytest.mark.parametrize(
    "positions",
    [MASK, torch.tensor(MASK), torch.tensor([MASK]), np.array(MASK), slice(2, 4), slice(-2, None)],
)
def test_masks_and_slices_name_their_positions(tiny_model, positions):
    model, tokens = tiny_model(), torch.tensor([[5, 9, 2, 7]])
    with sl.attach(model, tiny.vector(), positions=[2, 3]):
        expected = model(tokens)
    with sl.attach(model, tiny.vector(), positions=positions):
        assert torch.equal(model(tokens), expected)


def test_a_mask_of_integers_is_not_taken_for_indices(tiny_model):
    with pytest.raises(sl.InputError, match=r"more than once.*bool"):
        sl.attach(tiny_model(), tiny.vector(), positions=torch.tensor([0, 0, 0, 0, 1, 1]))


def test_a_position_past_the_text_is_an_error(tiny_model):
    model = tiny_model()
    with (
        sl.attach(model, tiny.vector(), positions=[9]),
        pytest.raises(sl.InputError, match="never reached"),
    ):
        model(torch.tensor([[5, 9]]))
