import subprocess
from unittest.mock import Mock

import huggingface_hub
import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import steerlens as sl
from steerlens.data.tokenizing import decode, encode, encode_continuations
from steerlens.models import adapt
from steerlens.models.adapter import short_name
from tests import naive, tiny


@pytest.mark.skipif(not tiny.TL3, reason="TransformerLens 4's GPT-1 bridge works")
def test_the_gpt1_bridge_of_transformer_lens_3_is_refused():
    with pytest.raises(sl.ModelError, match="never fired"):
        sl.attach(tiny.build("bridge-gpt1"), tiny.vector())


@pytest.mark.parametrize(
    ("keep_calling", "message"), [(False, "never fired"), (True, "ignores changes")]
)
def test_a_hook_that_does_nothing_is_an_error(keep_calling, message):
    model = tiny.build("gpt1")
    block = model.blocks[1]
    own = block.forward
    block.forward = lambda resid, **kwargs: (keep_calling and own(resid, **kwargs), resid)[1]
    with pytest.raises(sl.ModelError, match=message):
        sl.generate(model, ["a"], tiny.vector())


def test_a_model_that_sees_the_future_is_refused():
    model = tiny.build("gpt1")
    model.blocks[0].register_forward_hook(lambda _m, _i, out: out + out.mean(1, keepdim=True))
    with pytest.raises(sl.ModelError, match="later tokens"):
        sl.extract(model, sl.Pairs(["a"], ["b"]))


def test_trying_a_model_does_not_run_the_users_hooks():
    model, calls = tiny.build("gpt1"), []
    model.add_hook("hook_embed", lambda x, hook: calls.append(x))
    sl.attach(model, tiny.vector())
    assert not calls
    model(torch.tensor([[1]]))
    assert len(calls) == 1


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_general_path_keeps_its_cache_and_leaves_the_model_alone(family):
    """transformers 5.24 renamed the cache's argument."""
    model, widths = tiny.build(family), []
    model.add_hook("blocks.0.hook_resid_pre", lambda resid, hook: widths.append(resid.shape[1]))
    sl.generate(model, "the room was", max_new_tokens=4, temperature=0)
    assert widths[1:] == [1, 1, 1]
    assert getattr(model.adapter, "supports_kv_cache", True)
    assert "_update_kv_cache" not in vars(model.blocks[0].attn)


@pytest.mark.filterwarnings("error::FutureWarning")
def test_the_models_own_generate_passes_no_deprecated_argument(folder):
    model, ids = sl.load_model(folder, device="cpu"), (5, 9, 2)
    got = model.generate(torch.tensor([ids]), 4, do_sample=False, stop_at_eos=False, verbose=False)
    assert tuple(got[0, 3:].tolist()) == naive.greedy(tiny.reference("llama"), ids, 4)


@pytest.mark.parametrize("hooked", [False, True])
def test_dropout_is_off_in_any_part_left_in_training_mode(hooked):
    model = tiny.build("gpt2")
    expected = sl.nll(model, ["the room"], [" was warm"])
    if hooked:
        model.add_hook("hook_embed", lambda x, hook: x)
    model.blocks.train()
    assert sl.nll(model, ["the room"], [" was warm"]) == pytest.approx(expected, abs=1e-5)
    assert (model.blocks[0].training, model.original_model.training) == (True, False)


@pytest.mark.parametrize(
    "name",
    [
        "gpt2",
        "openai-community/gpt2",
        "a/GPT2/",
        "hub/models--openai-community--gpt2/snapshots/607a30",
    ],
)
def test_names_of_one_model_agree(name):
    assert short_name(name) == "gpt2"


def test_sentencepiece_spaces_survive_decoding_and_scoring():
    pieces = Tokenizer(
        models.Unigram([("<s>", 0), ("▁the", -1), ("▁cat", -1), ("s", -2), ("▁", -3)], unk_id=0)
    )
    pieces.pre_tokenizer, pieces.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    adapter = adapt(tiny.build("llama"))
    adapter.model.tokenizer.backend_tokenizer.model = pieces.model
    adapter.model.tokenizer.backend_tokenizer.pre_tokenizer = pieces.pre_tokenizer
    adapter.model.tokenizer.backend_tokenizer.decoder = pieces.decoder
    assert [decode(adapter, (2,)), decode(adapter, (3,))] == [" cat", "s"]
    assert encode_continuations(adapter, ["the", "the cat"], [" cat", "s"])[1] == [(2,), (3,)]


def test_byte_fallback_text_decodes_after_any_prompt_and_when_cut_short():
    vocabulary = {"<s>": 0, "a": 1} | {f"<0x{byte:02X}>": 2 + byte for byte in range(256)}
    adapter = adapt(tiny.build("llama"))
    backend = adapter.model.tokenizer.backend_tokenizer
    backend.model, backend.pre_tokenizer = models.BPE(vocabulary, [], byte_fallback=True), None
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    ids = tuple(2 + byte for byte in "喜欢😀".encode())
    assert [decode(adapter, ids), decode(adapter, ids[:-1])] == ["喜欢😀", "喜欢\ufffd"]


@pytest.mark.weights
@pytest.mark.parametrize(
    "sides", [("i feel 😀 today .", "i feel 😢 today ."), ("我很喜欢。", "我不喜欢。")]
)
def test_texts_that_the_model_cannot_read_are_an_error(gpt1, sides):
    with pytest.raises(sl.InputError, match="unknown tokens"):
        sl.extract(gpt1, sl.Pairs(sides[:1], sides[1:]))


@pytest.fixture
def folder(tmp_path):
    tiny.reference("llama").save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    return tmp_path


def test_loading_from_a_folder(folder):
    model = sl.load_model(folder, device="cpu", dtype="bfloat16")
    assert adapt(model).dtype == torch.bfloat16
    got = sl.load_model(folder, device="cpu")(torch.tensor([[5, 9]]))[0].log_softmax(-1)
    torch.testing.assert_close(got, naive.log_probs(tiny.reference("llama"), [5, 9]))


def test_a_damaged_folder_is_named(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:999])
    with pytest.raises(sl.ModelError, match="Cannot load"):
        sl.load_model(folder)
    (folder / "config.json").unlink()
    with pytest.raises(sl.FileError, match=r"config\.json"):
        sl.load_model(folder)


def test_no_network_and_no_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(sl.FileError, match="network"):
        sl.load_model("gpt1")


@pytest.mark.parametrize("options", [{"dtype": "int8"}, {"device": "abacus"}])
def test_bad_options(options):
    with pytest.raises(sl.InputError, match=next(iter(options))):
        sl.load_model("gpt1", **options)


def test_a_path_may_start_at_home(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    assert sl.load_model(f"~/{folder.name}", device="cpu").cfg.n_layers == tiny.LAYERS
    with pytest.raises(sl.FileError, match="is not a folder"):
        sl.load_model("~/nowhere")


def test_a_gated_repository_is_named_as_such(monkeypatch):
    def refuse(*args, **options):
        raise huggingface_hub.errors.GatedRepoError("403", response=Mock(headers={}))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(sl.FileError, match=r"gated.*hf auth login"):
        sl.load_model("owner/model")


def test_too_little_memory_is_named_as_such(folder, monkeypatch):
    monkeypatch.setattr(
        hf.AutoModelForCausalLM, "from_pretrained", lambda *a, **k: torch.empty(2**50)
    )
    with pytest.raises(sl.ModelError, match="not enough memory"):
        sl.load_model(folder)


SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
TEXT = SMALL | {
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": tiny.VOCAB,
}


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_multimodal_checkpoint_loads_and_installs_nothing(family, tmp_path, monkeypatch):
    if family == "gemma3":
        vision = SMALL | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
        config = hf.Gemma3Config(text_config=TEXT, vision_config=vision, mm_tokens_per_image=4)
    else:
        text = TEXT | {"layer_types": ["linear_attention", "full_attention"]}
        vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 32}
        config = hf.Qwen3_5Config(text_config=text, vision_config=vision)
    torch.manual_seed(0)
    hf.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    started = []
    monkeypatch.setattr(subprocess, "check_call", started.append)
    if family == "qwen3_5" and tiny.TL3:
        with pytest.raises(sl.ModelError, match=r"transformer-lens 3\..*cannot run.*Upgrade"):
            sl.load_model(tmp_path, device="cpu")
        return
    model = sl.load_model(tmp_path, device="cpu")
    assert not started
    plain = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    (ids,), vec = encode(adapt(model), ["the room"]), tiny.vector(0, norm=0)
    expected = model.tokenizer.decode(naive.greedy(plain, ids, 3))
    assert sl.generate(model, "the room", vec, temperature=0, max_new_tokens=3) == [expected]
