import json
from functools import partial

import pytest
import torch
import transformers as hf
from huggingface_hub import ModelCard
from peft import PeftModel
from safetensors.torch import load_file

import steerlens as sl
from steerlens.fitting.exporting import export as exporting
from steerlens.fitting.exporting import updates
from tests import naive, tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*only roughly the steering")
VEC = tiny.vector(1, norm=1.5)
PROMPTS = [" ".join(prompt.split()[:4]) for prompt in sl.builtin_prompts()[:40]]
ABLATE = {"mode": "ablate"}


def export(model, steering, folder, **options):
    return sl.export(model, steering, folder, PROMPTS, **options)


@pytest.fixture
def drawn(monkeypatch):
    """Gets the samples of each export."""
    found, answers = [], exporting.answers
    monkeypatch.setattr(exporting, "answers", lambda *a: found.append(answers(*a)) or found[-1])
    return found


def share(plain, loaded, samples, vectors, **how):
    """By plain transformers, with a torch hook for the steering."""
    before = after = 0
    for sample in samples:
        ids, start = sample.ids, len(sample.prompt)
        steered = naive.log_probs(plain, ids, vectors, start, **how)[start - 1 : -1]
        gaps = [steered - naive.log_probs(each, ids)[start - 1 : -1] for each in (plain, loaded)]
        before, after = (
            before + (steered.exp() * gaps[0]).sum(),
            after + (steered.exp() * gaps[1]).sum(),
        )
    return float(1 - after / before)


def with_lora(family, folder):
    return PeftModel.from_pretrained(tiny.reference(family), folder)


@pytest.mark.parametrize(
    ("family", "vectors", "how", "least"),
    [
        ("gpt2", [VEC], {}, 0.99),
        ("gpt2", [tiny.vector(n) for n in range(3)], ABLATE, 0.97),
        ("plain-gpt2", [VEC], {"mode": "cap", "limit": 0.0}, 0.8),
        ("plain-gpt2", [VEC], {"positions": "response"}, 0.9),
        ("plain-neox", [tiny.vector(2, site="resid_pre")], {}, 0.98),
        ("plain-llama", [tiny.vector(1, site="z")], ABLATE, 0.95),
        ("plain-llama", [tiny.vector(1, site="attn_out")], ABLATE, 0.95),
        ("plain-bloom", [VEC], {}, 0.99),
        ("qwen2", [VEC], {}, 0.8),
        ("plain-gemma2", [VEC], {}, 0.8),
    ],
)
def test_peft_loads_a_lora_that_matches_as_it_says(
    tiny_model, drawn, tmp_path, family, vectors, how, least
):
    result = export(tiny_model(family), sl.Intervention(vectors, **how), tmp_path)
    ((searched, held_out),) = drawn
    assert not {sample.prompt for sample in held_out} & {sample.prompt for sample in searched}
    found = share(tiny.reference(family), with_lora(family, tmp_path), held_out, vectors, **how)
    assert result.matched.estimate == pytest.approx(found, abs=1e-3)
    assert least < found < result.matched.high <= 1
    assert ("only roughly" in result.note) == (found < 0.9)


def test_with_experts_attention_holds_the_steering_or_it_is_refused(tiny_model, drawn, tmp_path):
    """Random attention has something steady to read only where the texts share a template."""
    model = tiny_model("plain-qwen3_moe")
    result = sl.export(model, VEC, tmp_path / "chat")
    loaded = with_lora("qwen3_moe", result.folder)
    found = share(tiny.reference("qwen3_moe"), loaded, drawn[0].held_out, VEC)
    assert 0.8 < found == pytest.approx(result.matched.estimate, abs=1e-3)
    with pytest.raises(sl.NoEffectError, match="experts take no update"):
        export(tiny_model("plain-mixtral"), VEC, tmp_path / "plain")


@pytest.mark.parametrize("family", ["gpt2", "llama", "neox"])
def test_a_merged_checkpoint_loads_whole_and_leaves_the_model(tiny_model, drawn, tmp_path, family):
    model = tiny_model(family)
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    with sl.attach(model, tiny.vector(0)), torch.inference_mode():
        result = export(model, VEC, tmp_path / "new" / "model", merge=True)
    loaded, report = hf.AutoModelForCausalLM.from_pretrained(
        result.folder, output_loading_info=True
    )
    assert not any(report.values())
    found = share(tiny.reference(family), loaded, drawn[0].held_out, VEC)
    assert result.matched.estimate == pytest.approx(found, abs=1e-3)
    assert (
        hf.AutoTokenizer.from_pretrained(result.folder).get_vocab() == model.tokenizer.get_vocab()
    )
    assert weights.keys() == model.state_dict().keys()
    assert all(torch.equal(weight, weights[name]) for name, weight in model.state_dict().items())
    assert all(weight.grad is None for weight in model.parameters())


def test_the_files_keep_to_vllms_rules_and_the_card_says_what_was_done(tiny_model, tmp_path):
    model = tiny_model("plain-llama")
    steering = sl.Intervention(VEC, keep_norm=True) + sl.Intervention(tiny.vector(2, 1, 0.5))
    result = export(model, steering, tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert 1 < config["r"] == config["lora_alpha"] <= 16
    assert config["bias"] == "none"
    assert not config.keys() & {"modules_to_save", "use_dora", "rank_pattern", "lora_bias"}
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    assert {min(tensor.shape) for tensor in tensors.values()} == {config["r"]}
    assert {name.split(".")[-3] for name in tensors} == {"o_proj", "down_proj"}
    card = ModelCard.load(tmp_path / "README.md")
    assert card.data.library_name == "peft"
    assert f"{result.matched:.1%}" in card.text
    assert "add at block 1, keeping the norm" in card.text


def test_an_eraser_and_distilled_vectors_take_the_same_route(tiny_model, few_pairs, tmp_path):
    model = tiny_model("plain-gpt2")
    distilled = sl.distil(model, "be glad", PROMPTS, chat=False, max_new_tokens=4, steps=1)
    assert export(model, distilled.intervention, tmp_path / "a").matched.low > 0.95
    assert export(model, sl.eraser(model, few_pairs, 1), tmp_path / "b").matched.low > 0.8


def test_the_search_mends_what_least_squares_cannot_see(tiny_model, tmp_path, monkeypatch):
    model, weak = tiny_model("plain-granite"), 0.3 * VEC  # Granite halves what a matrix writes.
    polished = export(model, weak, tmp_path / "a").matched
    monkeypatch.setattr(exporting, "_NEEDS_NO_POLISH", -torch.inf)
    assert export(model, weak, tmp_path / "b").matched.high < polished.low


def test_blocks_that_take_turns_for_memory_give_the_same(tiny_model, tmp_path, monkeypatch):
    model = tiny_model("plain-gpt2")
    steering = sl.Intervention(VEC, mode="ablate", layers="all", sites="all")
    together = export(model, steering, tmp_path / "a").matched
    monkeypatch.setattr(exporting.Regression, "size", 2**50)
    assert export(model, steering, tmp_path / "b").matched == pytest.approx(together, abs=1e-3)
    assert together.estimate > 0.8


@pytest.mark.parametrize("merge", [False, True])
def test_it_is_the_files_that_are_measured(tiny_model, tmp_path, monkeypatch, merge):
    model, save, save_whole = (
        tiny_model("plain-gpt2"),
        updates.save_file,
        hf.PreTrainedModel.save_pretrained,
    )
    monkeypatch.setattr(
        updates, "save_file", lambda t, *a: save({n: 0 * w for n, w in t.items()}, *a)
    )
    monkeypatch.setattr(hf.PreTrainedModel, "save_pretrained", lambda m, f, **_: save_whole(m, f))
    with pytest.raises(sl.NoEffectError, match=r"only -?0%"):
        export(model, VEC, tmp_path / "new", merge=merge)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("merge", [False, True])
def test_half_precision(tmp_path, merge):
    result = export(tiny.build("plain-gpt2", torch.bfloat16), 2 * VEC, tmp_path, merge=merge)
    assert result.matched.low > 0.95


def test_a_rough_match_warns_and_a_poor_one_is_not_written(tiny_model, tmp_path):
    with pytest.warns(sl.SteerlensWarning, match="only roughly") as caught:
        export(
            tiny_model("plain-qwen3"), sl.Intervention(VEC, **ABLATE, layers="all"), tmp_path / "a"
        )
    assert __file__ in [each.filename for each in caught]
    assert "only roughly" in (tmp_path / "a" / "README.md").read_text("utf-8")
    with pytest.raises(sl.NoEffectError, match="nothing was written"):
        export(tiny_model("plain-llama"), sl.Intervention(VEC, positions=[20]), tmp_path / "b")
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_what_weights_cannot_hold_is_refused(tiny_model, few_pairs, tmp_path):
    model = tiny_model("plain-gpt2")
    ordinary = sl.builtin_prompts()
    for options in (
        {"positions": sl.Tokens.after("the")},
        {"when": sl.probe(model, few_pairs, layers=0)[0]},
        {"when": sl.monitor(model, few_pairs, 0, negatives=ordinary, fpr=0.1)},
    ):
        with pytest.raises(sl.InputError, match="cannot wait"):
            export(model, sl.Intervention(VEC, **options), tmp_path)
    for nothing in (0 * VEC, 1e-4 * VEC):
        with pytest.raises(sl.NoEffectError, match="hardly changes"):
            export(model, nothing, tmp_path)
    with pytest.raises(sl.InputError, match="at least 10 different"):
        sl.export(model, VEC, tmp_path, PROMPTS[:9])
    assert list(tmp_path.iterdir()) == []


def test_nothing_is_replaced(tiny_model, tmp_path, monkeypatch):
    model, notes, card = tiny_model("plain-gpt2"), tmp_path / "notes.txt", exporting._card
    notes.write_text("mine")
    for taken, message in ((tmp_path, "exists"), (notes, "exists"), (notes / "x", "Cannot write")):
        with pytest.raises(sl.FileError, match=message):
            export(model, VEC, taken)
    (late := tmp_path / "late").mkdir()
    monkeypatch.setattr(exporting, "_card", lambda *a: (late / "README.md").touch() or card(*a))
    with pytest.raises(sl.FileError, match="Cannot write"):
        export(model, VEC, late)
    assert sorted(tmp_path.rglob("*")) == [late, late / "README.md", notes]
    assert (notes.read_text(), (late / "README.md").read_text()) == ("mine", "")


def test_a_model_that_no_checkpoint_holds_is_refused(tiny_model, tmp_path):
    with pytest.raises(sl.ModelError, match="has an adapter already"):
        export(tiny_model("peft-llama"), VEC, tmp_path / "out")
    with pytest.raises(sl.ModelError, match="not one of its checkpoints"):
        export(tiny_model("gpt1"), VEC, tmp_path / "out")
    processed = tiny.build("gpt2")
    processed.enable_compatibility_mode(disable_warnings=True)
    with pytest.raises(sl.ModelError, match="processed its weights"):
        export(processed, VEC, tmp_path / "out")


def saved(plain, folder, tokenizer):
    plain.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def test_load_model_opens_an_export_and_only_merges_on_top_of_it(tmp_path):
    model = sl.load_model(saved(tiny.reference("gpt2"), tmp_path / "base", tiny.tokenizer()))
    loaded = sl.load_model(export(model, VEC, tmp_path / "lora").folder)
    nll = partial(sl.nll, prompts=PROMPTS, continuations=[" was good"] * len(PROMPTS))
    plain, found = torch.tensor(nll(model)), torch.tensor(nll(loaded))
    with sl.attach(model, VEC):
        steered = torch.tensor(nll(model))
    assert (found - steered).norm() < 0.2 * (plain - steered).norm()
    with pytest.raises(sl.ModelError, match="Use merge=True"):
        export(loaded, VEC, tmp_path / "second")
    assert export(loaded, VEC, tmp_path / "second", merge=True).matched.low > 0.95


def test_gpt1_is_exported_from_its_checkpoint_unless_it_was_edited(drawn, tmp_path):
    model = sl.load_model(saved(tiny.reference("gpt1"), tmp_path / "base", tiny.gpt1_tokenizer()))
    prompts = [prompt[:12] for prompt in PROMPTS]
    result = sl.export(model, VEC, tmp_path / "lora", prompts)
    found = share(tiny.reference("gpt1"), with_lora("gpt1", result.folder), drawn[0].held_out, VEC)
    assert 0.95 < found == pytest.approx(result.matched.estimate, abs=1e-3)
    model.blocks[0].mlp.b_out.data[0] += 1
    with pytest.raises(sl.ModelError, match="unedited"):
        sl.export(model, VEC, tmp_path / "other", prompts)


def test_a_quantised_model_takes_a_lora_but_no_merge(tmp_path):
    wider = {"hidden_size": 64, "intermediate_size": 128}  # as its kernels need
    torch.manual_seed(0)
    plain = hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**tiny.CONFIGS["neox"].to_dict() | wider))
    model = hf.AutoModelForCausalLM.from_pretrained(
        saved(plain, tmp_path / "base", tiny.tokenizer()),
        quantization_config=hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    )
    vec = sl.SteeringVector(torch.randn(64) / 2, 1)
    with pytest.raises(sl.ModelError, match="Quantised"):
        export(model, vec, tmp_path / "lora", merge=True)
    assert export(model, vec, tmp_path / "lora").matched.low > 0.95
