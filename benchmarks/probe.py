"""Probing every block of GPT-2, against `run_with_cache` and `cross_val_score` on the same fits.

python benchmarks/probe.py
python benchmarks/probe.py --texts 20000 --words 3 --penalty 10000 --only steerlens  # memory
"""

import argparse
import time
import warnings

import numpy as np
import torch
from measuring import MODELS, apart, machine, peak_gb, seconds
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

import steerlens as sl
from steerlens.engine.products import quick_products
from steerlens.engine.reading import labelled_readings
from steerlens.fitting.probing.by_block import recipe_for
from steerlens.fitting.probing.validation import Validation
from steerlens.models import adapt

TOPICS = {
    "animals": "dog cat horse bird fish cow sheep wolf bear mouse",
    "food": "bread soup rice cheese cake meat apple salad butter pie",
    "sport": "goal team coach match score league race ball player stadium",
    "weather": "rain snow wind storm cloud sun fog frost thunder heat",
    "money": "bank loan price tax cash debt wage profit coin budget",
}
BATCH = 64


def topics(count, words):
    """Random words, up to `words` of them, around one that gives the class away 4 times in 5."""
    rng, fillers = np.random.default_rng(0), sorted({*" ".join(sl.builtin_prompts()).split()})
    labels, texts = rng.choice(list(TOPICS), count), []
    for label in labels:
        topic = label if rng.random() < 0.75 else rng.choice(list(TOPICS))
        chosen = [*rng.choice(fillers, rng.integers(max(words // 2, 2), words))]
        chosen.insert(rng.integers(1, len(chosen) + 1), rng.choice(TOPICS[topic].split()))
        texts.append(" ".join(chosen) + ".")
    with warnings.catch_warnings(action="ignore"):  # A few texts come up twice.
        return sl.Labelled(texts, labels)


def with_steerlens(model, data, penalty):
    start = time.perf_counter()
    table = sl.probe(model, data, penalty=penalty).table
    return {"all": time.perf_counter() - start}, table["accuracy"].to_numpy()


def by_hand(model, data, penalty):
    """The same tokens, folds, shuffled control and final fit, but no intervals or words."""
    adapter = adapt(model)
    readings = labelled_readings(adapter, data, "last")
    plan = Validation(data, readings, recipe_for(data, adapter.d_model), seed=0)
    splits = [tuple(map(np.flatnonzero, fold)) for fold in plan.folds]
    names = [f"blocks.{layer}.hook_resid_post" for layer in range(adapter.n_layers)]
    # No logits are needed, and stop_at_layer cannot skip them after the last block.
    model.unembed.register_forward_pre_hook(lambda _module, args: (args[0][:1, :1],))
    start = time.perf_counter()
    found = torch.empty(len(names), len(data), adapter.d_model)
    with torch.no_grad(), quick_products(adapter.device, adapter.dtype):
        for first in range(0, len(data), BATCH):
            rows = [torch.tensor(reading.ids) for reading in readings[first : first + BATCH]]
            tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
            _, cache = model.run_with_cache(tokens, names_filter=names)
            last = torch.arange(len(rows)), torch.tensor([len(row) - 1 for row in rows])
            found[:, first : first + BATCH] = torch.stack([cache[name][last] for name in names])
    times = {"reading": time.perf_counter() - start}
    classifier = LogisticRegression(C=1 / penalty, class_weight="balanced", max_iter=2000)
    pipeline = make_pipeline(StandardScaler(), classifier)
    options = {"cv": splits, "scoring": "balanced_accuracy"}
    # The matrix library's own threads may help or hinder these fits, so it gets the quicker.
    trial = pipeline.fit, found[0].numpy(), plan.targets
    threads = min((None, 1), key=lambda limit: limited(limit, *trial))
    start, accuracy = time.perf_counter(), []
    with threadpool_limits(threads):
        for features in found.numpy():
            accuracy.append(cross_val_score(pipeline, features, plan.targets, **options).mean())
            cross_val_score(pipeline, features, plan.control_targets, **options)
            pipeline.fit(features, plan.targets)
    times[f"fitting on {threads or 'all'} threads"] = time.perf_counter() - start
    return times, np.array(accuracy)


def limited(threads, work, *args):
    with threadpool_limits(threads):
        return seconds(work, *args)


SIDES = {"steerlens": with_steerlens, "hand": by_hand}


def measured(work, args):
    model = sl.load_model(MODELS["gpt2"], device="cpu")
    times, accuracy = work(model, topics(args.texts, args.words), args.penalty)
    return times, accuracy, peak_gb()


def report(work, args):
    times, accuracy, peak = apart(measured, work, args)
    parts = ", ".join(f"{name} {taken:.1f} s" for name, taken in times.items())
    print(f"{work.__name__}: {parts}; peak {peak:.2f} GB; accuracy {accuracy.round(3)}", flush=True)
    return sum(times.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=2000)
    parser.add_argument("--words", type=int, default=10, help="the most in a text")
    parser.add_argument("--penalty", type=float, default=1, help="a larger one is quicker")
    parser.add_argument("--only", choices=list(SIDES))
    args = parser.parse_args()
    print(machine(torch.device("cpu")))
    taken = [report(work, args) for name, work in SIDES.items() if args.only in (None, name)]
    if args.only is None:
        print(f"{taken[1] / taken[0]:.2f} times as fast")


if __name__ == "__main__":
    main()
