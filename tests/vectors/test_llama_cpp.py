"""llama.cpp itself applies an exported vector at the block that steerlens means."""

import shutil
import subprocess

import numpy as np
import pytest
import torch

from tests import naive, tiny
from tests.llama_cpp import write_model

pytestmark = pytest.mark.skipif(
    not shutil.which("llama-debug"), reason="llama.cpp is not installed"
)


@pytest.mark.parametrize("layer", [1, 2])
def test_llama_cpp_steers_as_transformers_does(tmp_path, layer):
    plain, tokenizer, vec = tiny.reference("llama"), tiny.tokenizer(), tiny.vector(layer)
    write_model(plain, tokenizer, tmp_path / "tiny.gguf", "gpt-2")
    vec.save(tmp_path / "vector.gguf")
    options = "-m tiny.gguf --control-vector vector.gguf --save-logits --logits-output-dir ."
    command = ["llama-debug", *options.split(), "-p", tiny.PROMPTS[0]]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, timeout=60)
    logits = torch.from_numpy(np.fromfile(tmp_path / "llamacpp-tiny.bin", np.float32))
    ids = tokenizer.encode(tiny.PROMPTS[0])
    expected, unsteered = naive.log_probs(plain, ids, vec)[-1], naive.log_probs(plain, ids)[-1]
    torch.testing.assert_close(logits.log_softmax(-1), expected, atol=0.02, rtol=0)
    assert (expected - unsteered).abs().max() > 0.2
