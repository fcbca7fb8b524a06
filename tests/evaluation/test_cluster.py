import os
import signal

import pandas as pd
import pytest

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
    loaded.ln_final.weight.data *= 2
    with pytest.raises(sl.ModelError, match="computes something else"):
        run(model=loaded, client=client)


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
