import errno
import json
import random
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import pandas as pd
import pytest
import torch

import steerlens as sl
from steerlens import files
from steerlens.engine.completions import _Drawing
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
    sizes, real = [], _Drawing.__init__

    def counted(self, batch, how):
        sizes.append(len(batch.requests))
        real(self, batch, how)

    monkeypatch.setattr(_Drawing, "__init__", counted)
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
        ({"top_k": 5}, "top_k"),
        ({"mode": "clamp"}, "add at block 1, not clamp"),
        ({"scorers": {"vowels": len}}, "another scorer"),
    ],
)
def test_other_settings_are_refused_and_nothing_changes(run, tmp_path, changes, message):
    run(out=tmp_path)
    before = contents(tmp_path)
    with pytest.raises(sl.FileError, match=message):
        run(out=tmp_path, **changes)
    assert contents(tmp_path) == before


def late(resid, hook):
    return resid * (1 + (torch.arange(resid.shape[1]) > 4)[:, None])


CHANGES = {
    "embeddings": lambda model: model.embed.weight.data[100:].mul_(1.5),
    "one per cent": lambda model: model.blocks[1].mlp.out.weight.data.mul_(1.01),
    "stop tokens": lambda model: setattr(
        model.original_model.generation_config, "eos_token_id", [0, 7]
    ),
    "a late hook": lambda model: model.add_hook("hook_embed", late),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_is_refused(run, tmp_path, change):
    model = tiny.build("llama", torch.bfloat16)
    first = run(out=tmp_path, model=model)
    assert_same(run(out=tmp_path, model=tiny.build("llama", torch.bfloat16)), first)
    CHANGES[change](model)
    with pytest.raises(sl.FileError, match="another model"):
        run(out=tmp_path, model=model)


def test_another_hook_in_the_same_place_or_another_function_is_refused(run, tiny_model, tmp_path):
    def sweep(hook, mode):
        model = tiny_model()
        model.add_hook("hook_embed", hook)
        return run(out=tmp_path, model=model, mode=mode)

    assert_same(sweep(late, lambda x, v: x + v), sweep(late, lambda x, v: x + v))
    for hook, mode in ((lambda x, hook: x, lambda x, v: x + v), (late, lambda x, v: x - v)):
        with pytest.raises(sl.FileError, match=r"hook|function"):
            sweep(hook, mode)
    assert len(sl.SweepResult.load(tmp_path).summary()) == 4


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.filterwarnings("ignore::steerlens.SteerlensWarning")
def test_a_failing_scorer_loses_no_generation(run, tmp_path, generated, stored):
    calls, out = [], tmp_path if stored else None

    def vowels(text):
        calls.append(text)
        return tiny.vowels(text) / (len(calls) < 30)

    with pytest.raises(ZeroDivisionError) as caught:
        run(scorers=vowels, batch_size=8, out=out)
    assert "lacking" in repr(caught.value.result)
    again = run(out=out) if stored else caught.value.result.rescore(tiny.vowels)
    assert sum(generated) == 72
    assert_same(again, run())


def test_a_noisy_judge_keeps_its_stored_scores(run, tmp_path):
    def sweep(**changes):
        seen, rng = [], random.Random()

        def noisy(text):
            seen.append(text)
            return tiny.vowels(text) + 1e-3 * rng.random()

        return run(scorers=noisy, out=tmp_path, **changes).generations, set(seen)

    (first, _), (second, seen) = sweep(samples=1), sweep()
    assert second.query("sample == 0").reset_index(drop=True).equals(first)
    assert seen >= set(second["text"]) - set(first["text"])


def test_a_manifest_of_any_size_opens(run, tmp_path, monkeypatch):
    def a_million_times_as_large(what, size, limit, check=files.check_size):
        check(what, size * 10**6, limit)

    monkeypatch.setattr(files, "check_size", a_million_times_as_large)
    result = run(out=tmp_path)
    assert (tmp_path / "manifest.json").stat().st_size * 10**6 > 2**30
    assert_same(sl.SweepResult.load(tmp_path), result)


def test_a_new_scorer_scores_the_stored_texts(run, tmp_path, generated):
    run(out=tmp_path)
    run(out=tmp_path, scorers=len)
    assert sum(generated) == len(pd.read_parquet(tmp_path / "generations")) == 72
    assert_same(sl.SweepResult.load(tmp_path), run(scorers=[len, tiny.vowels]))


def test_a_flipped_bit_or_a_foreign_part_is_named(run, tmp_path):
    for name, seed in (("ours", 0), ("theirs", 1)):
        run(out=tmp_path / name, seed=seed)
    part, foreign = (next(tmp_path.glob(f"{name}/generations/*")) for name in ("ours", "theirs"))
    whole = part.read_bytes()
    for at in range(0, len(whole), len(whole) // 20):
        part.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with pytest.raises(sl.FileError, match=part.name):
            sl.SweepResult.load(tmp_path / "ours")
    part.write_bytes(whole)
    part.with_name("._x.parquet").write_bytes(b"\0\5\26\7")
    assert not sl.SweepResult.load(tmp_path / "ours").missing
    foreign.rename(part.with_name(foreign.name))
    with pytest.raises(sl.FileError, match=foreign.name):
        run(out=tmp_path / "ours")


@pytest.mark.parametrize("failing", [(pd.DataFrame, "to_parquet"), (Path, "write_text")])
def test_save_can_be_retried_after_a_full_disk(run, tmp_path, monkeypatch, failing):
    result = run()
    with monkeypatch.context() as patch:
        patch.setattr(*failing, Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
        with pytest.raises(sl.FileError, match="No space left"):
            result.save(tmp_path)
    result.save(tmp_path)
    assert_same(sl.SweepResult.load(tmp_path), result)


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
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    with pytest.raises(sl.FileError, match="Upgrade steerlens"):
        sl.SweepResult.load(tmp_path)
    manifest.write_text('{"name": "a web app"}')
    with pytest.raises(sl.FileError, match="not a sweep's manifest"):
        run(out=tmp_path)
