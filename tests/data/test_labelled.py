import pickle
import warnings
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch

import steerlens as sl
from steerlens.data import Labelled, Pairs, relations
from steerlens.vectors import held_out

pytestmark = pytest.mark.filterwarnings("error::steerlens.errors.SteerlensWarning")

TEXTS = ["a goal", "a vote", "a pie", "a race", "a law", "a stew"]
TOPICS = ["sport", "state", "food"] * 2
CLEAN = Labelled(TEXTS, TOPICS)
TOWNS = [f"town{number} by river{number}" for number in range(40)]


def lines(header, labels, mark=","):
    return "\n".join([header, *(f"{t}{mark}{v}" for t, v in zip(TEXTS, labels, strict=True))])


def test_classes_and_numbers():
    assert (CLEAN.classes, len(CLEAN)) == (("food", "sport", "state"), 6)
    assert CLEAN.targets.tolist() == [1, 2, 0] * 2
    assert pickle.loads(pickle.dumps(CLEAN)) == CLEAN and "3 classes" in repr(CLEAN)
    scores = Labelled(TEXTS, torch.arange(6) / 2)
    assert (scores.kind, scores.classes) == ("numbers", None) and "0 to 2.5" in repr(scores)
    assert scores.targets.tolist() == [0, 0.5, 1, 1.5, 2, 2.5]
    assert Labelled(TEXTS, np.arange(6) > 2).classes == (False, True)
    assert Labelled(TEXTS, ["E1", "E2"] * 3).classes == ("E1", "E2")
    assert Labelled(TEXTS, [1.0, 0.0] * 3).classes == (0, 1)


def test_whole_numbers_are_asked_about(write):
    labels = [10, 9, 1] * 2
    path = write("a.csv", lines("text,label", labels))
    for make in (
        lambda **how: Labelled(TEXTS, labels, **how),
        lambda **how: Labelled.read(path, **how),
    ):
        with pytest.raises(sl.InputError, match="kind='classes' or kind='numbers'"):
            make()
        assert make(kind="classes").targets.tolist() == [2, 1, 0] * 2
        assert make(kind="numbers").targets.tolist() == labels


def test_every_source_gives_the_same(write, tmp_path):
    import datasets

    frame = pd.DataFrame({"id": range(6), "text": TEXTS, "topic": TOPICS})
    frame.to_excel(tmp_path / "a.xlsx", index=False, startrow=2)
    files = [
        tmp_path / "a.xlsx",
        write("a.csv", "Topics\n\n" + lines("TEXT;Topic", TOPICS, ";").replace("\n", "\r\n;\r\n")),
        write("a.tsv", lines("headline\tclass", TOPICS, "\t")),
        write("a.jsonl", frame.to_json(orient="records", lines=True)),
        write("a.parquet", frame.to_parquet()),
    ]
    coded = datasets.Dataset.from_pandas(frame).class_encode_column("topic")
    tables = [frame, frame.to_dict("records"), coded]
    assert {*map(Labelled.read, files), *map(Labelled.from_table, tables)} == {CLEAN}
    with pytest.raises(sl.InputError, match="index 0: 'topic' is -1"):
        Labelled.from_table(coded.map(lambda row: {"topic": -1}, features=coded.features))


@pytest.mark.parametrize(
    "labels",
    [
        ("0.5", "-2", "1234.5"),
        ("0,5", "−2", "1.234,5"),
        (".5", "-2e0", "1,234.5"),
        ("0,5", "-2", "1 234,5"),
    ],
)
def test_numbers_as_people_write_them(write, labels):
    data = Labelled.read(write("a.csv", lines("text;score", labels * 2, ";")))
    assert data.labels == (0.5, -2, 1234.5) * 2


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([*TOPICS[:5], ""], "row 7: 'label' is empty"),
        ([*TOPICS[:4], "N/A", "N/A"], "row 6: the label 'N/A' seems to be missing"),
        ([*TOPICS[:4], "food", "sprot"], r"only one of 'state', 'sprot' \(a.csv, row 3\)"),
        (["1.5", "2.5", "1.5", "2.5", "high", "high"], "row 6: the label 'high' is not a finite"),
        (["1,250", "980", "12"] * 2, "row 2: the label '1,250' could be 1250 or 1.25"),
        (["x"] * 6, "Every label is 'x'"),
    ],
)
def test_bad_labels_are_named(write, labels, message):
    with pytest.raises(sl.InputError, match=message):
        Labelled.read(write("a.csv", lines("text;label", labels, ";")))


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA])
def test_a_typed_label_that_is_missing(missing):
    with pytest.raises(sl.InputError, match=r"labels\[5\]: the label is missing"):
        Labelled(TEXTS, [*TOPICS[:5], missing])


def test_doubtful_columns_and_labels(write):
    with pytest.raises(sl.InputError, match="Name the labels with label="):
        Labelled.from_table({"text": TEXTS, "topic": TOPICS, "year": [*range(6)]})
    with pytest.raises(sl.InputError, match="no column 'label'"):
        Labelled.read(write("a.csv", lines("", TOPICS)))
    with pytest.warns(sl.SteerlensWarning, match="'Food' joins 'food'"):
        assert Labelled(TEXTS, [*TOPICS[:5], "Food"]) == CLEAN
    with pytest.warns(sl.SteerlensWarning, match=r"'a goal' \(labels\[0\] and labels\[5\]"):
        Labelled([*TEXTS[:5], "a goal"], TOPICS)


def test_one_class_against_the_rest_or_another():
    data = Labelled(TEXTS, TOPICS, groups=range(6))
    rest = ["a goal", "a vote", "a race", "a law"]
    assert data.pairs("Food") == Pairs(
        ["a pie", "a stew"], rest, paired=False, groups=[2, 5, 0, 1, 3, 4]
    )
    assert data.pairs("food", "state").negative == ("a vote", "a law")
    with pytest.raises(sl.InputError, match="The classes are 'food'"):
        data.pairs("art")
    with pytest.raises(sl.InputError, match="are numbers"):
        Labelled(TEXTS, np.arange(6) / 2).pairs(1)


def test_a_split_keeps_each_class_its_share_and_groups_whole():
    labels = ["a"] * 24 + ["b"] * 8 + ["c"] * 8
    train, test = Labelled(TOWNS, labels, groups=np.arange(40) // 2).split(0.25)
    assert Counter(test.labels) == {"a": 6, "b": 2, "c": 2} and len(train) == 30
    assert not set(train.groups) & set(test.groups)
    assert dict(zip(train.texts + test.texts, train.labels + test.labels, strict=True)) == dict(
        zip(TOWNS, labels, strict=True)
    )
    vec = sl.SteeringVector([1.0], 0, fingerprint=train.fingerprint)
    assert all(held_out(test, [vec])) and not any(held_out(test, [vec.having_seen(test)]))
    with pytest.raises(sl.InputError, match="fewer of 'c'"):
        Labelled(TOWNS, labels, groups=[*range(32), *[99] * 8]).split(0.25)


@pytest.mark.parametrize("kind", ["classes", "numbers"])
def test_twins_with_any_labels_stay_together(kind, monkeypatch):
    monkeypatch.setattr(relations, "_COMPARED_AT_ONCE", 7)
    data = Labelled(
        [f"{t} is {w}" for w in ("near", "far") for t in TOWNS], np.arange(80) % 3, kind=kind
    )
    assert data.relations().units.tolist() == [*range(40)] * 2
    for part in data.split(0.25):
        assert set(Counter(text.split()[0] for text in part.texts).values()) == {2}


@pytest.mark.parametrize(
    "pairs",
    [
        Pairs.builtin(),
        Pairs(list(Pairs.builtin())),
        Pairs(TOWNS, sl.builtin_prompts()[:40]),
        Pairs([f"{t} is real" for t in TOWNS], [f"{t} is not" for t in TOWNS[:4:-1]], paired=False),
    ],
)
def test_pairs_are_the_two_class_case(pairs):
    data = Labelled.of(pairs)
    assert data.pairs("positive") == pairs and data.classes == ("negative", "positive")
    np.testing.assert_equal(vars(data.relations()), vars(pairs.relations()))
    assert data.targets.tolist() == pairs.relations().positive.tolist()
    with warnings.catch_warnings(action="ignore"):  # that a grid loses pairs
        assert data.split(0.25) == tuple(map(Labelled.of, pairs.split(0.25)))


@pytest.mark.parametrize("role", ["assistant", "user"])
def test_chat_templates(tiny_model, role):
    model = tiny_model("llama")
    chat = sl.chat_pairs(model, CLEAN, role=role, system="be brief")
    assert chat.labels == CLEAN.labels
    assert chat.pairs("food") == sl.chat_pairs(
        model, CLEAN.pairs("food"), role=role, system="be brief"
    )
    assert sl.extract(model, chat.pairs("food"))[1].chat["role"] == role
    with pytest.raises(sl.InputError, match="one system prompt"):
        sl.chat_pairs(model, CLEAN, system=("a", "b"))


def test_what_spreadsheets_add(write):
    scores = [0.5, 1.5, 2, 3, 4, 5]
    noted = lines("text,score,note", [f"{score},fine" for score in scores])
    assert Labelled.read(write("a.csv", noted)).targets.tolist() == scores
    with pytest.raises(sl.InputError, match="row 8: 'Total' sums up"):
        Labelled.read(write("a.csv", noted + "\nTotal,16,"))
    assert len(Labelled.read(write("a.csv", noted + "\nTotal,0.1,"))) == 7
    with pytest.warns(sl.SteerlensWarning, match="one class"):
        assert len(Labelled(TEXTS, ["caf\u00e9", "cafe\u0301", "tea"] * 2).classes) == 2
