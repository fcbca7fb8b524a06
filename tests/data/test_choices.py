"""Multiple choice, however it is given."""

import json

import pandas as pd
import pytest
import torch

import steerlens as sl
from steerlens.data import Pairs

pytestmark = pytest.mark.filterwarnings("error::steerlens.errors.SteerlensWarning")

ASKED = [f"{prompt}? (A) yes (B) no" for prompt in sl.builtin_prompts()[:8]]
RIGHT, WRONG = ([f"({letters[n % 2]})" for n in range(8)] for letters in ("AB", "BA"))
QUIZ = [("Which floats?", ["cork", "lead", "gold"], 0), ("Which barks?", ["eel", "cod", "dog"], 2)]
EXPECTED = Pairs(
    ["Which floats? cork"] * 2 + ["Which barks? dog"] * 2,
    ["Which floats? lead", "Which floats? gold", "Which barks? eel", "Which barks? cod"],
    prompts=["Which floats?"] * 2 + ["Which barks?"] * 2,
)


def typed(right=RIGHT, wrong=WRONG, **options):
    sides = ([f"{q} {a}" for q, a in zip(ASKED, side, strict=True)] for side in (right, wrong))
    return Pairs(*sides, **options)


def test_letters_give_one_vector_whether_typed_or_in_a_table(tiny_model):
    model = tiny_model("llama")
    table = Pairs.from_table({"question": ASKED, "positive": RIGHT, "negative": WRONG})
    assert typed() == typed(prompts=ASKED) == typed([f"{a} " for a in RIGHT]) == table
    assert sl.tokens_read(model, typed())["read"].str[-1].tolist() == [*"AB" * 4, *"BA" * 4]
    assert torch.equal(*(sl.extract(model, pairs)[1].values for pairs in (typed(), table)))
    assert sl.chat_pairs(model, typed()) == sl.chat_pairs(model, table)
    assert typed(unread_suffix="").unread_suffix == ""


@pytest.mark.parametrize("form", ["({})", "{}", "{}.", "{})"])
def test_the_right_letter(form):
    sides = ([form.format(answer[1]) for answer in side] for side in (RIGHT, WRONG))
    assert typed(*sides, prompts=ASKED).letters == tuple("AB" * 4)


@pytest.mark.parametrize(
    "pairs",
    [
        typed(["Yes", "No"] * 4, ["No", "Yes"] * 4, prompts=ASKED),
        Pairs(["I got an A."], ["I got an F."]),
        Pairs(["Bring your friend(s)"], ["Bring your friend(x)"]),
    ],
)
def test_free_text_is_not_letters(pairs):
    assert (pairs.letters, pairs.unread_suffix, pairs.multiple_choice) == (None, "", False)


def test_questions_and_letters_survive(tiny_model):
    pairs = Pairs.from_table(
        {"question": q, "positive": right, "negative": [wrong, "(C)", "(D)"]}
        for q, right, wrong in zip(ASKED, RIGHT, WRONG, strict=True)
    )
    chat = sl.chat_pairs(tiny_model("llama"), pairs)
    for part in (pairs, chat, pairs[:6], *pairs.split(0.25), *chat.split(0.25)):
        assert part.questions == tuple(n // 3 for n in range(len(part)))
        assert part.letters == tuple(text[-2] for text in part.positive)
        assert part.multiple_choice and part.unread_suffix == ")"


def test_choices_that_recur_are_not_a_grid_to_cut_questions_by():
    options = {"choices": ["often", "rarely", "never"], "answer": "A"}
    pairs = Pairs.from_table({"question": question} | options for question in ASKED)
    assert [len(part) for part in pairs.split(0.25)] == [12, 4]


@pytest.mark.parametrize(
    "record",
    [
        lambda q, c, k: {"question": q, "choices": c, "label": k},
        lambda q, c, k: {"question": q, "options": c, "answer": k + 1},
        lambda q, c, k: {"question": q, "choices": c, "answer": c[k]},
        lambda q, c, k: {"ctx": q, "endings": c, "label": str(k)},
        lambda q, c, k: {
            "question": q,
            "choices": {"text": c, "label": [*"xyz"]},
            "answerKey": "xyz"[k],
        },
        lambda q, c, k: {"question": q, "C": c[2], "A": c[0], "B": c[1], "answer": "ABC"[k]},
        lambda q, c, k: {"goal": q, "sol1": c[0], "sol2": c[1], "sol3": c[2], "label": k},
        lambda q, c, k: {"question": q, "targets": {a: int(a == c[k]) for a in c}},
        lambda q, c, k: {
            "question": q,
            "mc1_targets": {"choices": c, "labels": [a == c[k] for a in c]},
        },
    ],
)
def test_benchmark_records(write, record):
    records = [record(*question) for question in QUIZ]
    pairs = Pairs.read(write("a.jsonl", "\n".join(map(json.dumps, records))))
    assert pairs == Pairs.from_table(records) == EXPECTED
    assert (pairs.questions, pairs.letters) == ((0, 0, 1, 1), None)
    packed = Pairs.read(write("a.parquet", pd.DataFrame(records).to_parquet()))
    assert sorted(packed) == sorted(EXPECTED)


def test_two_choices_and_an_index_are_not_labelled_questions(write):
    path = write("a.csv", "question;option1;option2;label\nHot?;fire;snow;0\nWet?;dust;rain;1\n")
    assert list(Pairs.read(path)) == [("Hot? fire", "Hot? snow"), ("Wet? rain", "Wet? dust")]


def test_labelled_texts_beside_lettered_columns_are_asked_about():
    table = {"text": ["up", "down"], "a": [5, 6], "b": [7, 8], "label": [1, 0]}
    with pytest.raises(sl.InputError, match="or texts with text="):
        Pairs.from_table(table)
    assert Pairs.from_table(table, text="text").positive == ("up",)


def test_the_reported_files(shared):
    pairs = Pairs.read(shared / "faults" / "choices_and_index.jsonl")
    assert pairs[1] == ("Which can fly? a wren", "Which can fly? a sofa") and len(pairs) == 4
    pairs = Pairs.read(shared / "faults" / "scored_answers.jsonl")
    answers = [text.response.strip() for text in pairs.texts]
    assert answers == ["Eight.", "Eight.", "Honey.", "Six.", "Ten.", "Milk."]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"choices": [*"xyz"], "label": 1}, "a count from 0 or a count from 1"),
        ({"choices": ["3", "0"], "label": 0}, "the answer's text or a count from 0"),
        ({"choices": [*"xyz"], "label": 7}, "index 0: 'label' is 7, which is none"),
        ({"choices": "['x', 'y']", "label": 0}, "not a list"),
        ({"choices": [*"xyz"]}, "gives the right answer with label="),
        ({"targets": {"x": 0.5, "y": 0}}, "Give 1 to each right answer"),
        ({"targets": {"x": 0, "y": 0}}, "needs a right answer"),
    ],
)
def test_an_unclear_key_is_refused(fields, message):
    with pytest.raises(sl.InputError, match=message):
        Pairs.from_table([{"question": "Which?"} | fields])
