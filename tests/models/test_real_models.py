import pytest
import torch
from transformers import AutoModelForCausalLM

import steerlens as sl
from steerlens.engine import Engine, Sampling
from steerlens.models import adapt
from steerlens.models.text import encode
from tests import naive, tiny

pytestmark = pytest.mark.weights
GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
BUILTIN = sl.Pairs.builtin()
PAIRS = sl.Pairs(BUILTIN.positive[::3], BUILTIN.negative[::3])


@pytest.fixture(scope="module", params=[(GPT2, 7), (SMOL, 18)], ids=["gpt2", "smollm2"])
def real(request):
    name, layer = request.param
    model = sl.load_model(name, device="cpu")
    return (
        model,
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        sl.extract(model, PAIRS, layers=layer)[layer],
    )


def test_steered_log_probabilities_match_a_plain_torch_hook(real):
    model, plain, vec = real
    (ids,) = encode(adapt(model), ["The interview went"])
    with sl.attach(model, vec), torch.no_grad():
        got = model("The interview went")[0].log_softmax(-1)
    assert (got - naive.log_probs(plain, ids, vec)).abs().max() < 1e-3
    assert Engine(adapt(model), Sampling()).fused
    assert sl.generate(model, "The interview went", vec, temperature=0, max_new_tokens=6) == [
        model.tokenizer.decode(naive.greedy(plain, ids, 6, vec))
    ]


def test_the_first_positions_norm_stays_out(real):
    model, _, vec = real
    assert (
        sl.calibrate(model, vec, PAIRS.positive[:8], pool="response").resid_norm
        < 2 * vec.resid_norm
    )


def test_a_sentiment_sweep_finds_an_effect(real):
    model, _, vec = real
    assert (
        sl.sweep(model, vec, sl.builtin_prompts()[:24], strengths=0.25).summary()["effect_low"][0]
        > 0
    )


@pytest.mark.skipif(not tiny.TL3, reason="TransformerLens 4 has no HookedTransformer")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_vector_from_raw_gpt2_steers_the_centred_hooked_transformer():
    from transformer_lens import HookedTransformer

    model, plain = (
        HookedTransformer.from_pretrained("gpt2", device="cpu"),
        AutoModelForCausalLM.from_pretrained(GPT2),
    )
    vec = sl.extract(
        sl.load_model(GPT2, device="cpu"),
        sl.Pairs(PAIRS.positive[:8], PAIRS.negative[:8]),
        layers=7,
    )[7]
    (ids,) = encode(adapt(model), ["The interview went"])
    with sl.attach(model, vec), torch.no_grad():
        got = model("The interview went")[0].log_softmax(-1)
    assert (got - naive.log_probs(plain, ids, vec)).abs().max() < 1e-3
    assert Engine(adapt(model), Sampling()).fused


@pytest.mark.skipif(tiny.TL3, reason="TransformerLens 3's GPT-1 bridge is refused")
def test_transformer_lens_4s_own_gpt1_bridge_agrees_with_ours(gpt1):
    from transformer_lens.model_bridge import TransformerBridge

    bridge = TransformerBridge.boot_transformers("openai-community/openai-gpt", device="cpu")
    pairs = sl.Pairs(["the film was great ."], ["the film was dull ."])
    vec = sl.extract(bridge, pairs, layers=9)[9]
    assert vec.cosine(sl.extract(gpt1, pairs, layers=9)[9]) > 0.9999
    ours, theirs = (
        sl.sweep(m, vec, "the interview went", max_new_tokens=4).generations for m in (gpt1, bridge)
    )
    assert theirs["nll"].tolist() == pytest.approx(ours["nll"].tolist(), abs=1e-3)
