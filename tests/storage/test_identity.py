"""Rows of two models, hooks or functions never share a folder, and only storing pays for that."""

import copy
import json
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
import transformers as hf

import steerlens as sl
from steerlens.models import adapt
from steerlens.models.copies import unwrapped
from steerlens.storage import identity
from steerlens.storage.identity import ModelRecord
from tests import tiny

SMALL = {"vectors": {"a": tiny.vector(1)}, "strengths": 0.5, "samples": 1, "max_new_tokens": 3}


def mistral(dtype=torch.float32, **changes):
    """The same weights under another config."""
    config = copy.deepcopy(tiny.MORE["mistral"])
    config.update({"architectures": ["MistralForCausalLM"]} | changes)
    plain = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    plain.load_state_dict(tiny.reference("mistral").state_dict())
    return tiny.bridged(plain.to(dtype))


def record(model):
    return ModelRecord.of(adapt(model))


def edit_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def test_another_window_or_rope_is_refused(run, tmp_path):
    run(model=mistral(torch.bfloat16), out=tmp_path, **SMALL)
    rope = {"rope_type": "default", "rope_theta": 20000.0}
    for changes, message in (
        ({"sliding_window": 40}, "sliding_window: 6, not 40"),
        ({"rope_parameters": rope}, "rope_theta: 10000.0, not 20000.0"),
    ):
        with pytest.raises(sl.FileError, match=message):
            run(model=mistral(torch.bfloat16, **changes), out=tmp_path, **SMALL)


@pytest.mark.parametrize(
    ("family", "setting", "value"),
    [("gpt1", "eps", 2e-5), *([("hooked-gemma2", "window_size", 7)] if tiny.TL3 else [])],
)
def test_a_hooked_models_config_counts_too(family, setting, value):
    model = tiny.build(family)
    before = record(model)
    model.cfg.model_name, model.cfg.use_attn_result = "renamed", True
    assert not before.differences(record(model))
    setattr(model.cfg, setting, value)
    assert before.differences(record(model))[0].startswith(f"{setting}: ")


def test_how_a_model_was_loaded_does_not_count(tiny_model, tmp_path):
    plain = tiny.reference("llama")
    plain.config.update({"use_cache": False, "attention_dropout": 0.5, "my_note": "fine-tuned"})
    plain.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    built, loaded = record(tiny_model("llama")), record(sl.load_model(tmp_path, device="cpu"))
    assert built.config.items() <= loaded.config.items()
    assert built.weights == loaded.weights


def test_the_zero_bias_that_transformer_lens_3_adds_does_not_count():
    model = tiny.build("llama")
    head, records = unwrapped(model.unembed), []
    for bias in (None, torch.zeros(tiny.VOCAB), torch.full((tiny.VOCAB,), 1e-6)):
        head.bias = None if bias is None else torch.nn.Parameter(bias)
        records.append(record(model))
    absent, zero, real = records
    assert absent.weights == zero.weights
    assert absent.differences(real) == ["weights"]
    for stored in (zero.weights, zero.weights_with_bias):  # by version 2, on either library
        assert not replace(zero, weights=stored, weights_with_bias=None).differences(absent)


def test_an_upgrade_may_add_and_drop_entries_of_the_config(run, tiny_model, tmp_path):
    def as_another_release(manifest):
        config = manifest["model"]["config"]
        config["old_name"] = config.pop("rms_norm_eps")

    first = run(model=tiny_model("llama"), out=tmp_path, **SMALL)
    edit_manifest(tmp_path, as_another_release)
    assert run(model=tiny_model("llama"), out=tmp_path, **SMALL).rows.equals(first.rows)


def test_a_slightly_changed_function_is_refused_in_bfloat16(run, tmp_path):
    model = tiny.build("llama", torch.bfloat16)
    for _ in range(2):
        run(model=model, out=tmp_path, mode=lambda x, v: x + v, **SMALL)
    for changed in (lambda x, v: x + 1.02 * v, lambda x, v: x + v.clamp(-4, 4)):
        with pytest.raises(sl.FileError, match="another mode function under the name 'a'"):
            run(model=model, out=tmp_path, mode=changed, **SMALL)


def test_a_slightly_changed_hook_is_refused_in_bfloat16(run, tmp_path):
    model, factor = tiny.build("llama", torch.bfloat16), 1.1
    model.add_hook("blocks.1.hook_mlp_out", lambda x, hook: factor * x)
    for _ in range(2):
        run(model=model, out=tmp_path, **SMALL)
    factor = 1.12
    with pytest.raises(sl.FileError, match="differs in its outputs"):
        run(model=model, out=tmp_path, **SMALL)


def test_only_storing_reads_the_weights_or_tries_the_model(run, tiny_model, tmp_path, monkeypatch):
    costly = {name: Mock(wraps=getattr(identity, name)) for name in ("_digests", "trial_log_probs")}
    for name, spy in costly.items():
        monkeypatch.setattr(identity, name, spy)
    arguments = SMALL | {"fluency_model": tiny_model("llama")}
    run(**arguments).save(tmp_path / "saved")
    assert [spy.call_count for spy in costly.values()] == [0, 0]
    run(**arguments, out=tmp_path / "stored")
    assert [spy.call_count for spy in costly.values()] == [2, 2]


def test_a_result_saved_after_its_model_changed_belongs_to_the_old_model(run, tiny_model, tmp_path):
    model = tiny.build("gpt1")
    result = run(model=model, **SMALL)
    model.W_pos.data *= 1.05
    result.save(tmp_path)
    assert sl.SweepResult.load(tmp_path).manifest.model.weights is None
    with pytest.raises(sl.FileError, match="another model"):
        run(model=model, out=tmp_path, **SMALL)
    with pytest.raises(sl.FileError, match="none of these prompts"):
        run(model=model, out=tmp_path, prompts=["a new one"], **SMALL)
    assert run(out=tmp_path, **SMALL).rows.equals(result.rows)
    assert sl.SweepResult.load(tmp_path).manifest.model == record(tiny_model())


def test_a_saved_result_is_not_continued_on_a_guess(run, tiny_model, tmp_path):
    half = tiny.build("gpt1", torch.bfloat16)
    run(model=half, **SMALL).save(tmp_path / "half")
    with pytest.raises(sl.FileError, match="no record of the model's weights"):
        run(model=half, out=tmp_path / "half", **SMALL)
    second = tiny.build("gpt1")
    run(fluency_model=second, **SMALL).save(tmp_path / "fluency")
    second.W_pos.data *= 1.5
    with pytest.raises(sl.FileError, match="another fluency_model"):
        run(fluency_model=second, out=tmp_path / "fluency", **SMALL)
