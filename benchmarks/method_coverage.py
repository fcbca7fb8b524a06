"""How often an interval covers the mean difference's true effect on GPT-2, with and without Method.

python benchmarks/method_coverage.py evaluate|sweep [--concept food] [--pairs 16] [--trials 100]

A trial draws two sets of pairs from a built-in concept, and 24 prompts or test pairs. The truth is
the mean over all trials.
"""

import argparse
import warnings
from functools import partial

import numpy as np
import pandas as pd
from measuring import seconds

import steerlens as sl


def trial(model, args, seed):
    rng, pool = np.random.default_rng(seed), sl.Pairs.builtin(args.concept)

    def drawn(count):
        return sl.Pairs([pool[int(number)] for number in rng.integers(len(pool), size=count)])

    if args.function == "evaluate":
        measure = partial(sl.evaluate, model, pairs=drawn(24), neutral=False)
    else:
        prompts = rng.choice(sl.builtin_prompts(), 24, replace=False).tolist()
        measure = partial(sl.sweep, model, prompts=prompts, max_new_tokens=12, seed=seed)
        measure = partial(measure, scorers=args.concept)
    fit = partial(sl.extract, model, layers=9)
    methods = {name: sl.Method(fit, drawn(args.pairs)) for name in "ab"}
    vectors = {name: method.fits[0] for name, method in methods.items()}
    for kind, named in (("plain", vectors), ("Method", methods)):
        found = []
        took = seconds(
            lambda named=named, found=found: found.append(measure(named, strengths=0.25))
        )
        (result,) = found
        differ = result.compare("a", "b").excludes_zero
        for name in named:
            effect = result.compare((name, 0.25, 1), (name, 0.25, -1))
            yield {
                "kind": kind,
                "differ": differ,
                "rows": len(result.rows),
                "seconds": took,
            } | effect._asdict()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("function", choices=["evaluate", "sweep"])
    parser.add_argument("--concept", default="sentiment")
    parser.add_argument("--pairs", type=int, default=16)
    parser.add_argument("--trials", type=int, default=100)
    args, model = parser.parse_args(), sl.load_model("gpt2")
    warnings.simplefilter("ignore", sl.SteerlensWarning)
    rows = pd.DataFrame(row for seed in range(args.trials) for row in trial(model, args, seed))
    truth = rows["estimate"].mean()
    rows = rows.assign(
        covers=rows["low"].le(truth) & rows["high"].ge(truth), width=rows["high"] - rows["low"]
    )
    print(vars(args), f"truth {truth:.3g}, deviation {rows['estimate'].std():.3g}")
    print(rows.groupby("kind")[["covers", "differ", "width", "rows", "seconds"]].mean().round(3))


if __name__ == "__main__":
    main()
