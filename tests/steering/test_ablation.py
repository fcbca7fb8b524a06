"""Ablation removes whole spans, in part or to a level, and spares the first token."""

from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

import steerlens as sl
from steerlens.data.tokenizing import encode
from steerlens.models import adapt
from tests import naive, tiny

TEXT = "we sat down for dinner"
A, B = tiny.vector(1), tiny.vector(1, seed=1)


def vector(*values):
    return sl.SteeringVector(values, 0)


def ablation(vectors, **options):
    return sl.Intervention(vectors, mode="ablate", positions="all", **options)


def applied(steering, x):
    """What an intervention's hook makes of one activation."""
    ((_, hook),) = sl.steering_hooks(steering)
    return hook(torch.as_tensor(x, dtype=torch.float32)[None, None], None)[0, 0]


def test_two_directions_go_as_their_span_in_a_list_or_a_sum():
    a, b = vector(1, 0, 0), vector(1, 1, 0)
    for both in (ablation([a, b]), ablation(a) + ablation(b), [ablation(b), ablation(a)]):
        assert applied(both, [3, 5, 7]).tolist() == pytest.approx([0, 0, 7], abs=1e-6)


def test_an_edit_between_two_ablations_keeps_them_apart():
    a, b = vector(1, 0, 0), vector(1, 1, 0)
    apart = ablation(a) + sl.Intervention(vector(0, 0, 1)) + ablation(b)
    assert applied(apart, [3, 5, 7]).tolist() == pytest.approx([-2.5, 2.5, 8])


def test_a_part_is_an_amount_and_scaling_is_an_error():
    a = vector(1, 0, 0)
    assert applied(ablation(a, amount=0.5), [4, 5, 6]).tolist() == pytest.approx([2, 5, 6])
    both = ablation([a, vector(1, 1, 0)], amount=0.5)
    assert applied(both, [4, 5, 6]).tolist() == pytest.approx([2, 2.5, 6])
    for scale in (lambda i: 0.5 * i, lambda i: -i, lambda i: i / 2, lambda i: i.with_strength(1)):
        with pytest.raises(sl.InputError, match=r"no size.*amount="):
            scale(ablation(A))


def test_every_level_and_every_clamp_holds_at_once():
    a, b = vector(2, 0, 0), vector(3, 3, 0)
    levels = applied(ablation(a, to=1) + ablation(b, to=-2), [3, 5, 7])
    assert [levels @ a.unit, levels @ b.unit, levels[2]] == pytest.approx([1, -2, 7], abs=1e-5)
    clamped = applied(sl.Intervention([a, b], mode="clamp", positions="all"), [3, 5, 7])
    assert [clamped @ a.unit, clamped @ b.unit] == pytest.approx([a.norm, b.norm], abs=1e-5)
    contradiction = ablation(a, to=1) + ablation(a, to=4)
    assert applied(contradiction, [3, 5, 7]).tolist() == pytest.approx([4, 5, 7])


@given(
    seed=st.integers(0, 10_000),
    count=st.integers(1, 4),
    apart=st.sampled_from([0, 1e-4, 1e-2, 1]),
)
def test_it_is_idempotent_ignores_order_and_scale_and_leaves_nothing_in_the_span(
    seed, count, apart
):
    rng = np.random.default_rng(seed)
    rows, x = rng.normal(size=(count + 1, 12)).astype(np.float32), rng.normal(size=12)
    rows[-1] = rows[:-1].sum(0) + apart * rows[-1]  # dependent, or nearly so
    vectors = [vector(*row) for row in rows]
    once = applied(ablation(vectors), x)
    independent = rows.astype(float)[: count + bool(apart)]
    expected = x - independent.T @ np.linalg.lstsq(independent.T, x)[0]
    assert once.numpy() == pytest.approx(expected, abs=1e-5)
    assert rows @ once.numpy() == pytest.approx(0, abs=1e-4)
    torch.testing.assert_close(applied(ablation(vectors), once), once)
    # Powers of two rescale exactly, so the span is the very same.
    scales = rng.choice([-1, 1], len(rows)) * 2.0 ** rng.integers(-20, 20, len(rows))
    shuffled = [scales[n] * vectors[n] for n in rng.permutation(len(rows))]
    torch.testing.assert_close(applied(ablation(shuffled), x), once)


@pytest.mark.parametrize("family", ["gpt1", "llama"])
@pytest.mark.parametrize("general", [False, True])
def test_a_span_at_every_block_matches_a_projector_in_transformers(tiny_model, family, general):
    model, plain = tiny_model(family), tiny.reference(family)
    if general:
        model.add_hook("hook_embed", lambda x, hook: x)
    (ids,), first = encode(adapt(model), [TEXT]), int(family != "gpt1")
    rows = torch.stack([A.values, (A + B).values])
    projector = torch.linalg.pinv(rows) @ rows

    def change(x):
        return torch.cat([x[:, :first], x[:, first:] - 0.75 * x[:, first:] @ projector], 1)

    with ExitStack() as hooks:
        for layer in range(tiny.LAYERS):
            hooks.enter_context(naive.at_site(plain, layer, "resid_post", change))
        expected, logits = naive.greedy(plain, ids, 4), naive.log_probs(plain, ids)
    gone = sl.Intervention([A, A + B], mode="ablate", layers="all", amount=0.75)
    texts = sl.generate(model, TEXT, gone, temperature=0, max_new_tokens=4)
    assert texts == [model.tokenizer.decode(expected)]
    with sl.attach(model, gone):
        got = model(torch.tensor([ids]))[0].log_softmax(-1)
    torch.testing.assert_close(got, logits, atol=1e-4, rtol=0)


def test_attachments_of_different_names_form_a_span_too(tiny_model):
    model = tiny_model()
    sl.attach(model, A, mode="ablate", name="a")
    sl.attach(model, A + B, mode="ablate", name="b")
    resid = model.run_with_cache(TEXT)[1][A.hook]
    assert (resid @ torch.stack([A.unit, B.unit]).T).abs().max() < 1e-5


@pytest.mark.parametrize("family", ["gpt1", "gpt2"])
@pytest.mark.parametrize(
    "how", [{"mode": "ablate"}, {"mode": "clamp"}, {"mode": "cap", "limit": -9}]
)
def test_the_first_token_is_spared_unless_it_is_asked_for(tiny_model, family, how):
    model = tiny_model(family)

    def changed(**options):
        steering = sl.Intervention(A, **how, **options)
        before, after = (
            sl.activations(model, TEXT, pool=None, steering=s) for s in (None, steering)
        )
        by_engine = (before[1][0] != after[1][0]).any(1).tolist()
        with model.hooks(fwd_hooks=sl.steering_hooks(steering, model=model)):
            hooked = model.run_with_cache(TEXT)[1][A.hook][0]
        torch.testing.assert_close(hooked, after[1][0], atol=1e-4, rtol=0)
        return by_engine

    first, *later = changed()
    assert (first, all(later)) == (family == "gpt1", True)
    assert all(changed(positions="all"))


def test_mean_ablation_leaves_each_blocks_mean(tiny_model):
    model = tiny_model("llama")
    means = sl.project(model, A, tiny.PROMPTS, layers="all").mean()
    level = sl.Intervention(A, mode="ablate", layers="all", to=means)
    after = sl.project(model, A, tiny.PROMPTS, layers="all", steering=level).table
    later = after.query("position > 0")
    assert later["projection"].tolist() == pytest.approx(means[later["layer"]].tolist(), abs=1e-4)
    assert means.nunique() == tiny.LAYERS
    one_block = sl.Intervention(
        A, mode="ablate", layers="all", to=sl.project(model, A, TEXT).mean()
    )
    with sl.attach(model, one_block) as measured_anew:
        assert len(measured_anew.intervention.edits[0].operation.level) == tiny.LAYERS
    with pytest.raises(sl.InputError, match=r"no entry for block 0.*give texts"):
        sl.attach(model, sl.Intervention(A, mode="ablate", layers="all", to={1: 0.5}))
    with pytest.raises(sl.InputError, match="several vectors"):
        sl.Intervention([A, B], mode="ablate", to=means)


def test_a_sweep_and_an_evaluation_run_over_amounts(tiny_model, run, few_pairs, tmp_path):
    options = {"vectors": {"a": A}, "mode": "ablate", "amounts": [0.5, 1], "samples": 1}
    result = run(**options, out=tmp_path)
    assert result.summary()["amount"].tolist() == [0.5, 1]
    half = sl.Intervention(A, mode="ablate", amount=0.5)
    rows = result.generations.query("vector == 'a, amount 0.5'")
    assert rows["text"].tolist() == sl.generate(tiny_model(), tiny.PROMPTS, half, max_new_tokens=5)
    pd.testing.assert_frame_equal(sl.SweepResult.load(tmp_path).summary(), result.summary())
    margins = sl.evaluate(tiny_model(), A, few_pairs, mode="ablate", amounts=0.5, neutral=False)
    expected = naive.margins(
        tiny.reference("gpt1"), adapt(tiny_model()), few_pairs, A, mode="ablate", amount=0.5
    )
    assert margins.table.query("sign == 1")["margin"].tolist() == pytest.approx(expected, abs=1e-4)
    with pytest.raises(sl.InputError, match="an ablation"):
        run(amounts=[0.5])


def test_a_span_saves_whole(tmp_path):
    gone = sl.Intervention([A, B], mode="ablate", layers="all", sites="all", amount=0.5)
    gone += sl.Intervention(A, mode="ablate", to={1: 0.5})
    gone.save(tmp_path / "gone.safetensors")
    assert sl.load_intervention(tmp_path / "gone.safetensors") == gone


SHAPE = {"vocab_size": tiny.VOCAB, "hidden_size": tiny.WIDTH, "intermediate_size": 48}
SHAPE |= {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
UNUSUAL = {
    "gemma4": lambda: hf.Gemma4TextConfig(
        **SHAPE,
        head_dim=8,
        global_head_dim=8,
        vocab_size_per_layer_input=tiny.VOCAB,
        hidden_size_per_layer_input=8,
    ),
    "qwen3_5": lambda: hf.Qwen3_5TextConfig(
        **SHAPE, head_dim=16, layer_types=["linear_attention", "full_attention", "linear_attention"]
    ),
    "lfm2": lambda: hf.Lfm2Config(**SHAPE, layer_types=["conv", "full_attention", "conv"]),
}


@pytest.mark.parametrize("family", ["gpt1", "llama", "neox", "gemma2", "mamba", *UNUSUAL])
def test_one_call_clears_the_whole_stream(tiny_model, family):
    if family not in UNUSUAL:
        model = tiny_model(family)
    elif tiny.TL3 and family == "qwen3_5":
        pytest.skip("TransformerLens 3 cannot run Qwen3.5")
    else:
        plain = hf.AutoModelForCausalLM.from_config(UNUSUAL[family](), attn_implementation="eager")
        plain.config.architectures = [type(plain).__name__]
        model = tiny.bridged(plain.eval())
    gone = sl.Intervention(A, mode="ablate", layers="all", sites="all")
    sites = ["resid_pre", "resid_post", *(["resid_mid"] if family in ("gpt1", "llama") else [])]
    for site in sites:
        before, after = (
            sl.activations(model, TEXT, site=site, pool=None, steering=s) for s in (None, gone)
        )
        for block in range(3):
            left, usual = ((found[block][0][1:] @ A.unit).abs().max() for found in (after, before))
            assert left < 1e-4 * usual


@pytest.mark.parametrize("kind", ["random", "shuffled", "random_support"])
def test_a_spans_control_has_its_rank(run, few_pairs, kind):
    gone = {"gone": sl.Intervention([A, B], mode="ablate", layers="all", sites="all")}
    result = run(vectors=gone, samples=1, controls=sl.Controls(few_pairs, [kind], draws=1))
    drawn = torch.stack([vec.values for vec in result.interventions[f"gone: {kind} #1"].vectors])
    assert torch.linalg.matrix_rank(drawn) == 2
