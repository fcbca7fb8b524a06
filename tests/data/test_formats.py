import csv
import io
import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from steerlens.data import Pairs, read_prompts
from steerlens.data.table_files import MAX_BYTES
from steerlens.data.tables import MAX_ROWS
from steerlens.errors import FileError, InputError, SteerlensWarning

pytestmark = pytest.mark.filterwarnings("error::steerlens.errors.SteerlensWarning")

CLEAN = 'positive,negative\n"café, yes",NA\n007,null\n'
EXPECTED = Pairs(["café, yes", "007"], ["NA", "null"])
COLUMNS = {"positive": ["café, yes", "007"], "negative": ["NA", "null"]}
FRAME = pd.DataFrame(COLUMNS)
RECORDS = FRAME.to_dict("records")

SAME_DATA = {
    "clean.csv": CLEAN,
    "bom-crlf.CSV": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old-mac.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": "sep=;\npositive;negative\ncafé, yes;NA\n007;null",
    "tabs.txt": "positive\tnegative\ncafé, yes\tNA\n007\tnull\n",
    "spaces.csv": ' Positive , NEGATIVE \n "café, yes", NA \n007 ,null\n',
    "blank-rows.csv": '\n,\npositive,negative\n\n"café, yes",NA\n , \n007,null\n,\n',
    "title.csv": "Sentiment,\nMade on Monday\n\n" + CLEAN,
    "notes.csv": ',negative,positive,\n0,NA,"café, yes",check\n1,null,007,\n',
    "trailing.csv": 'positive,negative,id\n"café, yes",NA,1,\n007,null,2,\n',
    "bars.csv": "positive|negative\ncafé, yes|NA\n007|null",
    "pretty.json": RECORDS,
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "wrapped.json": {"version": 2, "data": RECORDS},
    "columns.json": COLUMNS,
    "pandas.json": FRAME.to_json(),
    "table.parquet": FRAME.to_parquet(),
}


@pytest.mark.parametrize("name", SAME_DATA)
def test_every_form_reads_the_same(write, name):
    assert Pairs.read(write(name, SAME_DATA[name])) == EXPECTED


texts = st.text("ab ,;|\t\n\"'é0", min_size=1).map(str.strip).filter(bool)


@given(rows=st.lists(st.tuples(texts, texts), min_size=1), delimiter=st.sampled_from(",;\t"))
def test_whatever_a_spreadsheet_writes_reads_back(tmp_path_factory, rows, delimiter):
    rows = [(positive + "+", negative) for positive, negative in rows]
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter).writerows([("positive", "negative"), *rows])
    path = tmp_path_factory.getbasetemp() / ("any.tsv" if delimiter == "\t" else "any.csv")
    path.write_bytes(content.getvalue().encode())
    pairs = Pairs.read(path)
    assert list(zip(pairs.positive, pairs.negative, strict=True)) == rows


@pytest.mark.parametrize("rows", [['"wow" she said', "no"], ['"open', 'closed"']])
def test_quotation_marks_in_an_unquoted_tsv_are_text(write, rows):
    pairs = Pairs.read(write("raw.tsv", f"sentence\tlabel\n{rows[0]}\t1\n{rows[1]}\t0\n"))
    assert [*pairs.positive, *pairs.negative] == rows


def test_json_numbers_keep_their_spelling(write):
    pairs = Pairs.read(write("a.jsonl", '{"positive": 1.50, "negative": 7}'))
    assert pairs == Pairs(["1.50"], ["7"])


@pytest.mark.parametrize("saved", ["utf-16", "utf-8-sig"])
@pytest.mark.parametrize("named", ["utf-8", "cp1252"])
def test_a_byte_order_mark_decides(write, saved, named):
    assert Pairs.read(write("a.txt", CLEAN.encode(saved)), encoding=named) == EXPECTED


@pytest.mark.parametrize("encoding", ["cp1252", "mac_roman"])
def test_other_encodings_are_named_not_guessed(write, encoding):
    path = write("a.csv", CLEAN.encode(encoding))
    with pytest.raises(FileError, match=r"not utf-8 text.*encoding= \(--encoding\)"):
        Pairs.read(path)
    assert Pairs.read(path, encoding=encoding) == EXPECTED
    with pytest.raises(InputError, match="not a text encoding"):
        Pairs.read(path, encoding="utf-9")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "Title\n\npositive,negative\na,b\nc,\n", "row 5: 'negative' is empty"),
        ("a.csv", 'positive,negative\n"a\nb",c\n,d\n', r"row 3 \(line 4\): 'positive' is empty"),
        ("a.csv", "positive,negative\nyes, sure,no\n", "row 2: there are 3 cells"),
        ("a.csv", 'positive,negative\na,b\n"c,d\ne,f\n', "row 3: a quotation mark"),
        ("a.csv", "positive,negative,Positive\na,b,c\n", "rival columns.*Rename"),
        ("a.csv", "good;bad\na, b;c\n", "its columns are 'good', 'bad'.*--positive"),
        ("a.csv", "positive,negative\n", "no rows of data"),
        ("a.csv", "\n \n", "no rows of data"),
        ("a.csv", CLEAN.encode("cp1252"), "byte 0xe9 on line 2"),
        ("a.csv", "positive,negative\na,b".encode("utf-16-le"), "zero bytes"),
        ("a.csv", "version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
        ("a.txt", "one\ntwo\n", "other side's file"),
        ("a.xls", b"PK\x03\x04", "Save or unpack it as CSV"),
        ("a.xlsx", b"PK\x03\x04", "not a workbook"),
        ("a.csv", "positive,negative,notes\nOh, good.,Bad.,\na,b,c\n", "row 2.*too many"),
        ("a.csv", "positive,negative,notes\nOh, good.,Bad.,\n", "row 2.*too many"),
        ("a.jsonl", '\n{"positive": "\\ud83d", "negative": "b"}', "line 2.*half of a character"),
        ("a.json", [RECORDS[0], {"positive": "\ud83d", "negative": "b"}], "line 6.*half of"),
        (
            "a.jsonl",
            '{"positive": "a", "negative": "b"}\n\n{"positive": "c"}',
            "line 3: 'negative'",
        ),
        ("a.jsonl", '{"positive": "a", "negative": "b"}\n{"posi', "line 2, column 2: not valid"),
        ("a.jsonl", '{"positive": "a", "positive": "b"}', "'positive' twice"),
        ("a.json", [RECORDS[0], "stray"], r"item 2 \(line 6\): 'stray' is not an object"),
        ("a.json", [{"positive": {"role": "user"}, "negative": "b"}], "Make it one text"),
        ("a.json", [["a", "b"]], "its values have no names"),
        ("a.json", "[]", "no rows of data"),
        ("a.json", "[" * 5000, "from line 1|not valid JSON"),
        ("a.parquet", FRAME.to_parquet()[:-20], "damaged"),
        ("a.parquet", FRAME.assign(negative=["a", None]).to_parquet(), "row 2: 'negative' is"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_unusable_files_name_the_place_and_cause(write, name, content, message):
    with pytest.raises(FileError, match=message):
        Pairs.read(write(name, content))


def test_input_past_the_limits_is_refused(write):
    with pytest.raises(FileError, match="limit of 1,000,000 rows"):
        read_prompts(write("a.txt", "a\n" * (MAX_ROWS + 1)))
    with pytest.raises(FileError, match="limit of 1,000,000 rows"):
        read_prompts(
            write("a.parquet", pd.DataFrame({"prompt": [0] * (MAX_ROWS + 1)}).to_parquet())
        )
    path = write("a.csv", CLEAN)
    with path.open("r+b") as stream:
        stream.truncate(MAX_BYTES + 1)
    with pytest.raises(FileError, match="limit of 128 MiB"):
        Pairs.read(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n" + CLEAN, "header is in row 2.*including row 1"),
        (CLEAN + "\ufeffPositive,Negative\n", "row 4 repeats the header"),
    ],
)
def test_skipped_rows_that_could_be_data_are_reported(write, content, message):
    with pytest.warns(SteerlensWarning, match=message):
        assert Pairs.read(write("a.csv", content)) == EXPECTED


@pytest.mark.parametrize(("text", "message"), [("a\xa0b", "invisible"), ("a. ", "with a space")])
def test_characters_that_cannot_be_seen_are_kept_and_reported(write, text, message):
    with pytest.warns(SteerlensWarning, match=f"item 1.*{message}"):
        assert Pairs.read(write("a.json", [{"positive": text, "negative": "c"}])).positive == (
            text,
        )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffat home, i \r\n\r\nNA\r\n"),
        ("a.csv", "Prompt\nat home, i\nNA\n"),
        ("a.csv", 'prompt\n"at home, i"\nNA\n'),
        ("a.csv", 'Prompts\nid,text\n1,"at home, i"\n2,NA\n'),
        ("a.csv", "text;question\nx;at home, i\ny;NA\n"),
        ("a.json", ["at home, i", "NA"]),
        ("a.json", {"prompts": ["at home, i", "NA"]}),
        ("a.json", [{"opener": "at home, i"}, {"opener": "NA"}]),
    ],
)
def test_prompts_come_from_text_files_and_tables(write, name, content):
    assert read_prompts(write(name, content)) == ["at home, i", "NA"]


def test_an_unknown_first_row_is_neither_dropped_nor_used_as_a_prompt(write):
    path = write("a.csv", "opener\nonce\n")
    with pytest.raises(FileError, match=r"--prompt-column.*no header"):
        read_prompts(path)
    assert read_prompts(path, column="Opener") == ["once"]


def test_a_header_in_a_text_file_is_reported(write):
    path = write("a.txt", "prompt\nonce\n")
    with pytest.warns(SteerlensWarning, match="line 1: 'prompt' looks like a header"):
        assert read_prompts(path) == ["prompt", "once"]
    assert read_prompts(path, column="prompt") == ["once"]


def test_a_workbook_and_its_sheets(tmp_path):
    path = tmp_path / "a.xlsx"
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"About": ["made on Monday"]}).to_excel(book, sheet_name="notes")
        FRAME.to_excel(book, sheet_name="train", startrow=2)
    assert Pairs.read(path) == EXPECTED
    with pd.ExcelWriter(path, mode="a") as book:
        pd.DataFrame({"text": ["a", 7], "label": [True, False]}).to_excel(book, sheet_name="test")
    with pytest.raises(FileError, match=r"'train', 'test'.*key="):
        Pairs.read(path)
    assert Pairs.read(path, key="test") == Pairs(["a"], ["7"], paired=False)


def test_semicolons_in_cells_do_not_hide_the_columns(write):
    path = write(
        "a.csv", 'Question,Right,Wrong\nUp?,Yes,"No; ""Nay""; Never"\nDown?,No,A; B; C; D\n'
    )
    with pytest.raises(FileError, match="its columns are 'Question', 'Right', 'Wrong'"):
        Pairs.read(path)
    pairs = Pairs.read(path, positive="right", negative="wrong")
    assert pairs.negative == ('Up? No; "Nay"; Never', "Down? A; B; C; D")


@pytest.mark.parametrize("mark", ["\t", ",", ";"])
def test_a_table_saved_as_text_gives_its_prompts(write, mark):
    path = write("a.txt", f"id{mark}prompt\n1{mark}the bus\n2{mark}it was\n")
    assert read_prompts(path) == ["the bus", "it was"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "1\tthe bus\n2\tit was\n", "no header"),
        ("a.rtf", r"{\rtf1 the bus}", "rtf file"),
        ("a.txt", r"{\rtf1 the bus}", "RTF"),
        ("a.csv", "the bus\nquestion\nit was\n", "could be a header under a title"),
    ],
)
def test_what_may_not_be_a_prompt_is_not_taken_for_one(write, name, content, message):
    with pytest.raises(FileError, match=message):
        read_prompts(write(name, content))


def test_a_title_set_apart_from_a_single_column_is_skipped(write):
    assert read_prompts(write("a.csv", "Openers\n\nprompt\nthe bus\n")) == ["the bus"]


def test_a_written_out_line_break_is_asked_about(write):
    files = [write(f"{side}.txt", rf"system\nBe {side}.\\n") for side in ("glad", "sad")]
    with pytest.raises(FileError, match=r"escapes=True.*escapes=False"):
        Pairs.read(*files)
    assert Pairs.read(*files, escapes=True).positive == ("system\nBe glad.\\n",)
    assert Pairs.read(*files, escapes=False).positive == (r"system\nBe glad.\\n",)


def test_a_key_chooses_among_several_lists(write):
    content = {"sides": [{"pos": "a", "neg": "b"}], "questions": ["Up?"], "rubric": "Rate it."}
    path = write("a.json", content)
    for read in (read_prompts, Pairs.read):
        with pytest.raises(FileError, match=r"'sides', 'questions'.*key="):
            read(path)
    assert read_prompts(path, key="questions") == ["Up?"]
    assert Pairs.read(path, key="sides") == Pairs(["a"], ["b"])
