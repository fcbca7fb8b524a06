import pytest

import steerlens as sl
from steerlens.evaluation.scorers import as_scorers

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def test_a_word_list_counts_whole_words_once():
    scorer = sl.word_list(["Pie", "ice cream", "café"], ["didn't"])
    texts = ["PIE, pie and ice  cream", "a pied piper", "i did n't eat", "the café", ""]
    assert scorer(texts).tolist() == [2, 0, -1, 1, 0]


@pytest.mark.parametrize("concept", ["sentiment", "formality", "food"])
def test_each_concepts_scorer_prefers_its_positive_side(concept):
    (scorer,), pairs = as_scorers(concept), sl.Pairs.builtin(concept)
    assert (scorer(pairs.positive) > scorer(pairs.negative)).mean() > 0.7


@pytest.mark.parametrize(
    ("scorers", "message"),
    [
        ("mood", "Unknown scorer"),
        (["vader", "vader"], "different names"),
        ({"nll": len}, "already a column"),
        (lambda texts: [0.0 for _ in texts], "one text at a time"),
        (lambda text: float("nan"), "finite"),
    ],
)
def test_a_bad_scorer_is_refused(run, scorers, message):
    with pytest.raises(sl.InputError, match=message):
        run(scorers=scorers)


@pytest.mark.weights
def test_a_classifier_matches_transformers_pipeline():
    from transformers import pipeline

    texts = ["a fine film, if a little long for my taste", "dull", "the train left at noon"]
    ranked = pipeline("text-classification", SST2, top_k=None, device="cpu")(texts)
    expected = [next(x["score"] for x in row if x["label"] == "POSITIVE") for row in ranked]
    (scorer,) = as_scorers(f"{SST2}:positive")
    assert scorer(texts) == pytest.approx(expected, abs=1e-4)
    with pytest.raises(sl.InputError, match="NEGATIVE"):
        sl.classifier(SST2, "happy")
