"""What writes and reads the sentiment vector, for docs/findings.md.

Run `python benchmarks/circuits.py gpt1 FOLDER`, or `gpt2`. The figures go into the folder.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from measuring import MODELS

import steerlens as sl
from steerlens.stats.intervals import Resampler, sampled_factors

BLOCK, STRENGTH, HEADS = 8, 0.25, 5


def show(title, table):
    print(f"\n{title}\n{table.round(3).to_string()}", flush=True)


def head_effects(result, resampler):
    """Each head's effect in each replicate of the pairs."""
    margins = result.evaluation.table.pivot(index="pair", columns="vector", values="margin")
    heads = result.table.query("component == 'head'").index
    return resampler.means(margins[heads].rsub(margins["steered"], axis="index"))


def agreement(first, second, pairs):
    """The correlation of two vectors' effects over the heads."""
    factors = sampled_factors(pairs.with_template_groups().relations())
    resampler = Resampler(*(labels[: len(pairs)] for labels in factors))
    replicates = zip(head_effects(first, resampler), head_effects(second, resampler), strict=True)
    return resampler.interval([np.corrcoef(a, b)[0, 1] for a, b in replicates], -1, 1, biased=True)


def only(z_vectors, rows):
    by_block = rows.groupby("layer")["head"]
    return [z_vectors[layer].at_heads(heads) for layer, heads in by_block]


def main(name, folder):
    model, folder = sl.load_model(MODELS[name]), Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(action="ignore"):  # that pairs are lost to hold both factors out
        train, test = sl.Pairs.builtin("sentiment").split(0.5)
    vectors = sl.extract(model, train)
    vec = vectors[BLOCK].with_strength(STRENGTH)
    print(f"{len(train)} and {len(test)} pairs, read at the {vec.read_at}")

    written = sl.writers(model, vec, test)
    show(written.note, written.top(6))
    show("Heads", written.top(HEADS, "head"))
    written.plot().savefig(folder / f"{name}-writers.png")

    z_vectors = sl.extract(model, train, site="z")
    heads = sl.writers(model, vec, train).table.query("component == 'head'")
    heads = heads.sort_values("contribution", ascending=False)
    chosen = {"top": heads[:HEADS], "next": heads[HEADS : 2 * HEADS]}
    chosen |= {f"random {n}": heads[HEADS:].sample(HEADS, random_state=n) for n in range(3)}
    chosen["all the rest"] = heads[HEADS:]
    steered = {label: only(z_vectors, rows) for label, rows in chosen.items()}
    summary = sl.evaluate(model, steered, test, neutral=False).summary()
    show(f"Only {list(chosen['top'].index)}", summary.filter(regex="vector|sign|^shift"))

    for layer, each in vectors.with_strength(STRENGTH).items():
        print(layer, sl.readers(model, each, test, layers=[]).note, flush=True)

    noise = torch.randn(vec.d_model, generator=torch.Generator().manual_seed(0))
    random = vec.replace(values=noise, kind="random").with_strength(STRENGTH)
    found = {}
    for label, each in {"dense": vec, "signs": vec.one_bit(12), "random": random}.items():
        found[label] = result = sl.readers(model, each, test)
        show(f"{label}: {result.note}", result.top(8))
        print("Correlation with the dense vector's heads:", agreement(found["dense"], result, test))
        result.plot().savefig(folder / f"{name}-readers-{label}.png")

    traced = sl.trace(model, vec, sl.builtin_prompts()[:24])
    show("Trace", traced.table[BLOCK:])
    traced.plot().savefig(folder / f"{name}-trace.png")


if __name__ == "__main__":
    main(*sys.argv[1:])
