import os
import signal
import warnings
from functools import partial

import pandas as pd
import pytest
import torch

import steerlens as sl
from steerlens.cli import main
from tests import tiny

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.examples


@pytest.fixture(scope="module")
def client():
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        yield client


@pytest.fixture
def loaded(tmp_path):
    tiny.reference("llama").save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    return sl.load_model(tmp_path / "model", device="cpu")


def test_a_worker_refuses_a_model_changed_after_loading(run, client, loaded):
    loaded.embed.weight.data[100:] *= 1.01
    with pytest.raises(sl.ModelError, match=r"computes something else.*weights"):
        run(model=loaded, client=client)


def test_a_worker_refuses_a_model_whose_config_was_changed(run, client, tmp_path):
    tiny.reference("mistral").save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    loaded = sl.load_model(tmp_path, device="cpu")
    loaded.original_model.config.sliding_window = 3
    with pytest.raises(sl.ModelError, match="differs in its outputs"):
        run(model=loaded, client=client)


def test_workers_let_the_model_go_and_use_the_threads_that_were_asked_for(client, loaded):
    client.run(lambda: os.environ.update(OMP_NUM_THREADS="2"))
    pairs, vec = sl.Pairs(["it was good"], ["it was bad"]), tiny.vector()
    evaluate = partial(sl.evaluate, loaded, vec, pairs, neutral=tiny.PROMPTS[:2])
    remote = evaluate(client=client, batch_size=2)
    pd.testing.assert_frame_equal(remote.table, evaluate().table, atol=1e-5)
    plugins = client.run(lambda dask_worker: list(dask_worker.plugins))
    assert not any("steerlens" in name for names in plugins.values() for name in names)
    threads = [client.submit(torch.get_num_threads, workers=[at], pure=False) for at in plugins]
    assert 2 in client.gather(threads)
    client.run(lambda: os.environ.update(OMP_NUM_THREADS="1"))


def test_workers_patch_heads(client, loaded):
    pairs = sl.Pairs(["it was good", "we had fun"], ["it was bad", "we had none"])
    readers = partial(sl.readers, loaded, tiny.vector(), pairs)
    pd.testing.assert_frame_equal(readers(client=client).table, readers().table, atol=1e-3)


def test_a_wait_for_workers_is_announced_and_a_lost_cluster_keeps_the_rows(run):
    options = {"processes": False, "protocol": "inproc://", "dashboard_address": None}
    with (
        distributed.LocalCluster(n_workers=0, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
        warnings.catch_warnings(action="always", category=sl.SteerlensWarning),
    ):
        said, scored = [], []

        def vowels(text):
            scored.append(text)
            if len(scored) == 2:
                client.close()
            return 0

        warnings.showwarning = lambda message, *_: said.append(str(message)) or cluster.scale(1)
        with pytest.raises(BaseException) as caught:
            run(client=client, scorers=vowels, batch_size=1)
    assert "no workers" in said[0]
    assert 0 < len(caught.value.result.rescore(len).generations) < 72


def test_a_wait_is_announced_when_the_last_worker_ends(run, monkeypatch):
    monkeypatch.setattr("steerlens.evaluation.dask_workers._PATIENCE", 0.2)
    options = {"processes": False, "protocol": "inproc://", "dashboard_address": None}
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
        warnings.catch_warnings(action="always", category=sl.SteerlensWarning),
    ):
        said, register = [], client.register_plugin

        def register_and_lose_the_worker(plugin):
            register(plugin)
            client.retire_workers(list(client.nthreads()), close_workers=True)

        monkeypatch.setattr(client, "register_plugin", register_and_lose_the_worker)
        warnings.showwarning = lambda message, *_: said.append(str(message)) or cluster.scale(2)
        result = run(client=client)
    assert "no workers" in said[0]
    assert len(result.generations) == 72


def test_a_model_built_by_hand_is_sent_to_the_workers(run, client, tiny_model):
    pd.testing.assert_frame_equal(run(client=client).generations, run().generations, atol=1e-5)
    model = tiny_model()
    model.add_hook("hook_embed", lambda x, hook: x)
    with pytest.raises(sl.ModelError, match="own hooks"):
        run(model=model, client=client)


def test_the_command_line_takes_a_scheduler(client, loaded, tmp_path, capsys):
    command = ["sweep", "--model", str(tmp_path / "model"), "-k", "--max-new-tokens", "2"]
    assert main(command) == 0
    local = capsys.readouterr().out
    with distributed.get_task_stream(client) as tasks:
        assert main([*command, "--scheduler", client.scheduler.address]) == 0
    assert (capsys.readouterr().out, bool(tasks.data)) == (local, True)


def test_the_table_is_the_local_one_even_if_a_worker_is_killed(run, client, loaded, tmp_path):
    victim, scored = next(iter(client.run(os.getpid).values())), []

    def vowels(text):
        scored.append(text)
        if len(scored) == 10:
            os.kill(victim, signal.SIGKILL)
        return tiny.vowels(text)

    remote = run(model=loaded, client=client, batch_size=2, scorers=vowels, out=tmp_path / "out")
    pd.testing.assert_frame_equal(remote.generations, run(model=loaded).generations, atol=1e-5)
    assert victim not in client.run(os.getpid).values()
