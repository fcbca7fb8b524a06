import copy
import pickle
import warnings
from importlib.metadata import version

import pytest
import torch
import transformer_lens
from torch.testing import assert_close
from transformer_lens import patching
from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache

from steerlens.errors import InputError, ModelError
from steerlens.models.gpt1 import from_transformers

VERSION_3 = version("transformer-lens").startswith("3.")
FLAGS = ["use_attn_result", "use_split_qkv_input", "use_attn_in", "use_hook_mlp_in"]


def close(actual, expected, atol=1e-5):
    assert_close(actual, expected, atol=atol, rtol=0)


def new_cache(model, rows):
    return TransformerLensKeyValueCache.init_cache(model.cfg, model.cfg.device, rows)


def test_logits_loss_and_gradients_match_transformers(small, reference, ids):
    expected = reference.requires_grad_(True)(ids, labels=ids)
    logits, loss = small(ids, return_type="both")
    close(logits, expected.logits)
    close(loss, expected.loss)
    loss.backward()
    expected.loss.backward()
    close(small.blocks[0].mlp.W_in.grad, reference.transformer.h[0].mlp.c_fc.weight.grad)
    assert small(ids, return_type=None) is None


@pytest.mark.parametrize("real", [slice(3, None), slice(None, 4)], ids=["left", "right"])
def test_padding_changes_nothing(small, reference, ids, real):
    mask = torch.ones_like(ids)
    mask[0] = 0
    mask[0, real] = 1
    logits, loss = small(ids, attention_mask=mask, return_type="both")
    close(logits[:1, real], reference(ids[:1, real]).logits)
    close(logits[1:], reference(ids[1:]).logits)
    short, full = (reference(rows, labels=rows).loss for rows in (ids[:1, real], ids[1:]))
    close(loss, (3 * short + 12 * full) / 15)
    loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in small.parameters())


def test_cached_pieces_match_one_pass(small, ids):
    mask = torch.ones_like(ids)
    mask[0, :2] = mask[1, 3] = 0
    seen = []
    small.blocks[1].register_forward_pre_hook(
        lambda _, args, kwargs: seen.append(kwargs["attention_mask"]), with_kwargs=True
    )
    cache = new_cache(small, 3)
    pieces = [
        small(ids[:, part], attention_mask=mask[:, part], past_kv_cache=cache)
        for part in (slice(4), slice(4, 5), slice(5, 7))
    ]
    assert torch.equal(seen[-1], mask)
    close(torch.cat(pieces, 1), small(ids, attention_mask=mask))


def test_frozen_cache_is_reusable(small, reference, ids):
    cache = new_cache(small, 3)
    small(ids[:, :4], past_kv_cache=cache)
    cache.freeze()
    for _ in range(2):
        close(small(ids[:, 4:], past_kv_cache=cache), reference(ids).logits[:, 4:])


def test_overflow_is_refused_and_leaves_the_cache_intact(small, ids):
    cache = new_cache(small, 3)
    small(ids.repeat(1, 3), past_kv_cache=cache)
    with pytest.raises(InputError, match="28 tokens are past"):
        small(ids, past_kv_cache=cache)
    assert cache.previous_attention_mask.shape == (3, 21)


@pytest.mark.parametrize("layer", [0, 2, -1, 3])
def test_stop_then_start(small, reference, ids, layer):
    resid = small(ids, stop_at_layer=layer)
    close(small(resid, start_at_layer=layer), reference(ids).logits)


def test_activations_match_transformers(small, reference, ids):
    expected = reference(ids, output_hidden_states=True, output_attentions=True)
    _, cache = small.run_with_cache(ids)
    for layer in range(3):
        close(cache["resid_pre", layer], expected.hidden_states[layer])
        close(cache["resid_post", layer], expected.hidden_states[layer + 1])
        close(cache["pattern", layer], expected.attentions[layer])


@pytest.mark.parametrize("flag", FLAGS)
def test_optional_hooks_keep_the_output(small, reference, ids, flag):
    before = len(small.run_with_cache(ids)[1])
    getattr(small, f"set_{flag}")(True)
    logits, cache = small.run_with_cache(ids)
    close(logits, reference(ids).logits)
    assert len(cache) > before


def test_every_hook_fires_and_matters(small, ids):
    with pytest.raises(ModelError, match="set_use_attn_result"):
        small.add_hook("blocks.0.attn.hook_result", lambda x, hook: x)
    for flag in FLAGS:
        getattr(small, f"set_{flag}")(True)
    plain = small(ids)
    for name in small.hook_dict:
        doubled = small.run_with_hooks(ids, fwd_hooks=[(name, lambda x, hook: 2 * x)])
        assert not torch.allclose(doubled, plain, atol=1e-4), name


@pytest.mark.skipif(not VERSION_3, reason="TransformerLens 4 has no HookedTransformer")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_names_and_shapes_are_hooked_transformers(small, ids):
    stock = transformer_lens.HookedTransformer(copy.copy(small.cfg))
    assert isinstance(small, type(stock))

    def shapes(items):
        return {name: x.shape for name, x in items if not name.startswith("ln_final")}

    assert shapes(small.named_parameters()) == shapes(stock.named_parameters())
    ours, theirs = (model.run_with_cache(ids)[1].items() for model in (small, stock))
    assert shapes(ours) == shapes(theirs)


def test_building_is_silent_and_draws_no_random_numbers(reference):
    state = torch.get_rng_state()
    with warnings.catch_warnings(action="error"):
        model = from_transformers(reference)
    assert torch.equal(state, torch.get_rng_state())
    assert not model.training


def test_weight_properties_explain_the_activations(small, ids):
    logits, cache = small.run_with_cache(ids[0], remove_batch_dim=True)
    x = cache["resid_pre", 1]
    close(small.W_E_pos[ids[0]] + small.W_pos[:7], cache["resid_pre", 0])
    close(x @ small.W_K[1, 2] + small.b_K[1, 2], cache["k", 1][:, 2])
    close(cache["post", 1] @ small.W_out[1] + small.b_out[1], cache["mlp_out", 1])
    close(small.OV.AB[1, 2], small.W_V[1, 2] @ small.W_O[1, 2])
    close(small.QK.AB[1], small.blocks[1].attn.QK.AB)
    close(cache["resid_post", 2] @ small.tokens_to_residual_directions(5), logits[0, :, 5])


def test_patching_restores_the_clean_output(small, ids):
    clean, corrupt = ids[:1], ids[:1].clone()
    corrupt[0, 2] += 1
    logits, cache = small.run_with_cache(clean)

    def error(patched):
        return (patched - logits)[0, -1].abs().max()

    errors = patching.get_act_patch_resid_pre(small, corrupt, cache, error)
    assert errors[0, 2] < 1e-5 < errors[0, 3]
    heads = patching.get_act_patch_attn_head_all_pos_every(small, corrupt, cache, error)
    assert heads.shape == (5, 3, 3)
    assert heads.std() > 0


@pytest.mark.parametrize(("dtype", "atol"), [(torch.bfloat16, 0.2), (torch.float16, 0.02)])
def test_half_precision(small, reference, ids, dtype, atol):
    small.to(dtype)
    assert small.cfg.dtype == dtype
    mask = torch.ones_like(ids)
    mask[0, :2] = 0
    logits = small(ids, attention_mask=mask, past_kv_cache=new_cache(small, 3))
    assert logits.dtype == dtype
    close(logits[:1, 2:].float(), reference(ids[:1, 2:]).logits, atol)


def test_a_cast_reaches_the_configuration(small):
    assert small.double().cfg.dtype == torch.float64
    assert small.to("meta").cfg.device == "meta"


def test_copies_are_independent(small, ids):
    expected = small(ids)
    copies = [copy.deepcopy(small), pickle.loads(pickle.dumps(small))]
    small.add_hook("hook_embed", lambda x, hook: 0 * x)
    for other in copies:
        assert torch.equal(other(ids), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, ids: model(ids + 50), "from 0 to 49"),
        (lambda model, ids: model(ids.float()), "must be integers"),
        (lambda model, ids: model(ids[:, :0]), "empty"),
        (lambda model, ids: model("text"), "no tokenizer"),
        (lambda model, ids: model(ids, prepend_bos=True), "without a BOS"),
        (lambda model, ids: model(ids, return_type="logit"), "return_type"),
        (lambda model, ids: model(ids, start_at_layer=1), "residual stream"),
        (lambda model, ids: model(ids, attention_mask=ids[:, 1:]), "attention_mask has shape"),
        (lambda model, ids: model(ids, past_kv_cache=new_cache(model, 1)), "1 rows"),
    ],
)
def test_bad_input(small, ids, call, message):
    with pytest.raises(InputError, match=message):
        call(small, ids)
