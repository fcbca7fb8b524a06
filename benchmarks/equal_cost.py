"""Sweep vectors up or down a ladder of scales until each has passed one NLL cost."""

import time

import pandas as pd

import steerlens as sl

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english:POSITIVE"
STEP, RUNGS = 2**0.5, 6


def kept(path, make):
    """The vector that is stored at `path`, which is made and timed the first time."""
    if not path.exists():
        start = time.perf_counter()
        vec = make()
        print(f"{path} took {time.perf_counter() - start:.0f} s", flush=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        vec.save(path)
    return next(iter(sl.load_vectors(path).values()))


def climb(sweep, name, vec, cost):
    """`sweep` must store its rows. Returns the summary of each rung, from the weakest up."""
    rungs, level = {}, 0
    while level not in rungs and len(rungs) < RUNGS:
        strength = round(vec.strength * STEP**level, 4)
        rungs[level] = row = sweep({name: vec}, strengths=strength).summary().iloc[0]
        level += -1 if row["repetitive"] or row["nll_cost"] >= cost else 1
    return pd.DataFrame([rungs[level] for level in sorted(rungs)]).reset_index(drop=True)


def at_cost(result, rungs, cost, scorer):
    """A vector's effect at `cost`, or at its dearest fluent rung if it never costs that much."""
    fluent = rungs[~rungs["repetitive"].cummax()]
    if fluent["nll_cost"].max() >= cost:
        row = result.at_cost(cost, scorer).set_index("vector").loc[rungs["vector"][0]]
    else:
        table = result.summary(scorer).set_index(["vector", "strength"])
        last = (fluent if len(fluent) else rungs[:1]).iloc[-1]
        row = table.loc[last["vector"], last["strength"]].copy()
        row["strength"] = last["strength"]
    return row[["strength", "nll_cost", "effect", "effect_low", "effect_high"]].astype(float)
