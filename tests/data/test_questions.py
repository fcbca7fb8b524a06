"""No column that changes a question is dropped, and a class keeps its name."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import steerlens as sl
from tests import tiny

BECAUSE = {"premise": "The ice broke.", "question": "Why?", "choice1": "Heat.", "choice2": "Luck."}
TASK = {"system": "Be brief.", "instruction": "Add these.", "input": "2 and 3."}
ASKED = {
    "stem": "Which flies?",
    "choices": [{"text": t, "label": n} for t, n in zip(["cod", "owl"], "AB", strict=True)],
}


def written(folder, name, content):
    (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder / name


def test_a_premise_is_asked_for_and_then_used(tmp_path):
    file = written(tmp_path, "a.jsonl", BECAUSE | {"label": "A"})
    with pytest.raises(sl.FileError, match=r'prompt="{premise} {question}"'):
        sl.Pairs.read(file)
    pairs = sl.Pairs.read(file, prompt="{premise} {question}")
    assert pairs[0] == ("The ice broke. Why? Heat.", "The ice broke. Why? Luck.")
    assert sl.Pairs.read(file, prompt="question").prompts == ("Why?",)
    with pytest.raises(sl.FileError, match="no column 'passage'"):
        sl.Pairs.read(file, prompt="{passage}")


def test_a_passage_beside_labelled_texts_is_asked_for():
    rows = [{"passage": f"Part {n}.", "text": f"Claim {n}.", "label": n % 2} for n in range(4)]
    with pytest.raises(sl.FileError, match=r'text="{passage} {text}"'):
        sl.Labelled.from_table(rows)
    assert sl.Labelled.from_table(rows, text="{passage} {text}").texts[0] == "Part 0. Claim 0."


def test_a_system_column_is_the_system_prompt(tmp_path):
    file = written(tmp_path, "a.jsonl", TASK | {"chosen": "5.", "rejected": "6."})
    for read in (sl.Pairs.read, sl.read_prompts):
        with pytest.raises(sl.FileError, match=r'="{instruction} {input}"'):
            read(file)
    text = sl.Pairs.read(file, prompt="{instruction} {input}").texts[0]
    (prompt,) = sl.read_prompts(file, column="{instruction} {input}")
    for found in (text, prompt):
        assert (found.system, found.question) == ("Be brief.", "Add these. 2 and 3.")


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"question": ASKED, "answerKey": "B"}, ("Which flies? owl", "Which flies? cod")),
        (
            {"question": "Who?", "options": {"A": "cod", "B": "owl"}, "answer": "B"},
            ("Who? owl", "Who? cod"),
        ),
        ({"question": "So", "choices": ["it", "no", "it"], "answer": "A"}, ("So it", "So no")),
        (
            {"sentence": "The _ sang.", "option1": "cod", "option2": "owl", "answer": "2"},
            ("The owl sang.", "The cod sang."),
        ),
    ],
)
def test_other_forms_of_a_question(tmp_path, record, expected):
    assert list(sl.Pairs.read(written(tmp_path, "a.jsonl", record))) == [expected]


def test_what_cannot_be_read_gets_advice_that_works(tmp_path):
    row = "Which flies?,cod,owl,eel,cow,B\n"
    with pytest.raises(sl.FileError, match="question,A,B,C,D,answer"):
        sl.Pairs.read(written(tmp_path, "a.csv", 2 * row))
    assert (
        len(
            sl.Pairs.read(
                written(tmp_path, "a.csv", f"```csv\nquestion,A,B,C,D,answer\n{row}```\n")
            )
        )
        == 3
    )
    with pytest.raises(sl.FileError, match="'question' is empty"):
        sl.Pairs.read(written(tmp_path, "a.csv", "question,A,B,answer\n,cod,owl,B\n"))


def test_parquet_keeps_its_class_names(tmp_path):
    features = {"label": {"names": ["positive", "negative"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pa.table({"text": ["good", "bad", "odd"], "label": [0, 1, -1]}, metadata=metadata)
    pq.write_table(table[:2], tmp_path / "a.parquet")
    assert sl.Pairs.read(tmp_path / "a.parquet").positive == ("good",)
    pq.write_table(table, tmp_path / "a.parquet")
    with pytest.raises(sl.FileError, match=r"row 3.*unlabelled"):
        sl.Labelled.read(tmp_path / "a.parquet")


def test_a_class_keeps_its_spelling_and_two_are_not_a_number():
    codes = ["0042", "42", "7.1", "7.10"]
    assert sl.Labelled(list("abcdefgh"), 2 * codes, kind="classes").classes == tuple(codes)
    with pytest.raises(sl.InputError, match="two classes or one number"):
        sl.Labelled(list("abcd"), ["9", "4,9", "2", "5,8"])
    assert sl.Labelled(list("abcd"), ["9", "4,9", "2", "8,5"]).labels == (9, 4.9, 2, 8.5)


def test_what_is_past_a_limit_is_refused_at_once(tiny_model, tmp_path):
    nested = '{"positive": ' + "[" * 900 + "]" * 900 + ', "negative": "b"}'
    for call, cause in [
        (lambda: sl.generate(tiny_model(), "a " * 50_000_000), "characters"),
        (lambda: sl.generate(tiny_model(), "a", samples=10**9), "samples"),
        (lambda: sl.sweep(tiny_model(), tiny.vector(), scorers=len, samples=10**9), "limit"),
        (
            lambda: sl.Labelled(map(str, range(20_000)), [*range(10_000)] * 2, kind="classes"),
            "over 1,000",
        ),
        (lambda: sl.Pairs.read(written(tmp_path, "a.json", nested)), "nested|Correct that"),
        (lambda: sl.Intervention(tiny.vector()).save(tmp_path / "band.gguf"), "GGUF holds"),
    ]:
        with pytest.raises(sl.InputError, match=cause):
            call()
