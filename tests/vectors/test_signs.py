import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from steerlens.errors import InputError
from steerlens.vectors import SteeringVector, VectorSet

TEXT = "steerlens/1 block=9 width=768 scale=1.25 k=3 [-0 +45 -301]"


def test_the_printed_form():
    values = np.zeros(768)
    values[[0, 45, 301]] = [-1.25, 1.25, -1.25]
    assert SteeringVector(values, 9, kind="compressed").to_text() == TEXT
    assert SteeringVector.from_text(TEXT) == SteeringVector(values, 9, kind="one_bit")


@given(
    st.lists(st.sampled_from([-1, 0, 1]), min_size=1, max_size=40).filter(any),
    st.integers(1, 0x7F7FFFFF),
    st.integers(-3, 90),
)
@example([1], 1, 0)
@example([-1, 0], 0x7F7FFFFF, -1)
# The float32 whose shortest decimal form rounds to its neighbour when parsed through float64.
@example([1], 0x15AE43FD, 0)
def test_every_scale_reads_back_to_the_bit(signs, scale_bits, layer):
    scale = np.uint32(scale_bits).view("f4")
    vec = -SteeringVector(np.array(signs, "f4") * scale, layer)
    back = SteeringVector.from_text(vec.to_text())
    assert (back.values.numpy().tobytes(), back.layer) == (vec.values.numpy().tobytes(), layer)


@pytest.mark.parametrize(
    "pasted",
    [
        TEXT.replace("-", "\u2212"),
        TEXT.replace("-", "\u2013 "),
        TEXT.replace(" ", "\r\n  "),
        TEXT.replace(" ", "\u00a0\u200b"),
        TEXT.replace("301", "3\n01"),
        f"\n{TEXT}.\n",
    ],
)
def test_pasting_changes_nothing(pasted):
    assert SteeringVector.from_text(pasted) == SteeringVector.from_text(TEXT)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT[:-2], "not a complete"),
        (TEXT + TEXT, "VectorSet.from_text"),
        (TEXT.replace(" +45", ""), "lists 2"),
        (TEXT.replace("+45", "45"), "lists 2"),
        (TEXT.replace("+45", "+301"), "2 of them different"),
        (TEXT.replace("301", "768"), "outside"),
        (TEXT.replace("1.25", "0"), "positive float32"),
        (TEXT.replace("1.25", "1e+99"), "positive float32"),
        (TEXT.replace("768", "999999999"), "width must be"),
        (TEXT.replace("/1", "/3"), "Upgrade"),
        (None, "string"),
    ],
)
def test_damaged_text_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        SteeringVector.from_text(text)


@pytest.mark.parametrize(
    ("width", "k", "index_bits"), [(8, 1, 3), (5, 2, 4), (768, 768, 0), (768, 12, 87)]
)
def test_bits(make, width, k, index_bits):
    assert make(width=width).one_bit(k).bits == index_bits + k + 32


def test_only_signs_have_a_printed_form(vec):
    with pytest.raises(InputError, match="one_bit"):
        vec.top_k(2).to_text()
    with pytest.raises(InputError, match="one_bit"):
        _ = vec.bits
    with pytest.raises(InputError, match="all zeros"):
        (vec * 0).to_text()


def test_signs_in_several_blocks_print_a_line_each_and_read_back():
    text = f"{TEXT}\nsteerlens/1 block=11 width=768 scale=1.25 k=1 [+7]"
    vectors = VectorSet.from_text(text.replace("-", "−").replace("lens", "\nlens"))
    assert list(vectors) == [9, 11]
    assert vectors[11].values[7] == 1.25
    assert vectors.to_text() == text
    with pytest.raises(InputError, match="not a complete"):
        VectorSet.from_text(text[:-1])


def test_the_bits_of_a_set_name_coordinates_in_all_its_blocks_and_each_distinct_scale():
    first, second = SteeringVector([1, 0, -1, 0], 2), SteeringVector([0, 0, 0, 1], 5)
    assert VectorSet([first]).bits == first.bits
    assert VectorSet([first, second]).bits == 6 + 3 + 32  # There are 56 ways to choose 3 of 8.
    assert VectorSet([first, 2 * second]).bits == 6 + 3 + 64
