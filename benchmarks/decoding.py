"""What sets the pace of decoding on a GPU, measured anywhere: Python, bytes moved, and shapes.

python benchmarks/decoding.py [--device cuda]
"""

import argparse
import warnings
from functools import partial
from unittest.mock import patch

import torch
import torch.nn.functional as F
import transformers as hf
from measuring import machine, seconds
from random_llamas import LOGIT_SPREAD, llama, texts, vector
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import steerlens as sl
from steerlens.engine.requests import Picked
from steerlens.engine.sampling import Sampling, sample, surprise_and_kl

STEPS = 48


class Traffic(TorchDispatchMode):
    """The bytes that each operation reads and writes. A gather reads only what it takes."""

    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view:
            gathers = func in (torch.ops.aten.gather.default, torch.ops.aten.index.Tensor)
            moved = tree_leaves([(result, args[1:]) if gathers else args, result])
            self.total += sum(each.nbytes for each in moved if torch.is_tensor(each))
        return result


def step_times(model):
    """One prompt on 32 tiny blocks, where the products take no time."""
    (prompt,) = texts(1, 8, 8)
    tokens = torch.tensor([model.tokenizer(prompt)["input_ids"]], device=model.device)
    how = {"max_new_tokens": STEPS, "temperature": 0.8, "top_p": 0.9}
    ours = partial(sl.generate, model, prompt, vector(model), **how)
    theirs = partial(model.generate, tokens, do_sample=True, top_k=0, pad_token_id=0, **how)
    times = [(seconds(ours), seconds(theirs)) for _ in range(8)]
    ours, theirs = (1000 * min(each) / STEPS for each in zip(*times, strict=True))
    print(f"A step: {ours:.2f} ms, and transformers' {theirs:.2f} ms: {ours / theirs:.2f} times")


def bytes_moved(device):
    logits = LOGIT_SPREAD * torch.randn(64, 128_256, device=device)
    rows = torch.arange(len(logits), device=device)
    picked = Picked(logits, rows, in_order=True)
    warpers = hf.LogitsProcessorList([hf.TemperatureLogitsWarper(0.8), hf.TopPLogitsWarper(0.9)])
    jobs = {
        "sampling": lambda: sample(picked, rows, 0, Sampling()),
        "NLL and KL": lambda: surprise_and_kl(rows, picked, picked),
        "transformers' sampling": lambda: warpers(rows, logits).softmax(-1).multinomial(1),
    }
    for name, job in jobs.items():
        with Traffic() as traffic:
            job()
        print(f"Bytes for each logit, {name}: {traffic.total / logits.numel():.0f}")


def attention_shapes(model):
    shapes, attend = set(), F.scaled_dot_product_attention

    def noted(q, k, *others, **options):
        shapes.add((q.shape, k.shape))
        return attend(q, k, *others, **options)

    with patch.object(F, "scaled_dot_product_attention", noted):
        sl.sweep(model, vector(model), texts(96, 6, 14), strengths=[0.1, 0.2, 0.3], scorers=len)
    print(f"Attention shapes in a sweep of 672 rows: {len(shapes)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    device = parser.parse_args().device
    warnings.simplefilter("ignore", sl.SteerlensWarning)
    print(machine(device))
    tiny = llama("tiny", device, torch.float32)
    step_times(tiny)
    bytes_moved(device)
    attention_shapes(tiny)
