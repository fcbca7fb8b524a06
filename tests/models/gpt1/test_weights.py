import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache
from transformers import OpenAIGPTLMHeadModel, OpenAIGPTTokenizer

from steerlens.errors import FileError, InputError, SteerlensWarning
from steerlens.models.gpt1 import from_transformers, load_gpt1
from steerlens.models.gpt1.tokenizer import TOKENIZER_FILES

weights = pytest.mark.weights


@pytest.fixture
def saved(make_reference, vocabulary_folder, tmp_path):
    reference = make_reference(40478)
    reference.save_pretrained(tmp_path)
    for name in TOKENIZER_FILES:
        shutil.copyfile(vocabulary_folder / name, tmp_path / name)
    return tmp_path, reference


def test_untied_unembedding(make_reference, ids):
    reference = make_reference(tie_word_embeddings=False)
    assert_close(from_transformers(reference)(ids), reference(ids).logits)


def test_transformers_own_tokenizer_draws_a_warning(reference):
    with pytest.warns(SteerlensWarning, match="not the one it was trained with"):
        from_transformers(reference, OpenAIGPTTokenizer())


@weights
def test_a_saved_folder_loads_in_the_dtype_asked(saved, ids):
    folder, reference = saved
    model = load_gpt1(folder, dtype=torch.float64)
    assert_close(model(ids), reference.double()(ids).logits)


@weights
@pytest.mark.parametrize("name", ["config.json", "model.safetensors", *TOKENIZER_FILES])
def test_cut_and_missing_files_are_named(saved, name):
    folder, _ = saved
    content = (folder / name).read_bytes()
    half = content[: len(content) // 2]
    (folder / name).write_bytes(half.rpartition(b"\n")[0] or half)
    with pytest.raises(FileError, match=name):
        load_gpt1(folder)
    (folder / name).unlink()
    with pytest.raises(FileError, match=name):
        load_gpt1(folder)


@weights
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "not GPT-1"),
        ({"n_embd": 24}, "config.json implies"),
        ({"n_layer": 4}, "holds 3 blocks"),
        ({"n_layer": 2}, "config.json implies"),
        ({"n_head": None}, "n_head"),
    ],
)
def test_a_configuration_of_another_model(saved, change, message):
    config = saved[0] / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InputError, match=message):
        load_gpt1(saved[0])


@weights
def test_nan_weights(saved):
    path = saved[0] / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["transformer.h.1.ln_2.bias"][3] = torch.nan
    save_file(tensors, path)
    with pytest.raises(FileError, match=r"h\.1\.ln_2\.bias .* NaN"):
        load_gpt1(saved[0])


@pytest.mark.parametrize("options", [{"device": "abacus"}, {"dtype": torch.int8}])
def test_bad_placement(tmp_path, options):
    with pytest.raises(InputError, match=next(iter(options))):
        load_gpt1(tmp_path, **options)


@weights
@torch.no_grad()
def test_real_logits_match_transformers(gpt1):
    reference = OpenAIGPTLMHeadModel.from_pretrained("openai-community/openai-gpt").eval()
    texts = ["I didn't like it.", "The reviews of the show said that it wasn't bad at all."]
    short, long = (gpt1.to_tokens(text) for text in texts)
    expected_short, expected_long = (reference(tokens).logits[0] for tokens in (short, long))
    cache = TransformerLensKeyValueCache.init_cache(gpt1.cfg, "cpu", 1)
    pieces = [gpt1(piece, past_kv_cache=cache)[0] for piece in long.split([11, 1, 2], dim=1)]
    for actual, expected in [
        (gpt1(texts[1])[0], expected_long),
        (gpt1(texts, padding_side="right")[0, :6], expected_short),
        (gpt1(texts, padding_side="left")[0, -6:], expected_short),
        (torch.cat(pieces), expected_long),
    ]:
        assert_close(actual, expected, atol=1e-4, rtol=0)


@weights
@torch.no_grad()
def test_the_studys_samples_keep_their_tokens_and_nll(gpt1, shared):
    for line in (shared / "paper" / "generations.jsonl").read_text().splitlines():
        sample = json.loads(line)
        continuation = gpt1.to_tokens(sample["text"])
        assert continuation.shape == (1, 24)
        assert gpt1.to_string(continuation[0]) == sample["text"]
        tokens = torch.cat([gpt1.to_tokens(sample["prompt"]), continuation], 1)
        losses = gpt1(tokens, return_type="loss", loss_per_token=True)
        assert losses[0, -24:].mean().item() == pytest.approx(sample["nll"], abs=1e-4)
