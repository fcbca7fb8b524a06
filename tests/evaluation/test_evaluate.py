import numpy as np
import pandas as pd
import pytest
import torch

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
        "kl": (p.exp() * (p - q)).sum(-1).mean().item(),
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
    reach = 2.365**2 / (8 + 2.365**2)  # Wilson's, with Student's t for eight pairs
    assert row["wrong_way"] == 0
    assert row["wrong_way_high"] == pytest.approx(reach, abs=1e-3)
    assert baseline["accuracy"] in (0, 1)
    assert baseline["accuracy_high"] - baseline["accuracy_low"] == pytest.approx(reach, abs=1e-3)
