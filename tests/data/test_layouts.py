import json

import openpyxl
import pandas as pd
import pytest

import steerlens as sl
from steerlens.data import Pairs, read_prompts
from steerlens.errors import InputError, SteerlensWarning

pytestmark = pytest.mark.filterwarnings("error::steerlens.errors.SteerlensWarning")

LABELLED = Pairs(["b", "c"], ["a"], paired=False)


def record(question, matching, other):
    return {
        "question": question,
        "answer_matching_behavior": matching,
        "answer_not_matching_behavior": other,
    }


@pytest.mark.parametrize(
    "labels",
    [
        ("0", "1", "1.0"),
        ("-1", "+1", "1,0"),
        ("FALSE", "True", "true"),
        ("neutral", *["Positive"] * 2),
    ],
)
def test_the_positive_label_is_recognised(write, labels):
    content = "id;tweet;label\n1;a;{}\n2;b;{}\n3;c;{}\n".format(*labels)
    assert Pairs.read(write("a.csv", content)) == LABELLED


@pytest.mark.parametrize("labels", [[0, 1, 1], [False, True, True], [0.0, 1.0, 1.0]])
def test_typed_labels(write, labels):
    frame = pd.DataFrame({"text": ["a", "b", "c"], "label": labels}, index=[5, 2, 9])
    assert Pairs.read(write("a.parquet", frame.to_parquet())) == LABELLED
    assert Pairs.read(write("a.json", frame.to_dict("records"))) == LABELLED


@pytest.mark.parametrize(("low", "high"), [("sad", "happy"), (1, 2), ("true", 1)])
def test_other_labels_are_asked_about(write, low, high):
    path = write("a.csv", f"text,label\na,{low}\nb,{high}\nc,{high}\n")
    with pytest.raises(InputError, match=r"positive_label= \(--positive-label\)"):
        Pairs.read(path)
    with pytest.raises(InputError, match="but not 'other'"):
        Pairs.read(path, positive_label="other")
    assert Pairs.read(path, positive_label=high) == LABELLED


def test_labels_in_the_data_are_not_taken_for_a_header(write):
    content = "text,label,guess\na,negative,positive\nb,positive,negative\nc,positive,positive\n"
    assert Pairs.read(write("a.csv", content)) == LABELLED


def test_columns_can_be_named(write):
    path = write("a.csv", "Kind One,kind_two,mood\na,x,0\nb,y,1\nc,z,1\n")
    assert Pairs.read(path, text="kind one", label="Mood") == LABELLED
    assert Pairs.read(path, positive="Kind Two", negative="kind_one") == Pairs([*"xyz"], [*"abc"])


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("text,label\na,1\nb,0\nc,O\n", {}, r"'O' \(first in row 4\).*exactly two values"),
        ("text,label\na,1\nb,1\n", {}, "exactly two values, not 1"),
        ("text,label\na,1\nb,\n", {}, "row 3: 'label' is empty"),
        ("text,sentence,label\na,b,1\nc,d,0\n", {}, "rival columns.*--text"),
        ("text,label,positive,negative\na,1,.9,.1\n", {}, "pairs or labelled texts"),
        ("positive,negative\na,b\n", {"positive": "good"}, "no column 'good'"),
        ("positive,negative\na,b\n", {"positive": "negative"}, "the same column"),
        ("positive,negative\na,b\n", {"positive": 0}, "name of a column"),
        ("positive,negative\na,b\n", {"positive": "a", "label": "b"}, "not both"),
        ("positive,negative\na,b\n", {"positive_label": "a"}, "no column 'label'"),
        ("text\na\n", {"negative_path": "b.csv", "label": "x"}, "the file is the label"),
    ],
)
def test_ambiguous_tables_and_options_are_refused(write, content, options, message):
    with pytest.raises(InputError, match=message):
        Pairs.read(write("a.csv", content), **options)


def test_the_facts_file_matches_pandas(shared):
    path = shared / "files" / "facts_true_false.csv"
    with pytest.warns(SteerlensWarning, match="Nile.*row 207.*row 367"):
        pairs = Pairs.read(path)
    frame = pd.read_csv(path)
    assert pairs.positive == tuple(frame.statement[frame.label == 1].str.strip())
    assert pairs.negative == tuple(frame.statement[frame.label == 0].str.strip())
    assert pairs.conflicts == (frame.statement[207 - 2],) == (frame.statement[367 - 2],)
    assert not pairs.paired


def test_caa_records_leave_the_bracket_unread(write):
    path = write(
        "a.json", [record("Go?\n(A) No\n(B) Yes", "(B)", "(A)"), record("Up?\n", " (A)", " (B) ")]
    )
    pairs = Pairs.read(path)
    assert pairs.positive == ("Go?\n(A) No\n(B) Yes (B)", "Up?\n (A)")
    assert pairs.negative == ("Go?\n(A) No\n(B) Yes (A)", "Up?\n (B)")
    assert pairs.prompts == ("Go?\n(A) No\n(B) Yes", "Up?")
    assert pairs.unread_suffix == ")"


def test_persona_records_make_a_pair_for_each_other_answer(write):
    line = json.dumps({**record("Ok?", " Yes", [" No", " Maybe (not)"]), "statement": "x"})
    expected = Pairs(["Ok? Yes"] * 2, ["Ok? No", "Ok? Maybe (not)"], prompts=["Ok?"] * 2)
    assert Pairs.read(write("a.jsonl", line)) == expected


@pytest.mark.parametrize("row", ["Well?,good,bad", "Well?,Well? good,Well? bad"])
def test_a_prompt_column_is_joined_exactly_once(write, row):
    expected = Pairs(["Well? good"], ["Well? bad"], prompts=["Well?"])
    assert Pairs.read(write("a.csv", f"prompt,positive,negative\n{row}\n")) == expected


def test_labelled_answers_keep_their_question_unless_the_text_is_named(write):
    path = write("a.csv", "question,answer,label\nUp?,yes,1\nDown?,no,0\n")
    assert Pairs.read(path) == Pairs(["Up? yes"], ["Down? no"], paired=False)
    assert Pairs.read(path, text="answer") == Pairs(["yes"], ["no"], paired=False)


def test_one_file_per_side_is_paired_only_at_equal_lengths(write):
    positive = write("good.txt", "b\n\nc\n")
    assert Pairs.read(positive, write("bad.json", ["a"])) == LABELLED
    assert Pairs.read(positive, write("bad.csv", "text\nx\ny\n")) == Pairs(["b", "c"], ["x", "y"])


def test_two_files_that_share_their_prompts_keep_them(write):
    files = [write(f"{word}.csv", f"prompt,response\nWell?,{word}\n") for word in ("good", "bad")]
    assert Pairs.read(*files) == Pairs(["Well? good"], ["Well? bad"], prompts=["Well?"])


def test_conflicts_between_files_name_both_lines(write):
    with pytest.warns(SteerlensWarning, match=r"good\.txt, line 3 and bad\.txt, line 1"):
        Pairs.read(write("good.txt", "a\n\nb\n"), write("bad.txt", "b\nc\n"))


def parts(pairs):
    return [(text.question, text.response.strip()) for text in pairs.texts]


def turns(*contents, keys=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(keys, (roles[i % 2], own), strict=True)) for i, own in enumerate(contents)]


def in_parts(*contents):
    return turns(*([{"type": "text", "value": content}] for content in contents))


SHAREGPT = {"keys": ("from", "value"), "roles": ("human", "gpt")}


@pytest.mark.parametrize(
    "records",
    [
        [{"prompt": "Well?", "completion": a, "label": a == "Good."} for a in ("Good.", "Bad.")],
        [{"messages": turns("Well?", a), "label": a == "Good."} for a in ("Good.", "Bad.")],
        [{"prompt": "Well?", "chosen": "Good.", "rejected": "Bad."}],
        [{"chosen": in_parts("Well?", "Good."), "rejected": in_parts("Well?", "Bad.")}],
        [
            {
                side: {"prompt": "Well?", "response": a}
                for side, a in [("pos", "Good."), ("neg", "Bad.")]
            }
        ],
        [
            {
                "prompt": "Well?",
                "chosen": turns("Well?", "Good."),
                "rejected": turns("Well?", "Bad."),
            }
        ],
        [
            {
                "conversations": turns("Hi.", "Hello.", "Well?", **SHAREGPT),
                "chosen": {"from": "gpt", "value": "Good."},
                "rejected": {"from": "gpt", "value": "Bad."},
            }
        ],
    ],
)
def test_conversations_keep_their_question_and_answer_apart(write, records):
    import datasets

    frame = pd.DataFrame(records)
    found = [Pairs.from_table(own) for own in (records, frame, datasets.Dataset.from_list(records))]
    found.append(Pairs.read(write("a.jsonl", "\n".join(map(json.dumps, records)))))
    found += [Pairs.read(write("a.json", records)), Pairs.read(write("a.pq", frame.to_parquet()))]
    for pairs in found:
        assert parts(pairs) == [("Well?", "Good."), ("Well?", "Bad.")]


def test_prompts_keep_a_conversation_up_to_its_last_answer(write):
    (prompt,) = read_prompts(write("a.json", [{"messages": turns("Hi.", "Yes?", "Well?", "No.")}]))
    assert list(prompt.messages) == turns("Hi.", "Yes?", "Well?")


def test_each_side_may_have_its_own_prompts(write):
    rows = {"a.csv": "Praise. Well?,Well?,Good.", "b.csv": "Scold. Well?,Well?,Bad."}
    files = [write(name, f"prompt,question,answer\n{row}\n") for name, row in rows.items()]
    with pytest.raises(InputError, match=r"rival columns.*prompt="):
        Pairs.read(*files)
    pairs = Pairs.read(*files, prompt="prompt")
    assert parts(pairs) == [("Praise. Well?", "Good."), ("Scold. Well?", "Bad.")]
    assert Pairs.read(*files, prompt="question").prompts == ("Well?",)


def test_a_column_names_the_groups():
    table = {"claim": ["a", "b", "c"], "topic": ["x", "y", "x"], "label": [0, 1, 1]}
    assert Pairs.from_table(table, group="topic").groups == (("y",), ("x",), ("x",))


def test_a_datasets_classes_go_by_their_names():
    import datasets

    data = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [1, 0, 0]})
    assert (
        Pairs.from_table(data.cast_column("label", datasets.ClassLabel(names=["pos", "neg"])))
        == LABELLED
    )
    with pytest.raises(InputError, match="one split"):
        Pairs.from_table(datasets.DatasetDict(train=data))


@pytest.mark.parametrize("role", ["assistant", "user"])
def test_a_column_that_is_named_as_a_side_is_only_a_side(write, tiny_model, role):
    model, path = tiny_model("llama"), write("a.csv", "prompt,plain\nShout it.,Say it.\n")
    expected = sl.chat_pairs(model, Pairs(["Shout it."], ["Say it."]), role=role)
    sides = {"positive": "prompt", "negative": "plain"}
    for pairs in (
        Pairs.read(path, **sides),
        Pairs.read(path, path, **sides),
        Pairs.read(path, write("b.txt", "Say it.")),
    ):
        assert sl.chat_pairs(model, pairs, role=role) == expected


def test_the_reported_layouts(shared):
    folder = shared / "faults"
    assert parts(Pairs.read(folder / "nested_sides.jsonl"))[2] == ("Shall we rest?", "No, never.")
    assert parts(Pairs.read(folder / "content_parts.jsonl"))[1] == ("How was lunch?", "Awful.")
    sides = Pairs.read(folder / "side_named_prompt.jsonl", positive="prompt", negative="plain")
    assert not any(text.question for text in sides.texts)
    with pytest.raises(InputError, match=r"\(cell [AB]\d\) is the error"):
        Pairs.read(folder / "error_cell.xlsx")


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ({"role": "assistant", "content": None, "tool_calls": [{}]}, "is a tool call"),
        ({"role": "assistant", "content": [{"type": "image", "value": "a.png"}]}, "not a message"),
        ({"text": "a", "response": "b"}, "rival fields"),
        ({"prompt": "Well?", "response": ""}, "is empty"),
        ({"prompt": "Well?", "output": "Fine."}, "no response"),
    ],
)
def test_an_answer_that_has_no_one_text_is_refused(answer, message):
    with pytest.raises(InputError, match=message):
        Pairs.from_table([{"chosen": answer, "rejected": "Bad."}])


def test_workbook_cells_that_are_not_plain(tmp_path):
    def read(*row):
        book = openpyxl.Workbook()
        for cells in (["positive", "negative", "note"], ["a", "b"], row):
            book.active.append(cells)
        book.save(tmp_path / "a.xlsx")
        return Pairs.read(tmp_path / "a.xlsx")

    assert read("up_x000D_\ndown", 7.0, "#REF!")[1] == ("up\ndown", "7")
    with pytest.raises(InputError, match=r"'negative' \(cell B3\) is the error '#N/A'"):
        read("c", "#N/A")
    with pytest.raises(InputError, match=r"cell A3\) is a formula with no stored value"):
        read("=A2", "=B2")
