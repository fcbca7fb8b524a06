"""What the third release stored opens whole, and resumes. Never regenerate `v3`."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import steerlens as sl
from tests import tiny
from tests.stored.test_version_1 import COMMON, PAIRS, parts
from tests.stored.test_version_2 import CONTROLS, doubled

STORED = Path(__file__).parent
V3 = STORED / "v3"
INTERVENTIONS = ("mixture", "levels", "eraser", "gated", "spared")
FOLDERS = {
    "v2/tied_sweep": sl.SweepResult,
    "v3/tied_sweep": sl.SweepResult,
    "v3/sweep": sl.SweepResult,
    "v3/evaluation": sl.Evaluation,
}


def call(folder):
    """The family, the function and the arguments that wrote a folder. GPT-2's head is tied."""
    plain = {"vectors": {"a": tiny.vector(1)}, "strengths": [0.5]}
    if folder.endswith("tied_sweep"):
        return "gpt2", sl.sweep, COMMON | plain
    if folder.endswith("evaluation"):
        more = {"pairs": PAIRS, "neutral": tiny.PROMPTS[:2], "controls": CONTROLS}
        return "llama", sl.evaluate, plain | more
    vectors = {name: sl.load_intervention(V3 / f"{name}.safetensors") for name in INTERVENTIONS}
    vectors["function"] = sl.Intervention(tiny.vector(2), mode=doubled)
    return "llama", sl.sweep, COMMON | plain | {"vectors": vectors}


def test_every_vector_format(tiny_model):
    stored = sl.load_vectors(V3 / "vectors.safetensors")
    fresh = sl.extract(tiny_model("llama"), PAIRS)
    for layer, vec in stored.items():
        torch.testing.assert_close((vec.values, vec.std), (fresh[layer].values, fresh[layer].std))
        assert vec.fingerprint == fresh[layer].fingerprint
    fields = json.loads((V3 / "vector.json").read_text())
    assert sl.SteeringVector.from_dict(fields) == stored[1].top_k(4)
    assert sl.load_vectors(V3 / "vectors.gguf") == stored[1:]
    signs = sl.VectorSet.from_text((V3 / "signs.txt").read_text())
    assert torch.equal(signs[2].values, stored[2].one_bit(4).values)


@pytest.mark.parametrize("name", INTERVENTIONS)
def test_an_intervention_does_what_it_did(tiny_model, name):
    model, expected = tiny_model("llama"), json.loads((V3 / "outputs.json").read_text())
    steering = sl.load_intervention(V3 / f"{name}.safetensors")
    with sl.attach(model, steering, strength=0.5 if name == "mixture" else None):
        losses = sl.nll(model, tiny.PROMPTS, [" very good"] * len(tiny.PROMPTS))
    assert losses == pytest.approx(expected[name], abs=1e-4)


def test_a_probe_does_what_it_did(tiny_model):
    expected = json.loads((V3 / "outputs.json").read_text())["probe"]
    found = sl.load_probe(V3 / "probe.safetensors").predict(tiny_model("llama"), tiny.PROMPTS)
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_gives_the_estimates_that_it_gave(folder):
    summary = FOLDERS[folder].load(STORED / folder).summary()
    expected = pd.read_csv(STORED / f"{folder}_summary.csv")
    column = "effect" if "effect" in expected else "shift"
    assert summary["vector"].tolist() == expected["vector"].tolist()
    assert summary[column].tolist() == pytest.approx(expected[column].tolist())


@pytest.mark.filterwarnings("ignore::steerlens.SteerlensWarning")
@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_resumes_and_grows(tiny_model, tmp_path, folder):
    family, function, arguments = call(folder)
    model, copy = tiny_model(family), shutil.copytree(STORED / folder, tmp_path / "run")
    resumed = function(model, **arguments, out=copy)
    assert parts(STORED / folder).items() <= parts(copy).items()
    fresh = function(model, **arguments).rows
    shared = [column for column in fresh if resumed.rows.reindex(columns=[column]).count().item()]
    pd.testing.assert_frame_equal(resumed.rows[shared], fresh[shared], atol=1e-4)
    function(model, **arguments | {"strengths": [0.75]}, out=copy)
    assert len(type(resumed).load(copy).rows) > len(resumed.rows)


def test_an_evaluation_keeps_its_kl_under_the_name_that_says_which_it_is():
    summary = sl.Evaluation.load(V3 / "evaluation").summary()
    expected = pd.read_csv(V3 / "evaluation_summary.csv")["kl"]
    assert summary["reverse_kl"].tolist() == pytest.approx(expected.tolist(), nan_ok=True)
    assert summary["kl"].isna().all()


def test_a_replication_resumes(tiny_model, tmp_path):
    folder = shutil.copytree(V3 / "replication", tmp_path / "replication")
    sl.replicate(tiny_model(), PAIRS, tiny.PROMPTS, out=folder, quick=True, scorer=tiny.vowels)
    assert parts(folder) == parts(V3 / "replication")
