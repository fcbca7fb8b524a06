"""What the first release stored opens whole, and resumes. Never regenerate `v1`."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import steerlens as sl
from steerlens.evaluation.sweep import summary_at_mean_cost
from tests import tiny

V1 = Path(__file__).parent / "v1"
BUILTIN = sl.Pairs.builtin()
PAIRS = sl.Pairs(BUILTIN.positive[::17], BUILTIN.negative[::17])
COMMON = {"prompts": tiny.PROMPTS, "scorers": tiny.vowels, "max_new_tokens": 5}
SWEEP = COMMON | {
    "vectors": {"a": tiny.vector(1), "b": tiny.vector(2, seed=1)},
    "strengths": [0.5, 1],
    "positions": "response",
    "controls": sl.Controls(kinds=["prefix"], prefixes=("good.", "bad.")),
}
ABLATION = COMMON | {"vectors": {"a": tiny.vector(1)}, "mode": "ablate", "positions": [0, -1]}


def parts(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*.parquet")}


def test_every_vector_format(tiny_model):
    stored, fresh = sl.load_vectors(V1 / "vectors.safetensors"), sl.extract(tiny_model(), PAIRS)
    for layer, vec in stored.items():
        torch.testing.assert_close((vec.values, vec.std), (fresh[layer].values, fresh[layer].std))
        assert (vec.site, vec.read_at) == ("resid_post", "last token: '.'")
    fields = json.loads((V1 / "vector.json").read_text())
    assert sl.SteeringVector.from_dict(fields) == stored[1].top_k(4)
    assert stored[1].resid_norm == fields["resid_norm"] != fresh[1].resid_norm
    assert sl.load_vectors(V1 / "vectors.gguf") == stored[1:]
    assert (V1 / "signs.txt").read_text().strip() == stored[1].one_bit(4).to_text()
    assert sl.SteeringVector.from_text((V1 / "signs.txt").read_text()).k == 4


@pytest.mark.parametrize("name", ["sweep", "ablation"])
def test_a_sweep_gives_the_summary_that_it_gave(name):
    result, expected = sl.SweepResult.load(V1 / name), pd.read_csv(V1 / f"{name}_summary.csv")
    # Its cost was the mean of both signs, and its bounds came from another method.
    expected = expected.drop(columns=expected.filter(regex="_(low|high)$").columns)
    summary = summary_at_mean_cost(result)[expected.columns]
    pd.testing.assert_frame_equal(summary, expected.astype(summary.dtypes))
    assert result.summary()["kl"].isna().all()
    assert len(result.generations) == len(pd.read_parquet(V1 / name / "generations"))


def test_the_earliest_sweep():
    result = sl.SweepResult.load(V1 / "first_sweep")
    means = result.generations.groupby("sign")["vowels"].mean()
    assert result.summary()["effect"].tolist() == pytest.approx([means[1] - means[-1]])
    assert (len(result.generations), result.vectors["a"].layer) == (12, 1)


@pytest.mark.parametrize(
    ("name", "family", "call"), [("sweep", "gpt1", SWEEP), ("ablation", "llama", ABLATION)]
)
def test_a_sweep_resumes_and_grows(tiny_model, tmp_path, name, family, call):
    model, folder = tiny_model(family), shutil.copytree(V1 / name, tmp_path / name)
    resumed = sl.sweep(model, **call, out=folder)
    assert parts(folder) == parts(V1 / name)
    assert resumed.generations["text"].equals(sl.sweep(model, **call).generations["text"])
    sl.sweep(model, **call, samples=2, out=folder)
    assert parts(V1 / name).items() < parts(folder).items()
    whole = sl.SweepResult.load(folder)
    assert len(whole.generations) == len(sl.SweepResult.load(V1 / name).rows) + len(resumed.rows)
    assert whole.manifest.model.weights


def test_a_sweep_refuses_a_model_that_its_four_tokens_would_pass(tmp_path):
    model, folder = tiny.build("gpt1"), shutil.copytree(V1 / "sweep", tmp_path / "sweep")
    model.W_pos.data[4:] *= 2
    with pytest.raises(sl.FileError, match="another model"):
        sl.sweep(model, **SWEEP, out=folder)


def test_a_replication_resumes_after_an_upgrade(tiny_model, tmp_path):
    folder = shutil.copytree(V1 / "replication", tmp_path / "replication")
    record = folder / "replication.json"
    record.write_text(record.read_text().replace('"0.1.0"', '"0.0.1"'))
    result = sl.replicate(
        tiny_model(), PAIRS, tiny.PROMPTS, out=folder, quick=True, scorer=tiny.vowels
    )
    assert parts(folder) == parts(V1 / "replication")
    assert result.report.exists()
