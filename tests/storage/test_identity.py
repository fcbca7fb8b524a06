"""Rows of two models, hooks or functions never share a folder, and only storing pays for that."""

import copy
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


def test_another_window_or_rope_is_refused(run, tmp_path):
    run(model=mistral(torch.bfloat16), out=tmp_path, **SMALL)
    rope = {"rope_type": "default", "rope_theta": 20000.0}
    for changes in ({"sliding_window": 40}, {"rope_parameters": rope}):
        with pytest.raises(sl.FileError, match="differs in its outputs"):
            run(model=mistral(torch.bfloat16, **changes), out=tmp_path, **SMALL)


@pytest.mark.parametrize("family", ["gpt1", *["hooked-gemma2"] * tiny.TL3])
def test_a_hooked_models_settings_count_if_they_change_what_it_computes(family):
    model = tiny.build(family)
    before = record(model)
    model.cfg.model_name, model.cfg.use_attn_result = "renamed", True
    assert not before.differences(record(model))
    model.blocks[0].ln1.eps = 0.1
    assert before.differences(record(model))[0].startswith("outputs")


def test_how_a_model_was_loaded_does_not_count(tiny_model, tmp_path):
    plain = tiny.reference("llama")
    plain.config.update({"use_cache": False, "attention_dropout": 0.5, "my_note": "fine-tuned"})
    plain.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    built, loaded = record(tiny_model("llama")), record(sl.load_model(tmp_path, device="cpu"))
    assert not built.differences(loaded)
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


def test_other_tokens_are_refused_whether_a_function_or_the_tokenizer_changed(run, tmp_path):
    model, chosen = tiny.build("llama"), [-1]
    small = SMALL | {"model": model, "positions": sl.Tokens.where(lambda strings: chosen)}
    small["prompts"] = [*sl.builtin_prompts()[:20], "it"]
    first = run(out=tmp_path, **small)
    chosen.append(0)
    with pytest.raises(sl.FileError, match="other tokens chosen by 'a'"):
        run(out=tmp_path, **small)
    chosen.pop()
    assert run(out=tmp_path, **small).rows.equals(first.rows)
    small |= {"positions": None, "prompts": [*tiny.PROMPTS, "zo"], "out": tmp_path / "plain"}
    run(**small)
    model.tokenizer.add_tokens(["zo"])
    with pytest.raises(sl.FileError, match="other tokens in 'zo'"):
        run(**small)


def test_a_vector_that_half_precision_rounded_otherwise_resumes(run, tmp_path):
    model, vec = tiny.build("llama", torch.bfloat16), tiny.vector(1)
    first = run(model=model, out=tmp_path, **SMALL)
    moved = vec + 0.007 * tiny.vector(1, seed=1)
    assert run(model=model, out=tmp_path, **SMALL | {"vectors": {"a": moved}}).rows.equals(
        first.rows
    )
    with pytest.raises(sl.FileError, match="another vector"):
        run(model=model, out=tmp_path, **SMALL | {"vectors": {"a": vec + 0.1 * tiny.vector(1, 1)}})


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
    costly = {name: Mock(wraps=getattr(identity, name)) for name in ("_digest", "trial_log_probs")}
    for name, spy in costly.items():
        monkeypatch.setattr(identity, name, spy)
    arguments = SMALL | {"fluency_model": tiny_model("llama")}
    run(**arguments).save(tmp_path / "saved")
    assert [spy.call_count for spy in costly.values()] == [0, 0]
    run(**arguments, out=tmp_path / "stored")
    assert [spy.call_count for spy in costly.values()] == [2, 4]


def test_a_result_saved_after_its_model_changed_belongs_to_the_old_model(run, tiny_model, tmp_path):
    model = tiny.build("gpt1")
    result = run(model=model, **SMALL)
    model.W_pos.data *= 1.05
    result.save(tmp_path)
    assert sl.SweepResult.load(tmp_path).manifest.model.weights is None
    with pytest.raises(sl.FileError, match="another model"):
        run(model=model, out=tmp_path, **SMALL)
    with pytest.raises(sl.FileError, match="Only its own prompts"):
        run(model=model, out=tmp_path, prompts=["a new one"], **SMALL)
    assert run(out=tmp_path, **SMALL).rows.equals(result.rows)
    assert sl.SweepResult.load(tmp_path).manifest.model.weights == record(tiny_model()).weights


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
