"""Trained vectors, 12 signs and prompting beside the mean difference, each sign at a KL of 0.05.

python benchmarks/panel.py OUT [--models gpt1 gpt2] [--concepts sentiment] [--samples 2]

Everything is stored in the folder OUT, and the same command resumes from it.
"""

import argparse
from functools import partial
from pathlib import Path

import pandas as pd
from equal_cost import SST2, climb, kept
from measuring import BLOCKS, MODELS

import steerlens as sl

KL, TRAINING_COST = 0.05, 0.2
CONCEPTS = ("sentiment", "formality", "food")
MEAN, MAGNITUDE, SIGNS = "mean difference", "12 signs by magnitude", "12 signs by compress"


def run_cell(name, concept, folder, samples):
    model, pairs, layer = sl.load_model(MODELS[name]), sl.Pairs.builtin(concept), BLOCKS[name]
    mean = sl.extract(model, pairs, layers=layer)[layer].with_strength(0.2)
    train = partial(sl.train, model, pairs, layer, max_nll_cost=TRAINING_COST)
    vectors = {
        MEAN: mean,
        "train": kept(folder / "train.json", train),
        MAGNITUDE: mean.one_bit(12),
        SIGNS: kept(folder / "signs.json", partial(sl.compress, model, mean, pairs, 12)),
    }
    scorers = [SST2, "vader"] if concept == "sentiment" else [concept, pairs]
    sweep = partial(sl.sweep, model, samples=samples, scorers=scorers, out=folder / "sweep")
    for method, vec in vectors.items():
        climb(sweep, method, vec, KL, "kl")
    sweep({MEAN: mean}, strengths=0.2, controls=sl.Controls(kinds=["prefix"]))
    own_scale = sweep({"train": vectors["train"]}, strengths=round(vectors["train"].strength, 4))
    return sl.SweepResult.load(folder / "sweep"), own_scale


def figures(result):
    """A row for each scorer and method, with its share of the mean difference's effect."""
    for scorer in result.scorers:
        table = result.at_cost(KL, scorer, measure="kl", versus=MEAN).set_index("vector")
        against = result.at_cost(KL, scorer, measure="kl", versus=MAGNITUDE).set_index("vector")
        table = table.filter(regex="^(effect|ratio)").join(against.filter(like="difference"))
        prompting = result.summary(scorer).set_index("vector").loc[["prefix"]]
        yield pd.concat(
            [table.drop("prefix", errors="ignore"), prompting.filter(regex="^effect|^kl$")]
        ).assign(scorer=scorer)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--concepts", nargs="+", choices=CONCEPTS, default=CONCEPTS)
    parser.add_argument("--samples", type=int, default=2, help="for each of 96 prompts and a sign")
    args = parser.parse_args()
    print("ratio is to the mean difference's effect; difference is from that of magnitude's signs.")
    for name in args.models:
        for concept in args.concepts:
            result, own_scale = run_cell(
                name, concept, args.out / f"{name}-{concept}", args.samples
            )
            print(name, concept, pd.concat(figures(result)).round(2).to_string(), sep="\n")
            costs = own_scale.shifts().filter(regex="^(sign|nll_cost|kl$|repetition$)")
            print(f"train, asked for {TRAINING_COST}:", costs.round(2).to_string(), sep="\n")
            for row in own_scale.samples(n=2).itertuples():
                print(f"{row.prompt} + {row.positive!r} − {row.negative!r}", flush=True)


if __name__ == "__main__":
    main()
