import pickle

import numpy as np
import pytest
import yaml

from steerlens.errors import InputError
from steerlens.vectors import SteeringVector, VectorSet


def test_a_set_is_an_immutable_mapping_in_block_order(vectors, make):
    assert list(vectors) == [2, 9, 10]
    assert vectors[np.int64(2)] == make(2)
    assert (3 in vectors, vectors.get(3)) == (False, None)
    copy = pickle.loads(pickle.dumps(vectors))
    assert (copy, copy.n_layers) == (vectors, 12)
    with pytest.raises(TypeError):
        vectors[3] = make(3)
    with pytest.raises(AttributeError):
        vectors.n_layers = 11


def test_negative_blocks_count_from_the_models_end_not_the_sets(vectors, make):
    assert vectors[-2].layer == 10
    with pytest.raises(KeyError, match="end of the model's 12 blocks"):
        vectors[-1]
    with pytest.raises(KeyError, match="depth is unknown"):
        VectorSet(make(layer) for layer in range(4))[-1]
    assert VectorSet([make(-1)], 12)[11].layer == 11
    assert VectorSet([make(-1)])[-1].layer == -1


@pytest.mark.parametrize("block", [3, -13, "9", 9.0, slice(1, 3), [2, 9]])
def test_a_missing_block_says_what_the_set_has(vectors, block):
    with pytest.raises(KeyError) as caught:
        vectors[block]
    assert isinstance(caught.value, InputError)
    assert str(caught.value).endswith("The set has blocks 2, 9, 10.")


def test_bad_members_are_refused(make):
    for members, n_layers, message in [
        ([], None, "empty"),
        (make(), None, "iterable"),
        ({9: make()}, None, r"\.values\(\)"),
        ([make().values], None, "not Tensor"),
        ([make(1), make(1)], None, "Two vectors"),
        ([make(11), make(-1)], 12, "Two vectors"),
        ([make(11), make(-1)], None, "opposite ends"),
        ([make(12)], 12, "no block 12"),
        ([make(-13)], 12, "no block -13"),
        ([make(1), make(2, width=8)], None, "widths"),
        ([make(1), make(2, model="gpt2")], None, "models"),
    ]:
        with pytest.raises(InputError, match=message):
            VectorSet(members, n_layers)


def test_scaling_applies_to_each_block_and_keeps_the_depth():
    vectors = VectorSet([SteeringVector([3, 4], n, resid_norm=10 * n) for n in (1, 2)], 3)
    for result, expected in [
        (vectors.with_strength(1), [[6, 8], [12, 16]]),
        (np.float64(2) * vectors, [[6, 8]] * 2),
        (vectors / 2, [[1.5, 2]] * 2),
        (-vectors, [[-3, -4]] * 2),
    ]:
        assert [result[block].values.tolist() for block in (-2, -1)] == expected


def test_table_and_figure():
    known = SteeringVector([3, 4], 1, resid_norm=10, split_half=0.8)
    vectors = VectorSet([known, SteeringVector([0, 2], 4, kind="top_k")])
    assert vectors.table.fillna(-1).to_dict("list") == {
        "layer": [1, 4],
        "kind": ["dense", "top_k"],
        "k": [2, 1],
        "norm": [5, 2],
        "resid_norm": [10, -1],
        "strength": [0.5, -1],
        "split_half": [0.8, -1],
    }
    assert [bar.get_height() for bar in vectors.plot().axes[0].patches] == [5, 2]
    top, bottom = VectorSet([known]).plot().axes
    assert (top.patches[0].get_height(), list(bottom.lines[0].get_ydata())) == (0.5, [0.8])


def test_reprs_are_short_and_escaped(make):
    vectors = VectorSet(make(layer, concept="<i>\x1b") for layer in range(12))
    assert repr(vectors) == r"VectorSet(<i>\x1b, gpt1, blocks 0 to 11, d_model=16)"
    html = vectors._repr_html_()
    assert html.count("<tr>") == 13
    assert "&lt;i&gt;" in html


def test_a_slice_is_a_band_and_sets_add_block_by_block(make):
    vectors = VectorSet([make(layer) for layer in range(2, 8)], n_layers=8)
    assert [list(vectors[band]) for band in (slice(3, 6), slice(None, 4), slice(-2, None))] == [
        [3, 4, 5],
        [2, 3],
        [6, 7],
    ]
    with pytest.raises(KeyError, match="block 1"):
        vectors[1:4]
    total = vectors[2:4] + vectors[3:5]
    assert [total[2], total[4]] == [vectors[2], vectors[4]]
    assert total[3].values.tolist() == (2 * vectors[3]).values.tolist()


def test_a_set_gives_its_values_as_an_array_and_its_blocks_as_plain_integers():
    vectors = VectorSet([SteeringVector([1.0, 2.0], 3), SteeringVector([3.0, 4.0], 5)])
    assert np.asarray(vectors).tolist() == [[1, 2], [3, 4]]
    assert [0 + block for block in vectors] == [3, 5] == pickle.loads(pickle.dumps([*vectors]))
    assert yaml.safe_dump(list(vectors)) == "- 3\n- 5\n"
