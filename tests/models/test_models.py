import huggingface_hub
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import steerlens as sl
from steerlens.engine.api import encode_continuations
from steerlens.models import adapt
from steerlens.models.adapter import short_name
from steerlens.models.text import decode, encode
from tests import naive, tiny


def test_a_plain_transformers_model_is_shown_how_to_be_wrapped():
    with pytest.raises(sl.ModelError, match=r"boot_transformers\(name, hf_model=model\)"):
        sl.attach(tiny.reference("gpt2"), tiny.vector())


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


def test_a_bridge_that_would_lose_its_cache_generates_without_one():
    """A stand-in for transformers 5.27, whose `forward` takes `cache` for `past_key_values`."""
    model, how = tiny.build("gpt2"), {"do_sample": False, "verbose": False}
    expected, own = model.generate("the room was", **how), model.original_model.forward

    def forward(input_ids, cache=None, **kwargs):
        kept = {name: kwargs[name] for name in kwargs.keys() & {"position_ids"}}
        return own(input_ids, **kept, use_cache=True)

    model.original_model.forward = forward
    assert model.generate("the room was", **how) != expected
    with sl.attach(model, 0 * tiny.vector()):
        assert model.generate("the room was", **how) == expected


def test_dropout_is_off_for_a_model_left_in_training_mode():
    model = tiny.build("gpt2")
    expected = sl.nll(model, ["the room"], [" was warm"])
    model.original_model.train()
    assert sl.nll(model, ["the room"], [" was warm"]) == expected
    assert model.original_model.training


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


def test_a_chat_prompt_has_exactly_one_bos(tiny_model):
    model = tiny_model("llama")
    (prompt,) = sl.chat_prompts(model, "hello", system="be brief")
    assert prompt == f"{tiny.END}system: be brief\nuser: hello\nassistant:\n"
    assert [ids.count(0) for ids in encode(adapt(model), [prompt, "hello"])] == [1, 1]


def test_chat_pairs_are_answers_to_their_own_prompts(tiny_model):
    model = tiny_model("llama")
    pairs = sl.chat_pairs(model, sl.Pairs(["Well? good day"], ["Well? bad day"], prompts=["Well?"]))
    assert pairs.negative == (f"{tiny.END}user: Well?\nassistant:\nbad day",)
    assert sl.tokens_read(model, pairs, pool="response")["read"].tolist() == ["good day", "bad day"]


def test_sentencepiece_spaces_survive_decoding_and_scoring():
    pieces = Tokenizer(
        models.Unigram([("<s>", 0), ("▁the", -1), ("▁cat", -1), ("s", -2), ("▁", -3)], unk_id=0)
    )
    pieces.pre_tokenizer, pieces.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    adapter = adapt(tiny.build("llama"))
    adapter.model.tokenizer.backend_tokenizer.model = pieces.model
    adapter.model.tokenizer.backend_tokenizer.pre_tokenizer = pieces.pre_tokenizer
    adapter.model.tokenizer.backend_tokenizer.decoder = pieces.decoder
    assert [decode(adapter, (1,), (2,)), decode(adapter, (1, 2), (3,))] == [" cat", "s"]
    assert encode_continuations(adapter, ["the", "the cat"], [" cat", "s"])[1] == [(2,), (3,)]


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
