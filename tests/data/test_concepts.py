import re
import subprocess
import sys

import pytest
from vaderSentiment.vaderSentiment import SentimentIntensityAnalyzer

from steerlens.data import (
    CONCEPTS,
    Pairs,
    builtin_prefixes,
    builtin_prompts,
    builtin_words,
    read_prompts,
)
from steerlens.errors import InputError

WORD = re.compile(r"[a-z]+(?:'[a-z]+)?")
VADER = SentimentIntensityAnalyzer()


def valence(text):
    return VADER.polarity_scores(text)["compound"]


def word_score(name, text):
    positive, negative = builtin_words(name)
    return sum((word in positive) - (word in negative) for word in WORD.findall(text))


@pytest.mark.parametrize("name", CONCEPTS)
def test_a_concept_is_a_full_grid_of_distinct_sentences(name):
    pairs = Pairs.builtin(name)
    texts = pairs.positive + pairs.negative
    assert pairs.concept == name and len(set(texts)) == 400
    assert all(re.fullmatch(r"[a-z][a-z ,']+[a-z]\.", text) for text in texts)
    assert [len(set(factor)) for factor in zip(*pairs.groups, strict=True)] == [20, 10]


def test_vader_agrees_with_the_sentiment_labels():
    pairs = Pairs.builtin()
    assert all(valence(p) > valence(n) for p, n in zip(pairs.positive, pairs.negative, strict=True))
    positive, negative = builtin_prefixes("sentiment")
    assert valence(positive) > 0.5 > -0.5 > valence(negative)


@pytest.mark.parametrize("name", ["formality", "food"])
def test_word_lists_are_broad_and_order_the_pairs(name):
    positive, negative = builtin_words(name)
    assert 100 <= len(positive) <= 250 and len(negative) <= 250 and not positive & negative
    assert all(WORD.fullmatch(word) for word in positive | negative)
    pairs = Pairs.builtin(name)
    used = set(WORD.findall(" ".join(pairs.positive)))
    assert len(positive - used) > 4 * len(positive & used)
    for first, second in [
        *zip(pairs.positive, pairs.negative, strict=True),
        builtin_prefixes(name),
    ]:
        assert word_score(name, first) > 0 >= word_score(name, second)


def test_prompts_are_distinct_neutral_openers():
    prompts = builtin_prompts()
    assert len(set(prompts)) == 96
    assert all(re.fullmatch(r"[a-z]+(,? [a-z]+){3,7},?", prompt) for prompt in prompts)
    assert [prompt for prompt in prompts if valence(prompt)] == []


def test_nothing_is_taken_from_the_study(shared):
    def words(texts):
        return {tuple(WORD.findall(text)) for text in texts}

    theirs, ours = Pairs.read(shared / "paper" / "pairs.csv"), Pairs.builtin()
    theirs, ours = words(theirs.positive + theirs.negative), words(ours.positive + ours.negative)
    assert not {text[:-1] for text in theirs} & {text[:-1] for text in ours}
    assert not {text[-1] for text in theirs} & {text[-1] for text in ours}
    assert not words(read_prompts(shared / "paper" / "prompts.txt")) & words(builtin_prompts())


def test_unknown_names_list_the_concepts():
    with pytest.raises(InputError, match="'sentiment', 'formality', 'food'"):
        Pairs.builtin("prompts")
    with pytest.raises(InputError, match="VADER"):
        builtin_words("sentiment")


def test_the_package_does_not_import_torch():
    code = "import sys, steerlens.data as p; p.Pairs.builtin(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
