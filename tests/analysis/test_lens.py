import pytest
import torch

import steerlens as sl
from steerlens.data.tokenizing import encode
from steerlens.models import adapt
from tests import tiny

PROMPT = "we sat down for dinner and then"


def centred(x):
    return x - x.mean(-1, keepdim=True)


@torch.no_grad()
def run_plain(plain, ids, vec):
    """Logits and last residual of the transformers model, with `vec` added."""
    seen = []

    def add(_module, _inputs, output):
        many = isinstance(output, tuple | list)
        steered = (output[0] if many else output) + vec.values
        return type(output)([steered, *output[1:]]) if many else steered

    def keep(_module, _inputs, output):
        seen.append(output[0] if isinstance(output, tuple | list) else output)

    blocks = tiny.blocks(plain)
    with blocks[vec.layer].register_forward_hook(add), blocks[-1].register_forward_hook(keep):
        return plain(torch.tensor([ids])).logits[0], seen[0][0]


def direct_path(family, plain, resid, values, logits):
    """From each family's own parameters."""
    unembedding, config = plain.get_output_embeddings().weight.detach(), plain.config
    if family.endswith("gpt1"):
        return unembedding @ values
    if family == "opt350":
        return unembedding @ plain.model.decoder.project_out.weight.detach() @ values
    names = ("ln_f", "norm", "final_layer_norm")
    norm = next(getattr(plain.base_model, n) for n in names if hasattr(plain.base_model, n))
    if isinstance(norm, torch.nn.LayerNorm) or family == "cohere":
        resid, values = centred(resid), centred(values)
    gain = norm.weight.detach() + (family == "gemma2")
    slope = getattr(config, "logit_scale", 1) / getattr(config, "logits_scaling", 1)
    if family == "gemma2":
        slope = (1 - (logits / config.final_logit_softcapping).square()).mean(0)
    return slope * (unembedding @ (gain * values)) * resid.square().mean(-1).rsqrt().mean()


@pytest.mark.parametrize("layer", [1, 2])
@pytest.mark.parametrize(
    "family", [*tiny.FAMILIES, "granite", "opt350", *["cohere"] * (not tiny.TL3)]
)
def test_matches_plain_transformers(tiny_model, family, layer):
    model, plain, vec = tiny_model(family), tiny.reference(family), tiny.vector(layer)
    (ids,), first = encode(adapt(model), [PROMPT]), 0 if family.endswith("gpt1") else 1
    (before, resid), (after, _) = run_plain(plain, ids, 0 * vec), run_plain(plain, ids, vec)
    change = centred(after - before)[first:]
    bias = centred(direct_path(family, plain, resid[first:], vec.values, before[first:]))
    with sl.attach(model, tiny.vector(0, seed=5)):
        result = sl.logit_lens(model, vec, PROMPT, top=3)
        assert sl.attached(model)
    torch.testing.assert_close(centred(result.bias), bias, atol=1e-4, rtol=1e-3)
    assert result.max_error == pytest.approx((change - bias).abs().max().item(), abs=1e-3)
    explained = 1 - (change - bias).square().sum() / change.square().sum()
    assert result.explained == pytest.approx(explained.item(), abs=1e-3)
    cosine = torch.cosine_similarity(change.flatten(), bias.expand_as(change).flatten(), dim=0)
    assert result.correlation == pytest.approx(cosine.item(), abs=1e-3)
    top = [*bias.topk(3).indices.tolist(), *bias.topk(3, largest=False).indices.tolist()]
    assert result.table["token_id"].tolist() == top
    assert result.table["measured"].tolist() == pytest.approx(
        change.mean(0)[top].tolist(), abs=1e-3
    )
    no_final_norm = family.endswith(("gpt1", "opt350"))
    assert (result.max_error < 1e-4) == (no_final_norm and layer == 2)


def test_padding_is_not_measured(tiny_model):
    model, vec = tiny_model("gpt2"), tiny.vector(1)
    together = sl.logit_lens(tiny_model(), vec, tiny.PROMPTS).max_error
    alone = [sl.logit_lens(tiny_model(), vec, prompt).max_error for prompt in tiny.PROMPTS]
    assert together == pytest.approx(max(alone), abs=1e-4)
    assert sl.logit_lens(model, vec.replace(layer=-1)).layer == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["gpt1", "gpt2", "llama", tiny.FAMILIES[-1]])
def test_half_precision(tiny_model, family, dtype):
    vec = tiny.vector(2)
    half, full = (sl.logit_lens(m, vec) for m in (tiny.build(family, dtype), tiny_model(family)))
    assert (half.bias - full.bias).norm() < 0.03 * full.bias.norm()
    assert half.max_error == pytest.approx(full.max_error, abs=half.rounding)


@pytest.mark.parametrize(
    ("vec", "message"),
    [
        (sl.VectorSet([tiny.vector()]), "one SteeringVector"),
        (0 * tiny.vector(), "all-zero"),
        (sl.SteeringVector([1.0, 2.0], 0), "width 2"),
    ],
)
def test_refuses(tiny_model, vec, message):
    with pytest.raises(sl.InputError, match=message):
        sl.logit_lens(tiny_model(), vec)


@pytest.mark.weights
def test_gpt1s_last_block_is_a_logit_bias_and_block_9_is_not(gpt1, study_vectors):
    last, earlier = (sl.logit_lens(gpt1, study_vectors[block]) for block in (11, 9))
    assert last.max_error < 1e-3
    assert earlier.max_error > 0.1
    scores = last.table.assign(vader=sl.vader()(last.table["token"])).groupby("side")["vader"]
    assert scores.mean()["suppressed"] < 0 < scores.mean()["promoted"]
