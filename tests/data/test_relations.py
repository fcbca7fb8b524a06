import pytest

from steerlens.data import Pairs, builtin_prompts
from steerlens.errors import InputError, SteerlensWarning

OPENERS = builtin_prompts()[:40]
TOWNS = [f"town{number} by river{number}" for number in range(40)]


def test_a_split_keeps_pairs_whole_and_loses_none():
    pairs = Pairs([f"{t} good" for t in OPENERS], [f"{t} bad" for t in OPENERS])
    train, test = pairs.split(0.25)
    assert (len(train), len(test)) == (30, 10)
    assert sorted(train.positive + test.positive) == sorted(pairs.positive)
    assert [t[:-5] for t in test.positive] == [t[:-4] for t in test.negative]
    assert pairs.split(0.25) == (train, test) != pairs.split(0.25, seed=1)


def test_twins_stay_together():
    pairs = Pairs(
        [f"{t} is real" for t in TOWNS], [f"{t} is not" for t in TOWNS[::-1]], paired=False
    )
    for part in pairs.split(0.3):
        assert {t.split()[0] for t in part.positive} == {t.split()[0] for t in part.negative}


def test_groups_and_answers_to_one_question_stay_together():
    asked = [f"q{i // 4}?" for i in range(40)]
    sides = [[f"{q} {word}{i}" for i, q in enumerate(asked)] for word in ("yes", "no")]
    for options in ({"prompts": asked}, {"groups": asked}):
        train, test = Pairs(*sides, **options).split(0.3)
        assert not {t[:3] for t in train.positive} & {t[:3] for t in test.positive}
        assert (len(train), len(test)) == (28, 12)


def test_crossed_groups_share_no_label():
    builtin = Pairs.builtin()
    with pytest.warns(SteerlensWarning, match="in neither"):
        train, test = Pairs(builtin.positive, builtin.negative).split(0.25)
    assert not {x for own in train.groups for x in own} & {x for own in test.groups for x in own}
    assert len(test) / (len(train) + len(test)) == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize(("fraction", "message"), [(25, "from 0 to 1"), (0.5, "cannot be split")])
def test_what_cannot_be_split(fraction, message):
    with pytest.raises(InputError, match=message):
        Pairs(["a"], ["b"]).split(fraction)


def test_templated_questions_keep_both_answer_letters_in_both_parts():
    rows = [
        {"question": f"Is the {thing} good? {listed}", "positive": plus, "negative": minus}
        for thing in ["film", "meal", "trip", "play", "book", "song", "room", "plan"]
        for listed, plus, minus in (
            ("(A) Yes (B) No", "(A)", "(B)"),
            ("(A) No (B) Yes", "(B)", "(A)"),
        )
    ]
    parts = Pairs.from_table(rows).split(0.5)
    assert [len(part) for part in parts] == [8, 8]
    assert all({text[-2] for text in part.positive} == {"A", "B"} for part in parts)


@pytest.mark.parametrize(("by", "factor"), [("context", 0), ("contrast", 1), (1, 1)])
@pytest.mark.filterwarnings("error")
def test_a_split_on_one_factor_loses_none(by, factor):
    builtin = Pairs.builtin()
    train, test = Pairs(builtin.positive, builtin.negative).split(0.2, by=by)
    assert (len(train), len(test)) == (160, 40)
    assert not {row[factor] for row in train.groups} & {row[factor] for row in test.groups}


def test_the_way_to_lose_none_is_named_and_checked():
    with pytest.warns(SteerlensWarning, match="by='context'") as caught:
        Pairs.builtin().split(0.25)
    assert caught[0].filename == __file__
    with pytest.raises(InputError, match="'context' or 'contrast'"):
        Pairs.builtin().split(0.25, by="adjective")
    with pytest.raises(InputError, match="form no grid"):
        Pairs(TOWNS, OPENERS).split(0.25, by=0)
