import threading

import pytest
import torch

import steerlens as sl
from steerlens.models import adapt
from tests import tiny

TOKENS = torch.tensor([[5, 9, 2, 7]])
POST = "blocks.1.hook_resid_post"


@pytest.fixture(params=["gpt1", "gpt2", tiny.FAMILIES[-1]])
def model(request, tiny_model):
    return tiny_model(request.param)


def resid(model):
    return model.run_with_cache(TOKENS, names_filter=POST)[1][POST]


def added(model, plain):
    """What the cache shows to have been added at every position."""
    change = (resid(model) - plain)[0]
    torch.testing.assert_close(change, change[:1].expand_as(change), atol=1e-4, rtol=0)
    return pytest.approx(change[0].tolist(), abs=1e-4)


def test_rerunning_a_cell_never_doubles(model):
    plain, vec = resid(model), tiny.vector()
    sl.attach(model, vec)
    sl.attach(model, vec)
    assert vec.values.tolist() == added(model, plain)
    sl.attach(model, vec, strength=1.0, name="more")
    assert (3 * vec).values.tolist() == added(model, plain)
    sl.detach(model, "default")
    assert list(sl.attached(model)) == ["more"]
    assert (2 * vec).values.tolist() == added(model, plain)


def test_with_restores_what_was_there_after_an_exception(model):
    plain, outer = resid(model), tiny.vector()
    sl.attach(model, outer)
    with pytest.raises(ZeroDivisionError), sl.attach(model, -outer):
        assert (-outer).values.tolist() == added(model, plain)
        _ = 1 / 0
    assert outer.values.tolist() == added(model, plain)


def test_a_handle_can_be_removed_and_entered_again(model):
    plain, handle = resid(model), sl.attach(model, tiny.vector())
    handle.remove()
    assert torch.equal(resid(model), plain)
    with handle:
        assert tiny.vector().values.tolist() == added(model, plain)
    assert not sl.attached(model)


def test_it_survives_the_models_own_methods_until_reset(model):
    plain, vec, seen = resid(model), tiny.vector(), []
    sl.attach(model, vec)
    model.run_with_hooks(TOKENS, fwd_hooks=[(POST, lambda x, hook: seen.append(x))])
    model.generate(TOKENS, max_new_tokens=2, verbose=False, stop_at_eos=False)
    torch.testing.assert_close(seen[0], plain + vec.values)
    assert vec.values.tolist() == added(model, plain)
    model.reset_hooks()
    assert not sl.attached(model)
    assert torch.equal(resid(model), plain)


def test_detach_leaves_other_hooks_alone(model):
    plain = resid(model)
    model.add_hook(POST, lambda x, hook: x + 1)
    sl.attach(model, tiny.vector())
    sl.detach(model)
    assert added(model, plain) == [1.0] * tiny.WIDTH


def test_attachments_apply_in_order(model):
    vec = tiny.vector()
    sl.attach(model, vec, name="push")
    sl.attach(model, vec, mode="ablate", positions="all", name="erase")
    assert (resid(model) @ vec.values).abs().max() < 1e-4


def test_a_set_steers_each_of_its_blocks_and_negative_layers_count_back(model):
    vectors = [tiny.vector(0), tiny.vector(2, seed=1)]
    expected = model.run_with_hooks(TOKENS, fwd_hooks=sl.steering_hooks(vectors))
    for given in (sl.VectorSet(vectors), [vectors[0], vectors[1].replace(layer=-1)]):
        with sl.attach(model, given):
            assert torch.equal(model(TOKENS), expected)
    assert not torch.allclose(
        model.run_with_hooks(TOKENS, fwd_hooks=sl.steering_hooks(vectors[0])), expected
    )


@pytest.mark.parametrize("mode", ["add", "clamp"])
def test_gradients_flow_through(model, mode):
    early = []
    with sl.attach(model, tiny.vector(), mode=mode, positions="response"):
        hooks = [("blocks.0.hook_resid_post", lambda x, hook: early.append(x))]
        logits = model.run_with_hooks(TOKENS, fwd_hooks=hooks)
    assert torch.autograd.grad(logits[0, -1, 3], early)[0].abs().sum() > 0


@pytest.mark.parametrize(
    ("vec", "options", "message"),
    [
        (sl.SteeringVector(torch.ones(5), 0), {}, "width 5"),
        (tiny.vector(3), {}, "has 3 blocks"),
        (tiny.vector().replace(model="other"), {}, "from the model 'other'"),
        (tiny.vector().replace(resid_norm=None), {"strength": 1}, "calibrate"),
        ([tiny.vector(0), tiny.vector(9)], {}, "layer must be"),
        (0 * tiny.vector(), {"mode": "ablate"}, "all-zero"),
        (tiny.vector(), {"mode": "scale"}, "mode must be"),
        (tiny.vector(), {"positions": "last"}, "positions must be"),
        (tiny.vector(), {"positions": []}, "empty"),
        (torch.ones(tiny.WIDTH), {}, "Wrap a tensor"),
    ],
)
def test_a_failed_call_changes_nothing(tiny_model, vec, options, message):
    model = tiny_model()
    sl.attach(model, tiny.vector())
    before = resid(model)
    with pytest.raises(sl.InputError, match=message):
        sl.attach(model, vec, **options)
    assert torch.equal(resid(model), before)


def test_detaching_an_unknown_name_says_what_is_attached(tiny_model):
    model = tiny_model()
    sl.attach(model, tiny.vector(), name="joy")
    with pytest.raises(sl.InputError, match="joy"):
        sl.detach(model, "jyo")


def test_hooks_without_a_model_refuse_what_they_cannot_know():
    with pytest.raises(sl.InputError, match="model=model"):
        sl.steering_hooks(tiny.vector(), positions="response")


def test_leaving_one_attachment_keeps_a_later_one(model):
    first = sl.attach(model, tiny.vector(), name="a")
    second = sl.attach(model, tiny.vector(), name="b")
    with first:
        pass
    assert sl.attached(model) == {"b": second}


def test_leaving_keeps_what_another_thread_attached(model):
    with sl.attach(model, tiny.vector()):
        sl.attach(model, tiny.vector(), name="mine")
        other = threading.Thread(target=lambda: sl.attach(model, tiny.vector(), name="theirs"))
        other.start()
        other.join()
    assert list(sl.attached(model)) == ["theirs"]


def test_hooks_with_positions_leave_the_model_as_it_is(model):
    def state():
        modules = adapt(model).modules
        return [(set(vars(m)), len(m._forward_pre_hooks), len(m._forward_hooks)) for m in modules]

    before = state()
    hooks = sl.steering_hooks(tiny.vector(), positions="response", model=model)
    assert not torch.equal(model.run_with_hooks(TOKENS, fwd_hooks=hooks), model(TOKENS))
    del hooks
    assert state() == before
    sl.attach(model, tiny.vector(), positions="response")
    model.reset_hooks()
    assert state() == before
