"""Seconds per condition (24 prompts × 24 new tokens, scored), for steerlens and the alternatives.

python benchmarks/speed.py [--model gpt2] [--device cuda]
"""

import argparse
import platform
import resource
import statistics
import time
from functools import partial
from importlib.metadata import version

import baselines
import pandas as pd
import torch
from transformers import AutoModelForCausalLM

import steerlens as sl
from steerlens.models import adapt
from steerlens.models.loading import HUB_NAMES
from steerlens.models.tokenizing import encode, pad

PROMPTS = sl.builtin_prompts()[:24]
SETTINGS = {"gpt1": [(9, 0.25), (11, 0.5)], "gpt2": [(7, 0.25)]}


def seconds(work, *args, **kwargs):
    start = time.perf_counter()
    work(*args, **kwargs)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def warm(work, *args, **kwargs):
    """The time of a call, after a first one on a GPU, which loads its kernels on first use."""
    if torch.cuda.is_initialized():
        work(*args, **kwargs)
    return seconds(work, *args, **kwargs)


def sweep_seconds(model, vec, strength):
    """The study's kind of sweep: 10 variants with both signs, and the baseline."""
    variants = [make(k) for k in (384, 96, 12) for make in (vec.top_k, vec.one_bit, vec.random_k)]
    return warm(sl.sweep, model, [vec, *variants], PROMPTS, strengths=strength) / 21


def floor_seconds(adapter, layer, rate):
    """The matrix products of 576 tokens, steered and unsteered, with no prefix shared."""
    above = adapter.n_layers - 1 - layer
    unembeddings = 1 if adapter.post_norm and not above else 2
    weights = (
        adapter.n_layers + above
    ) * 12 * adapter.d_model**2 + unembeddings * adapter.model.W_U.numel()
    return 2 * weights * len(PROMPTS) * baselines.NEW_TOKENS / rate


def matmul_rate(device):
    rows = 768 if device.type == "cpu" else 16384
    a, b = torch.randn(rows, 768, device=device), torch.randn(768, 3072, device=device)
    return 2 * a.numel() * 3072 / min(seconds(torch.mm, a, b) for _ in range(50))


def compare(name, model, plain, vectors, ours):
    adapter = adapt(model)
    rate = matmul_rate(adapter.device)
    rows, decode = encode(adapter, PROMPTS), model.tokenizer.decode
    layer, strength = SETTINGS[name][0]  # No alternative's work depends on the block.
    shift = vectors[layer].with_strength(strength).values.to(adapter.device)
    if name == "gpt2":
        loop = partial(seconds, baselines.cached_generate, plain, rows, layer, shift, decode)
        others = {"transformers, cached generate": min(loop(), loop())}
    else:
        shifts = torch.linspace(-1, 1, 8, device=shift.device)[:, None] * shift
        others = {
            "the study's transformers loop": warm(
                baselines.study_loop, plain, rows, layer, shift, decode
            ),
            "hooked model, cached, 8 conditions a batch": warm(
                baselines.hand_batched, model, rows, layer, shifts, decode
            )
            / 8,
        }
        if not version("transformer-lens").startswith("3."):
            from transformer_lens.model_bridge import TransformerBridge

            bridge = TransformerBridge.boot_transformers(HUB_NAMES[name], device=str(shift.device))
            others["TransformerLens 4 bridge"] = warm(
                baselines.bridge_loop, bridge, rows, layer, shift, decode
            )
    floor = f"matrix products alone, at {rate / 1e9:.0f} GFLOP/s"
    table = {}
    for layer, own in ours.items():
        times = pd.Series(
            {"steerlens": own} | others | {floor: floor_seconds(adapter, layer, rate)}
        )
        table |= {f"block {layer}, s": times, f"÷ steerlens ({layer})": times / own}
    print(pd.DataFrame(table).round(3).to_string())


def attach_overhead(model, vec):
    tokens, _ = pad(adapt(model), encode(adapt(model), PROMPTS[:8]))
    ratios = []
    for _ in range(40):  # Alternating, since the machine drifts by more than the hook costs.
        plain = seconds(model, tokens)
        with sl.attach(model, vec):
            ratios.append(seconds(model, tokens) / plain)
    print(f"attach adds {statistics.median(ratios) - 1:+.1%} to a forward pass")


def extraction(model, plain, pairs):
    tokens, mask = pad(adapt(model), encode(adapt(model), pairs.positive + pairs.negative))
    ours = min(seconds(sl.extract, model, pairs) for _ in range(2))
    theirs = min(seconds(plain.base_model, tokens, attention_mask=mask) for _ in range(2))
    print(f"extraction takes {ours:.2f} s; one transformers pass without logits, {theirs:.2f} s")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SETTINGS, default="gpt1")
    parser.add_argument("--device", type=torch.device, default="cpu")
    args = parser.parse_args()
    name, gpu = args.model, args.device.type == "cuda"
    libraries = ", ".join(
        f"{own} {version(own)}" for own in ("torch", "transformer-lens", "transformers")
    )
    machine = torch.cuda.get_device_name(args.device) if gpu else platform.machine()
    print(f"{name}, float32, {machine}, {torch.get_num_threads()} threads; {libraries}")
    model, pairs = sl.load_model(name, device=args.device), sl.Pairs.builtin()
    vectors = sl.extract(model, pairs)
    ours = {
        layer: sweep_seconds(model, vectors[layer], strength) for layer, strength in SETTINGS[name]
    }
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    if gpu:
        peak = torch.cuda.max_memory_allocated(args.device) / 1e9
    print(f"peak memory with steerlens: {peak:.2f} GB")
    plain = AutoModelForCausalLM.from_pretrained(HUB_NAMES[name]).to(args.device).eval()
    compare(name, model, plain, vectors, ours)
    attach_overhead(model, vectors[SETTINGS[name][0][0]])
    extraction(model, plain, pairs)


if __name__ == "__main__":
    main()
