import copy
import json
import pickle

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.testing import assert_close

from steerlens.errors import InputError
from steerlens.models.gpt1.tokenizer import split_words

weights = pytest.mark.weights

# The words that ftfy and spaCy 3.8 give.
RECIPE = {
    "She said, 'I cannot go.'": "she said , ' i can not go . '",
    "Mr. Lee's at 5pm, i.e. soon...": "mr. lee 's at 5 pm , i.e. soon ...",
    "The U.S. paid $3.50 (10%) for 5kg!!": "the u.s. paid $ 3.50 ( 10 % ) for 5 kg ! !",
    "Well, we're gonna say we shouldn't've": "well , we 're gon na say we should n't 've",
    "dont, im, its, were, DON'T": "do nt , i m , its , were , don't",
    "the dogs' bowls--goin' o'clock": "the dogs ' bowls -- goin' o'clock",
    "wait...what.Then see a.Site.com": "wait ... what . then see a.site.com",
    "It is I. So is NASA.": "it is i. so is nasa .",
    "cafÃ© “ok” — fine": 'café " ok " - fine',
}


@pytest.mark.parametrize(("text", "words"), RECIPE.items())
def test_words(text, words):
    assert split_words(text) == words.split(" ")


def test_blank_lines_and_outer_breaks_are_dropped():
    assert split_words("\none\r\n\r\n  two\n") == ["one", "\n", "two"]


def test_one_huge_word_is_refused():
    with pytest.raises(InputError, match="without a space"):
        split_words("'" * 100_000)


@weights
def test_reference_ids(original_tokenizer, shared):
    cases = json.loads((shared / "gpt1_token_ids.json").read_text(encoding="utf-8"))
    texts, expected = [case["text"] for case in cases], [case["ids"] for case in cases]
    assert original_tokenizer(texts, add_special_tokens=False)["input_ids"] == expected
    assert [original_tokenizer.encode(text) for text in texts] == expected


@weights
@pytest.mark.parametrize(
    "printed",
    [
        "i</w> 'm</w> sure</w> they</w> 've</w> and</w> ca</w> n't</w>",
        "\n</w> mr.</w> smith</w> of</w> the</w> u.s.</w> army</w> .</w> \n</w>",
        '"</w> \n</w> \n</w> "</w>',
        "a</w> <unk> good</w> caf <unk> .</w>",
    ],
)
def test_printed_text_encodes_back(original_tokenizer, printed):
    ids = original_tokenizer.convert_tokens_to_ids(printed.split(" "))
    assert original_tokenizer.encode(original_tokenizer.decode(ids)) == ids


@weights
@given(text=st.text() | st.text("⠔a1.@:'"))
@example(text="1<PAD>2 <pad> ⠔⠔a a⠔a@b.com")
def test_no_text_encodes_to_padding(original_tokenizer, text):
    assert original_tokenizer.pad_token_id not in original_tokenizer.encode(text)


@weights
def test_special_tokens_and_copies(original_tokenizer):
    for other in (
        copy.deepcopy(original_tokenizer),
        pickle.loads(pickle.dumps(original_tokenizer)),
    ):
        assert other.tokenize("Don't") == ["do</w>", "n't</w>"]
        assert (other.bos_token_id, other.eos_token_id, len(other)) == (None, None, 40478)


@weights
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_recognised_and_unk_is_not(speaking, side):
    texts = ["😀 ok 😀", "one two three four five"]
    real = slice(2, None) if side == "left" else slice(3)
    alone = speaking(torch.tensor([0, speaking.to_single_token("ok"), 0]))[0]
    assert_close(speaking(texts, padding_side=side)[0, real], alone)
    assert_close(speaking(speaking.to_tokens(texts, padding_side=side))[0, real], alone)


@weights
def test_text_methods(speaking):
    assert speaking.to_str_tokens(["I didn't", "So."]) == [["i", "did", "n't"], ["so", "."]]
    assert speaking.to_string(speaking.to_tokens(["I'm", "a b"])) == ["i 'm", "a b"]
    assert speaking.to_single_token("\n") == 40477
    assert speaking.get_token_position("a", "a b a c", mode="last") == 2
    with pytest.raises(InputError, match="2 tokens, not one"):
        speaking.to_single_token("didn't")
    with pytest.raises(InputError, match="empty"):
        speaking.generate(["a", " "])
    with pytest.raises(InputError, match="offsets"):
        speaking.tokenizer("a", return_offsets_mapping=True)


@weights
def test_long_text_is_cut_only_on_request(speaking):
    text = "word " * 30
    assert speaking.to_tokens(text, truncate=True).shape == (1, 24)
    assert speaking.to_tokens(text).shape == (1, 30)
    with pytest.raises(InputError, match="30 tokens are past"):
        speaking(text)
