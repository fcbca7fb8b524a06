from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import steerlens as sl
from steerlens.engine import Engine, Row, Sampling, stream
from steerlens.engine.kernels import gathered_attention
from steerlens.hooks import Edit
from steerlens.models import adapt
from steerlens.models.text import encode
from tests import naive, tiny

reference = cache(tiny.reference)
POSITIONS = ["all", "prompt", "response", (0, 2), (-1,)]


def complete(engine, rows, edits):
    batches = engine.run(rows, edits, scored=True)
    found = {i: c for indices, done in batches for i, c in zip(indices, done, strict=True)}
    return [found[i] for i in range(len(rows))]


def check_against_naive(model, family, prompts, layer, mode, positions, batch_size=None):
    adapter, vectors = adapt(model), [None, tiny.vector(layer), -tiny.vector(layer, seed=1)]
    table = torch.stack([torch.zeros(tiny.WIDTH), vectors[1].values, vectors[2].values])
    rows = [Row(prompt, 0, condition) for prompt in prompts for condition in range(3)]
    engine = Engine(adapter, Sampling(4, temperature=0), batch_size)
    for row, got in zip(
        rows, complete(engine, rows, [Edit.of(layer, table, mode, positions)]), strict=True
    ):
        plain, how = reference(family), {"mode": mode, "positions": positions}
        assert got.tokens == naive.greedy(
            plain, row.prompt, 4, vectors[row.condition], adapter.stop_ids, **how
        )
        assert got.nll == pytest.approx(naive.nll(plain, row.prompt, got.tokens), abs=1e-4)
    return engine


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("positions", ["all", "response"])
def test_every_family_matches_transformers(tiny_model, family, positions):
    model = tiny_model(family)
    prompts = encode(adapt(model), tiny.PROMPTS)
    engine = check_against_naive(model, family, prompts, 1, "add", positions)
    assert engine.fused == (family in tiny.FUSED)


@pytest.mark.parametrize("positions", POSITIONS)
@settings(max_examples=12)
@given(
    family=st.sampled_from([*tiny.FUSED, "neox"]),
    hooked=st.booleans(),
    prompts=st.lists(
        st.lists(st.integers(1, 3), min_size=1, max_size=5).map(tuple), min_size=1, max_size=3
    ),
    layer=st.integers(0, tiny.LAYERS - 1),
    mode=st.sampled_from(["add", "ablate", "clamp"]),
    batch_size=st.sampled_from([None, 1, 4]),
)
def test_batching_padding_and_caching_change_nothing(
    tiny_model, positions, family, hooked, prompts, layer, mode, batch_size
):
    model = tiny_model(family)
    if hooked:
        model.add_hook("blocks.0.hook_resid_pre", lambda resid, hook: resid)
    engine = check_against_naive(model, family, prompts, layer, mode, positions, batch_size)
    assert engine.fused == (family in tiny.FUSED and not hooked)


@pytest.mark.parametrize("positions", POSITIONS)
def test_gpt1s_last_block(tiny_model, positions):
    check_against_naive(tiny_model("gpt1"), "gpt1", [(1, 2, 3), (1, 2), (4,)], 2, "add", positions)


@pytest.mark.parametrize("family", ["gpt1", "llama"])
def test_the_attention_for_other_devices_and_small_waves(tiny_model, family, monkeypatch):
    monkeypatch.setattr(
        stream, "sparse_attention", lambda paths, padding, *_: gathered_attention(paths, padding)
    )
    monkeypatch.setattr(stream, "_WAVE_NODES", 2)
    assert check_against_naive(
        tiny_model(family), family, [(1, 2, 3, 4, 5), (1, 2)], 0, "add", "prompt"
    ).fused


@pytest.mark.parametrize("family", ["gpt2", "neox"])
def test_rows_stop_at_eos_on_their_own(tiny_model, family, monkeypatch):
    model = tiny_model(family)
    prompts = encode(adapt(model), tiny.PROMPTS)
    stop = naive.greedy(reference(family), prompts[0], 2)[-1]
    monkeypatch.setattr(model.original_model.generation_config, "eos_token_id", [0, stop])
    engine = check_against_naive(model, family, prompts, 1, "add", "all")
    lengths = [len(c.tokens) for c in complete(engine, [Row(p, 0) for p in prompts], [])]
    assert lengths[0] <= 2 < max(lengths)
    assert sl.generate(model, tiny.PROMPTS[0], temperature=0) == [
        model.tokenizer.decode(naive.greedy(reference(family), prompts[0], lengths[0] - 1))
    ]


def test_a_model_that_only_looks_familiar_is_not_fused():
    model = tiny.build("gpt2")
    for block in model.blocks:
        block.mlp.original_component.act = torch.nn.Tanh()
    assert not Engine(adapt(model), Sampling()).fused


def test_a_plain_torch_hook_is_respected(tiny_model):
    model = tiny_model("gpt1")
    before = sl.generate(model, tiny.PROMPTS, temperature=0)
    with model.blocks[1].register_forward_hook(
        lambda _m, _i, out: out if out.shape[1] > 1 else -out
    ):
        assert sl.generate(model, tiny.PROMPTS, temperature=0) != before


def test_the_batch_halves_when_memory_runs_out(tiny_model, monkeypatch):
    model, prompts = tiny_model("gpt1"), tiny.PROMPTS * 4
    expected, real, sizes = sl.generate(model, prompts), Engine._complete, []

    def cramped(self, rows, *args):
        sizes.append(len(rows))
        if len(rows) > limit:
            torch.empty(2**50)
        return real(self, rows, *args)

    monkeypatch.setattr(Engine, "_complete", cramped)
    limit = 5
    assert sl.generate(model, prompts) == expected
    assert sizes == [16, 8, 4, 4, 4, 4]
    limit = 0
    with pytest.raises(sl.ModelError, match="Out of memory"):
        sl.generate(model, prompts)
