"""Which coordinates read GPT-1's sentiment, whether they steer it, and what erasing it costs.

python benchmarks/reading_sentiment.py [--pairs FILE] [--plot FILE]
"""

import argparse

import numpy as np
import pandas as pd

import steerlens as sl

BLOCK, SIZES, FEW = 9, [1, 2, 3, 6, 12, 24, 48, 192, 768], 12
STRENGTHS = [0.03, 0.06, 0.12, 0.25, 0.5]
KL = 0.05
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SCORES = ["accuracy", "accuracy_low", "accuracy_high", "control_accuracy"]


def show(title, table):
    print(f"\n{title}\n{table.round(3).to_string(index=False)}", flush=True)


def reading(model, pairs, plot):
    """Return the vectors whose coordinates are compared."""
    curve = sl.probe(model, pairs, layers=[6, BLOCK, 11], k=SIZES)
    show(curve.note, curve.table[["layer", "k", *SCORES]])
    if plot:
        curve.plot().savefig(plot)
    dense = sl.extract(model, pairs, layers=BLOCK)[BLOCK].with_strength(0.25)
    vectors = {
        "probe": curve[BLOCK, FEW].vector,
        "largest": dense.top_k(FEW),
    }
    channels = sl.rogue_channels(model, pairs, layers=BLOCK).table
    chosen = {name: set(np.flatnonzero(vec)) for name, vec in vectors.items()}
    for deviation in ("std", "within_class_std"):
        chosen[deviation] = set(channels.nsmallest(FEW, f"{deviation}_rank")["channel"])
    ranks = channels[["std_rank", "within_class_std_rank"]]
    rows = [
        {"choice": name, "shared with the probe": len(found & chosen["probe"])}
        | ranks.loc[sorted(found)].median().add_prefix("median ").to_dict()
        for name, found in chosen.items()
    ]
    show(f"{FEW} coordinates of block {BLOCK}", pd.DataFrame(rows))
    return {"dense": dense} | {name: vec.one_bit() for name, vec in vectors.items()}


def steering(model, vectors):
    prompts, scorer = sl.builtin_prompts()[:48], sl.classifier(SST2, "POSITIVE")
    swept = sl.sweep(
        model, vectors, prompts, strengths=STRENGTHS, scorers=scorer, max_new_tokens=16
    )
    for versus in ("dense", "largest"):
        show(f"At a KL of {KL}, against {versus}", swept.at_cost(KL, measure="kl", versus=versus))


def erasing(model, pairs):
    train, test = pairs.split(0.5, by="context")
    erasers = {f"block {BLOCK}": BLOCK, "blocks 6 to 11": range(6, 12)}
    named = {name: sl.eraser(model, train, blocks) for name, blocks in erasers.items()}
    for name, erased in {"nothing": None, **named}.items():
        table = sl.probe(model, test, layers=[BLOCK, 11], steering=erased).table
        show(f"New contexts, erasing {name}", table[["layer", *SCORES, "contrast"]])
    summary = sl.evaluate(model, named, test, controls=sl.Controls(kinds=["random"])).summary()
    show("The cost", summary.filter(regex="^(vector|kl|shift)"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", help="default: the built-in sentiment pairs")
    parser.add_argument("--plot", help="save the curve over k here")
    args = parser.parse_args()
    model = sl.load_model("gpt1")
    pairs = sl.Pairs.read(args.pairs) if args.pairs else sl.Pairs.builtin("sentiment")
    vectors = reading(model, pairs, args.plot)
    erasing(model, pairs)
    steering(model, vectors)


if __name__ == "__main__":
    main()
