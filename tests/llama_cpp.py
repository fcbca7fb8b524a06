"""SmolLM2 in llama.cpp's own server, where that is installed."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from urllib.request import urlopen

import gguf
import pytest
import transformers as hf

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_model(model, tokenizer, path, splitting):
    """Save a Llama as llama.cpp stores one. `splitting` is its name for the pre-tokenizer."""
    config, file = model.config, gguf.GGUFWriter(path, "llama")
    file.add_context_length(1024)
    file.add_embedding_length(config.hidden_size)
    file.add_block_count(config.num_hidden_layers)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    file.add_rope_freq_base(config.rope_parameters["rope_theta"])
    tokens = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre(splitting)
    file.add_token_list(tokens)
    file.add_token_types([3 if token in tokenizer.get_added_vocab() else 1 for token in tokens])
    file.add_token_merges([" ".join(merge) for merge in merges])
    file.add_eos_token_id(tokenizer.eos_token_id)
    file.add_add_bos_token(False)
    file.add_chat_template(tokenizer.chat_template)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.float().named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring coordinates.
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        file.add_tensor(names.get_name(name, (".weight",)), weight.detach().numpy())
    file.write_header_to_file(), file.write_kv_data_to_file(), file.write_tensors_to_file()
    file.close()


@contextmanager
def server(folder, *options):
    """Yield the address of a new server on this machine."""
    if not (program := shutil.which("llama-server")):
        pytest.skip("llama-server is not on PATH")
    model = hf.AutoModelForCausalLM.from_pretrained(NAME)
    write_model(model, hf.AutoTokenizer.from_pretrained(NAME), folder / "model.gguf", "smollm")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        program,
        "-m",
        folder / "model.gguf",
        "--host",
        "127.0.0.1",
        "--port",
        port,
        *options,
    ]
    with subprocess.Popen(map(str, command), stderr=subprocess.DEVNULL) as running:
        try:
            while running.poll() is None:
                with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.3)
            assert running.poll() is None, "llama-server did not start"
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            running.terminate()
