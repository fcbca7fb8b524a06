"""Sweep vectors up and down a ladder of scales until each sign has passed one cost."""

import time
import warnings

import pandas as pd

import steerlens as sl

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english:POSITIVE"
STEP, RUNGS = 2**0.5, 8
COLUMNS = {"nll": "nll_cost", "kl": "kl"}


def kept(path, make):
    """The vector that is stored at `path`, which is made and timed the first time."""
    if not path.exists():
        start = time.perf_counter()
        vec = make()
        print(f"{path} took {time.perf_counter() - start:.0f} s", flush=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        vec.save(path)
    return next(iter(sl.load_vectors(path).values()))


def climb(sweep, name, vec, cost, measure="nll"):
    """`sweep` must store its rows. Returns the summary of each rung, from the weakest up."""
    rungs, signs_past, level = {}, {}, 0
    while len(rungs) < RUNGS:
        result = sweep({name: vec}, strengths=round(vec.strength * STEP**level, 4))
        rungs[level], signs = result.summary().iloc[0], result.shifts()
        signs_past[level] = signs["repetitive"] | (signs[COLUMNS[measure]] >= cost)
        if signs_past[min(rungs)].any():
            level = min(rungs) - 1
        elif not pd.DataFrame(signs_past).any(axis="columns").all():
            level = max(rungs) + 1
        else:
            break
    return pd.DataFrame([rungs[level] for level in sorted(rungs)]).reset_index(drop=True)


def at_cost(result, rungs, cost, scorer, measure="nll"):
    """A vector's effect with each sign at `cost`. NaN if a sign never costs that while fluent."""
    with warnings.catch_warnings(action="ignore", category=sl.SteerlensWarning):
        table = result.at_cost(cost, scorer, measure=measure).set_index("vector")
    wanted = ["strength", COLUMNS[measure], "effect", "effect_low", "effect_high"]
    return table.loc[rungs["vector"][0], wanted].astype(float)
