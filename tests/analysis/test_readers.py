"""`readers`, against patching by hand on transformers."""

from contextlib import ExitStack
from functools import partial

import pytest
import torch
import transformers as hf

import steerlens as sl
from steerlens.data.tokenizing import encode
from steerlens.engine.packed.network import Network
from steerlens.models import adapt
from tests import naive, tiny
from tests.laws.cases import with_a_hook

PAIRS = sl.Pairs(
    ["the room was lovely and warm", "we had a great time", "the room was good"],
    ["the room was dirty", "we had a sad night", "the room was bad"],
    unread_suffix="",
)


def held(unsteered, head, x):
    if head is None:
        return unsteered[None]
    heads = list(x.chunk(4, -1))
    heads[head] = unsteered[None].chunk(4, -1)[head]
    return torch.cat(heads, -1)


def margin(plain, adapter, pairs, vectors, parts, **how):
    """The mean margin with these (layer, site, head) held at every position."""
    margins = []
    for texts in zip(pairs.positive, pairs.negative, strict=True):
        a, b = encode(adapter, texts)
        shared = next(n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
        prompt, turn, _ = texts[0].partition("assistant:")
        asked = len(encode(adapter, [prompt + turn])[0]) if turn else shared
        for sign, ids in ((1, a), (-1, b)):
            unsteered = [naive.activations(plain, ids, layer, site) for layer, site, _ in parts]
            with ExitStack() as hooks:
                for (layer, site, head), x in zip(parts, unsteered, strict=True):
                    hooks.enter_context(naive.at_site(plain, layer, site, partial(held, x, head)))
                table = naive.log_probs(plain, ids, vectors, asked, **how)
            margins.append(sign * sum(table[n - 1, ids[n]] for n in range(shared, len(ids))))
    return float(sum(margins)) / len(pairs)


def by_hand(model, family, pairs, vectors, outputs, **how):
    """Each row's effect, where `outputs` are the (layer, site) after the edit."""
    measure = partial(margin, tiny.reference(family), adapt(model), pairs, **how)
    steered, effects = measure(vectors, []), {}
    for layer, site in outputs:
        for head in range(4) if site == "z" else [None]:
            name = f"mlp {layer}" if head is None else f"head {layer}.{head}"
            effects[name] = steered - measure(vectors, [(layer, site, head)])
    everything = [(*output, None) for output in outputs]
    return effects | {"direct": measure(vectors, everything) - measure([], [])}


AFTER_BLOCK_0 = [(layer, site) for layer in (1, 2) for site in ("z", "mlp_out")]


def general(model):
    model.add_hook("blocks.0.hook_resid_pre", lambda resid, hook: resid)
    return model


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "olmo2", "granite", "wide_heads"])
def test_every_row_matches_patching_on_transformers_by_both_paths(tiny_model, family):
    model, vec = tiny_model(family), tiny.vector(0)
    expected = by_hand(model, family, PAIRS[:2], vec, AFTER_BLOCK_0)
    assert max(map(abs, expected.values())) > 0.05
    for prepare in (lambda model: model, general):
        found = sl.readers(prepare(model), vec, PAIRS[:2]).table["effect"].to_dict()
        assert found == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize(
    ("vectors", "outputs", "how"),
    [
        ([tiny.vector(0)], AFTER_BLOCK_0, {"positions": "response"}),
        ([tiny.vector(0)], AFTER_BLOCK_0, {"positions": (1, 2)}),
        ([tiny.vector(0)], AFTER_BLOCK_0, {"mode": "ablate"}),
        ([tiny.vector(1, site="resid_pre")], AFTER_BLOCK_0, {}),
        ([tiny.vector(1, site="resid_mid")], AFTER_BLOCK_0[1:], {}),
        ([tiny.vector(0), tiny.vector(1, 1)], AFTER_BLOCK_0, {}),
        ([tiny.vector(1, site="z"), tiny.vector(2, 1, site="z")], AFTER_BLOCK_0[1:], {}),
    ],
)
def test_other_edits_on_chat_pairs_in_small_batches(tiny_model, vectors, outputs, how):
    model = tiny_model("llama")
    pairs = sl.chat_pairs(model, PAIRS[[0, 2]]) if "positions" in how else PAIRS[[0, 2]]
    expected = by_hand(model, "llama", pairs, vectors, outputs, **how)
    for prepare in (lambda model: model, general):
        found = sl.readers(prepare(model), vectors, pairs, batch_size=7, **how).table["effect"]
        assert found.to_dict() == pytest.approx(expected, abs=2e-4)


def test_after_the_last_block_everything_is_direct(tiny_model):
    model, vec = tiny_model(), tiny.vector(2)
    result = sl.readers(model, vec, PAIRS)
    shift = sl.evaluate(model, vec, PAIRS, neutral=False).summary().query("sign == 1").iloc[0]
    assert result.table.index.tolist() == ["direct"]
    assert result.direct_share.estimate == pytest.approx(1)
    assert result.shift == pytest.approx(shift[["shift", "shift_low", "shift_high"]], abs=1e-4)
    assert result.plot().axes[0].collections[1].get_offsets()[0, 0] == pytest.approx(
        result.shift.estimate
    )


def test_intervals_are_evaluates_own_on_a_grid(tiny_model, few_pairs):
    result = sl.readers(tiny_model(), tiny.vector(1), few_pairs)
    paired = result.evaluation.compare(("steered", None, 1), ("head 2.1", None, 1))
    row = result.table.loc["head 2.1", ["effect", "effect_low", "effect_high"]]
    assert row.tolist() == pytest.approx(paired)


def test_layers_narrow_it_and_a_folder_resumes_it(tiny_model, tmp_path, monkeypatch):
    model, vec = tiny_model("gpt2"), tiny.vector(0)
    whole = sl.readers(model, vec, PAIRS).table["effect"]
    for layers, rows in [([], 1), (-1, 6), ([0, 1], 6)]:
        part = sl.readers(model, vec, PAIRS, layers=layers, out=tmp_path).table["effect"]
        assert len(part) == rows
        assert part.tolist() == pytest.approx(whole[part.index].tolist(), abs=1e-4)
    with pytest.raises(sl.InputError, match=r"Choose from \[1, 2\]"):
        sl.readers(model, vec, PAIRS, layers=0)
    with pytest.raises(sl.FileError, match="steered"):
        sl.readers(model, 2 * vec, PAIRS, out=tmp_path)
    monkeypatch.setattr("steerlens.evaluation.comparing.run", None)
    stored = sl.readers(model, vec, PAIRS, out=tmp_path).table["effect"]
    assert stored.tolist() == pytest.approx(whole.tolist(), abs=1e-4)


def test_only_what_can_change_runs_again(tiny_model, monkeypatch):
    model, prompt = tiny_model("gpt2"), "we sat down for dinner and then the food was"
    pairs = sl.Pairs([f"{prompt} a"], [f"{prompt} the"], unread_suffix="")
    length = len(encode(adapt(model), [prompt])[0])
    sl.readers(model, tiny.vector(0), pairs)  # The first use has its trials.
    real, work = Network.run, []

    def run(network, wave):
        work.append(sum(wave.counts))
        return real(network, wave)

    monkeypatch.setattr(Network, "run", run)
    sl.readers(model, tiny.vector(0), pairs, positions="response")
    # Steered, direct and block 1's five parts take two blocks, and block 2's take one.
    assert sum(work) == 3 * length + 7 * 2 + 5


def test_a_gate_decides_for_the_held_runs_too(tiny_model):
    model, vec, pairs = tiny_model(), tiny.vector(1), sl.Pairs.builtin()[101::10]
    gated = sl.Intervention(vec, when=sl.probe(model, sl.Pairs.builtin()[:100])[0])
    always, sometimes = (
        sl.readers(model, each, pairs).evaluation.table.pivot(
            index="pair", columns="vector", values="margin"
        )
        for each in (vec, gated)
    )
    shut = (sometimes["steered"] - sometimes["baseline"]).abs() < 1e-4
    assert 0 < shut.sum() < len(shut)
    assert (sometimes[shut].sub(always["baseline"][shut], axis="index").abs() < 1e-4).all(axis=None)
    assert ((sometimes - always)[~shut].abs() < 1e-4).all(axis=None)


def test_half_precision_gives_nearly_the_same_effects(tiny_model):
    exact = sl.readers(tiny_model("llama"), tiny.vector(0), PAIRS).table["effect"]
    found = sl.readers(tiny.build("llama", torch.bfloat16), tiny.vector(0), PAIRS).table["effect"]
    assert (found - exact).abs().max() < 0.1 * exact.abs().max()


def test_the_training_pairs_are_warned_of(tiny_model, few_pairs):
    vec = sl.extract(tiny_model(), few_pairs)[2]
    with pytest.warns(sl.SteerlensWarning, match="came from"):
        sl.readers(tiny_model(), vec, few_pairs)


def test_a_hybrid_gets_the_rows_that_it_has_and_no_direct_one(monkeypatch):
    sizes = {"vocab_size": tiny.VOCAB, "hidden_size": tiny.WIDTH, "intermediate_size": 48}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 3}
    config = hf.Lfm2Config(**sizes, **heads, layer_types=["conv", "full_attention", "conv"])
    monkeypatch.setitem(tiny.ODD, "lfm2", config)
    result = sl.readers(tiny.build("lfm2"), tiny.vector(0), PAIRS)
    assert result.table.index.tolist() == [*(f"head 1.{n}" for n in range(4)), "mlp 1", "mlp 2"]
    assert "direct" not in result.note


def test_a_model_without_heads_or_mlps_says_so(tiny_model):
    with pytest.raises(sl.ModelError, match="no attention or MLP"):
        sl.readers(tiny_model("mamba"), tiny.vector(0), PAIRS)


@pytest.mark.parametrize("family", ["gpt1", "llama", "wide_heads", "plain-qwen2"])
@pytest.mark.parametrize("path", [lambda model: model, with_a_hook], ids=["fast", "general"])
@pytest.mark.parametrize("site", ["resid_post", "mlp_out"])
def test_a_gradient_estimates_a_weak_steering_to_first_order(family, path, site):
    model = path(tiny.build(family))
    norm = 0.1 if family == "gpt1" else 0.01  # Less would be lost in its rounding.
    weak = [tiny.vector(0, norm=norm), tiny.vector(1, seed=1, norm=norm, site=site)]
    steering = sum(map(sl.Intervention, weak))
    exact = sl.readers(model, steering, PAIRS).table
    screened = sl.readers(model, steering, PAIRS, exact=3).table
    assert exact["exact"].all()
    reach = exact["effect"].drop("direct").abs()
    assert set(screened.index[screened["exact"]]) == {*reach.nlargest(3).index, "direct"}
    assert screened["effect"].tolist() == pytest.approx(exact["effect"], abs=0.02 * reach.max())
    assert not screened["clear"][~screened["exact"]].any()


def test_many_parts_are_screened_by_default(tiny_model, monkeypatch):
    monkeypatch.setattr("steerlens.analysis.patching._FEW_PARTS", 9)
    monkeypatch.setattr("steerlens.analysis.patching._LARGEST", 4)
    patched = partial(sl.readers, tiny_model("llama"), tiny.vector(0), PAIRS)
    assert patched().table["exact"].sum() == 5
    assert patched(exact="all").table["exact"].all()
    with pytest.raises(sl.InputError, match="exact"):
        patched(exact="some")
