from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf

import steerlens as sl
from steerlens.evaluation.scoring import as_scorers
from tests import tiny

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


@pytest.mark.parametrize("labels", [1, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_regression_a_half_precision_model_and_no_pad_token(run, tmp_path, labels, dtype):
    config = hf.GPT2Config(
        **tiny.CONFIGS["gpt2"].to_dict() | {"id2label": dict(enumerate("ab"[:labels]))}
    )
    network = hf.GPT2ForSequenceClassification(config).to(dtype).eval()
    network.save_pretrained(tmp_path / "scorer")
    (tokenizer := tiny.tokenizer(eos_token=tiny.END)).save_pretrained(tmp_path / "scorer")
    scorer = sl.classifier(tmp_path / "scorer", None if labels == 1 else "b")
    outputs = torch.cat(
        [network.float()(**tokenizer(own, return_tensors="pt")).logits for own in tiny.PROMPTS]
    )
    expected = outputs[:, 0] if labels == 1 else outputs.softmax(-1)[:, 1]
    assert scorer([*tiny.PROMPTS, ""])[:-1] == pytest.approx(expected.tolist(), abs=1e-5)
    run(scorers=scorer, samples=1, out=tmp_path / "out")
    assert not run(scorers=scorer, out=tmp_path / "out").missing


ANIMALS = ["dog", "puppy", "beagle", "poodle", "terrier", "spaniel", "collie", "hound"]
THINGS = ["lamp", "ladder", "kettle", "wallet", "bicycle", "curtain", "pencil", "fence"]
OPENERS = sl.builtin_prompts()


@pytest.mark.weights
@pytest.mark.parametrize("paired", [True, False])
def test_a_judge_from_pairs_matches_its_formula(paired):
    sides = [
        [f"{a} the {b}." for a, b in zip(OPENERS, own, strict=False)] for own in (ANIMALS, THINGS)
    ]
    scorer, texts = (
        sl.pair_judge(sl.Pairs(*sides, paired=paired)),
        ["a husky barked", "the tax is due"],
    )
    encoder = hf.pipeline(
        "feature-extraction", "sentence-transformers/all-MiniLM-L6-v2", device="cpu"
    )

    def embed(own):
        rows = np.array([np.mean(encoder(text)[0], 0) for text in own])
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    plus, minus = (embed(own).mean(0) for own in sides)
    expected = (embed(texts) - minus) @ (plus - minus) / np.square(plus - minus).sum()
    examples = (embed([*sides[0], *sides[1]]) - minus) @ (plus - minus)
    limits = np.array([examples.min(), examples.max()]) / np.square(plus - minus).sum()
    assert scorer(texts) == pytest.approx(expected.clip(*limits), abs=1e-4)
    assert scorer.accuracy > 0.8
    late = scorer(
        [
            "the tax is due . " * 110 + own * 110
            for own in ("a husky barked . ", "the tax is due . ")
        ]
    )
    assert late[0] > late[1] + 0.1


@pytest.mark.weights
def test_a_judge_refuses_sides_that_it_cannot_tell_apart():
    with pytest.raises(sl.InputError, match="cannot tell these sides apart"):
        as_scorers(sl.Pairs(OPENERS[:16], OPENERS[16:32]))


@pytest.fixture(scope="module")
def dogs():
    sides = (
        [f"{a} the {b}." for a, b in zip(OPENERS, nouns, strict=False)]
        for nouns in (ANIMALS, THINGS)
    )
    return sl.Pairs(*sides)


@pytest.fixture(scope="module")
def dog_judge(dogs):
    return sl.pair_judge(dogs)


@pytest.mark.weights
def test_no_text_outscores_the_pairs_own(dogs, dog_judge):
    examples, loops = dog_judge(dogs.texts), dog_judge(["dog dog dog", "lamp lamp lamp"])
    assert loops[0] == pytest.approx(examples.max(), abs=1e-5)
    assert loops[1] >= examples.min() - 1e-5


@pytest.mark.weights
def test_scores_stored_without_limits_are_brought_within_them(run, dog_judge, tmp_path):
    unlimited = sl.Scorer("pairs", lambda texts: [3 * tiny.vowels(text) for text in texts])
    limited = replace(
        dog_judge, score=lambda texts: unlimited(texts).clip(0.2, 0.8), limits=(0.2, 0.8)
    )
    old = run(scorers=unlimited, out=tmp_path).rows["pairs"]
    run(scorers=limited, out=tmp_path, samples=1)
    assert sl.SweepResult.load(tmp_path).rows["pairs"].equals(old.clip(0.2, 0.8))
    assert old.max() > 0.8


@pytest.mark.weights
def test_controls_find_the_pairs_among_the_scorers(run, dogs, dog_judge):
    small = {"vectors": tiny.vector(), "strengths": 1, "samples": 1, "prompts": ["it"]}
    expected = run(**small, controls=sl.Controls(dogs)).rows["text"]
    for scorers in ([dogs, "vader"], {"mood": "vader", "dogs": dog_judge}):
        assert run(**small, scorers=scorers, controls=True).rows["text"].equals(expected)
    others = replace(dog_judge, name="others", pairs=sl.Pairs(ANIMALS, THINGS))
    with pytest.raises(sl.InputError, match=r"Controls\(pairs\)"):
        run(**small, scorers=[dog_judge, others], controls=True)
