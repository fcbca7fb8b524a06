"""`train` and 12 signs beside the best mean difference, with each sign at a KL of 0.05.

python benchmarks/panel.py OUT [--models gpt1 gpt2] [--concepts sentiment] [--methods train]

Everything is stored in the folder OUT, and the same command resumes from it.
"""

import argparse
from functools import cache, partial
from pathlib import Path

import pandas as pd
from equal_kl import compared, entailment, kept, remembered, sentiment, shifts, written, written_at
from measuring import MODELS
from numpy.polynomial import Polynomial

import steerlens as sl
from steerlens.evaluation.scoring import as_scorers
from steerlens.stats.intervals import Interval, Resampler

KL, TOKENS, K = 0.05, 16, 12
HYPOTHESES = {"formality": "This text is formal.", "food": "This text is about food."}
CONCEPTS = ("sentiment", *HYPOTHESES)
SIGNS, LARGEST = "compressed signs", "largest signs"
METHODS = ("train", SIGNS, LARGEST)

load_model = cache(sl.load_model)


class Cell:
    """One model and one concept."""

    def __init__(self, name, concept, out):
        self.model, self.pairs = load_model(MODELS[name]), sl.Pairs.builtin(concept)
        self.folder, self.prompts = out / f"{name}-{concept}", sl.builtin_prompts()
        independent = entailment(HYPOTHESES[concept]) if concept in HYPOTHESES else sentiment()
        self.scorers = {"independent": independent, "words": as_scorers(concept)[0]}
        self.plain = self.scored(
            "unsteered", partial(written, self.model, self.prompts, None, TOKENS)
        )
        depth = self.model.cfg.n_layers
        first, middle, last = (int(share * depth) for share in (0.45, 0.6, 0.8))
        self.band = range(first, last + 1)
        extract = partial(sl.extract, self.model, self.pairs, layers=self.band)
        means = kept(self.folder / "means.safetensors", extract)
        self.blocks = {
            f"block {block}": means[block].with_strength(0.12) for block in (middle, last)
        }
        self.means = self.blocks | {"band": means.with_strength(0.12 / len(self.band))}

    def scored(self, label, write):
        def make():
            found = write()
            scores = {
                name: scorer(found["texts"]).tolist() for name, scorer in self.scorers.items()
            }
            return found | scores

        return remembered(self.folder / f"{label}.json", make)

    def effects(self, label, steering, scorer="independent"):
        """For each prompt, the positive sign's shift less the negative sign's."""
        write = partial(written_at, self.model, self.prompts, tokens=TOKENS, kl=KL)
        plus = self.scored(f"{label} +", partial(write, steering))
        minus = self.scored(f"{label} -", partial(write, -steering))
        return shifts(plus, self.plain, scorer, KL) - shifts(minus, self.plain, scorer, KL)

    def best(self, named):
        """Chosen on the very texts that are reported, which favours the mean difference."""
        return max(named, key=lambda label: self.effects(label, named[label]).mean())

    def vectors(self, method):
        if method == LARGEST:
            return self.blocks[self.best(self.blocks)].one_bit(K)
        make = partial(sl.train, self.model, self.pairs, self.band, max_kl=KL)
        if method == SIGNS:
            make = partial(sl.compress, self.model, self.vectors("train"), self.pairs, K)
        return kept(self.folder / f"{method}.safetensors", make)

    def rows(self, methods):
        best = self.best(self.means)
        named = {best: self.means[best]} | {method: self.vectors(method) for method in methods}
        for scorer in self.scorers:
            reference = self.effects(best, named[best], scorer)
            prompts = Resampler.independent(len(reference))
            about = prompts.interval(prompts.means(reference)).columns("reference")
            for method, steering in named.items():
                figures = compared(self.effects(method, steering, scorer), reference) | about
                yield {"scorer": scorer, "method": method} | figures
            if {SIGNS, LARGEST} <= named.keys():
                ours, theirs = (
                    self.effects(each, named[each], scorer) for each in (SIGNS, LARGEST)
                )
                yield {"scorer": scorer, "method": "signs against largest"} | compared(ours, theirs)


def pooled(cells):
    """The cells' summed effect as a share of their summed `reference`, with Fieller's interval.

    Each cell's own intervals give its variance back, so a published table is enough. The cells
    count as independent, and the interval is for new prompts in these very cells.
    """
    share, total_gap, squared_reach = Polynomial([0, 1]), 0, 0
    for cell in cells.itertuples():
        gap = (cell.share - share) * cell.reference
        curvature = cell.reference**2 - ((cell.reference_high - cell.reference_low) / 2) ** 2
        # A cell's bounds are the shares at which its gap is exactly as large as its reach.
        squared_reach += gap**2 - curvature * (share - cell.share_low) * (share - cell.share_high)
        total_gap += gap
    low, high = (total_gap**2 - squared_reach).roots()
    return Interval(total_gap.roots()[0], low, high)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--concepts", nargs="+", choices=CONCEPTS, default=CONCEPTS)
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    args = parser.parse_args()
    tables = []
    for name in args.models:
        for concept in args.concepts:
            tables.append(pd.DataFrame(Cell(name, concept, args.out).rows(args.methods)))
            print(name, concept, tables[-1].round(2).to_string(index=False), sep="\n", flush=True)
    searched = pd.concat(tables).query("method in @args.methods")
    for (scorer, method), cells in searched.groupby(["scorer", "method"]):
        bounded = cells.dropna(subset="share_low")  # A reference that may be zero gives no bounds.
        if len(bounded):
            print(f"{method} under {scorer}, over {len(bounded)} cells: {pooled(bounded):.0%}")


if __name__ == "__main__":
    main()
