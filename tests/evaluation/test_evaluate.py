from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import steerlens as sl
from steerlens.data.tokenizing import encode
from steerlens.models import adapt
from tests import naive, tiny

ASKED = sl.builtin_prompts()[:8]
LONG = sl.Pairs(
    [f"{q} it was very good." for q in ASKED], [f"{q} it was dull" for q in ASKED], prompts=ASKED
)
LETTERS = sl.Pairs.from_table(
    [
        {"question": q, "pos": f"({'AB'[i % 2]})", "neg": f"({'BA'[i % 2]})"}
        for i, q in enumerate(ASKED)
    ]
)


def margins(result, vector, sign=0):
    return result.table.query("vector == @vector and sign == @sign")["margin"].to_numpy()


@pytest.mark.parametrize("family", ["gpt1", "llama", "gemma2", "bloom"])
@pytest.mark.parametrize("positions", ["all", "response", "prompt"])
@pytest.mark.parametrize("pairs", [LONG, LETTERS, sl.Pairs(LONG.positive[:2], LONG.negative[:2])])
def test_margins_match_transformers(tiny_model, family, positions, pairs):
    model, plain, vec = tiny_model(family), tiny.reference(family), tiny.vector()
    result = sl.evaluate(model, {"v": vec}, pairs, positions=positions, neutral=False, batch_size=5)
    for name, sign, steering in (("baseline", 0, None), ("v", -1, -vec)):
        expected = naive.margins(plain, adapt(model), pairs, steering, positions=positions)
        assert margins(result, name, sign) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_the_summary_follows_from_the_margins_and_the_kl_from_transformers(tiny_model, family):
    model, plain, vec, text = tiny_model(family), tiny.reference(family), tiny.vector(), ASKED[2]
    result = sl.evaluate(model, {"v": vec}, LETTERS, neutral=[text])
    base, plus, summary = margins(result, "baseline"), margins(result, "v", 1), result.summary()
    assert summary[["vector", "sign"]].values.tolist() == [["baseline", 0], ["v", 1], ["v", -1]]
    (ids,) = encode(adapt(model), [text])
    p, q = (naive.log_probs(plain, ids, own)[len(ids) // 2 - 1 : -1] for own in (None, vec))
    expected = {
        "shift": (plus - base).mean(),
        "shift_if_B": (plus - base)[1::2].mean(),
        "probability": (1 / (1 + np.exp(-plus))).mean(),
        "accuracy": (plus > 0).mean(),
        "accuracy_shift": (plus > 0).mean() - (base > 0).mean(),
        "kl": (q.exp() * (q - p)).sum(-1).mean().item(),
    }
    assert summary.loc[1, list(expected)].to_dict() == pytest.approx(expected, abs=1e-5)
    assert summary["shift_low"][1] < summary["shift"][1] < summary["shift_high"][1]
    assert result.compare(("v", 0.5, 1), "baseline").estimate == pytest.approx(expected["shift"])


def test_slopes_are_least_squares_over_the_signed_strengths(tiny_model):
    result = sl.evaluate(tiny_model(), tiny.vector(), LONG, strengths=[0.25, 1])
    table = result.table.assign(x=lambda own: own["strength"] * own["sign"])
    expected = table.groupby("pair").apply(lambda own: np.polyfit(own["x"], own["margin"], 1)[0])
    assert result.slopes()["slope"].tolist() == pytest.approx(expected.tolist(), abs=1e-6)
    row = result.steerability().iloc[0]
    assert (row["slope"], row["wrong_way"]) == pytest.approx(
        (expected.mean(), (expected <= 0).mean())
    )
    assert result.plot().axes and result.plot("slopes").axes and not result.caution


def test_a_vector_that_only_pushes_a_letter_is_exposed(tiny_model):
    model = tiny_model()
    a, b = (model.W_U[:, model.to_single_token(letter)] for letter in "AB")
    with pytest.warns(sl.SteerlensWarning, match="pushes an answer, not the behaviour"):
        result = sl.evaluate(model, {"letter": sl.SteeringVector(a - b, 2)}, LETTERS)
    slopes, gain = result.steerability().set_index("answer")["slope"], (a - b).square().sum().item()
    assert slopes.to_dict() == pytest.approx({"all": 0, "A": gain, "B": -gain}, abs=1e-4)
    assert "pushes an answer" in result._repr_html_()


def test_it_says_when_the_pairs_are_not_held_out(tiny_model):
    model, (train, test) = tiny_model("llama"), LONG.split(0.25)
    named = {"fair": sl.extract(model, train)[1], "seen": sl.extract(model, LONG)[1].one_bit(3)}
    for pairs in (test, sl.chat_pairs(model, test)):
        with pytest.warns(sl.SteerlensWarning, match="some that 'seen' came from"):
            summary = sl.evaluate(model, named | {"unknown": tiny.vector()}, pairs).summary()
        assert summary.query("sign == 1")["held_out"].tolist() == [True, False, pd.NA]


@pytest.mark.parametrize("chat", [False, True])
def test_controls_ablation_and_a_resumable_folder(tiny_model, tmp_path, chat):
    model = tiny_model("llama")
    pairs = sl.chat_pairs(model, LONG) if chat else LONG
    named = {
        "v": tiny.vector(),
        "gone": sl.Intervention(tiny.vector(), mode="ablate", layers="all"),
    }
    options = {"controls": sl.Controls(LONG, prefixes=("good.", "bad."), draws=2), "out": tmp_path}
    result = sl.evaluate(model, named, pairs, **options)
    parts = set(tmp_path.rglob("*.parquet"))
    for again in (sl.evaluate(model, named, pairs, **options), sl.Evaluation.load(tmp_path)):
        pd.testing.assert_frame_equal(again.summary(), result.summary())
    assert set(tmp_path.rglob("*.parquet")) == parts
    assert result.summary().query("vector == 'gone: random'")["draws"].tolist() == [2]
    if chat:
        led = sl.chat_pairs(model, LONG, system="bad.")
    else:
        led = sl.Pairs(
            *([f"bad. {text}" for text in own] for own in (LONG.positive, LONG.negative))
        )
    expected = naive.margins(tiny.reference("llama"), adapt(model), led)
    assert margins(result, "prefix", -1) == pytest.approx(expected, abs=1e-4)
    with pytest.raises(sl.FileError, match=r"Evaluation\.load"):
        sl.SweepResult.load(tmp_path)


def test_related_pairs_are_resampled_together(tiny_model):
    def width(pairs):
        row = sl.evaluate(tiny_model(), tiny.vector(), pairs, neutral=False).summary().iloc[1]
        return row["shift_high"] - row["shift_low"]

    assert width(sl.Pairs(LONG.positive * 5, LONG.negative * 5)) == pytest.approx(
        width(LONG), rel=0.1
    )


def test_a_grid_is_resampled_by_context_and_by_contrast(tiny_model, few_pairs):
    """Whichever factor the shifts follow, the interval is Student's over that factor's labels."""
    result = sl.evaluate(tiny_model("gpt2"), tiny.vector(), few_pairs, neutral=False)
    number = result.table["pair"]
    for labels in (number // 3, number % 3):
        planted = result.rows.assign(margin=result.rows["sign"] * labels)
        row = sl.Evaluation([planted], result.manifest).summary().iloc[1]
        expected = stats.ttest_1samp(labels.unique(), 0).confidence_interval()
        assert (row["shift_low"], row["shift_high"]) == pytest.approx(expected)


def test_accuracy_is_top_1_by_question(tiny_model):
    model, wrong = tiny_model("llama"), [" dull", " cold", " late"]
    asked = [question for question in ASKED for _ in wrong]
    pairs = sl.Pairs(
        [f"{question} good" for question in asked],
        [question + answer for question in ASKED for answer in wrong],
        prompts=asked,
    )
    result = sl.evaluate(model, {"v": tiny.vector()}, pairs, neutral=False)
    right = np.reshape(naive.margins(tiny.reference("llama"), adapt(model), pairs), (8, 3)) > 0
    row = result.summary().iloc[0]
    assert row[["accuracy", "pairs", "questions"]].tolist() == [right.all(1).mean(), 24, 8]
    assert not row.filter(like="shift_if").size
    assert "answer" not in result.slopes()

    beaten = [3, 3, 3, 2, 2, 2, 1, 1]  # 17 of 24 pairs, but only three questions
    won = np.concatenate([np.arange(3) < count for count in beaten])[result.table["pair"]]
    rows = result.rows.assign(margin=np.where(won | (result.rows["sign"] == 1), 1.0, -1.0))
    planted = sl.Evaluation([rows], result.manifest)
    assert planted.summary()["accuracy"].tolist() == [0.375, 1, 0.375]
    assert planted.compare(("v", 0.5, 1), "baseline", "accuracy").estimate == 0.625
    # A question is not judged on only some of its answers.
    unfinished = sl.Evaluation([rows.drop(index=23)], result.manifest).summary().iloc[0]
    assert unfinished[["accuracy", "questions"]].tolist() == pytest.approx([3 / 7, 7])


def test_the_free_text_answers_of_version_2_are_not_letters(tiny_model):
    result = sl.evaluate(tiny_model(), tiny.vector(), LONG, neutral=False)
    for answers, expected in ((["yes", "no"], []), ("AB", ["shift_if_A", "shift_if_B"])):
        facts = {
            key: {"pair": n, "unit": key, "digests": [f"{n:010}"] * 2, "answer": answers[n % 2]}
            for n, key in enumerate(result.manifest.facts)
        }
        summary = sl.Evaluation([result.rows], replace(result.manifest, facts=facts)).summary()
        assert summary.filter(like="shift_if").columns.tolist() == expected
        assert summary["accuracy"].equals(result.summary()["accuracy"])


def test_bounds_are_possible_with_two_pairs_and_two_texts(tiny_model):
    result = sl.evaluate(tiny_model(), tiny.vector(), LONG[:2], strengths=3, neutral=ASKED[:2])
    summary = result.summary()
    assert summary["kl_low"].between(0, summary["kl"]).all()
    assert summary.filter(regex="^(probability|accuracy)_(low|high)").stack().between(0, 1).all()
    assert summary.filter(regex="y_shift").stack().between(-1, 1).all()


def test_the_pairs_of_a_when_probe_and_a_few_of_many_are_not_held_out(tiny_model):
    model = tiny_model()
    many = sl.Pairs(*([f"it was {n} {end}" for n in range(400)] for end in ("good.", "bad.")))
    fair = sl.extract(model, LONG, layers=1)[1]
    named = {
        "fair": fair,
        "seen": sl.extract(model, many, layers=1)[1],
        "gated": sl.Intervention(fair, when=sl.probe(model, many[:20], layers=0)[0]),
    }
    for number in range(4):
        with pytest.warns(sl.SteerlensWarning, match="'seen', 'gated' came from"):
            result = sl.evaluate(model, named, many[[number]], neutral=False)
        assert result.summary().query("sign == 1")["held_out"].tolist() == [True, False, False]


def test_a_pair_with_no_shared_token_is_left_out_on_a_model_without_bos(tiny_model):
    pairs = sl.Pairs(["good day", "it is good"], ["bad day", "it is bad"])
    with pytest.warns(sl.SteerlensWarning, match="1 of 2 pairs.*left out"):
        assert set(sl.evaluate(tiny_model(), tiny.vector(), pairs).table["pair"]) == {1}


def test_half_precision_stays_close(tiny_model):
    half, full = (
        sl.evaluate(model, tiny.vector(), LETTERS).table["margin"]
        for model in (tiny.build("llama", torch.bfloat16), tiny_model("llama"))
    )
    assert (half - full).abs().max() < 0.1


@pytest.mark.parametrize(
    ("pairs", "options", "message"),
    [
        (sl.Pairs(["a b"], ["a c"], paired=False), {}, "unpaired"),
        (sl.Pairs(["up? a"], ["down? b"], prompts=["up?", "down?"]), {}, "the same prompt"),
        (sl.Pairs(["good"], ["bad"]), {}, "first token"),
        (LONG, {"positions": [70]}, "never reached"),
        (["a", "b"], {}, "Expected Pairs"),
    ],
)
def test_bad_input(tiny_model, pairs, options, message):
    with pytest.raises(sl.InputError, match=message):
        sl.evaluate(tiny_model(), tiny.vector(), pairs, **options)


def test_a_share_of_none_or_all_keeps_an_open_interval(tiny_model):
    model = tiny_model("gpt2")
    vec = sl.extract(model, LONG, method="gradient")[2].replace(fingerprint=None)
    result = sl.evaluate(model, vec, LONG, strengths=0.01, neutral=False)
    row, baseline = result.steerability().iloc[0], result.summary().iloc[0]
    reach = stats.binomtest(0, 8).proportion_ci().high
    assert row["wrong_way"] == 0
    assert row["wrong_way_high"] == pytest.approx(reach, abs=1e-3)
    assert baseline["accuracy"] in (0, 1)
    assert baseline["accuracy_high"] - baseline["accuracy_low"] == pytest.approx(reach, abs=1e-3)
