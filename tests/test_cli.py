import json
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pandas as pd
import pytest
import torch
from peft import PeftModel

import steerlens as sl
from steerlens.cli import main
from tests import tiny
from tests.fitting import test_train

SHORT = ["--max-new-tokens", "4"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    tiny.reference("llama").save_pretrained(folder / "tiny")
    tiny.tokenizer().save_pretrained(folder / "tiny")
    pairs = sl.Pairs.builtin()
    sl.VectorSet([tiny.vector(0, norm=6), tiny.vector(1, 1)]).save(folder / "two.safetensors")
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
        scored = name in ("sweep", "tune") and "--words" not in args
        status = main([name, *data * (name != "inspect"), *args, *["--scorer", "vader"] * scored])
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
    assert "Steering for tiny" in run("inspect", "v.safetensors")[1]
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


def test_a_stored_file_keeps_its_scale_and_all_its_blocks(run, tmp_path):
    stored = sl.load_vectors("two.safetensors")
    (text,) = sl.generate(sl.load_model("tiny"), "the room", stored, max_new_tokens=4)
    for more in ([], ["--stream"]):
        printed = run("generate", "the room", "--vectors", "two.safetensors", *SHORT, *more)[1]
        assert repr(text.strip())[1:-1] in printed
    assert (
        run("sweep", "--vectors", "two.safetensors", "-k", "--out", str(tmp_path), *SHORT)[0] == 0
    )
    assert sl.SweepResult.load(tmp_path).interventions["dense"].vectors == list(stored.values())


@pytest.mark.parametrize(
    ("options", "description"),
    [
        (["--layer", "0", "1", "--band", "--keep-norm"], "add at blocks 0, 1, keeping the norm"),
        (["--mode", "ablate", "--at", "all"], "ablate at blocks 0 to 2"),
        (["--mode", "ablate", "--amount", "0.5", "--sites", "all"], "resid_mid, amount=0.5"),
        (["--first", "2"], "add at block 2, positions=Tokens.new(2)"),
        (["--after", "the"], "positions=Tokens.after('the')"),
        (["--site", "mlp_out", "--mode", "cap", "--limit", "0"], "cap at block 2, mlp_out"),
    ],
)
def test_a_band_an_ablation_and_a_cap_are_swept(run, options, description):
    status, printed = run(
        "sweep", "-k", "--words", "the", "a", "--prompts", "prompts.txt", *options, *SHORT
    )
    assert (status, description in " ".join(printed.split()), "effect under words" in printed) == (
        0,
        True,
        True,
    )


def test_repetitive_rows_are_marked(run):
    options = ["--strength", "50", "--temperature", "0", "--prompts", "prompts.txt"]
    assert "collapsed into loops" in run("sweep", "-k", *options)[1]


def test_evaluate_and_project(run, tmp_path):
    status, printed = run("evaluate", "--strength", "0.5", "--csv", str(tmp_path / "margins.csv"))
    assert (status, "wrong way" in printed, "came from" in printed) == (0, True, False)
    assert pd.read_csv(tmp_path / "margins.csv")["pair"].nunique() < 29 / 2
    printed = run(
        "project", "the room", "--vectors", "two.safetensors", "--plot", str(tmp_path / "p.pdf")
    )[1]
    assert "block 1" in printed
    assert (tmp_path / "p.pdf").read_bytes().startswith(b"%PDF")


def test_explain_writes_one_page_and_leaves_out_what_does_not_apply(run, tmp_path):
    page = tmp_path / "why.html"
    status, printed = run("explain", "--layer", "1", "--chat", "-o", str(page))
    assert (status, "head 2." in printed, "came from" in printed) == (0, True, False)
    assert page.read_text("utf-8").count("<img") == 3
    assert "exists already" in run("explain", "-o", str(page))[1]
    printed = run("explain", "--site", "z", "--readers", "-o", str(page), "--force")[1]
    assert ("Not measured" in printed, "direct" in printed) == (True, True)
    assert "--layer" in run("explain", "--vectors", "two.safetensors", "-o", "other.html")[1]


def test_no_file_is_replaced_unasked_and_no_input_ever(run, folder, tmp_path, monkeypatch):
    before, output = (folder / "pairs.csv").read_bytes(), tmp_path / "v.safetensors"
    (tmp_path / "link.csv").symlink_to(folder / "pairs.csv")
    output.write_text("mine")
    with monkeypatch.context() as patch:
        patch.setattr(sl, "load_model", None)  # Nothing may get as far as the model.
        assert "--force" in run("extract", "-o", str(output))[1]
        assert "--force" in run("tune", "--save", str(output))[1]
        for name in ("pairs.csv", str(tmp_path / "link.csv"), "tiny/config.json"):
            assert "is an input" in run("extract", "-o", name, "--force")[1]
            assert "is an input" in run("sweep", "--csv", name, "--force")[1]
        assert "not a folder" in run("sweep", "--csv", "pairs.csv/out.csv")[1]
        assert "End its name" in run("probe", "--plot", "figure.doc")[1]
    assert ((folder / "pairs.csv").read_bytes(), output.read_text()) == (before, "mine")
    assert run("extract", "-o", str(output), "--force")[0] == 0
    assert len(sl.load_vectors(output)) == 3


@pytest.mark.examples
def test_a_closed_pipe_ends_quietly(folder):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "steerlens", "inspect", folder / "two.safetensors"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    said = [line for line in done.stderr.splitlines() if b"gemm_4bit" not in line]  # bitsandbytes'
    assert (done.returncode, said) == (141, [])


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


def test_compress_prints_the_vector_that_it_saves(run):
    printed = run("compress", "-k", "3", "--chat", "-o", "signs.safetensors")[1]
    assert sl.load_vectors("signs.safetensors")[2].to_text() in printed


def test_compress_finds_signs_across_blocks(run):
    printed = run("compress", "-k", "9", "--across", "0", "1", "-o", "across.safetensors")[1]
    signs = sl.load_vectors("across.safetensors")
    assert set(signs) <= {0, 1}
    assert sum(vec.k for vec in signs.values()) == 9
    assert f"{signs.to_text()}\n{signs.bits} bits" in printed


def test_distil_saves_vectors_that_the_other_commands_take(run, folder, capsys):
    (folder / "questions.txt").write_text("\n".join(sl.builtin_prompts()[:12]))
    options = ["--model", "tiny", "--prompts", "questions.txt", "--max-new-tokens", "8"]
    assert main(["distil", "be glad", "be sad", *options]) == 0
    assert "blocks 1, 2 do" in capsys.readouterr().out
    assert run("generate", "--vectors", "distilled.safetensors", "--chat", "and?")[0] == 0
    assert main(["distil", "be glad", *options]) == 1
    assert "exists already" in capsys.readouterr().err


def test_train_prints_the_vector_that_it_saves(run, folder):
    # A random model knows nothing of sentiment, but it can be steered toward some words.
    table = pd.DataFrame({"good": test_train.PAIRS.positive, "bad": test_train.PAIRS.negative})
    table.to_csv(folder / "words.csv", index=False)
    options = ["-k", "8", "--layer", "1", "--max-kl", "0.05", "--scorer", "vader", "--seed", "3"]
    status, printed = run("train", "--pairs", "words.csv", *options, "-o", "trained.safetensors")
    assert status == 0, printed
    asked = {"k": 8, "max_kl": 0.05, "scorer": "vader", "seed": 3}
    expected = sl.train(sl.load_model("tiny"), test_train.PAIRS, 1, **asked)
    assert dict(sl.load_vectors("trained.safetensors")) == {1: expected}
    assert expected.to_text() in printed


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
    assert "control accuracy" in run("probe", "--plot", str(tmp_path / "p.png"))[1]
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
        (["generate", "--vectors", "pairs.csv"], "none of the formats"),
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
    assert printed.count("needs: ") == printed.count("verdict: inconclusive") > 0
    assert "logit bias" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.weights
@pytest.mark.examples
def test_your_own_pairs_are_judged_by_themselves(shared, tmp_path, capsys):
    assert main(["sweep", "--pairs", str(shared / "faults/dogs.csv"), "--out", str(tmp_path)]) == 0
    assert "clear effect under pairs" in capsys.readouterr().out
    result = sl.SweepResult.load(tmp_path)
    assert result.summary().nlargest(1, "effect_low")["vector"].item() == "dense"
    assert all(result.compare("dense", f"random {k}").low > 0 for k in (96, 12))


def test_probe_reads_a_labelled_file_as_people_save_it(folder, tmp_path, capsys):
    def probed(content, *options):
        (tmp_path / "labelled.csv").write_text(content)
        where = ["--model", str(folder / "tiny"), "--layer", "1"]
        status = main(["probe", str(tmp_path / "labelled.csv"), *where, *options])
        printed = capsys.readouterr()
        return status, printed.err if status else printed.out

    rows = [(f"{text} .", n % 3) for n, text in enumerate(sl.builtin_prompts()[:30])]
    clean = "text,label\n" + "".join(f'"{text}",{label}\n' for text, label in rows)
    messy = "My labels\n\nTEXT;Label\n" + "".join(f"{text};{label}\n;\n" for text, label in rows)
    assert "--kind 'classes' or --kind 'numbers'" in probed(clean)[1]
    status, printed = probed(clean, "--kind", "classes")
    assert (status, "accuracy" in printed, "What each class is taken for" in printed) == (
        0,
        True,
        True,
    )
    assert probed(messy, "--kind", "classes") == (0, printed)
    kept, table = str(tmp_path / "probe.safetensors"), str(tmp_path / "table.csv")
    options = ["--kind", "numbers", "--site", "z", "-k", "2", "--penalty", "1", "10"]
    assert probed(clean, *options, "--save", kept, "--csv", table, "--chat")[0] == 0
    assert pd.read_csv(table)["head"].tolist() == [0, 1, 2, 3]
    assert sl.load_probe(kept).vector.k == 2
    assert "is an input" in probed(clean, "--csv", str(tmp_path / "labelled.csv"), "--force")[1]
    assert "--concept is for pairs" in probed(clean, "--concept", "food")[1]


@pytest.fixture
def alone(folder, tmp_path, capsys, monkeypatch):
    """Run a command that takes no pairs, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def command(*args):
        status = main([*map(str, args), "--model", str(folder / "tiny")])
        printed = capsys.readouterr()
        return status, printed.err if status else printed.out

    return command


def test_export_writes_what_peft_loads(alone, folder, tmp_path):
    options = ["--layer", "0", "--prompts", tmp_path / "asked.txt", "--no-chat"]
    (tmp_path / "asked.txt").write_text("\n".join(sl.builtin_prompts()[:40]))
    status, printed = alone("export", folder / "two.safetensors", "lora", *options)
    assert (status, "This LoRA reproduces" in printed) == (0, True), printed
    model, ids = (
        sl.load_model(folder / "tiny"),
        tiny.tokenizer()("the room was", return_tensors="pt"),
    )
    plain = model(ids["input_ids"]).log_softmax(-1)
    with sl.attach(model, sl.load_vectors(folder / "two.safetensors")[0]):
        steered = model(ids["input_ids"]).log_softmax(-1)
    loaded = PeftModel.from_pretrained(tiny.reference("llama"), "lora")
    exported = loaded(ids["input_ids"]).logits.log_softmax(-1)
    left, whole = ((steered.exp() * (steered - other)).sum() for other in (exported, plain))
    assert left < 0.5 * whole
    assert "replaces nothing" in alone("export", folder / "two.safetensors", "lora", *options)[1]


def test_export_passes_on_a_saved_intervention_and_its_options(alone, folder, monkeypatch):
    monkeypatch.setattr(sl, "export", export := Mock(return_value="matched"))
    saved = sl.Intervention(tiny.vector(1), positions="response")
    saved.save("edit.safetensors")
    options = ["--merge", "--strength", "-2", "--prompts", folder / "prompts.txt"]
    assert alone("export", "edit.safetensors", "whole", *options)[0] == 0
    model, *given = export.call_args.args
    asked = sl.chat_prompts(model, sl.builtin_prompts()[:8])
    assert given == [saved.with_strength(-2), "whole", asked]
    assert export.call_args.kwargs == {"merge": True}
    assert "Leave --layer out" in alone("export", "edit.safetensors", "other", "--layer", "1")[1]
    assert "does not exist" in alone("export", "absent.safetensors", "other")[1]


ASKED = sl.builtin_prompts()[:30]
ANSWERS = ["=1+1", *sl.builtin_prompts()[31:60]]
CHATS = [
    [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    for question, answer in zip(ASKED, ANSWERS, strict=True)
]


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture(scope="module")
def watching(folder):
    """A model, and a monitor of its answers that is saved as watch.safetensors."""
    model = sl.load_model(folder / "tiny")
    watcher = sl.monitor(model, tiny.vector(1), negatives=CHATS, fpr=0.2, pool="response")
    watcher.save(folder / "watch.safetensors")
    return model, watcher


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("chat.jsonl", jsonl({"messages": chat} for chat in CHATS)),
        ("lists.jsonl", jsonl(CHATS)),
        ("alpaca.json", pd.DataFrame({"instruction": ASKED, "output": ANSWERS}).to_json()),
        ("roles.jsonl", jsonl(CHATS).replace('"assistant"', '" Model:"').replace("user", "Ｕser.")),
        ("io.tsv", pd.DataFrame({"input": ASKED, "output": ANSWERS}).to_csv(sep="\t")),
        ("rows.csv", pd.DataFrame({"Prompt": ASKED, "Completion": ANSWERS}).to_csv(sep=";")),
    ],
    ids=lambda value: value[:11],
)
def test_monitor_scores_the_answers_of_a_fine_tuning_file(alone, folder, watching, name, content):
    Path(name).write_text(content, "utf-8")
    model, watcher = watching
    expected = watcher.score(model, CHATS)
    status, printed = alone("monitor", folder / "watch.safetensors", name)
    assert (status, f"Flagged {expected['flagged'].sum()} of 30" in printed) == (0, True), printed
    table = pd.read_csv("scores.csv").astype({"position": "Int64"})
    pd.testing.assert_frame_equal(table[list(expected)], pd.DataFrame(expected))
    assert 0 < table["flagged"].sum() < 30
    assert (table["prompt"].tolist(), table["text"].tolist()) == (ASKED, ["'=1+1", *ANSWERS[1:]])


def test_monitor_scores_plain_texts_and_keeps_its_inputs(alone, folder, watching):
    model, _ = watching
    watcher = sl.monitor(model, tiny.vector(1), negatives=ASKED, fpr=0.2)
    watcher.save("all.safetensors")
    Path("texts.txt").write_text("\n".join(ANSWERS))
    assert alone("monitor", "all.safetensors", "texts.txt")[0] == 0
    expected = watcher.score(model, ANSWERS)["score"].tolist()
    assert pd.read_csv("scores.csv")["score"].tolist() == pytest.approx(expected)
    assert "exists already" in alone("monitor", "all.safetensors", "texts.txt")[1]
    for name in ("texts.txt", "all.safetensors"):
        printed = alone("monitor", "all.safetensors", "texts.txt", "-o", name, "--force")[1]
        assert "is an input" in printed
    assert (
        "watches answers"
        in alone("monitor", folder / "watch.safetensors", "texts.txt", "--force")[1]
    )
    Path("dpo.jsonl").write_text(jsonl([{"prompt": "a", "chosen": "b", "rejected": "c"}] * 2))
    assert "(--text)" in alone("monitor", "all.safetensors", "dpo.jsonl", "--force")[1]
