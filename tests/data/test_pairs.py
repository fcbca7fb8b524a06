import copy
import pickle
from itertools import product

import numpy as np
import pandas as pd
import pytest

from steerlens.data import CONCEPTS, Pairs
from steerlens.errors import InputError, SteerlensWarning

pytestmark = pytest.mark.filterwarnings("error")


def test_sides_become_immutable_tuples():
    source = ["good", "fine"]
    pairs = Pairs(source, (text for text in ["bad", "poor"]))
    source.append("late")
    assert (pairs.positive, pairs.negative) == (("good", "fine"), ("bad", "poor"))
    assert pairs.paired and len(pairs) == 2
    with pytest.raises(AttributeError):
        pairs.positive = ("other",)
    assert pickle.loads(pickle.dumps(pairs)) == copy.deepcopy(pairs) == pairs


def test_arrays_and_series_are_accepted():
    pairs = Pairs(np.array(["a", "b"]), pd.Series(["c", "d"], index=[7, 3]), groups=np.arange(2))
    assert pairs == Pairs(["a", "b"], ["c", "d"], groups=[(0,), (1,)])
    assert type(pairs.positive[0]) is str


def test_unpaired_sides_may_differ_in_length():
    pairs = Pairs(["a", "b", "c"], ["d", "e"], paired=False)
    assert not pairs.paired and len(pairs) == 2
    assert "3 positive, 2 negative" in repr(pairs)


def test_repr_is_one_short_line():
    shown = repr(Pairs(["long\n" * 500] * 99, ["other " * 500] * 99))
    assert len(shown) < 120 and "\n" not in shown and "99 pairs" in shown


@pytest.mark.parametrize(
    ("positive", "negative", "options", "message"),
    [
        ("good", "evil", {}, "positive must be a list, not str"),
        ({"a", "b"}, ["c", "d"], {}, "not set"),
        (pd.DataFrame({"text": ["a"]}), ["c"], {}, "not DataFrame"),
        (["a"], None, {}, "Give the negative texts too"),
        ([], [], {}, "positive is empty"),
        (["a", " \n"], ["b", "c"], {}, r"positive\[1\] is blank"),
        (["a"], [float("nan")], {}, r"negative\[0\] is nan, not a string"),
        (["a", "b"], ["c"], {}, "paired=False"),
        (["q a"], ["q b"], {"prompts": ["q"] * 3}, "3 prompts for 2 texts"),
        (["q a"], ["r b"], {"prompts": ["q"]}, "must start both texts"),
        (["q "], ["q b"], {"prompts": ["q"]}, "leave a response"),
        (["a"], ["b"], {"groups": [1, 2]}, "2 groups for 1 pairs"),
        (["a", "b"], ["c", "d"], {"groups": [(1, 2), 3]}, r"groups\[1\]"),
        (["a"], ["b"], {"groups": [1], "paired": False}, "1 groups for 2 texts"),
        (["a"], ["b"], {"unread_suffix": 1}, "unread_suffix"),
    ],
)
def test_bad_arguments_name_the_cause(positive, negative, options, message):
    with pytest.raises(InputError, match=message):
        Pairs(positive, negative, **options)


def test_texts_on_both_sides_are_reported_and_kept():
    with pytest.warns(SteerlensWarning, match=r"'b' \(positive\[1\] and negative\[0\]\)") as caught:
        pairs = Pairs(["a", "b", "b"], ["b", "c", "d"])
    assert pairs.conflicts == ("b",) and len(pairs) == 3
    assert caught[0].filename == __file__


def partitions(pairs):
    """For each factor, which rows share a label, whatever the labels are called."""
    return [pd.factorize(labels)[0].tolist() for _, labels in pd.DataFrame(pairs.groups).items()]


@pytest.mark.parametrize("name", CONCEPTS)
def test_inferred_groups_match_the_templates(name):
    builtin = Pairs.builtin(name)
    bare = Pairs(builtin.positive, builtin.negative)
    assert partitions(bare.with_template_groups()) == partitions(builtin)
    assert bare.groups is None
    assert builtin.with_template_groups() is builtin


def test_the_studys_pairs_form_its_grid(shared):
    grouped = Pairs.read(shared / "paper" / "pairs.csv").with_template_groups()
    assert partitions(grouped) == [[i // 10 for i in range(200)], [i % 10 for i in range(200)]]


def test_words_that_come_with_a_contrast_do_not_split_a_context():
    contexts = ["we saw {} film.", "it was {} day.", "she has {} job."]
    contrasts = [("a great", "a bad"), ("an excellent", "an awful"), ("a lovely", "an ugly")]
    contrasts += [("a fine", "a poor")]
    grid = [[c.format(word) for word in words] for c, words in product(contexts, contrasts)]
    grouped = Pairs(*zip(*grid, strict=True)).with_template_groups()
    assert partitions(grouped) == [[i // 4 for i in range(12)], [i % 4 for i in range(12)]]


@pytest.mark.parametrize(
    "pairs",
    [
        Pairs(["i love it", "what a day"], ["no thanks", "go away"]),
        Pairs([f"q{i} ({'AB'[i % 2]})" for i in range(8)], [f"q{i} (C)" for i in range(8)]),
        Pairs([f"it is good{i}" for i in range(8)], [f"it is bad{i}" for i in range(8)]),
        Pairs(Pairs.builtin().positive, Pairs.builtin().negative, paired=False),
    ],
    ids=["free text", "one use of each context", "one context", "unpaired"],
)
def test_other_pairs_get_no_groups(pairs):
    assert pairs.with_template_groups() is pairs


def test_a_list_of_pairs():
    rows = [("good", "bad"), ("fine", "poor")]
    expected = Pairs(["good", "fine"], ["bad", "poor"])
    assert Pairs(rows) == Pairs(iter(rows)) == Pairs(np.array(rows)) == expected
    assert list(expected) == rows
    with pytest.raises(InputError, match="from_table"):
        Pairs([{"positive": "good", "negative": "bad"}])


def test_indexing_keeps_groups_and_prompts():
    pairs = Pairs.builtin()
    assert (pairs[:8].positive, pairs[:8].groups) == (pairs.positive[:8], pairs.groups[:8])
    assert list(pairs[[5, 2]]) == [pairs[5], pairs[2]] and pairs[:8].concept == "sentiment"
    assert pairs[np.arange(200) < 8] == pairs[:8]
    assert Pairs(["q a", "r a"], ["q b", "r b"], prompts=[*"qr"])[1:].prompts == ("r",)
    unpaired = Pairs([*"abc"], [*"de"], paired=False, groups=range(5))
    assert unpaired[1:] == Pairs([*"bc"], ["e"], paired=False, groups=[1, 2, 4])
    with pytest.raises(InputError, match="unpaired"):
        unpaired[0]
