"""The cosine law, and `compress` against magnitude, for one model and concept.

python benchmarks/compression.py --model gpt2 --layer 7
"""

import argparse
import tempfile
import time
from functools import partial

import steerlens as sl

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english:POSITIVE"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="gpt1")
    parser.add_argument("--layer", type=int, default=9)
    parser.add_argument("--strength", type=float, default=0.25)
    parser.add_argument("--concept", default="sentiment")
    parser.add_argument("--pairs", help="a file to use instead of the concept's built-in pairs")
    parser.add_argument("--prompts", help="a file to use instead of the built-in prompts")
    parser.add_argument("--samples", type=int, default=1)
    parser.add_argument("-k", type=int, nargs="+", default=[12], help="sizes to compress to")
    parser.add_argument(
        "--law", type=int, nargs="*", default=[192, 48, 3], help="more sizes by magnitude"
    )
    args = parser.parse_args()

    model = sl.load_model(args.model)
    pairs = sl.Pairs.read(args.pairs) if args.pairs else sl.Pairs.builtin(args.concept)
    dense = sl.extract(model, pairs, layers=args.layer)[args.layer].with_strength(args.strength)
    by_magnitude = {f"{k} signs by magnitude": dense.one_bit(k) for k in args.k + args.law}
    by_magnitude |= {f"top {k}": dense.top_k(k) for k in args.law}
    compressed = {}
    for k in args.k:
        start = time.perf_counter()
        vec = compressed[f"{k} signs by compress"] = sl.compress(model, dense, pairs, k)
        print(
            f"{time.perf_counter() - start:.0f} s, cosine {vec.cosine(dense):.2f}: {vec.to_text()}"
        )

    with tempfile.TemporaryDirectory() as out:  # The second sweep reads its rows from the first.
        run = partial(
            sl.sweep,
            model,
            prompts=args.prompts and sl.read_prompts(args.prompts),
            samples=args.samples,
            scorers=["vader", SST2] if args.concept == "sentiment" else args.concept,
            out=out,
        )
        result = run({"dense": dense} | compressed | by_magnitude)
        if args.law:
            print(sl.retention(run({"dense": dense} | by_magnitude)))
    for scorer in result.scorers:
        table = result.summary(scorer).drop(columns=["layer", "kind", "k"])
        print(
            scorer,
            table.assign(kept=table["effect"] / table["effect"][0]).round(3).to_string(),
            sep="\n",
        )
        for k in args.k:
            gain = result.compare(f"{k} signs by compress", f"{k} signs by magnitude", scorer)
            print("compress less magnitude, k = {}: {:.2f} [{:.2f}, {:.2f}]".format(k, *gain))


if __name__ == "__main__":
    main()
