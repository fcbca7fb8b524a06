import copy
import json
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from steerlens.errors import InputError
from steerlens.vectors import SteeringVector

# Small whole numbers give plenty of ties and zeros.
coordinates = st.lists(st.integers(-4, 4), min_size=1, max_size=24).filter(any)


def test_nothing_the_caller_holds_can_change_a_vector():
    values, std = torch.tensor([3.0, 4.0], requires_grad=True), np.ones(2, "f4")
    vec = SteeringVector(values, 0, std=std)
    values.data.zero_()
    std[:] = 7
    vec.values.zero_()
    vec.std.numpy()[:] = 9
    alias = vec
    alias *= 2
    assert (vec.values.tolist(), vec.std.tolist()) == ([3, 4], [1, 1])
    for name in ("values", "layer", "resid_norm", "new"):
        with pytest.raises(AttributeError):
            setattr(vec, name, 1)


@pytest.mark.parametrize(
    "values",
    [
        [1, -2],
        np.array([-2.0, 1.0])[::-1],
        np.array([1, -2], ">f4"),
        torch.tensor([1, -2], dtype=torch.bfloat16),
        torch.tensor([1.0, -2.0]).to_sparse(),
    ],
)
def test_values_become_float32(values):
    result = SteeringVector(values, np.int64(3)).values
    assert result.dtype == torch.float32
    assert result.tolist() == [1, -2]


def test_values_made_in_inference_mode_work_with_autograd():
    with torch.inference_mode():
        vec = SteeringVector(torch.tensor([1.0, 2.0]), 0)
    x = torch.ones(2, requires_grad=True)
    (x * vec.values).sum().backward()
    assert x.grad.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"values": [1.0, math.nan]}, "NaN or infinity at 1 of 2"),
        ({"values": [1.0, 1e60]}, "NaN or infinity"),
        ({"values": []}, "shape"),
        ({"values": torch.ones(2, 2)}, r"not \[2, 2\]"),
        ({"values": torch.ones(1, dtype=torch.half).expand(10**12)}, "1,048,576"),
        ({"values": ["1", "2"]}, "real numbers"),
        ({"values": None}, "real numbers"),
        ({"values": torch.tensor([1j, 2])}, "real numbers"),
        ({"layer": 1.0}, "block number"),
        ({"layer": True}, "block number"),
        ({"resid_norm": 0}, "above 0"),
        ({"resid_norm": math.inf}, "finite"),
        ({"std": [1.0]}, "std has 1 coordinates"),
        ({"std": [1.0, -1.0]}, "negative"),
        ({"split_half": 2}, "cosine"),
        ({"model": object()}, "string"),
        ({"kind": "sparse"}, "kind must be"),
        ({"kind": "one_bit"}, "equal magnitude"),
        ({"kind": "top_k", "k": 1}, "has k=2"),
        ({"strength": 1}, "no field 'strength'"),
    ],
)
def test_bad_fields_are_refused(fields, message):
    with pytest.raises(InputError, match=message):
        SteeringVector([1.0, 2.0], 0).replace(**fields)


def test_copies_are_equal_and_any_field_tells_vectors_apart(vec):
    through_json = SteeringVector.from_dict(json.loads(json.dumps(vec.to_dict(), allow_nan=False)))
    assert {through_json, pickle.loads(pickle.dumps(vec)), copy.deepcopy(vec)} == {vec}
    assert vec not in (vec * 1.000001, vec.replace(layer=1), vec.replace(std=None), "vec")
    assert -SteeringVector([0, 1], 0) == SteeringVector([0, -1], 0)


def test_from_dict_refuses_other_versions_and_shapes(vec):
    with pytest.raises(InputError, match="Upgrade"):
        SteeringVector.from_dict(vec.to_dict() | {"version": 4})
    with pytest.raises(InputError, match="to_dict"):
        SteeringVector.from_dict({"values": [1]})


def test_replace_counts_k_again(vec):
    compressed = vec.replace(values=vec.top_k(3).values, kind="compressed")
    assert (vec.k, compressed.k, compressed.concept) == (16, 3, "sentiment")


def test_hook_name(vec):
    assert vec.hook == "blocks.9.hook_resid_post"
    with pytest.raises(InputError, match="depth"):
        _ = vec.replace(layer=-1).hook


def test_strength():
    vec = SteeringVector([3, 4], 0, resid_norm=20)
    assert (vec.norm, vec.strength) == (5, 0.25)
    assert vec.with_strength(-0.5).values.tolist() == [-6, -8]
    assert vec.with_strength(0).norm == 0
    with pytest.raises(InputError, match=r"steerlens\.calibrate\(model, vec\)"):
        vec.replace(resid_norm=None).with_strength(1)
    with pytest.raises(InputError, match="all zeros"):
        (vec * 0).with_strength(1)
    with pytest.raises(InputError, match="finite"):
        vec.with_strength(math.nan)


@given(coordinates, st.data())
def test_sparsifiers_against_sorting_by_hand(values, data):
    k = data.draw(st.integers(1, np.count_nonzero(values)))
    kept = sorted(range(len(values)), key=lambda i: (-abs(values[i]), i))[:k]
    top = np.array([v if i in kept else 0 for i, v in enumerate(values)], float)
    vec = SteeringVector(values, 0)
    random = vec.random_k(k, seed=3)
    for result, kind, direction in [
        (vec.top_k(k), "top_k", top),
        (vec.one_bit(k), "one_bit", np.sign(top)),
        (random, "random_k", np.array(values) * (random.values != 0).numpy()),
    ]:
        expected = direction * np.linalg.norm(values) / np.linalg.norm(direction)
        np.testing.assert_allclose(result.values, expected, rtol=1e-6)
        assert (result.kind, result.k, result.values.count_nonzero()) == (kind, k, k)


def test_one_bit_defaults_to_every_non_zero_coordinate(vec):
    assert vec.one_bit().k == 16
    assert vec.top_k(5).one_bit().values.sign().equal(vec.top_k(5).values.sign())


def test_random_supports_are_seeded_and_uniform(vec):
    state = torch.get_rng_state()
    assert vec.random_k(4, seed=1) == vec.random_k(4, seed=1) != vec.random_k(4, seed=2)
    counts = sum((vec.random_k(4, seed).values != 0).int() for seed in range(400))
    assert counts.min() > 70 and counts.max() < 130
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("method", ["top_k", "one_bit", "random_k"])
def test_a_sparsifier_never_returns_fewer_than_k(vec, method):
    for k in (0, -1, 17, 2.0, True):
        with pytest.raises(InputError, match="from 1 to 16"):
            getattr(vec, method)(k)
    with pytest.raises(InputError, match="only 3 non-zero"):
        getattr(vec.top_k(3), method)(4)
    with pytest.raises(InputError, match="all zeros"):
        getattr(vec * 0, method)(1)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_extreme_scales_keep_their_norm(scale):
    vec = SteeringVector([3 * scale, 4 * scale], 0)
    assert vec.top_k(1).values[1].item() / scale == pytest.approx(5)


def test_cosine(vec):
    a, b = SteeringVector([1, 0], 0), SteeringVector([-3, 4], 5)
    assert a.cosine(b) == pytest.approx(-0.6)
    for other, message in [(vec, "widths"), (a * 0, "all-zero"), (a.values, "Tensor")]:
        with pytest.raises(InputError, match=message):
            a.cosine(other)


def test_arithmetic():
    a, b = SteeringVector([1, 2], 0), SteeringVector([4, -6], 0)
    results = [a + b, a - b, -a, a * 3, b / 2, sum([a, b, a])]
    expected = [[5, -4], [-3, 8], [-1, -2], [3, 6], [2, -3], [6, -2]]
    assert [result.values.tolist() for result in results] == expected
    for two in (2, np.float32(2), np.int64(2), np.array(2.0), torch.tensor(2.0)):
        assert two * a == a * two == a + a


def test_meaningless_arithmetic_is_refused(vec):
    for operation in (lambda: vec * vec, lambda: vec + 1, lambda: 1 + vec, lambda: vec * "2"):
        with pytest.raises(TypeError):
            operation()
    with pytest.raises(InputError, match="divide"):
        vec / 0
    with pytest.raises(InputError, match="finite"):
        vec * math.inf


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"width": 8}, "widths"), ({"layer": 3}, "layers"), ({"model": "gpt2"}, "models")],
)
def test_vectors_of_different_spaces_do_not_add(make, fields, message):
    with pytest.raises(InputError, match=message):
        make() - make(**fields)


def test_metadata_stays_true_after_arithmetic(vec):
    signs = vec.one_bit(3)
    assert (-2 * signs).replace(values=signs.values) == signs
    total = signs + vec.top_k(5).replace(concept="formality", method="logistic", model=None)
    assert (total.kind, total.k, total.model) == ("mixed", 5, "gpt1")
    assert total.concept is total.method is total.split_half is None
    assert ((vec + vec).kind, (vec + vec).strength) == ("dense", 2 * vec.strength)


@pytest.mark.parametrize(("other", "expected"), [(None, 20), (21, 20.5), (40, None)])
def test_a_sum_keeps_a_residual_norm_only_if_it_fits_both(make, other, expected):
    a, b = make(resid_norm=20), make(resid_norm=other)
    assert (a + b).resid_norm == (b + a).resid_norm == expected


def test_notebook_views_show_the_vector():
    vec = SteeringVector([0, -2, 0, 1.5], 3, concept="<b>$\\oops$")
    assert "1 (-2), 3 (+1.5)." in vec._repr_html_()
    assert "&lt;b&gt;" in vec._repr_html_()
    figure = vec.plot()
    stems = figure.axes[0].collections[0].get_segments()
    assert [stem[1].tolist() for stem in stems] == [[1, -2], [3, 1.5]]
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_importing_vectors_loads_no_model_library_and_no_pyplot():
    code = "import sys, steerlens.vectors; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "torch" in loaded
    assert not loaded & {"transformers", "transformer_lens", "matplotlib.pyplot"}


@pytest.mark.parametrize("move", [{"layer": 0}, {"site": "resid_pre"}, {"model": "another"}])
def test_a_moved_vector_has_no_strength_until_it_is_calibrated(vec, move):
    moved = vec.replace(**move)
    assert (moved.resid_norm, moved.std) == (None, None)
    with pytest.raises(InputError, match="calibrate"):
        moved.with_strength(0.25)
    assert vec.replace(layer=vec.layer) == vec


def test_unit_and_array():
    vec = SteeringVector([3.0, 0, 4], 1)
    assert vec.unit.tolist() == pytest.approx([0.6, 0, 0.8])
    assert (np.asarray(vec).tolist(), np.asarray(vec).dtype) == ([3, 0, 4], np.float32)
    assert np.stack([vec, np.float32(2) * vec]).tolist() == [[3, 0, 4], [6, 0, 8]]
    with pytest.raises(InputError, match="all zeros"):
        _ = (0 * vec).unit


def test_without_removes_the_whole_span():
    vec, a, b = (SteeringVector(v, 1, resid_norm=2) for v in ([3, 5, 7], [1, 0, 0], [1, 1, 0]))
    for others in ((a, b), (b, 1e-8 * a.replace(layer=2)), (a, b, a / 3 + b / 7)):
        assert vec.without(*others).values.tolist() == pytest.approx([0, 0, 7], abs=1e-6)
    assert vec.without(b, b / 3).values.tolist() == pytest.approx([-1, 1, 7])
    assert vec.one_bit().without(a).kind == "mixed" and vec.without(a).resid_norm == 2
    with pytest.raises(InputError, match="nothing is left"):
        (a + b / 3).without(a, b)
    with pytest.raises(InputError, match="different widths"):
        vec.without(SteeringVector([1.0], 1))
    with pytest.raises(InputError, match="one or more"):
        vec.without([a, b])
