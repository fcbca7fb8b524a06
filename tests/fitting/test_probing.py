import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import steerlens as sl
from steerlens.data.tokenizing import encode
from steerlens.fitting.probing.by_block import probe_activations
from steerlens.models import adapt
from steerlens.stats.folds import make_folds
from tests import made_up, naive, tiny

pytestmark = pytest.mark.filterwarnings("error::steerlens.SteerlensWarning")


def probe_of(pairs, features):
    return made_up.probed(pairs, features).table.iloc[0]


def unpaired(positive, negative):
    sides = ([f"{side}{i}" for i in range(n)] for side, n in (("p", positive), ("n", negative)))
    return sl.Pairs(*sides, paired=False)


def noise(*shape):
    return np.random.default_rng(1).normal(size=shape)


def test_accuracy_is_near_the_bayes_rate_on_unequal_sides():
    features = noise(1000, 3)
    features[:200, 0] += 2
    row = probe_of(unpaired(200, 800), features)
    assert row.accuracy_low < stats.norm.cdf(1) < row.accuracy_high < row.accuracy_low + 0.08
    assert row.control_accuracy == pytest.approx(0.5, abs=0.07)


def test_a_tiny_signal_is_readable_although_its_contrast_is_not():
    features = noise(100, 4) * [1e-4, 1, 1, 1] + [0, 10, 0, 0]
    features[50:] = features[:50] + np.array([1e-2, 0, 0, 0])
    row = probe_of(unpaired(50, 50), features)
    assert (row.accuracy, row.accuracy_high) == (1, 1)
    assert 0.9 < row.accuracy_low < 1
    assert row.contrast == pytest.approx(1e-3, rel=0.05)


def test_duplicates_cannot_be_memorised():
    once, features = unpaired(40, 40), noise(80, 100)
    repeated = sl.Pairs(*(np.repeat(s, 5) for s in (once.positive, once.negative)), paired=False)
    assert probe_of(repeated, features.repeat(5, axis=0)).accuracy < 0.7


def test_a_code_for_each_word_does_not_survive_holding_words_out():
    pairs = sl.Pairs.builtin()
    words = [text.split()[-1] for text in pairs.positive + pairs.negative]
    features = pd.get_dummies(words).to_numpy(float)
    assert probe_of(pairs, features).accuracy == 0.5
    assert probe_of(sl.Pairs(pairs.positive, pairs.negative), features).accuracy == 0.5
    assert probe_of(sl.Pairs(pairs.positive, pairs.negative, paired=False), features).accuracy > 0.9


@given(
    st.lists(st.tuples(*[st.integers(0, n) for n in (30, 30, 4, 4)]), min_size=12), st.booleans()
)
def test_folds_test_each_text_once_and_share_nothing_with_training(rows, grouped):
    groups = [row[2:] for row in rows] if grouped else None
    pairs = sl.Pairs([f"p{r[0]}" for r in rows], [f"n{r[1]}" for r in rows], groups=groups)
    folds = make_folds(pairs.relations(), np.random.default_rng(0))
    labels = [pairs.positive + pairs.negative, [*range(len(rows))] * 2]
    labels += [factor * 2 for factor in zip(*groups or (), strict=True)]
    for train, test in folds or ():
        assert not any(set(np.array(each)[train]) & set(np.array(each)[test]) for each in labels)
    assert folds is None or (sum(fold.test for fold in folds) == 1).all()


def last_tokens(model, family, texts, layer=1):
    plain = tiny.reference(family)
    return torch.stack(
        [naive.activations(plain, ids, layer)[-1] for ids in encode(adapt(model), texts)]
    )


@pytest.mark.parametrize("family", ["gpt1", "llama", "bloom"])
def test_contrast_is_the_studys_and_ignores_attachments(tiny_model, few_pairs, family):
    model = tiny_model(family)
    read = last_tokens(model, family, few_pairs.texts)
    expected = (read[:12].mean(0) - read[12:].mean(0)).norm() / read.norm(dim=-1).mean()
    with sl.attach(model, tiny.vector(0)):
        result = sl.probe(model, few_pairs)
        assert sl.attached(model)
    assert result.table["contrast"][1] == pytest.approx(expected.item(), rel=1e-4)
    assert result.held_out == "whole groups of 2 factors"


def test_twins_share_a_fold():
    """Each subject has a true and a false sentence, and nothing tells the sides apart."""
    sides = ([f"subject{i} is {word}" for i in range(60)] for word in ("real", "not"))
    features = np.tile(noise(60, 200), (2, 1)) + 0.1 * noise(120, 200)[::-1]
    assert probe_of(sl.Pairs(*sides, paired=False), features).accuracy > 0.4
    assert probe_of(unpaired(60, 60), features).accuracy < 0.3
    grouped = sl.Pairs(
        unpaired(60, 60).positive, unpaired(60, 60).negative, paired=False, groups=[*range(60)] * 2
    )
    assert probe_of(grouped, features).accuracy > 0.4


def test_a_kept_probe_is_scikit_learns_on_all_the_data(tiny_model, few_pairs):
    model, texts = tiny_model("llama"), sl.builtin_prompts()[:6]
    result, labels = sl.probe(model, few_pairs), [1] * 12 + [0] * 12
    train, test = (last_tokens(model, "llama", part).double() for part in (few_pairs.texts, texts))
    fitted = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000)).fit(train, labels)
    assert result[-2].predict(model, texts) == pytest.approx(
        fitted.predict_proba(test)[:, 1], abs=1e-3
    )
    direction = sl.SteeringVector(fitted[1].coef_[0] / fitted[0].scale_, 1)
    assert result[1].vector.cosine(direction) == pytest.approx(1)
    assert result[1].vector.strength == pytest.approx(sl.extract(model, few_pairs)[1].strength)
    other = sl.Pairs(texts[:2], texts[2:], paired=False)
    hits = fitted.predict(test) == [1, 1, 0, 0, 0, 0]
    score = result[1].score(model, other)
    assert score.low < score.estimate == pytest.approx((hits[:2].mean() + hits[2:].mean()) / 2)


@pytest.mark.examples
def test_a_saved_probe_gives_the_same_probabilities_in_another_process(
    tiny_model, few_pairs, tmp_path
):
    kept = sl.probe(tiny_model(), few_pairs)[1]
    kept.save(tmp_path / "probe.safetensors")
    code = (
        "import sys, steerlens as sl; from tests import tiny\n"
        "print(*sl.load_probe(sys.argv[1]).predict(tiny.build('gpt1'), tiny.PROMPTS))"
    )
    command = [sys.executable, "-c", code, tmp_path / "probe.safetensors"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert [*map(float, printed.split())] == kept.predict(tiny_model(), tiny.PROMPTS).tolist()


def test_the_transfer_table(tiny_model, few_pairs):
    model = tiny_model()
    data = {"same": few_pairs, "flipped": sl.Pairs(few_pairs.negative, few_pairs.positive)}
    table = sl.probe_transfer(model, data, 1).set_index(["train", "test"])["accuracy"]
    result = sl.probe(model, few_pairs, layers=1)
    assert table["same", "same"] == result.table["accuracy"][0]
    assert table["same", "flipped"] == pytest.approx(1 - result[1].score(model, few_pairs).estimate)


def test_half_precision(few_pairs):
    half, full = (
        sl.probe(tiny.build("llama", dtype), few_pairs, layers=-1).table
        for dtype in (torch.bfloat16, torch.float32)
    )
    assert half["contrast"].item() == pytest.approx(full["contrast"].item(), rel=0.1)


def test_says_when_the_sides_differ_at_the_token_read(tiny_model):
    pairs = sl.Pairs([f"{c} is x" for c in "abcdef"], [f"{c} is y" for c in "abcdef"])
    with pytest.warns(sl.SteerlensWarning, match="already differ at the token read, in 100%"):
        result = sl.probe(tiny_model(), pairs)
    assert "already differ" in result._repr_html_()
    assert "differ" in repr(result)
    assert not sl.probe(tiny_model(), pairs, pool=-3).tokens_differ


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (sl.Pairs(["a ."], ["b ."]), "at least two different texts"),
        (sl.Pairs(["a .", "b .", "c ."], ["d ."] * 3), "share no text"),
        (sl.Pairs(["a .", "b ."], ["c .", "d ."], groups=[1, 1]), "nothing to train on"),
        (["a .", "b ."], "Expected Labelled or Pairs"),
    ],
)
def test_refuses_data_that_cannot_be_split(tiny_model, pairs, message):
    with pytest.raises(sl.InputError, match=message):
        sl.probe(tiny_model(), pairs)


@pytest.mark.weights
def test_gpt1_reads_sentiment_from_block_6_on(study_activations):
    table = probe_activations(study_activations).table
    assert table["accuracy"][6:].min() >= 0.95
    assert table["control_accuracy"].between(0.4, 0.6).all()
    assert table["contrast"][1:6].max() < 0.006 < 0.34 < table["contrast"][6]


@pytest.mark.weights
def test_true_and_false_twins_do_not_put_a_probe_below_chance(gpt1, shared):
    with pytest.warns(sl.SteerlensWarning, match="carries two labels"):
        facts = sl.Pairs.read(shared / "files/facts_true_false.csv")
    assert sl.probe(gpt1, facts, layers=9).table["accuracy"][0] > 0.5
