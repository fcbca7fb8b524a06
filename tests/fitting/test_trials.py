import math

import pytest
import torch

from steerlens.engine import Request
from steerlens.fitting.search.trials import Trials, scale_for
from steerlens.models import adapt
from tests import naive, tiny

SAMPLES = [Request((3,), continuation=(1,)), Request((3, 6, 7), continuation=tuple(range(8, 17)))]


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "granite", *["cohere"] * (not tiny.TL3)])
@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("place", [(0, "resid_pre"), (1, "mlp_out"), (2, "resid_post")])
def test_shifted_logits_are_the_models_own_with_their_scale_and_cap(
    tiny_model, family, hooked, place
):
    model, vec, plain = (
        tiny_model(family),
        tiny.vector(place[0], site=place[1]),
        tiny.reference(family),
    )
    if hooked:
        model.add_hook("blocks.0.hook_resid_pre", lambda resid, hook: resid)
    kept, found = torch.arange(0, tiny.VOCAB, 3), []
    trials = Trials.at(adapt(model), [vec.place]).narrowed(kept)
    trials.mean(
        SAMPLES, lambda batch: found.append(trials.log_probs(batch, vec.values[None])) or kept
    )
    got = torch.cat(found)
    expected = torch.cat(
        [naive.log_probs(plain, s.ids, vec)[len(s.prompt) - 1 : -1, kept] for s in SAMPLES]
    )
    torch.testing.assert_close(got.log_softmax(-1), expected.log_softmax(-1), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "kl_at",
    [
        lambda scale: 1e-6 * scale**2,
        lambda scale: 3 * scale**5,
        lambda scale: 0.01 * scale**7,
        lambda scale: 0.001 * math.expm1(min(scale**2, 50)),
        lambda scale: 4 * math.tanh(9 * scale**2),
        lambda scale: math.nan if scale > 0.3 else 20 * scale**2,
    ],
)
def test_a_scale_is_found_however_steeply_the_kl_grows(kl_at):
    assert kl_at(scale_for(0.1, kl_at)) == pytest.approx(0.1, rel=0.05)
