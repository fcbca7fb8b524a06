"""The memory that a model of Llama-3-8B's shape needs in bfloat16, on a card of 24 GB.

python benchmarks/memory.py [sweep compress distil export]

The weights are counted on the meta device. Sampling cannot run there, so the jobs run on the CPU
with each block's matrices replaced by thin products. Every other tensor has its real size.
"""

import argparse
import tempfile
import weakref
from dataclasses import replace
from functools import cache
from importlib import import_module
from unittest import mock

import torch
from measuring import MODELS
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import steerlens as sl
from steerlens.engine import batching

CARD, RANK, LAYER = 24e9, 8, 24
SYSTEM = "You are a patient teacher, who explains each thing with an example from the kitchen."
CONFIG = LlamaConfig(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=8192,
    architectures=["LlamaForCausalLM"],
)


class Thin(nn.Linear):
    """A matrix that takes little time, and shares its weight with all others of its shape."""

    def __init__(self, full):
        super().__init__(full.in_features, full.out_features, bias=False, device="meta")
        self.weight = nn.Parameter(zeros(full.weight.shape))
        self.down = nn.Parameter(random(RANK, full.in_features) / full.in_features**0.5)
        self.up = nn.Parameter(random(full.out_features, RANK) / 30)

    def forward(self, x):
        return x @ self.down.T @ self.up.T


class Counter(TorchDispatchMode):
    """Counts the bytes of every storage that is made inside it, for as long as that lives."""

    def __init__(self):
        super().__init__()
        self.live = self.peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        given, result = storages((args, kwargs)), func(*args, **kwargs or {})
        for address, storage in storages(result).items():
            if address not in given:
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


def storages(tree):
    found = (own.untyped_storage() for own in tree_leaves(tree) if isinstance(own, torch.Tensor))
    return {own.data_ptr(): own for own in found}


@cache
def zeros(shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def random(*shape):
    return torch.randn(*shape, dtype=torch.bfloat16)


def build():
    """The thin model, and the bytes of the real one's weights."""
    with torch.device("meta"):
        plain = AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16)
    weights = sum(own.nbytes for own in plain.parameters())
    for name, module in list(plain.model.named_modules()):
        if isinstance(module, nn.Linear):
            plain.model.set_submodule(name, Thin(module))
        elif name.endswith("norm"):
            module.weight = nn.Parameter(torch.ones_like(module.weight, device="cpu"))
    plain.model.rotary_emb = type(plain.model.rotary_emb)(CONFIG)
    plain.model.embed_tokens.weight = nn.Parameter(random(*plain.lm_head.weight.shape))
    plain.lm_head.weight = nn.Parameter(random(*plain.lm_head.weight.shape).div_(16))
    tokenizer = AutoTokenizer.from_pretrained(MODELS["gpt2"])
    options = {"tokenizer": tokenizer, "device": "cpu", "dtype": torch.bfloat16}
    return TransformerBridge.boot_transformers("thin", hf_model=plain.eval(), **options), weights


def peak(job, free):
    """The most that `job` holds at once, when its batches are sized as on a GPU."""
    with (
        Counter() as counter,
        mock.patch.multiple(
            batching,
            memory_budget=lambda _: (free - counter.live) // 2,
            _CPU_ROWS=batching._DEVICE_ROWS,
            _CPU_BYTES=0,
        ),
    ):
        job()
    return counter.peak


def export(model, vec):
    """On few, long prompts with short answers, which fill the regression's batches sooner.

    Further samples and blocks take turns in the same memory. Longer answers, and the search that
    polishes a poor match, cost as in `distil`.
    """
    module = import_module("steerlens.fitting.exporting.export")
    changes = {
        "_SETTINGS": replace(module._SETTINGS, samples=20),
        "_SAMPLING": replace(module._SAMPLING, max_new_tokens=4),
        "_INPUTS_A_SAMPLE": 10**6,
        "_NEEDS_NO_POLISH": -torch.inf,
        "_USELESS": -torch.inf,
    }
    texts = [f"{number} {SYSTEM * 11}" for number in range(20)]
    with tempfile.TemporaryDirectory() as folder, mock.patch.multiple(module, **changes):
        sl.export(model, vec, folder, texts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=["sweep", "compress", "distil", "export"])
    args = parser.parse_args()
    torch.manual_seed(0)
    (model, weights), pairs = build(), sl.Pairs.builtin()
    vec = sl.extract(model, pairs, layers=LAYER)[LAYER].with_strength(0.25)
    template = AutoTokenizer.from_pretrained(MODELS["smollm2"]).chat_template
    jobs = {
        "sweep": lambda: sl.sweep(model, [vec, vec.top_k(96), vec.one_bit(12)]),
        "compress": lambda: sl.compress(model, vec, pairs, 12, steps=1),
        "distil": lambda: sl.distil(model, SYSTEM, template={"chat_template": template}, steps=1),
        "export": lambda: export(model, vec),
    }
    print(f"{sl.engine_path(model, vec)}\nweights  {weights / 1e9:5.1f} GB")
    for name in args.jobs:
        extra = peak(jobs[name], int(CARD - weights))
        print(f"{name:<8} {(weights + extra) / 1e9:5.1f} GB with them", flush=True)


if __name__ == "__main__":
    main()
