"""What the second release stored opens whole, and resumes. Never regenerate `v2`."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import steerlens as sl
from steerlens.storage.folder import Folder
from tests import tiny
from tests.stored.test_version_1 import COMMON, PAIRS, parts

V2 = Path(__file__).parent / "v2"
LETTERS = sl.Pairs.from_table(
    [
        {
            "question": f"{prompt}?\n (A) yes\n (B) no",
            "answer_matching_behavior": f" ({'AB'[number % 2]})",
            "answer_not_matching_behavior": f" ({'BA'[number % 2]})",
        }
        for number, prompt in enumerate(sl.builtin_prompts()[:6])
    ]
)
CONTROLS = sl.Controls(PAIRS, ["random", "shuffled", "prefix"], ("good.", "bad."), draws=2)


def doubled(resid, values):
    return 2 * resid + values


def calls(model):
    """The function and the arguments that wrote each folder."""
    vectors = {
        "a": sl.load_vectors(V2 / "vectors.safetensors")[1],
        "mixed": sl.load_intervention(V2 / "intervention.safetensors"),
        "gone": sl.Intervention(tiny.vector(1), mode="ablate", layers="all", positions="all"),
        "function": sl.Intervention(tiny.vector(2), mode=doubled),
    }
    sweep = COMMON | {"vectors": vectors, "strengths": [0.5], "fluency_model": model}
    controlled = {"vectors": {"a": vectors["a"]}, "strengths": [0.5], "controls": CONTROLS}
    return {
        "sweep": (sl.sweep, sweep),
        "controlled_sweep": (sl.sweep, COMMON | controlled),
        "evaluation": (sl.evaluate, controlled | {"pairs": PAIRS, "neutral": tiny.PROMPTS[:2]}),
        "letters": (sl.evaluate, {"vectors": tiny.vector(1), "pairs": LETTERS, "neutral": False}),
    }


def test_every_vector_format(tiny_model):
    stored = sl.load_vectors(V2 / "vectors.safetensors")
    fresh = sl.extract(tiny_model("llama"), PAIRS)
    for layer, vec in stored.items():
        torch.testing.assert_close((vec.values, vec.std), (fresh[layer].values, fresh[layer].std))
        assert (vec.pool, vec.model) == ("last", "tiny-llama")
    fields = json.loads((V2 / "vector.json").read_text())
    assert sl.SteeringVector.from_dict(fields) == stored[1].top_k(4)
    assert sl.load_vectors(V2 / "vectors.gguf") == stored[1:]
    signs = sl.SteeringVector.from_text((V2 / "signs.txt").read_text())
    assert torch.equal(signs.values, tiny.vector(site="mlp_out").one_bit(4).values)
    assert signs.site == "mlp_out"


def test_an_intervention_and_a_probe_do_what_they_did(tiny_model):
    model, expected = tiny_model("llama"), json.loads((V2 / "outputs.json").read_text())
    probe = sl.load_probe(V2 / "probe.safetensors")
    assert probe.predict(model, tiny.PROMPTS) == pytest.approx(expected["probe"], abs=1e-4)
    for name in ("intervention", "ablations"):
        with sl.attach(model, sl.load_intervention(V2 / f"{name}.safetensors")):
            losses = sl.nll(model, tiny.PROMPTS, [" very good"] * len(tiny.PROMPTS))
        assert losses == pytest.approx(expected[name], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "kind", "column"),
    [
        ("sweep", sl.SweepResult, "effect"),
        ("controlled_sweep", sl.SweepResult, "effect"),
        ("evaluation", sl.Evaluation, "shift"),
        ("letters", sl.Evaluation, "shift"),
    ],
)
def test_a_folder_gives_the_estimates_that_it_gave(name, kind, column):
    summary, expected = kind.load(V2 / name).summary(), pd.read_csv(V2 / f"{name}_summary.csv")
    assert summary["vector"].tolist() == expected["vector"].tolist()
    assert summary[column].tolist() == pytest.approx(expected[column].tolist())


@pytest.mark.filterwarnings("ignore::steerlens.SteerlensWarning")
@pytest.mark.parametrize("name", ["sweep", "controlled_sweep", "evaluation", "letters"])
def test_a_folder_resumes_and_grows(tiny_model, tmp_path, name):
    model, folder = tiny_model("llama"), shutil.copytree(V2 / name, tmp_path / name)
    function, arguments = calls(model)[name]
    resumed = function(model, **arguments, out=folder)
    new_parts = parts(folder).items() ^ parts(V2 / name).items()
    assert len(new_parts) == (name == "evaluation")  # with the KL in today's direction
    fresh = function(model, **arguments).rows
    shared = [column for column in fresh if resumed.rows.reindex(columns=[column]).count().item()]
    pd.testing.assert_frame_equal(resumed.rows[shared], fresh[shared], atol=1e-4)
    function(model, **arguments | {"strengths": [0.75]}, out=folder)
    assert len(type(resumed).load(folder).rows) > len(resumed.rows)


def test_a_replication_resumes(tiny_model, tmp_path):
    folder = shutil.copytree(V2 / "replication", tmp_path / "replication")
    result = sl.replicate(
        tiny_model(), PAIRS, tiny.PROMPTS, out=folder, quick=True, scorer=tiny.vowels
    )
    assert parts(folder) == parts(V2 / "replication")
    assert result.report.exists()


def test_resuming_raises_the_version_and_leaves_old_rows_without_a_kl(tiny_model, tmp_path):
    model, folder = tiny_model("llama"), shutil.copytree(V2 / "sweep", tmp_path / "sweep")
    rows = sl.sweep(model, **calls(model)["sweep"][1], samples=2, out=folder).rows
    assert rows["kl"].isna().tolist() == (rows["sample"] == 0).tolist()
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["version"], manifest["scorers"]) == (4, {"vowels": ""})
    assert manifest["model"]["weights"]
    assert list(manifest["functions"]) == ["function"]


def test_a_scorer_that_was_named_kl_keeps_its_scores(tiny_model, tmp_path):
    model, folder = tiny_model("llama"), Folder(shutil.copytree(V2 / "sweep", tmp_path / "sweep"))
    manifest, tables = folder.read()
    for name, rows in tables.items():
        folder.write_part(manifest, rows.rename(columns={"vowels": "kl"}), old=name)
    record = folder.path / "manifest.json"
    record.write_text(record.read_text().replace('"vowels"', '"kl"'))
    arguments = calls(model)["sweep"][1] | {"scorers": {"kl_score": tiny.vowels}}
    sl.sweep(model, **arguments, samples=2, out=folder.path)
    rows = sl.SweepResult.load(folder.path).rows
    assert rows["kl_score"].tolist() == rows["text"].map(tiny.vowels).tolist()
    assert rows["kl"].isna().tolist() == (rows["sample"] == 0).tolist()
