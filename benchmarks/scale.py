"""Time and peak memory at the usual size and at ten times it, each in its own process.

python benchmarks/scale.py
"""

import time
from itertools import product

from measuring import MODELS, apart, peak_gb, seconds

import steerlens as sl

DAYS = ["mon", "tues", "wednes", "thurs", "fri", "satur", "sun", "birth", "pay", "holi"]
CASES = [("pairs", 200), ("pairs", 2000), ("prompts", 24), ("prompts", 240), ("new tokens", 240)]
CASES += [("projected", 400), ("projected", 4000)]


def varied(texts, count):
    """`count` different texts that are as long at any count."""
    return [f"{day}day , {text}" for text, day in product(texts, DAYS)][:: len(texts) * 10 // count]


def project(tokens):
    """One long text on SmolLM2, since GPT-1 reads only 512 tokens."""
    model = sl.load_model(MODELS["smollm2"], device="cpu")
    vec = sl.extract(model, sl.Pairs.builtin()[:4], layers=9)[9]
    text = model.tokenizer.decode(
        model.tokenizer.encode(" ".join(sl.builtin_prompts() * 9))[:tokens]
    )
    return seconds(sl.project, model, vec, text), peak_gb()


def measure(what, size):
    if what == "projected":
        return project(size)
    model, pairs = sl.load_model("gpt1", device="cpu"), sl.Pairs.builtin()
    vec = sl.extract(model, sl.Pairs(pairs.positive[:20], pairs.negative[:20]), layers=9)[9]
    start = time.perf_counter()
    if what == "pairs":
        sl.extract(model, sl.Pairs(varied(pairs.positive, size), varied(pairs.negative, size)))
    else:
        prompts = varied(sl.builtin_prompts()[:24], size if what == "prompts" else 24)
        tokens = size if what == "new tokens" else 24
        sl.sweep(model, vec, prompts, strengths=0.25, scorers="vader", max_new_tokens=tokens)
    return time.perf_counter() - start, peak_gb()


if __name__ == "__main__":
    for what, size in CASES:
        took, peak = apart(measure, what, size)
        print(f"{size:>5} {what:<10} {took:6.1f} s {peak:5.2f} GB", flush=True)
