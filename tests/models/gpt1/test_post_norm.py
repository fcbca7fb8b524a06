from functools import partial
from importlib.metadata import version

import pytest
import torch
from torch.testing import assert_close
from transformer_lens import SVDInterpreter, patching
from transformer_lens.tools.analysis import attribution_patching, direct_path_patching

from steerlens.errors import ModelError


@pytest.mark.parametrize(
    "call",
    [
        lambda cache: cache.decompose_resid(),
        lambda cache: cache.get_full_resid_decomposition(),
        lambda cache: cache.stack_head_results(),
        lambda cache: cache.stack_neuron_results(2),
        lambda cache: cache.logit_attrs(cache.accumulated_resid(), 3),
        lambda cache: cache.apply_ln_to_stack(cache.accumulated_resid()),
        lambda cache: cache.accumulated_resid(layer=1, apply_ln=True),
        lambda cache: cache.apply_slice_to_batch_dim(0).decompose_resid(),
        lambda cache: cache.model.accumulated_bias(2),
        lambda cache: cache.model.all_composition_scores("Q"),
        lambda cache: cache.model.process_weights_(),
        lambda cache: SVDInterpreter(cache.model),
        lambda cache: cache.model.load_and_process_state_dict(cache.model.state_dict()),
        lambda cache: cache.model.fold_layer_norm(cache.model.state_dict()),
        lambda cache: cache.model.center_writing_weights(cache.model.state_dict()),
    ],
)
def test_pre_norm_helpers_raise(small, ids, call):
    _, cache = small.run_with_cache(ids)
    with pytest.raises(ModelError, match="would be wrong on GPT-1"):
        call(cache)


@pytest.mark.filterwarnings("ignore:get_act_patch_direct_path is most accurate")
def test_tools_for_edges_raise_and_node_attribution_runs(small, ids):
    _, cache = small.run_with_cache(ids)
    tools = patching if hasattr(patching, "get_act_patch_direct_path") else direct_path_patching
    with pytest.raises(ModelError, match="Direct path patching would be wrong on GPT-1"):
        tools.get_act_patch_direct_path(small, ids, cache, cache, torch.sum, 0, 0, verbose=False)
    attribute = partial(attribution_patching.attribution_patch, small, ids, ids.flip(1), torch.sum)
    # Version 3 has no edge attribution, and says so itself.
    with pytest.raises((ModelError, NotImplementedError), match=r"Edge attribution would|'edge'"):
        attribute(attribution_patching.EdgeAttributionConfig(granularity="edge"))
    assert any(attribute().node_scores.values())


def test_logit_lens_is_the_model_cut_short(small, reference, ids):
    _, cache = small.run_with_cache(ids)
    lens = small.unembed(cache.accumulated_resid(apply_ln=True, pos_slice=-1))
    for depth in (3, 2, 1):
        reference.transformer.h = reference.transformer.h[:depth]
        assert_close(lens[depth], reference(ids).logits[:, -1])


@pytest.mark.skipif(version("transformer-lens").startswith("3."), reason="new in version 4")
def test_the_caches_own_logit_lens(small, reference, ids):
    _, cache = small.run_with_cache(ids)
    assert_close(cache.logit_lens().values[-1].squeeze(), reference(ids).logits[:, -1])


def test_heads_and_neurons_sum_to_their_sublayer(small, ids):
    _, cache = small.run_with_cache(ids)
    cache.compute_head_results()
    assert_close(cache["result", 1].sum(2) + small.b_O[1], cache["attn_out", 1])
    assert_close(cache.get_neuron_results(1).sum(2) + small.b_out[1], cache["mlp_out", 1])
