"""llama.cpp itself applies an exported vector at the block that steerlens means."""

import json
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import torch
from einops import rearrange

from tests import naive, tiny

pytestmark = pytest.mark.skipif(
    not shutil.which("llama-debug"), reason="llama.cpp is not installed"
)


def write_model(plain, tokenizer, path):
    """Save a transformers Llama as llama.cpp stores one."""
    config, bpe = plain.config, json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
    writer.add_token_merges([" ".join(merge) for merge in bpe["merges"]])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in plain.state_dict().items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, not halves.
            weight = rearrange(weight, "(h two d) m -> (h d two) m", two=2, d=config.head_dim // 2)
        writer.add_tensor(names.get_name(name, [".weight"]), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("layer", [1, 2])
def test_llama_cpp_steers_as_transformers_does(tmp_path, layer):
    plain, tokenizer, vec = tiny.reference("llama"), tiny.tokenizer(), tiny.vector(layer)
    write_model(plain, tokenizer, tmp_path / "tiny.gguf")
    vec.save(tmp_path / "vector.gguf")
    options = "-m tiny.gguf --control-vector vector.gguf --save-logits --logits-output-dir ."
    command = ["llama-debug", *options.split(), "-p", tiny.PROMPTS[0]]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, timeout=60)
    logits = torch.from_numpy(np.fromfile(tmp_path / "llamacpp-tiny.bin", np.float32))
    ids = tokenizer.encode(tiny.PROMPTS[0])
    expected, unsteered = naive.log_probs(plain, ids, vec)[-1], naive.log_probs(plain, ids)[-1]
    torch.testing.assert_close(logits.log_softmax(-1), expected, atol=0.02, rtol=0)
    assert (expected - unsteered).abs().max() > 0.2
