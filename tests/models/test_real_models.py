import pytest
import torch
from transformers import AutoModelForCausalLM

import steerlens as sl
from steerlens.data.tokenizing import encode
from steerlens.models import adapt
from tests import naive, tiny

pytestmark = pytest.mark.weights
GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHIA = "EleutherAI/pythia-160m"
BUILTIN = sl.Pairs.builtin()
PAIRS = sl.Pairs(BUILTIN.positive[::3], BUILTIN.negative[::3])

ANSWERS = [
    sl.Pairs.from_table([{"question": "Was it fun? (A) Yes (B) No", "pos": plus, "neg": minus}])
    for plus, minus in (("(A)", "(B)"), ("It was a lot of fun.", "It was dull."))
]


@pytest.fixture(
    scope="module", params=[(GPT2, 7), (SMOL, 18), (PYTHIA, 9)], ids=["gpt2", "smollm2", "pythia"]
)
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
    assert sl.engine_path(model).fast
    assert sl.generate(model, "The interview went", vec, temperature=0, max_new_tokens=6) == [
        model.tokenizer.decode(naive.greedy(plain, ids, 6, vec))
    ]


def test_the_readmes_example_gives_fluent_steered_text(real):
    model, _, vec = real
    row = (
        sl.sweep(model, vec, sl.builtin_prompts()[:24], strengths=0.25, scorers="vader")
        .summary()
        .iloc[0]
    )
    assert (row["effect_low"] > 0, row["repetition"] < 0.15, row["nll_cost"] < 0.6) == (True,) * 3


def check_margins(model, plain, vec):
    for pairs in ANSWERS:
        table = sl.evaluate(model, vec, pairs, positions="response", neutral=False).table
        expected = naive.margins(plain, adapt(model), pairs, vec, positions="response")
        assert table.query("sign == 1")["margin"].tolist() == pytest.approx(expected, abs=1e-3)


def test_margins_match_a_plain_torch_hook(real):
    check_margins(*real)


def test_gpt1s_margins_match_a_plain_torch_hook(gpt1):
    plain = AutoModelForCausalLM.from_pretrained("openai-community/openai-gpt")
    check_margins(gpt1, plain, sl.extract(gpt1, ANSWERS[1], layers=9)[9].replace(fingerprint=None))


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
    assert sl.engine_path(model).fast


@pytest.mark.skipif(tiny.TL3, reason="TransformerLens 3's GPT-1 bridge is refused")
def test_transformer_lens_4s_own_gpt1_bridge_agrees_with_ours(gpt1):
    from transformer_lens.model_bridge import TransformerBridge

    bridge = TransformerBridge.boot_transformers("openai-community/openai-gpt", device="cpu")
    pairs = sl.Pairs(["the film was great ."], ["the film was dull ."])
    vec = sl.extract(bridge, pairs, layers=9)[9]
    assert vec.cosine(sl.extract(gpt1, pairs, layers=9)[9]) > 0.9999
    ours, theirs = (
        sl.sweep(m, vec, "the interview went", scorers=len, max_new_tokens=4).generations
        for m in (gpt1, bridge)
    )
    assert theirs["nll"].tolist() == pytest.approx(ours["nll"].tolist(), abs=1e-3)
