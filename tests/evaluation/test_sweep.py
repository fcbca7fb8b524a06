import csv

import pandas as pd
import pytest
import torch

import steerlens as sl
from steerlens.evaluation.generating import repetition
from tests import tiny


def rows(result, vector, strength=None, sign=0):
    table = result.generations
    chosen = (table["vector"] == vector) & (table["sign"] == sign)
    return table[chosen if strength is None else chosen & (table["strength"] == strength)]


@pytest.mark.parametrize("family", ["gpt1", "llama", "neox"])
def test_each_condition_is_what_generate_gives(run, tiny_model, family):
    model = tiny_model(family)
    result, prompts = run(model=model), [p for p in tiny.PROMPTS for _ in range(2)]
    assert len(result.generations) == 9 * 8
    assert rows(result, "baseline")["text"].tolist() == sl.generate(
        model, prompts, max_new_tokens=5
    )
    for name, vec in result.vectors.items():
        expected = sl.generate(model, prompts, -vec, strength=1, max_new_tokens=5)
        assert rows(result, name, 1, -1)["text"].tolist() == expected


def test_the_tables_follow_from_the_generations(run):
    result = run()
    plus, minus, base = (
        rows(result, "b", 0.5, 1),
        rows(result, "b", 0.5, -1),
        rows(result, "baseline"),
    )
    row = result.summary().iloc[2]
    assert row[:5].tolist() == ["b", 2, "dense", 32, 0.5]
    assert row["effect"] == pytest.approx(plus["vowels"].mean() - minus["vowels"].mean())
    assert row["effect_low"] < row["effect"] < row["effect_high"]
    expected = {
        "nll_cost": max(plus["nll"].mean(), minus["nll"].mean()) - base["nll"].mean(),
        "kl": max(plus["kl"].mean(), minus["kl"].mean()),
        "positive_shift": plus["vowels"].mean() - base["vowels"].mean(),
        "negative_shift": minus["vowels"].mean() - base["vowels"].mean(),
        "positive_score": plus["vowels"].mean(),
        "negative_score": minus["vowels"].mean(),
        "baseline_score": base["vowels"].mean(),
    }
    assert row[list(expected)].to_dict() == pytest.approx(expected)
    assert result.shifts()["kl"][4:6].tolist() == pytest.approx(
        [plus["kl"].mean(), minus["kl"].mean()]
    )
    shift = result.shifts().iloc[5]
    assert shift["shift"] == pytest.approx(minus["vowels"].mean() - base["vowels"].mean())
    assert result.compare(("b", 0.5, -1), "baseline") == pytest.approx(
        tuple(shift[["shift", "shift_low", "shift_high"]])
    )
    assert result.compare(("b", 0.5), ("a", 1)).estimate == pytest.approx(
        row["effect"] - result.summary()["effect"][1]
    )
    assert result.samples("b", 0.5, n=1).iloc[0].tolist() == [
        tiny.PROMPTS[0],
        *(t["text"].iloc[0] for t in (minus, base, plus)),
    ]


def test_comparisons_are_paired(run):
    result = run(vectors={"a": tiny.vector(), "twin": tiny.vector()}, strengths=1)
    assert tuple(result.compare("a", "twin")) == (0, 0, 0)
    with pytest.raises(sl.InputError, match="cannot be compared"):
        result.compare("a", "baseline")
    with pytest.raises(sl.InputError, match="2 settings match"):
        run().compare("a", "b")


def test_batching_and_attachments_change_nothing(run, tiny_model):
    expected, model = run().generations, tiny_model()
    handle = sl.attach(model, tiny.vector())
    pd.testing.assert_frame_equal(run(model=model, batch_size=7).generations, expected, atol=1e-5)
    assert sl.attached(model) == {"default": handle}


def test_vectors_run_as_they_are_without_strengths(run):
    bare = tiny.vector().replace(resid_norm=None)
    summary = run(vectors=[tiny.vector(), bare, tiny.vector(-1).top_k(3)], strengths=None).summary()
    assert summary["vector"].tolist() == ["block 1 dense", "block 1 dense #2", "block -1 top_k 3"]
    assert summary["layer"].tolist() == [1, 1, 2]
    assert summary["strength"].fillna(-1).tolist() == [0.5, -1, 0.5]
    assert summary["effect"][0] == summary["effect"][1]


def test_ablation_is_measured_against_the_baseline(run):
    result = run(mode="ablate", strengths=None)
    expected = (
        rows(result, "a", sign=1)["vowels"].mean() - rows(result, "baseline")["vowels"].mean()
    )
    assert result.summary()["effect"][0] == pytest.approx(expected)
    assert expected != 0


def test_any_intervention_is_one_condition(run, tiny_model):
    model, band = tiny_model("llama"), sl.VectorSet([tiny.vector(0), tiny.vector(1, seed=1)])
    named = {
        "band": band,
        "kept": sl.Intervention(band[1], keep_norm=True, positions="response"),
        "gone": sl.Intervention(band[1], mode="ablate", layers="all"),
    }
    result = run(
        model=model, vectors=named, samples=1, controls=sl.Controls(kinds=["random"], draws=2)
    )
    summary = result.summary()[:5]
    assert summary["strength"].fillna(0).tolist() == [0.5, 1, 0.5, 1, 0]
    assert summary["layer"].fillna(-1).tolist() == [-1, -1, 1, 1, -1]
    assert summary["steering"][0] == "add at blocks 0, 1"
    for name, strength, sign in (("band", 1, -1), ("kept", 1, -1), ("gone", None, 1)):
        expected = sl.generate(
            model, tiny.PROMPTS, named[name], strength=strength and -1, max_new_tokens=5
        )
        assert rows(result, name, strength, sign)["text"].tolist() == expected
    assert result.interventions["gone: random #2"].places == result.interventions["gone"].places
    for view in ("auto", "dose", "block", "cost", "bars"):
        assert result.plot(view).axes


def test_scores_made_elsewhere_get_intervals(run):
    result = run()
    lengths = result.generations["text"].str.len()
    expected = result.rescore({"n": len}).summary()
    for values in (lengths.tolist(), lengths[::-1]):
        pd.testing.assert_frame_equal(result.with_scores("n", values).summary(), expected)
    with pytest.raises(sl.InputError, match="one number for each of the 72"):
        result.with_scores("n", lengths[1:])


@pytest.mark.filterwarnings("ignore:at_cost does not extrapolate")
def test_a_scorer_may_see_the_prompt_and_every_table_names_its_scorer(run):
    result = run(scorers={"both": lambda prompt, text: len(prompt) + len(text)})
    table = result.generations
    assert table["both"].tolist() == (table["prompt"] + table["text"]).str.len().tolist()
    assert {own["scorer"][0] for own in (result.summary(), result.shifts(), result.at_cost(1))} == {
        "both"
    }


def test_controls(run, tiny_model):
    model = tiny_model()
    vec = sl.extract(model, sl.Pairs.builtin())[1].one_bit(4).with_strength(0.5)
    result = run(vectors={"v": vec}, strengths=None, controls=True, samples=1)
    summary = result.summary().set_index("vector")
    assert summary.index.tolist() == [
        "v",
        "v: random",
        "v: shuffled",
        "v: random_support",
        "v: unrelated",
        "prefix",
    ]
    controls = list(result.vectors.values())[1:-1]
    assert [own.norm for own in controls] == pytest.approx([vec.norm] * 15)
    assert len(set(controls)) == 15
    moved = result.vectors["v: random_support #2"].values
    torch.testing.assert_close(moved.sort().values, vec.values.sort().values)
    means = result.generations.groupby(["vector", "sign"])["vowels"].mean()
    draws = pd.Series(
        [means[f"v: random #{n}", 1] - means[f"v: random #{n}", -1] for n in range(1, 6)]
    )
    spread = summary.loc["v: random", ["draws", "effect_min", "effect", "effect_max"]]
    assert spread.tolist() == pytest.approx([5, draws.min(), draws.mean(), draws.max()])
    assert result.compare("v", "v: random").estimate == pytest.approx(
        summary["effect"]["v"] - draws.mean()
    )
    assert result.plot().axes
    two = run(controls=sl.Controls(kinds=["random"], draws=1)).vectors
    assert abs(two["a: random #1"].cosine(two["b: random #1"])) < 0.7
    with pytest.raises(sl.InputError, match=r"Controls\(pairs\)"):
        run(controls=True)


def test_the_prefix_control_prompts_and_is_judged_on_the_bare_prompt(run, tiny_model):
    controls = sl.Controls(kinds=["prefix"], prefixes=("good.", "bad."))
    led = rows(
        run(controls=controls, temperature=0, samples=1, max_new_tokens=1), "prefix", sign=-1
    )
    model = tiny_model()
    assert led["text"].tolist() == sl.generate(
        model, [f"bad. {p}" for p in tiny.PROMPTS], temperature=0, max_new_tokens=1
    )
    token = model(f"bad. {tiny.PROMPTS[0]}")[0, -1].argmax()
    assert led["nll"].iloc[0] == pytest.approx(
        -model(tiny.PROMPTS[0])[0, -1].log_softmax(-1)[token].item(), abs=1e-4
    )


def test_rescoring_equals_scoring_at_once(run, tiny_model):
    model, second = tiny_model("gpt2"), tiny_model("llama")
    together = run(
        model=model, scorers={"length": len, "vowels": tiny.vowels}, fluency_model=second
    )
    later = run(model=model).rescore({"length": len}, fluency_model=second)
    pd.testing.assert_frame_equal(later.summary(), together.summary(), atol=1e-5)
    first = later.generations.iloc[0]
    assert [first["second_nll"]] == pytest.approx(
        sl.nll(second, first["prompt"], first["text"]), abs=1e-5
    )
    assert (
        later.summary("vowels")["effect"].tolist() == run(model=model).summary()["effect"].tolist()
    )


def test_a_result_without_rows_or_scores_still_shows_itself(run):
    whole = run()
    empty = sl.SweepResult([], whole.manifest)
    assert empty.summary().empty
    assert "lacking 72 generations" in repr(empty.rescore(tiny.vowels))
    unscored = sl.SweepResult([whole.rows.drop(columns="vowels")], whole.manifest).rescore()
    assert "lacking 72 scores" in repr(unscored)
    assert "lacking 72 scores" in unscored._repr_html_()
    with pytest.raises(sl.InputError, match="rescore"):
        unscored.summary()


def test_repetition():
    assert [repetition(ids) for ids in [(1,), (1, 2, 3), (1, 2, 1, 2, 1)]] == [0, 0, 0.5]


def test_text_stays_text_in_csv_and_html(run, tmp_path):
    result = run(vectors={"@x": tiny.vector()}, prompts=["=SUM(A1)", "<script>a</script>"])
    result.to_csv(tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        table = list(csv.DictReader(file))
    assert (table[0]["prompt"], table[-1]["vector"], table[-1]["sign"]) == (
        "'=SUM(A1)",
        "'@x",
        "-1",
    )
    assert "<script>" not in result._repr_html_()
    assert "&lt;script&gt;" in result._repr_html_()
    assert result.plot().axes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prompts": []}, "no prompts"),
        ({"vectors": {}}, "no vectors"),
        ({"vectors": {"baseline": tiny.vector()}}, "different names"),
        ({"vectors": 0 * tiny.vector()}, "all zeros"),
        ({"vectors": tiny.vector().replace(resid_norm=None)}, "calibrate"),
        (
            {
                "vectors": [tiny.vector().replace(concept=c) for c in ("food", "formality")],
                "scorers": None,
            },
            "different concepts",
        ),
        (
            {"vectors": [tiny.vector().replace(concept="food"), tiny.vector()], "scorers": None},
            "scorers=pairs",
        ),
        ({"scorers": None}, "scorers=pairs"),
        ({"strengths": [-1]}, "Both signs"),
        ({"samples": 0}, "samples"),
        ({"samples": 10**9}, "past the limit"),
        ({"max_new_tokens": 95}, "past the model's limit"),
        ({"positions": [40]}, "never reached"),
        ({"batch_size": 0}, "batch_size"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(run, tmp_path, changes, message):
    with pytest.raises(sl.InputError, match=message):
        run(out=tmp_path / "out", **changes)
    assert not (tmp_path / "out").exists()


@pytest.mark.weights
@pytest.mark.parametrize(
    ("layer", "strength", "low", "high"), [(9, 0.25, 0.7, 1.1), (11, 0.5, 0.75, 1.2)]
)
def test_the_studys_dense_effects(gpt1, study_vectors, study_prompts, layer, strength, low, high):
    row = (
        sl.sweep(
            gpt1,
            study_vectors[layer],
            study_prompts,
            strengths=strength,
            samples=4,
            scorers="vader",
        )
        .summary()
        .iloc[0]
    )
    assert low < row["effect"] < high
    assert row["nll_cost"] < 0.35
