"""`readers` against a batched `run_with_hooks` for each head, and `writers` against `extract`.

GPT-2, steered at block 6, on 32 questions of 100 tokens. Run `python benchmarks/explain.py`.
Each head costs the baseline the same, so it is timed on a few and scaled to all 60.
"""

import argparse
import statistics
import time
import warnings
from functools import partial

import torch
from measuring import MODELS, machine, seconds

import steerlens as sl
from steerlens.engine.products import quick_products

BLOCK, QUESTIONS, TOKENS = 6, 32, 100
ANSWERS = " good", " bad"
KINDS = {
    "same library": {"quick": True},
    "torch's own": {"quick": False},
    "same library, last logits only": {"quick": True, "logits_to_keep": 1},
}


def questions(model):
    """Texts of exactly `TOKENS` tokens with their BOS, which share no beginning."""
    sentences, tokenizer = sl.Pairs.builtin().texts, model.tokenizer
    encode = partial(tokenizer.encode, add_special_tokens=False)
    rows = []
    for number, start in enumerate(sl.builtin_prompts()[:QUESTIONS]):
        ids = encode(" ".join([f"{number} {start}", *sentences[number::11]]))
        rows.append(tokenizer.decode(ids[: TOKENS - 1]))
    return rows


def answered(prompts):
    sides = ([prompt + answer for prompt in prompts] for answer in ANSWERS)
    return sl.Pairs(*sides, prompts=prompts)


class Baseline:
    """What one would write in TransformerLens: all the questions in one batch, for each head."""

    def __init__(self, model, vec, prompts, positions, quick, **options):
        self.model, self.values, self.options = model, vec.values, options
        self.tokens = model.to_tokens(prompts)
        assert self.tokens.shape == (QUESTIONS, TOKENS)
        self.answers = [model.to_single_token(answer) for answer in ANSWERS]
        self.where = slice(None) if positions == "all" else slice(-1, None)
        self.products = partial(quick_products, self.tokens.device, torch.float32, quick)

    def steer(self, resid, hook):
        resid[:, self.where] += self.values.to(resid)
        return resid

    def cache(self, layer):
        kept, name = {}, f"blocks.{layer}.attn.hook_z"
        self.run([(name, lambda z, hook: kept.update(z=z))])
        return kept["z"]

    def margin(self, layer, head, unsteered):
        def hold(z, hook):
            z[:, :, head] = unsteered[:, :, head]
            return z

        steer = f"blocks.{BLOCK}.hook_resid_post", self.steer
        return self.run([steer, (f"blocks.{layer}.attn.hook_z", hold)])

    @torch.no_grad()
    def run(self, hooks):
        with self.products():
            logits = self.model.run_with_hooks(self.tokens, fwd_hooks=hooks, **self.options)
        return (logits[:, -1, self.answers[0]] - logits[:, -1, self.answers[1]]).mean().item()


def time_readers(model, vec, positions, heads, kinds):
    prompts = questions(model)
    pairs = answered(prompts)
    sl.readers(model, vec, pairs[:1], layers=-1)  # The model's first use has its trials.
    found = []
    ours = seconds(lambda: found.append(sl.readers(model, vec, pairs, positions=positions)))
    print(f"readers, positions={positions!r}: {ours:.1f} s for {len(found[0].table)} rows")
    margins = found[0].evaluation.table.groupby("vector")["margin"].mean()
    count = (found[0].table["component"] == "head").sum()
    unsteered = Baseline(model, vec, prompts, positions, True, logits_to_keep=1).cache(BLOCK + 2)
    for name in kinds:
        baseline, times = Baseline(model, vec, prompts, positions, **KINDS[name]), []
        for head in range(heads):
            expected = margins[f"head {BLOCK + 2}.{head}"]
            times.append(seconds(agrees, baseline, BLOCK + 2, head, unsteered, expected))
        theirs = count * min(times)
        print(f"  {name}: {theirs:.0f} s for {count} heads, {theirs / ours:.1f} times as long")


def agrees(baseline, layer, head, unsteered, expected):
    assert abs(baseline.margin(layer, head, unsteered) - expected) < 1e-3


def time_writers(model, vec):
    long = answered(questions(model))
    sl.writers(model, vec, long[:2])
    for name, pairs in {"built-in pairs": sl.Pairs.builtin(), "the questions": long}.items():
        calls = [
            partial(sl.writers, model, vec, pairs),
            partial(sl.extract, model, pairs, layers=BLOCK),
        ]
        rounds = [[seconds(call) for call in calls] for _ in range(3)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        print(f"writers on {name}: {ours:.2f} s, {ours / theirs:.2f} times that block's extract")


def time_screening(model):
    train, test = sl.Pairs.builtin().split(0.25, by="context")
    vec, tables, times = sl.extract(model, train, layers=2)[2].with_strength(0.25), [], []
    for exact in ("all", 20):
        start = time.perf_counter()
        tables.append(sl.readers(model, vec, test, exact=exact).table.drop("direct"))
        times.append(time.perf_counter() - start)
    true, found = (set(table["effect"].abs().nlargest(10).index) for table in tables)
    patched = true & set(tables[1].index[tables[1]["exact"]])
    print(
        f"From block 2, {len(test)} pairs: exact {times[0]:.1f} s, screened {times[1]:.1f} s"
        f", {times[0] / times[1]:.1f} times as fast. Of the top 10, it lists {len(true & found)} "
        f"and patches {len(patched)}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["writers", "screened", "response", "all"])
    parser.add_argument("--heads", type=int, default=2, help="to time the baseline on")
    parser.add_argument("--baselines", type=int, default=len(KINDS), help="how many kinds")
    args = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    model = sl.load_model(MODELS["gpt2"])
    vec = sl.extract(model, sl.Pairs.builtin(), layers=BLOCK)[BLOCK].with_strength(0.25)
    print(machine(next(model.parameters()).device))
    for part in args.parts:
        if part == "writers":
            time_writers(model, vec)
        elif part == "screened":
            time_screening(model)
        else:
            time_readers(model, vec, part, args.heads, list(KINDS)[: args.baselines])


if __name__ == "__main__":
    main()
