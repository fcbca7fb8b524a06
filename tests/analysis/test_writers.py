"""`writers`, against hand-written hooks on transformers."""

import numpy as np
import pytest
import torch
from scipy import stats

import steerlens as sl
from steerlens.data.tokenizing import encode
from steerlens.models import adapt
from steerlens.sites import SITES
from tests import naive, tiny

PAIRS = sl.Pairs(
    ["the room was lovely", "we had a great time", "it is good", "a fine day for all of us"],
    ["the room was dirty", "we had an awful night", "it is bad", "a sad day for them"],
    unread_suffix="",
)
HOOKED = ["hooked-gpt2", "hooked-neox", "hooked-gemma2"] if tiny.TL3 else ["bridge-gpt1"]
EVERY_FAMILY = [*tiny.PACKED, "bloom", *tiny.ODD, *HOOKED]


def gap(by_text):
    by_text = torch.stack(list(by_text))
    return (by_text[:4].mean(0) - by_text[4:].mean(0)).tolist()


def last(plain, texts, layer, site):
    """At each text's last token. OPT's MLP has no batch axis, so this is not for its `mlp_out`."""
    return [naive.activations(plain, ids, layer, site)[-1] for ids in texts]


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_the_rows_add_up_to_the_gap_that_transformers_has(tiny_model, family):
    model, vec = tiny_model(family), tiny.vector(2)
    result, texts = sl.writers(model, vec, PAIRS), encode(adapt(model), PAIRS.texts)
    expected = gap(x @ vec.unit for x in last(tiny.reference(family), texts, 2, "resid_post"))
    assert result.table["contribution"].sum() == pytest.approx(expected, rel=1e-4)
    assert result.gap.estimate == pytest.approx(expected, rel=1e-4)
    parts = {"other": 3} if family == "mamba" else {"head": 12, "mlp": 3, "bias": 1}
    assert result.table["component"].value_counts().to_dict() == parts | {"embedding": 1}


def through(norm, seen, x):
    """What a norm that was given `seen` makes of the part x of it, written out."""
    if isinstance(norm, torch.nn.LayerNorm):
        return norm.weight * (x - x.mean()) / (seen.var(correction=0) + norm.eps).sqrt()
    gain = norm.weight + ("Gemma" in type(norm).__name__)
    eps = getattr(norm, "eps", None) or norm.variance_epsilon
    return gain * x / (seen.square().mean() + eps).sqrt()


@torch.no_grad()
def by_hand(plain, ids, unit):
    """Each head's and MLP's output at the last token, as it arrives at the last block's output."""
    seen, hooks, written = {}, [], {}
    for module in plain.modules():
        record = lambda m, args, out: seen.update({m: (args and args[0], out)})  # noqa: E731
        hooks.append(module.register_forward_hook(record))
    plain(torch.tensor([ids]))
    for hook in hooks:
        hook.remove()

    def normed(norm, x):
        return through(norm, seen[norm][0][0, -1], x)

    for layer, block in enumerate(tiny.blocks(plain)):
        joining, scale = naive.output_projection(block), getattr(block, "residual_multiplier", 1)
        weight = joining.weight.T if isinstance(joining, torch.nn.Linear) else joining.weight
        heads = zip(seen[joining][0][0, -1].chunk(4), weight.chunk(4), strict=True)
        for head, (z, rows) in enumerate(heads):
            x = scale * z @ rows
            if hasattr(block, "post_feedforward_layernorm"):
                x = normed(block.post_attention_layernorm, x)
            written[f"head {layer}.{head}"] = x
        post_norm = plain.config.model_type == "openai-gpt"
        if post_norm:
            written = {name: normed(block.ln_1, x) for name, x in written.items()}
        written[f"mlp {layer}"] = naive.activations(plain, ids, layer, "mlp_out")[-1]
        if post_norm:
            written = {name: normed(block.ln_2, x) for name, x in written.items()}
    return list(written), torch.stack(list(written.values())) @ unit


@pytest.mark.parametrize(
    "family", ["gpt1", "gpt2", "neox", "gemma2", "olmo2", "granite", "bloom", "wide_heads"]
)
def test_every_row_matches_hooks_on_transformers(tiny_model, family):
    model, plain, vec = tiny_model(family), tiny.reference(family), tiny.vector(2)
    found = [by_hand(plain, ids, vec.unit) for ids in encode(adapt(model), PAIRS.texts)]
    table = sl.writers(model, vec, PAIRS, batch_size=3).table.loc[found[0][0]]
    assert table["contribution"].tolist() == pytest.approx(gap(x for _, x in found), abs=1e-4)
    differences = np.array([(found[n][1] - found[n + 4][1]).numpy() for n in range(4)])
    textbook = stats.t.ppf(0.975, 3) * stats.sem(differences)
    reaches = [table["contribution"] - table["contribution_low"]]
    reaches += [table["contribution_high"] - table["contribution"]]
    # The side toward a long tail is stretched, and the other is the textbook's.
    assert np.minimum(*reaches).tolist() == pytest.approx(textbook, abs=1e-3)


@pytest.mark.parametrize("family", ["gpt1", "gemma2"])
@pytest.mark.parametrize("site", ["resid_pre", "resid_mid", "attn_out"])
def test_only_what_lies_before_the_vector_counts(tiny_model, family, site):
    model, vec = tiny_model(family), tiny.vector(1, site=site)
    table = sl.writers(model, vec, PAIRS, pool="response").table
    read = sl.activations(model, PAIRS, site=vec.place.stream.site, pool="response")[1]
    assert table["contribution"].sum() == pytest.approx(gap(read @ vec.unit), rel=1e-4)
    assert table.index[-1] == {"resid_pre": "mlp 0", "resid_mid": "head 1.3"}.get(site, "mlp 1")


@pytest.mark.parametrize("family", ["gpt1", "gemma2", "bloom"])
def test_edits_at_every_site_are_rows_and_no_parts_output(tiny_model, family):
    model, vec = tiny_model(family), tiny.vector(2)
    edits = [tiny.vector(1, seed, 1, site) for seed, site in enumerate(SITES)]
    steering = sl.Intervention(edits[:3]) + sl.Intervention(edits[3:], mode="ablate")
    table = sl.writers(model, vec, PAIRS, steering=steering).table
    read = sl.activations(model, PAIRS, steering=steering)[2] @ vec.unit
    assert table["positive"].sum() == pytest.approx(read[:4].mean().item(), rel=1e-4)
    assert table["contribution"].sum() == pytest.approx(gap(read), rel=1e-4)
    assert table.query("component == 'steering'").index.tolist() == ["steering 1"]


@pytest.mark.parametrize("site", ["resid_post", "mlp_out"])
def test_an_attached_vector_is_a_row_of_its_own_size(tiny_model, site):
    model, vec = tiny_model("llama"), tiny.vector(1, site=site)
    plain = sl.writers(model, vec, PAIRS).table
    with sl.attach(model, vec), torch.inference_mode():
        steered = sl.writers(model, vec, PAIRS).table
    row = steered.loc["steering 1", ["positive", "negative", "contribution"]]
    assert row.tolist() == pytest.approx([3, 3, 0], abs=1e-4)
    assert steered["positive"].drop("steering 1").tolist() == pytest.approx(
        plain["positive"].tolist(), abs=1e-4
    )


def test_a_stream_that_is_no_sum_of_the_parts_is_an_error(tiny_model):
    model = tiny_model("llama")
    model.add_hook("blocks.0.hook_resid_post", lambda resid, hook: 1.05 * resid)
    with pytest.raises(sl.ModelError, match="unexplained"):
        sl.writers(model, tiny.vector(2), PAIRS)


@pytest.mark.parametrize("family", ["gpt1", "gemma2"])
def test_in_half_precision_rounding_is_a_row(tiny_model, family):
    vec = tiny.vector(2)
    exact = sl.writers(tiny_model(family), vec, PAIRS).table["contribution"]
    result = sl.writers(tiny.build(family, torch.bfloat16), vec, PAIRS)
    found = result.table["contribution"]
    assert found.sum() == pytest.approx(result.gap.estimate, rel=1e-6)
    assert found.drop("rounding").tolist() == pytest.approx(exact.tolist(), abs=0.03)


def test_an_adapter_on_the_output_projection_counts():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False)
    plain = peft.inject_adapter_in_model(config, tiny.reference("llama"))
    model, vec = tiny.bridged(plain), tiny.vector(2)
    read = sl.activations(model, PAIRS)[2] @ vec.unit
    total = sl.writers(model, vec, PAIRS).table["contribution"].sum()
    assert total == pytest.approx(gap(read), rel=1e-4)


def test_the_gap_is_the_norm_of_a_vector_from_the_same_chats_or_unpaired_texts(tiny_model):
    model = tiny_model("llama")
    unpaired = sl.Pairs(PAIRS.positive, PAIRS.negative[:3], paired=False)
    for pairs in (sl.chat_pairs(model, PAIRS), unpaired):
        vec = sl.extract(model, pairs, pool="response")[1]
        result = sl.writers(model, vec, pairs)
        assert result.table["contribution"].sum() == pytest.approx(vec.norm, rel=1e-4)


def test_there_are_shares_only_of_a_gap_that_is_not_zero(tiny_model):
    model, pairs = tiny_model("llama"), sl.Pairs.builtin()[::10]
    vec = sl.extract(model, pairs)[1]
    assert sl.writers(model, vec, pairs).table["share"].sum() == pytest.approx(1, rel=1e-4)
    ablated = sl.writers(model, vec, pairs, steering=sl.Intervention(vec, mode="ablate")).table
    assert ablated.loc["steering 1", "contribution"] == pytest.approx(-vec.norm, rel=1e-4)
    assert ablated["share"].isna().all()


def test_bad_vectors_are_named(tiny_model):
    for vec, message in [
        (sl.VectorSet([tiny.vector()]), "one SteeringVector"),
        (tiny.vector(site="z"), "residual stream"),
        (0 * tiny.vector(), "all zeros"),
    ]:
        with pytest.raises(sl.InputError, match=message):
            sl.writers(tiny_model(), vec, PAIRS)
