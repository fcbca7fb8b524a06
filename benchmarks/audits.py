"""What `audit` says of noise, and of the built-in concepts.

python benchmarks/audits.py {noise,concepts}
"""

import argparse
import random
import time
import warnings

import torch
import transformers as hf
from measuring import MODELS
from random_llamas import llama

import steerlens as sl

TRIALS = 100


def vowels(text):
    return sum(letter in "aeiou" for letter in text)


def noise():
    """Both sides are drawn from one pool. Any vector moves this score somewhat."""
    model, steers, effects = llama("small", "cpu", torch.float32), 0, 0
    pool, prompts = list(map(str, sl.Pairs.builtin().texts)), sl.builtin_prompts()[:32]
    model.tokenizer = hf.AutoTokenizer.from_pretrained(MODELS["gpt2"]).train_new_from_iterator(
        [*pool, *prompts], model.config.vocab_size, show_progress=False
    )
    for seed in range(TRIALS):
        drawn = random.Random(seed).sample(pool, 48)
        pairs = sl.Pairs(drawn[:24], drawn[24:])
        options = {"scorer": vowels, "max_new_tokens": 8, "seed": seed}
        report = sl.audit(model, pairs, prompts, **options)
        steers, effects = steers + report.steers, effects + (report.table["effect_low"][0] > 0)
    print(f"Of {TRIALS} audits of noise, {steers} say that it steers; {effects} have an effect.")


def concepts():
    for name in ("gpt1", "gpt2"):
        model = sl.load_model(MODELS[name])
        for concept in ("sentiment", "formality", "food"):
            start = time.perf_counter()
            verdict = sl.audit(model, sl.Pairs.builtin(concept)).verdict
            print(f"{name}, {concept}, {time.perf_counter() - start:.0f} s: {verdict}", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (noise, concepts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    warnings.simplefilter("ignore", sl.SteerlensWarning)
    parts[parser.parse_args().part]()
