"""llama.cpp runs an exported LoRA as the steering."""

import json
import shutil
from urllib.request import Request, urlopen

import gguf
import pytest
import torch
import transformers as hf
from safetensors.numpy import load_file

import steerlens as sl
from tests import llama_cpp, naive

pytestmark = [
    pytest.mark.weights,
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on PATH"),
]


def write_gguf(folder, path, n_layers):
    """The adapter's tensors under llama.cpp's names, in the place of its converter."""
    file = gguf.GGUFWriter(path, "llama")
    file.add_type(gguf.GGUFType.ADAPTER)
    file.add_string(gguf.Keys.Adapter.TYPE, "lora")
    alpha = json.loads((folder / "adapter_config.json").read_text())["lora_alpha"]
    file.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, n_layers)
    for key, tensor in load_file(folder / "adapter_model.safetensors").items():
        module, side, _ = key.removeprefix("base_model.model.").rsplit(".", 2)
        file.add_tensor(f"{names.get_name(module)}.weight.{side.lower()}", tensor)
    file.write_header_to_file(), file.write_kv_data_to_file(), file.write_tensors_to_file()
    file.close()


def test_llama_cpp_draws_its_tokens_as_the_steered_model_would(tmp_path):
    model = hf.AutoModelForCausalLM.from_pretrained(llama_cpp.NAME, dtype=torch.float32)
    vec = sl.extract(model, sl.Pairs.builtin("food")[::4], layers=15)[15].with_strength(0.25)
    write_gguf(sl.export(model, vec, tmp_path / "lora").folder, tmp_path / "lora.gguf", 30)
    (text,) = sl.chat_prompts(model, "What did you do last winter?")
    prompt = hf.AutoTokenizer.from_pretrained(llama_cpp.NAME).encode(text)
    asked = {"prompt": prompt, "n_predict": 32, "temperature": 0, "n_probs": 1}
    with llama_cpp.server(tmp_path, "--lora", tmp_path / "lora.gguf", "--threads", 1) as address:
        url = address.removesuffix("/v1") + "/completion"
        with urlopen(Request(url, json.dumps(asked).encode())) as reply:
            drawn = json.load(reply)["completion_probabilities"]
    tokens, theirs = [each["id"] for each in drawn], torch.tensor([e["logprob"] for e in drawn])
    steered, plain = (
        naive.log_probs(model, prompt + tokens, each)[len(prompt) - 1 :][range(len(tokens)), tokens]
        for each in (vec, None)
    )
    print(
        "RATIO",
        (theirs - steered).norm() / (plain - steered).norm(),
        (theirs - steered).abs().mean(),
        (plain - steered).abs().mean(),
        len(tokens),
    )
    assert (theirs - steered).norm() < 0.15 * (plain - steered).norm()
