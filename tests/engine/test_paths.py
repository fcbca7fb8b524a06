"""Both paths against plain transformers, and the choice between them."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st

import steerlens as sl
from steerlens.data.tokenizing import encode
from steerlens.engine import Request, Sampling, completions, in_order, likelihoods, run
from steerlens.engine.packed import attention, runner
from steerlens.engine.packed.choosing import path_for
from steerlens.engine.packed.network import Network
from steerlens.models import adapt
from steerlens.sites import SITES
from steerlens.steering import UNSTEERED
from tests import naive, tiny

reference = cache(tiny.reference)
POSITIONS = ["all", "prompt", "response", (0, 2), (-1,), slice(1, None, 2)]
PROMPTS = [tuple(range(5, 17)), tuple(range(5, 9)), (7,)]  # The first outgrows a sliding window.
MODES = [
    {"mode": "add"},
    {"mode": "ablate"},
    {"mode": "clamp"},
    {"mode": "cap", "limit": -0.5},
    {"keep_norm": True},
    {"mode": lambda resid, values: resid.tanh() * 2 + values},
]


def complete(model, requests, steps=4, batch_size=None):
    adapter, read = adapt(model), completions(Sampling(steps, temperature=0), costs=True)
    places = {place for request in requests for place in request.steering.places}
    return in_order(run(adapter, requests, read, batch_size)), path_for(adapter, places)


def check(model, plain, prompts, conditions, batch_size=None, atol=1e-4, **how):
    """Each condition is a list of vectors. Returns whether the fast path ran."""
    adapter = adapt(model)
    steerings = [sl.Intervention(own, **how).fitted_to(adapter) for own in conditions]
    cases = [
        (ids, *own)
        for ids in prompts
        for own in zip([[], *conditions], [UNSTEERED, *steerings], strict=True)
    ]
    found, path = complete(model, [Request(ids, own) for ids, _, own in cases], 4, batch_size)
    for (ids, vectors, _), got in zip(cases, found, strict=True):
        assert got.tokens == naive.greedy(plain, ids, 4, vectors, adapter.stop_ids, **how)
        assert got.nll == pytest.approx(naive.nll(plain, ids, got.tokens), abs=atol)
        assert got.kl == pytest.approx(naive.kl(plain, ids, got.tokens, vectors, **how), abs=atol)
    return path.fast


def hooked(model):
    model.add_hook("blocks.0.hook_resid_pre", lambda resid, hook: resid)
    return model


@pytest.fixture
def passes(monkeypatch):
    """How many tokens each fast pass takes, and through how many blocks."""
    real, seen = Network.run, []

    def run(self, own):
        joining = np.diff(own.counts, prepend=0, append=len(own.tokens))
        seen.extend((n, self.n_layers - block) for block, n in enumerate(joining) if n)
        return real(self, own)

    monkeypatch.setattr(Network, "run", run)
    return seen


@pytest.mark.parametrize("family", dict.fromkeys([*tiny.FAST, *tiny.FAMILIES, "mamba", "opt350"]))
def test_every_family_matches_transformers(tiny_model, family):
    conditions = [[tiny.vector(1)], [tiny.vector(0, seed=1), tiny.vector(2, seed=2)]]
    for positions in ("all", "response"):
        was_fast = check(
            tiny_model(family), reference(family), PROMPTS, conditions, positions=positions
        )
        assert was_fast == (family in [*tiny.FAST, "opt350"])


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "olmo2", "granite"])
@pytest.mark.parametrize("site", SITES)
def test_every_site_matches_transformers_by_every_route(tiny_model, family, site):
    model, plain = tiny_model(family), reference(family)
    vectors = [tiny.vector(0, site=site), tiny.vector(1, seed=1, site=site)]
    if (family, site) == ("neox", "resid_mid"):
        with pytest.raises(sl.ModelError, match=r"no blocks\.0\.hook_resid_mid"):
            sl.attach(model, vectors)
        return
    how = MODES[3 * ("hooked" not in family)] | {"positions": "response"}
    expected = naive.greedy(plain, PROMPTS[1], 3, vectors, **how)
    with sl.attach(model, sl.Intervention(vectors, **how)):
        for cached in (True, False):
            options = {"do_sample": False, "stop_at_eos": False, "verbose": False}
            own = model.generate(torch.tensor([PROMPTS[1]]), 3, use_past_kv_cache=cached, **options)
            assert tuple(own[0, -3:].tolist()) == expected
    was_fast = check(model, plain, PROMPTS[1:], [vectors], **how)
    assert was_fast == (family in tiny.FAST)
    assert not check(hooked(model), plain, PROMPTS[1:2], [vectors], **how)


@pytest.mark.parametrize("family", ["gpt1", "gpt2", "gemma2", "bloom"])
@pytest.mark.parametrize(
    "how", MODES, ids=["add", "ablate", "clamp", "cap", "keep_norm", "function"]
)
def test_every_mode_at_every_site_at_once(tiny_model, family, how):
    model, plain = tiny_model(family), reference(family)
    vectors = [
        tiny.vector(layer, seed, 1, site) for seed, site in enumerate(SITES) for layer in (1, 2)
    ]
    check(model, plain, PROMPTS[1:2], [vectors], **how)
    with sl.attach(model, sl.Intervention(vectors, **how)):
        got = model(torch.tensor([PROMPTS[0]]))[0].log_softmax(-1)
    torch.testing.assert_close(
        got, naive.log_probs(plain, PROMPTS[0], vectors, **how), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("positions", POSITIONS, ids=str)
@settings(max_examples=10)
@given(
    family=st.sampled_from(["gpt1", "gpt2", "mistral", "neox"]),
    general=st.booleans(),
    prompts=st.lists(
        st.lists(st.integers(1, 3), min_size=1, max_size=8).map(tuple), min_size=1, max_size=3
    ),
    layers=st.tuples(*[st.integers(0, tiny.LAYERS - 1)] * 2),
    how=st.sampled_from(MODES),
    batch_size=st.sampled_from([None, 1, 4]),
)
def test_batching_padding_and_caching_change_nothing(
    tiny_model, positions, family, general, prompts, layers, how, batch_size
):
    model = hooked(tiny_model(family)) if general else tiny_model(family)
    conditions = [[tiny.vector(layer, seed)] for seed, layer in enumerate(layers)]
    options = how | {"positions": positions}
    assert check(model, reference(family), prompts, conditions, batch_size, **options) != general


@pytest.mark.parametrize("positions", POSITIONS, ids=str)
def test_at_gpt1s_last_block_an_addition_is_a_logit_bias(tiny_model, positions, monkeypatch):
    real, made = runner.PackedRunner._logit_biases, []
    monkeypatch.setattr(
        runner.PackedRunner, "_logit_biases", lambda self: made.append(real(self)) or made[-1]
    )
    conditions = [[tiny.vector(2)], [-tiny.vector(2), tiny.vector(2, seed=1)]]
    for keep_norm in (True, False):
        how = {"positions": positions, "keep_norm": keep_norm}
        assert check(tiny_model(), reference("gpt1"), PROMPTS[:2], conditions, **how)
        assert {biases is None for biases in made} == {keep_norm}
        made.clear()


@pytest.mark.parametrize("family", ["gpt1", "gemma2"])
@pytest.mark.parametrize("size", [1, 3, 7])
def test_any_groups_and_small_waves(tiny_model, family, size, monkeypatch):
    monkeypatch.setattr(attention, "_group_size", lambda *_: size)
    monkeypatch.setattr(runner, "_CPU_WAVE", 7)
    assert check(
        tiny_model(family), reference(family), PROMPTS, [[tiny.vector(0)]], positions="prompt"
    )


def test_nothing_before_the_first_steered_position_runs_twice(tiny_model, passes):
    model, system = tiny_model("llama"), tuple(range(20, 60))
    steerings = [sl.Intervention(tiny.vector(0, n), positions="response") for n in range(5)]
    requests = [Request((*system, n, 9), own) for n in (1, 2, 3) for own in steerings]
    assert sl.engine_path(model).fast
    passes.clear()
    list(run(adapt(model), requests, completions(Sampling(1), costs=True)))
    assert passes == [(40 + 3 * 2, 3), (3 * 5, 2)]


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_rows_stop_at_eos_on_their_own_and_then_cost_nothing(
    tiny_model, family, passes, monkeypatch
):
    model = tiny_model(family)
    prompts = encode(adapt(model), tiny.PROMPTS)[:2]
    stop = naive.greedy(reference(family), prompts[0], 1)[0]
    monkeypatch.setattr(model.original_model.generation_config, "eos_token_id", [0, stop])
    check(model, reference(family), prompts, [[tiny.vector()]])
    found, _ = complete(model, [Request(own) for own in prompts])
    assert [len(own.tokens) for own in found] == [1, 4]
    assert family == "bloom" or passes[-3:] == [(1, 3)] * 3
    shapes = []
    model.add_hook("blocks.0.hook_resid_pre", lambda resid, hook: shapes.append(resid.shape[:2]))
    assert sl.generate(model, tiny.PROMPTS[:2], temperature=0, max_new_tokens=3)[0] == ""
    assert shapes[1:] == [(1, 1)] * 2


def with_lora(family, targets, dtype):
    import peft

    plain = tiny.reference(family)
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    peft.inject_adapter_in_model(config, plain)
    for name, parameter in plain.named_parameters():
        parameter.data *= 0.05 if "lora_B" in name else 1
    return plain.to(dtype).eval()


def test_a_light_unmerged_lora_applies_in_bfloat16():
    """Against float32, since transformers' own rounding in bfloat16 is larger than ours."""
    tuned = with_lora("llama", ["q_proj", "v_proj", "up_proj"], torch.bfloat16)
    exact, base = copy.deepcopy(tuned).float(), tiny.reference("llama").bfloat16().float()
    model, prompts = tiny.bridged(tuned), sl.builtin_prompts()[:16]
    found = torch.tensor(sl.nll(model, prompts, [" so"] * len(prompts)))
    ending, rows = (
        model.tokenizer.encode(" so", add_special_tokens=False),
        encode(adapt(model), prompts),
    )
    with_it, without = (
        torch.tensor([naive.nll(m, ids, ending) for ids in rows]) for m in (exact, base)
    )
    assert (found - with_it).norm() < 0.5 * (found - without).norm()
    assert sl.engine_path(model).fast


def test_a_lora_that_the_bridge_would_drop_is_refused():
    with pytest.raises(sl.ModelError, match="PeftModel itself"):
        adapt(tiny.bridged(with_lora("neox", ["query_key_value"], torch.bfloat16)))


def test_the_models_own_activation_is_used_in_float16():
    def build():
        plain = tiny.reference("llama").half()
        for block in plain.model.layers:
            block.mlp.act_fn = hf.activations.ACT2FN["gelu"]
        plain.config.hidden_act = "gelu"
        return plain

    model = tiny.bridged(build())
    prompts = encode(adapt(model), sl.builtin_prompts()[:8])
    assert check(model, build(), prompts, [[tiny.vector()]], atol=2**-9)


@pytest.mark.skipif(not tiny.TL3, reason="TransformerLens 4 has Cohere right")
def test_a_bridge_that_disagrees_with_its_own_model_is_refused():
    with pytest.raises(sl.ModelError, match="other logits"):
        sl.generate(tiny.build("cohere"), "a")


def test_the_reason_for_the_general_path_is_shown(tiny_model, tmp_path):
    assert "blocks.0" in sl.engine_path(hooked(tiny_model("llama"))).reason
    assert "mamba" in sl.engine_path(tiny_model("mamba")).reason
    assert "no KV cache" in sl.engine_path(tiny_model("mamba")).reason
    processed = tiny.build("gpt2")
    processed.enable_compatibility_mode(disable_warnings=True)
    assert "processed" in sl.engine_path(processed).reason
    assert not check(processed, reference("gpt2"), PROMPTS[:1], [[tiny.vector()]])
    model = tiny_model("gpt2")
    result = sl.sweep(model, tiny.vector(), "a", scorers=len, max_new_tokens=1, out=tmp_path)
    assert result.manifest.path == str(sl.engine_path(model))


def test_a_model_that_fails_the_confirmation_says_so():
    model = tiny.build("gpt1")
    model.hook_embed.__class__ = type(
        "Doubling", (type(model.hook_embed),), {"forward": lambda _, x: 2 * x}
    )
    with pytest.warns(sl.SteerlensWarning, match="general path"):
        assert not sl.engine_path(model).fast


def test_a_plain_torch_hook_is_respected(tiny_model):
    model = tiny_model("gpt1")
    before = sl.generate(model, tiny.PROMPTS, temperature=0)
    with model.blocks[1].register_forward_hook(
        lambda _m, _i, out: out if out.shape[1] > 1 else -out
    ):
        assert sl.generate(model, tiny.PROMPTS, temperature=0) != before


@pytest.mark.parametrize("family", ["gpt1", "llama"])
def test_the_fast_path_copies_no_weight_and_changes_nothing(tiny_model, family):
    model = tiny_model(family)
    adapter = adapt(model)

    def state():
        return [(set(vars(own)), len(own._forward_hooks), own.training) for own in adapter.modules]

    before = state()
    sl.sweep(model, tiny.vector(site="mlp_out"), "a", scorers=len, max_new_tokens=2)
    assert state() == before
    assert {p.data_ptr() for p in adapter.plain_copy().root.parameters()} <= {
        p.data_ptr() for p in model.parameters()
    }
    assert family == "gpt1" or model.original_model.config._attn_implementation == "eager"


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_threads_give_the_serial_results_and_keep_attachments(tiny_model, family):
    model = tiny_model(family)
    handle = sl.attach(model, tiny.vector(0))
    pairs = sl.Pairs(["it was good"], ["it was bad"])

    def work(seed):
        texts = sl.generate(
            model, tiny.PROMPTS, tiny.vector(seed=seed), max_new_tokens=6, positions="prompt"
        )
        return texts, sl.extract(model, pairs)[2]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == list(map(work, range(8)))
    assert sl.attached(model) == {"default": handle}


def test_the_batch_halves_when_memory_runs_out(tiny_model, monkeypatch):
    model, prompts = tiny_model("gpt1"), tiny.PROMPTS * 4
    expected, real, sizes = sl.generate(model, prompts), runner.PackedRunner.started, []

    def cramped(self, requests):
        sizes.append(len(requests))
        if len(requests) > limit:
            torch.empty(2**50)
        return real(self, requests)

    monkeypatch.setattr(runner.PackedRunner, "started", cramped)
    limit = 5
    assert sl.generate(model, prompts) == expected
    assert sizes == [16, 8, 4, 4, 4, 4]
    limit = 0
    with pytest.raises(sl.ModelError, match="Out of memory"):
        sl.generate(model, prompts)


def test_a_large_vocabulary_still_gets_full_batches():
    config = hf.BloomConfig(vocab_size=152_000, n_layer=1, hidden_size=8, n_head=2)
    plain = hf.AutoModelForCausalLM.from_config(config).eval()
    plain.config.architectures = [type(plain).__name__]
    model, sizes = tiny.bridged(plain), []
    adapt(model).model.add_hook("hook_embed", lambda x, hook: sizes.append(len(x)))
    sl.nll(model, sl.builtin_prompts()[:16], [" was a very long day."] * 16)
    assert sizes == [16]


@pytest.mark.parametrize("rope_type", ["longrope", "dynamic"])
def test_no_text_depends_on_a_neighbour_past_the_rotary_limit(rope_type):
    def build():
        rope = {"rope_type": rope_type, "factor": 2.0, "rope_theta": 100.0}
        if rope_type == "longrope":
            rope |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
        config = hf.LlamaConfig(**tiny.CONFIGS["llama"].to_dict() | {"rope_parameters": rope})
        config.rope_parameters["original_max_position_embeddings"] = 48
        config.max_position_embeddings = 48 if rope_type == "dynamic" else 96
        config.architectures = ["LlamaForCausalLM"]
        torch.manual_seed(0)
        return hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()

    rows = [tuple(range(5, 5 + length)) for length in (54, 42, 58)]
    requests = [Request(ids[:-4], continuation=ids[-4:]) for ids in rows]
    found = in_order(run(adapt(tiny.bridged(build())), requests, likelihoods()))
    for ids, got in zip(rows, found, strict=True):
        table = naive.log_probs(build(), ids[:-1])[-4:]
        assert got.log_probs == pytest.approx(table[range(4), ids[-4:]].tolist(), abs=1e-4)


@pytest.mark.filterwarnings("ignore::steerlens.SteerlensWarning")
def test_blocks_that_share_keys_and_values_are_steered_and_read_at_every_position():
    def build():
        config = hf.Gemma4TextConfig(
            **{
                name: getattr(tiny.CONFIGS["llama"], name)
                for name in ("vocab_size", "hidden_size", "head_dim")
            },
            intermediate_size=48,
            num_hidden_layers=6,
            num_attention_heads=4,
            num_key_value_heads=2,
            global_head_dim=8,
            vocab_size_per_layer_input=tiny.VOCAB,
            hidden_size_per_layer_input=8,
            num_kv_shared_layers=2,
            layer_types=["sliding_attention", "full_attention"] * 3,
            sliding_window=6,
            initializer_range=0.15,
            architectures=["Gemma4ForCausalLM"],
        )
        torch.manual_seed(0)
        return hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()

    model, plain = tiny.bridged(build()), build()
    check(model, plain, PROMPTS[:2], [[tiny.vector(layer)] for layer in (1, 4)])
    (ids,) = encode(adapt(model), ["the room was"])
    (found,) = sl.activations(model, "the room was", layers=5, pool=None)[5]
    torch.testing.assert_close(found, naive.activations(plain, ids, 5), atol=1e-4, rtol=0)
