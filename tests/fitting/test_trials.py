import pytest
import torch

from steerlens.fitting.search.samples import Sample
from steerlens.fitting.search.trials import Trials
from steerlens.models import adapt
from tests import naive, tiny

SAMPLES = [Sample((3, 1), 1), Sample(tuple(range(5, 17)), 3)]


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
    trials = Trials.at(adapt(model), vec.place).narrowed(kept)
    trials.mean(SAMPLES, lambda batch: found.append(trials.log_probs(batch, vec.values)) or kept)
    got = torch.cat(found)
    expected = torch.cat(
        [naive.log_probs(plain, ids, vec)[start - 1 :, kept] for ids, start in SAMPLES]
    )
    torch.testing.assert_close(got.log_softmax(-1), expected.log_softmax(-1), atol=1e-4, rtol=0)
