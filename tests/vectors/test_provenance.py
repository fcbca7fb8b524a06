"""A pair that a vector came from is never called held out."""

import pytest
import torch

import steerlens as sl
from steerlens.data import fingerprints
from steerlens.vectors import held_out
from tests.stored.test_version_1 import PAIRS
from tests.stored.test_version_2 import V2

MANY = sl.Pairs([(f"day {n} was good", f"day {n} was bad") for n in range(2100)])


def vector_from(pairs, layer=1):
    return sl.SteeringVector(torch.arange(4.0), layer, fingerprint=pairs.fingerprint)


@pytest.mark.parametrize("name", ["a.safetensors", "a.gguf"])
def test_every_one_of_many_training_pairs_is_known_and_stored_once(tmp_path, name):
    sl.VectorSet(vector_from(MANY[:2000], layer) for layer in range(1, 13)).save(tmp_path / name)
    vec = sl.load_vectors(tmp_path / name)[3]
    assert held_out(MANY, [-2 * vec.one_bit(2)]) == [False] * 2000 + [True] * 100
    assert (tmp_path / name).stat().st_size < 9 * 4000


def test_sums_and_added_texts():
    a, b, pairs = vector_from(MANY[:1]), vector_from(MANY[1:2]), MANY[:3]
    unknown = a.replace(fingerprint=None)
    for vectors in ([a, b], [a - b], [a.having_seen(MANY[1:2])], [a.having_seen(MANY[1][1])]):
        assert held_out(pairs, vectors) == held_out(pairs.digests, vectors) == [False, False, True]
    for vectors in ([a, unknown], [a + unknown], [unknown.having_seen(MANY[:1])]):
        assert held_out(pairs, vectors) == [False, None, None]
    assert held_out(pairs, []) == held_out(pairs, [unknown + unknown]) == [None] * 3


def test_a_text_is_known_however_it_is_parted_or_templated(tiny_model):
    model = tiny_model("llama")
    whole = sl.Pairs(["Well? good"], ["Well? bad"])
    parted = sl.Pairs.from_table([{"prompt": "Well?", "positive": "good", "negative": "bad"}])
    forms = [whole, parted, sl.chat_pairs(model, parted), sl.chat_pairs(model, whole, role="user")]
    assert {held_out(a, [vector_from(b)])[0] for a in forms for b in forms} == {False}


def test_past_the_limit_nothing_is_called_held_out(monkeypatch):
    monkeypatch.setattr(fingerprints, "MAX_TEXTS", 20)
    assert held_out(MANY[10:11], [vector_from(MANY[:10])]) == [True]
    assert set(held_out(MANY[:60], [vector_from(MANY[:50])])) == {False, None}


def test_a_version_2_fingerprint_shows_only_what_was_seen():
    old = sl.load_vectors(V2 / "vectors.safetensors")[1]
    for vec in (old, old.having_seen(MANY[5:6])):
        assert set(held_out(PAIRS, [vec])) == {False}
        assert held_out(MANY[:2], [vec]) == [None, None]


def test_a_token_choice_is_kept_and_cannot_be_edited(tmp_path):
    choice = {"kind": "matching", "texts": ["collie"]}
    vec = sl.SteeringVector([1.0], 1, pool=choice)
    vec.pool["texts"].clear()
    vec.save(tmp_path / "a.safetensors")
    loaded = sl.load_vectors(tmp_path / "a.safetensors")[1]
    assert loaded.pool == choice and {loaded} == {vec}
