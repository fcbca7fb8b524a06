import errno
import json
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest

import steerlens as sl
from steerlens.engine import Engine
from tests import tiny

SLOW_SWEEP = """
import pathlib, sys, time
import steerlens as sl
from tests import tiny

def vowels(text):
    while len(list(pathlib.Path(sys.argv[1]).glob("generations/*.parquet"))) >= 2:
        time.sleep(1)
    return tiny.vowels(text)

vectors = {"a": tiny.vector(1), "b": tiny.vector(2, seed=1)}
sl.sweep(tiny.build("gpt1"), vectors, tiny.PROMPTS, strengths=[0.5, 1], samples=2, scorers=vowels,
         max_new_tokens=5, batch_size=8, out=sys.argv[1])
"""


def assert_same(a, b):
    pd.testing.assert_frame_equal(a.generations, b.generations, atol=1e-5)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def generated(monkeypatch):
    """The size of each batch that the engine runs."""
    real, sizes = Engine._complete, []
    monkeypatch.setattr(
        Engine, "_complete", lambda self, rows, *a: sizes.append(len(rows)) or real(self, rows, *a)
    )
    return sizes


def test_a_stored_sweep_opens_without_a_model_and_in_pandas(run, tmp_path):
    bare = {"bare": tiny.vector().replace(resid_norm=None)}
    controls = sl.Controls(kinds=["prefix"], prefixes=("good.", "bad."))
    result = run(out=tmp_path, vectors=bare, strengths=None, positions=[0, -1], controls=controls)
    loaded = sl.SweepResult.load(tmp_path)
    assert_same(loaded, result)
    assert loaded.manifest == result.manifest
    assert len(pd.read_parquet(tmp_path / "generations")) == len(result.generations) == 40
    assert json.loads((tmp_path / "manifest.json").read_text())["libraries"]["torch"]


def test_the_stored_format_of_version_1_opens():
    result = sl.SweepResult.load(Path(__file__).parents[1] / "stored/v1/first_sweep")
    assert result.summary()["effect"].tolist() == pytest.approx(
        result.generations.groupby("sign")["vowels"].mean().pipe(lambda s: [s[1] - s[-1]])
    )
    assert (len(result.generations), result.vectors["a"].layer) == (12, 1)


def test_a_larger_grid_reuses_what_is_there(run, tmp_path, generated):
    run(
        out=tmp_path,
        vectors={"a": tiny.vector(1)},
        strengths=1,
        samples=1,
        prompts=tiny.PROMPTS[1:],
    )
    larger = run(out=tmp_path)
    assert sum(generated) == 72
    assert len(run(out=tmp_path, strengths=1).generations) == 40
    assert sum(generated) == 72
    assert len(sl.SweepResult.load(tmp_path).generations) == 72
    assert_same(larger, run())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "seed 0, not 1"),
        ({"top_p": 0.5}, "top_p"),
        ({"positions": "response"}, "positions"),
        ({"vectors": {"a": tiny.vector(1, seed=5)}}, "another vector under the name 'a'"),
        ({"scorers": "vader"}, "scorers"),
        ({"scorers": {"vowels": len}}, "another scorer"),
    ],
)
def test_other_settings_are_refused_and_nothing_changes(run, tmp_path, changes, message):
    run(out=tmp_path)
    before = contents(tmp_path)
    with pytest.raises(sl.FileError, match=message):
        run(out=tmp_path, **changes)
    assert contents(tmp_path) == before


def test_the_same_model_with_a_hook_is_another_model(run, tiny_model, tmp_path):
    run(out=tmp_path)
    model = tiny_model()
    model.add_hook("hook_embed", lambda x, hook: 1.1 * x)
    with pytest.raises(sl.FileError, match="another model"):
        run(out=tmp_path, model=model)


@pytest.mark.examples
def test_a_second_writer_is_refused_and_a_killed_one_resumes(run, tmp_path, generated):
    root = Path(__file__).parents[2]
    with subprocess.Popen([sys.executable, "-c", SLOW_SWEEP, tmp_path], cwd=root) as process:
        try:
            while len(list(tmp_path.glob("generations/*.parquet"))) < 2:
                assert process.poll() is None
                time.sleep(0.1)
            with pytest.raises(sl.FileError, match="Another run is writing"):
                run(out=tmp_path)
        finally:
            process.kill()
    with pytest.warns(sl.SteerlensWarning, match="lacks 56"):
        sl.SweepResult.load(tmp_path)
    resumed = run(out=tmp_path)
    assert sum(generated) == 56
    assert_same(resumed, run())


def test_a_full_disk_loses_nothing_finished(run, tmp_path, monkeypatch, generated):
    real = pd.DataFrame.to_parquet

    def nearly_full(self, path, **options):
        if len(generated) < 3:
            return real(self, path, **options)
        path.write_bytes(b"PAR1")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(pd.DataFrame, "to_parquet", nearly_full)
        with pytest.raises(sl.FileError, match="No space left"):
            run(out=tmp_path, batch_size=8)
    assert len(list((tmp_path / "generations").iterdir())) == 2
    assert_same(run(out=tmp_path), run())


def test_an_interrupt_keeps_finished_rows_and_leaves_no_hook(run, tiny_model, generated):
    model = tiny_model()
    handle = sl.attach(model, tiny.vector())

    def interrupt(resid, hook):
        if len(generated) == 3:
            raise KeyboardInterrupt

    model.add_hook("blocks.2.hook_resid_pre", interrupt)
    with pytest.raises(KeyboardInterrupt) as caught:
        run(model=model, batch_size=8)
    partial = caught.value.result
    assert (len(partial.generations), partial.missing) == (16, 56)
    assert partial.summary()["samples"].max() < 8
    assert sl.attached(model) == {"default": handle}
    assert sum(len(point._forward_hooks) for point in model.hook_dict.values()) == 2


def test_save_never_overwrites(run, tmp_path):
    result = run().rescore({"length": len})
    result.save(tmp_path)
    assert_same(sl.SweepResult.load(tmp_path), result)
    with pytest.raises(sl.FileError, match="already holds"):
        result.save(tmp_path)


def test_damage_and_newer_versions_are_named(run, tmp_path):
    run(out=tmp_path)
    manifest, part = tmp_path / "manifest.json", next(tmp_path.glob("generations/*"))
    part.write_bytes(part.read_bytes()[:100])
    with pytest.raises(sl.FileError, match=part.name):
        sl.SweepResult.load(tmp_path)
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    with pytest.raises(sl.FileError, match="Upgrade steerlens"):
        sl.SweepResult.load(tmp_path)
    manifest.write_text('{"name": "a web app"}')
    with pytest.raises(sl.FileError, match="not a sweep's manifest"):
        run(out=tmp_path)
