"""`compress` against magnitude on GPT-1's block 9, and the figure of effect against bits.

python benchmarks/compression.py OUT [--pairs FILE] [--prompts FILE] [--samples 16]

Everything is stored in the folder OUT, and the same command resumes from it.
"""

import argparse
from functools import partial
from pathlib import Path

import pandas as pd
from equal_cost import SST2, at_cost, climb, kept
from matplotlib.figure import Figure

import steerlens as sl
from steerlens.drawing.style import MUTED, series_style

SIZES = (3, 12, 48, 192)
TITLES = {"vader": "VADER", "classifier": "SST-2"}


def bits(vec):
    return 32 * vec.d_model if vec.kind == "dense" else vec.bits


def draw(table, path):
    figure = Figure(figsize=(8.4, 3.4), dpi=130, layout="constrained")
    for ax, (scorer, rows) in zip(
        figure.subplots(1, 2), table.groupby("scorer", sort=False), strict=True
    ):
        for index, (method, own) in enumerate(rows.groupby("method", sort=False)):
            errors = own["effect"] - own["effect_low"], own["effect_high"] - own["effect"]
            ax.errorbar(own["bits"], own["effect"], errors, label=method, **series_style(index))
        ax.axhline(rows["effect"].iloc[0], color=MUTED, lw=1, ls=":", zorder=0)
        ax.set(xscale="log", xlabel="Bits", ylabel=f"Effect under {TITLES[scorer]}", ylim=0)
        ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False, loc="lower right")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--pairs", help="default: the built-in sentiment pairs")
    parser.add_argument("--prompts", help="default: the built-in prompts")
    parser.add_argument("--samples", type=int, default=4)
    args = parser.parse_args()
    model = sl.load_model("gpt1")
    pairs = sl.Pairs.read(args.pairs) if args.pairs else sl.Pairs.builtin()
    dense = sl.extract(model, pairs, layers=9)[9].with_strength(0.25)
    sweep = partial(
        sl.sweep,
        model,
        prompts=args.prompts and sl.read_prompts(args.prompts),
        samples=args.samples,
        scorers=["vader", SST2],
        out=args.out / "sweep",
    )
    cost = sweep({"mean difference": dense}, strengths=0.25).summary()["nll_cost"][0]
    vectors = {"mean difference": dense}
    vectors["train"] = kept(
        args.out / "train.json", partial(sl.train, model, pairs, 9, max_nll_cost=cost)
    )
    for k in SIZES:
        made = kept(args.out / f"{k}.json", partial(sl.compress, model, dense, pairs, k))
        vectors |= {f"signs by compress/{k}": made, f"signs by magnitude/{k}": dense.one_bit(k)}
    ladders = {name: climb(sweep, name, vec, cost) for name, vec in vectors.items()}
    result = sl.SweepResult.load(args.out / "sweep")

    print("Each vector as it comes:", vectors["signs by compress/12"].to_text(), sep="\n")
    settings = {name: (name, round(vec.strength, 4)) for name, vec in vectors.items()}
    for scorer in result.scorers:
        table = (
            result.summary(scorer).set_index(["vector", "strength"]).loc[list(settings.values())]
        )
        table["share"] = table["effect"] / table["effect"].iloc[0]
        print(
            table.filter(regex="effect|share|cost$|repetition|samples|scorer").round(2).to_string()
        )

    table = pd.DataFrame(
        {"method": name.partition("/")[0], "k": vec.k, "bits": bits(vec), "scorer": scorer}
        | dict(at_cost(result, ladders[name], cost, scorer))
        for scorer in result.scorers
        for name, vec in vectors.items()
    )
    table["share"] = table["effect"] / table.groupby("scorer")["effect"].transform("first")
    print(f"At the mean difference's cost of {cost:.3f}:", table.round(2).to_string(), sep="\n")
    draw(table, args.out / "effect-by-bits.png")


if __name__ == "__main__":
    main()
