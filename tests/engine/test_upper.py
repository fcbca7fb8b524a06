import pytest
import torch

from steerlens.engine.upper import UpperBlocks
from steerlens.models import adapt
from steerlens.models.text import pad
from tests import naive, tiny


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("layer", [0, 2])
def test_the_upper_blocks_give_the_steered_logits(tiny_model, family, hooked, layer):
    model, vec, rows = tiny_model(family), tiny.vector(layer), [(5, 9, 2, 7), (3, 1)]
    if hooked:
        model.add_hook("blocks.0.hook_resid_pre", lambda resid, hook: resid)
    adapter = adapt(model)
    tokens, mask = pad(adapter, rows)
    resid = adapter.residuals(tokens, mask, [layer])[layer] + vec.values
    logits = UpperBlocks(adapter, layer)(tokens, mask, resid) @ model.W_U + model.b_U
    expected = torch.cat([naive.log_probs(tiny.reference(family), ids, vec) for ids in rows])
    tolerance = 0.05 if family == "gemma2" else 1e-4  # Gemma 2 caps its logits.
    torch.testing.assert_close(logits[mask > 0].log_softmax(-1), expected, atol=tolerance, rtol=0)
