"""Trained vectors, 12 signs and prompting beside the mean difference, at an NLL cost of 0.2.

python benchmarks/panel.py OUT [--models gpt1 gpt2] [--concepts sentiment]

Everything is stored in the folder OUT, and the same command resumes from it.
"""

import argparse
from functools import partial
from pathlib import Path

import pandas as pd
from equal_cost import SST2, at_cost, climb, kept
from measuring import BLOCKS, MODELS

import steerlens as sl

COST, SAMPLES = 0.2, 2  # for each of the 96 built-in prompts
CONCEPTS = ("sentiment", "formality", "food")
MEAN, MAGNITUDE, SIGNS = "mean difference", "12 signs by magnitude", "12 signs by train"


def run_cell(name, concept, folder):
    model, pairs, layer = sl.load_model(MODELS[name]), sl.Pairs.builtin(concept), BLOCKS[name]
    mean = sl.extract(model, pairs, layers=layer)[layer].with_strength(0.25)
    train = partial(sl.train, model, pairs, layer, max_nll_cost=COST)
    vectors = {
        MEAN: mean,
        "train": kept(folder / "dense.json", train),
        MAGNITUDE: mean.one_bit(12),
        SIGNS: kept(folder / "signs.json", partial(train, k=12)),
    }
    sweep = partial(
        sl.sweep,
        model,
        samples=SAMPLES,
        scorers=["vader", SST2] if concept == "sentiment" else [concept, pairs],
        out=folder / "sweep",
    )
    ladders = {method: climb(sweep, method, vec, COST) for method, vec in vectors.items()}
    second = sl.load_model(MODELS["smollm2" if name == "gpt2" else "gpt2"])
    nearby = {
        method: sweep({method: vec}, strengths=nearest(ladders[method]), fluency_model=second)
        for method, vec in vectors.items()
    }
    prompted = sweep(
        {MEAN: mean},
        strengths=nearest(ladders[MEAN]),
        fluency_model=second,
        controls=sl.Controls(kinds=["prefix"]),
    )
    return sl.SweepResult.load(folder / "sweep"), ladders, nearby, prompted


def nearest(rungs):
    """The strength whose cost is nearest the panel's, and whose text is fluent if any is."""
    distance = (rungs["nll_cost"] - COST).abs()
    return (
        rungs.assign(distance=distance).sort_values(["repetitive", "distance"])["strength"].iloc[0]
    )


def figures(result, ladders, nearby, prompted):
    """A row per method and scorer. Side effects are those of the rung nearest the cost."""
    for order, scorer in enumerate(result.scorers):
        which = {"scorer": scorer, "first": not order}
        rows = {m: at_cost(result, rungs, COST, scorer) for m, rungs in ladders.items()}
        versus = result.at_cost(COST, scorer, versus=MAGNITUDE).set_index("vector")
        for method in ladders:
            rung = nearby[method].summary().iloc[0]
            yield {"method": method, **which, **rows[method]} | {
                "share": rows[method]["effect"] / rows[MEAN]["effect"],
                **versus.loc[method].filter(like="difference"),
                "rung_nll_cost": rung["nll_cost"],
                **rung[["second_nll_cost", "repetition"]],
            }
        row = prompted.summary(scorer).iloc[-1]
        wanted = row.filter(regex="^effect|nll_cost$|^repetition$")
        share = row["effect"] / rows[MEAN]["effect"]
        yield {"method": "prompting", **which, **wanted, "share": share}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--concepts", nargs="+", choices=CONCEPTS, default=CONCEPTS)
    args = parser.parse_args()
    tables = {}
    for cell in ((name, concept) for name in args.models for concept in args.concepts):
        result, ladders, nearby, prompted = run_cell(*cell, args.out / "-".join(cell))
        tables[cell] = table = pd.DataFrame(figures(result, ladders, nearby, prompted))
        print(*cell, table.drop(columns="first").round(2).to_string(index=False), sep="\n")
        for method, rung in nearby.items():
            for own in rung.samples(n=2).itertuples():
                print(f"{method}: {own.prompt} + {own.positive!r} − {own.negative!r}")
        print(flush=True)
    whole = pd.concat(tables, names=["model", "concept"]).reset_index(level=[0, 1])
    whole.to_csv(args.out / "panel.csv", index=False)
    print("Median share of the mean difference's effect, under each concept's first scorer")
    print(whole[whole["first"]].groupby("method", sort=False)["share"].median().round(2))


if __name__ == "__main__":
    main()
