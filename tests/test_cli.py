import subprocess
import sys

import pandas as pd
import pytest
import torch

import steerlens as sl
from steerlens.cli import main
from steerlens.search import samples
from tests import tiny

SHORT = ["--max-new-tokens", "4"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    tiny.reference("llama").save_pretrained(folder / "tiny")
    tiny.tokenizer().save_pretrained(folder / "tiny")
    pairs = sl.Pairs.builtin()
    table = pd.DataFrame({"Good": pairs.positive[::7], "Bad": pairs.negative[::7]})
    table.to_csv(folder / "pairs.csv", sep=";", index=False)
    (folder / "prompts.txt").write_text("\n".join(sl.builtin_prompts()[:8]))
    return folder


@pytest.fixture
def run(folder, capsys, monkeypatch):
    """Run a command on the tiny model and the file of pairs. Return its status and output."""
    monkeypatch.chdir(folder)

    def command(name, *args):
        data = [
            "--model",
            "tiny",
            "--pairs",
            "pairs.csv",
            "--positive",
            "good",
            "--negative",
            "bad",
        ]
        status = main([name, *data * (name != "inspect"), *args])
        printed = capsys.readouterr()
        return status, printed.err if status else printed.out

    return command


def test_help_does_not_import_torch():
    code = (
        "import sys, steerlens.cli as c\n"
        "try: c.main(['sweep', '--help'])\n"
        "finally: print('torch' in sys.modules)"
    )
    printed = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout
    assert "--strength" in printed
    assert printed.endswith("False\n")


def test_extract_inspect_and_generate(run):
    assert run("extract", "-o", "v.safetensors")[0] == 0
    assert "model: tiny" in run("inspect", "v.safetensors")[1]
    status, printed = run(
        "generate",
        "the room",
        "--vectors",
        "v.safetensors",
        "--layer",
        "1",
        "--strength",
        "-2",
        *SHORT,
    )
    vec = sl.load_vectors("v.safetensors")[1]
    (text,) = sl.generate(sl.load_model("tiny"), "the room", vec, strength=-2, max_new_tokens=4)
    assert status == 0
    assert printed == f"the room | {repr(text.strip())[1:-1]}\n"


def test_a_bare_tensor_is_calibrated_and_swept(run, tmp_path):
    torch.save(tiny.vector().values.half(), tmp_path / "v.pt")
    status, printed = run("sweep", "--vectors", str(tmp_path / "v.pt"))
    assert (status, "--layer N" in printed) == (1, True)
    options = [
        "--layer",
        "1",
        "--prompts",
        "prompts.txt",
        "--controls",
        "--out",
        str(tmp_path / "out"),
    ]
    status, printed = run(
        "sweep",
        "--vectors",
        str(tmp_path / "v.pt"),
        *options,
        *SHORT,
        "--csv",
        str(tmp_path / "g.csv"),
    )
    assert (status, "12 signs: shuffled" in printed, "unsteered:" in printed) == (0, True, True)
    assert len(pd.read_csv(tmp_path / "g.csv")) == len(
        sl.SweepResult.load(tmp_path / "out").generations
    )


def test_compress_prints_the_vector_that_it_saves(run, monkeypatch):
    monkeypatch.setattr(samples, "_SAMPLES", 8)
    printed = run("compress", "-k", "3", "--chat", "-o", "signs.safetensors")[1]
    assert sl.load_vectors("signs.safetensors")[2].to_text() in printed


def test_a_stored_vector_is_never_given_another_concepts_pairs(folder, tmp_path, capsys):
    tiny.vector().save(tmp_path / "v.safetensors")
    assert (
        main(
            [
                "compress",
                "--model",
                str(folder / "tiny"),
                "--vectors",
                str(tmp_path / "v.safetensors"),
            ]
        )
        == 1
    )
    assert "Add --pairs" in capsys.readouterr().err


def test_tune_and_probe(run, tmp_path):
    assert (
        "Nothing steers"
        in run("tune", "--prompts", "prompts.txt", "--strength", "0.001", *SHORT)[1]
    )
    assert "control_accuracy" in run("probe", "--plot", str(tmp_path / "p.png"))[1]
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_text_cannot_drive_the_terminal(run):
    printed = run("generate", "a \x1b[2J [bold]\u202e", *SHORT)[1]
    assert printed.startswith(r"a \x1b[2J [bold]\u202e | ")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["sweep", "--layer", "7"], "has 3 blocks"),
        (["sweep", "-k", "99"], "k must be"),
        (["sweep", "--strength", "nan"], "positive numbers"),
        (["sweep", "--prompts", "nowhere.txt"], "does not exist"),
        (["generate", "a", "--max-new-tokens", "500"], "past the model's limit"),
        (["generate", "--vectors", "pairs.csv"], "damaged"),
        (["extract", "-o", "v.gguf"], "--drop-block-0"),
        (["tune", "--scheduler", "nonsense://"], "No Dask scheduler"),
    ],
)
def test_bad_input_gets_a_message(run, args, message):
    status, printed = run(*args)
    assert (status, message in printed, "Traceback" in printed) == (1, True, False)


@pytest.mark.weights
@pytest.mark.examples
def test_the_quick_replication(tmp_path, capsys):
    assert main(["replicate", "--quick", "--out", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert printed.count("verdict: ") == 7
    assert "logit bias" in (tmp_path / "report.html").read_text(encoding="utf-8")
