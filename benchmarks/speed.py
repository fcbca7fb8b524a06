"""Every function that runs a model, beside the best hand-written transformers code.

python benchmarks/speed.py [WORDS ...] [--device cuda] [--library mkl]

Words choose the cases whose names contain them. Both sides use the same matrix library.
"""

import argparse
import warnings
from functools import cache

import torch
from cases import CASES, Bench
from measuring import machine, seconds

import steerlens as sl

_REPEATED = 1.5  # Shorter work is repeated for this many seconds, and its best time counts.


def best_time(work):
    times = [seconds(work)]
    while sum(times) < _REPEATED or (len(times) == 1 and torch.cuda.is_initialized()):
        times.append(seconds(work))
    return min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--library", choices=["onednn", "mkl"], default="onednn")
    args = parser.parse_args()
    warnings.simplefilter("ignore", sl.SteerlensWarning)
    torch.backends.mkldnn.enabled = args.library == "onednn"
    benches = cache(Bench)
    print(f"{machine(args.device)}; {args.library}")
    print(f"{'case':<44} steerlens  by hand  ratio")
    for name, (model, make) in CASES.items():
        if not any(word in name for word in args.words):
            continue
        bench = benches(model, args.device)
        sl.engine_path(bench.model)  # A model is checked once, on its first use.
        ours, by_hand, *repeats = make(bench)
        took = best_time(ours)
        with torch.no_grad():
            theirs = best_time(by_hand) * sum(repeats or [1])
        print(f"{name:<44} {took:9.3f} {theirs:8.3f} {theirs / took:6.2f}", flush=True)


if __name__ == "__main__":
    main()
