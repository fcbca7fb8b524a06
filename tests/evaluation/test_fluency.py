import json

import pandas as pd
import pytest
import torch

import steerlens as sl
from steerlens.storage.folder import Folder
from tests import naive, tiny

QUESTIONS = ["the room was", "it"]
OTHER = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{% endfor %}[{{ tone }}]\n"


@pytest.fixture(scope="module")
def second():
    model = tiny.build("gpt2")
    model.tokenizer.chat_template = OTHER
    return model


@pytest.fixture
def chat(run, tiny_model):
    model = tiny_model("llama")
    prompts = sl.chat_prompts(model, QUESTIONS, system="good.", tone="kind")
    return lambda **more: run(model=model, prompts=prompts, strengths=1, samples=1, **more)


def test_the_second_model_reads_a_chat_in_its_own_template(chat, second, tmp_path):
    result, plain = chat(fluency_model=second), tiny.reference("gpt2")
    for row in result.generations.itertuples():
        start = second.tokenizer.encode(
            f"[system] good.[user] {row.prompt}[kind]", add_special_tokens=False
        )
        end = second.tokenizer.encode(row.text, add_special_tokens=False)
        log_probs = naive.log_probs(plain, (*start, *end))[len(start) - 1 : -1]
        expected = -log_probs[torch.arange(len(end)), end].mean().item()
        assert row.second_nll == pytest.approx(expected, abs=1e-4)
    chat().save(tmp_path)
    later = sl.SweepResult.load(tmp_path).rescore(fluency_model=second)
    pd.testing.assert_frame_equal(later.generations, result.generations, atol=1e-5)


def test_a_second_model_without_a_template_reads_the_question(chat):
    base = tiny.build("gpt1")
    base.tokenizer.chat_template = None
    table = chat(fluency_model=base).generations
    expected = sl.nll(base, table["prompt"].tolist(), table["text"].tolist())
    assert table["second_nll"].tolist() == pytest.approx(expected, abs=1e-5)


def test_what_version_2_measured_without_the_template_is_measured_again(chat, second, tmp_path):
    right, folder = chat(fluency_model=second, out=tmp_path), Folder(tmp_path)
    manifest, parts = folder.read()
    for name, rows in parts.items():
        folder.write_part(manifest, rows.assign(second_nll=rows["second_nll"] + 1), old=name)
    old = manifest.to_json() | {"version": 2, "scorers": {"vowels": {}}}
    old["facts"] = {key: {"question": facts["question"]} for key, facts in old["facts"].items()}
    (tmp_path / "manifest.json").write_text(json.dumps(old))
    chat(fluency_model=second, out=tmp_path)
    pd.testing.assert_frame_equal(sl.SweepResult.load(tmp_path).rows, right.rows, atol=1e-5)
