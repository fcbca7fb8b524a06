"""`evaluate`'s seconds, beside one batched transformers pass per condition.

python benchmarks/evaluate.py [gpt2 pythia smollm2] [--device cuda] [--mkl]
"""

import argparse
import random

import baselines
import torch
from measuring import BLOCKS, MODELS, apart, machine, warm
from transformers import AutoModelForCausalLM

import steerlens as sl
from steerlens.data.tokenizing import encode
from steerlens.models import adapt

COUNT, LENGTH = 32, 100
STRENGTHS = [0.05, 0.1, 0.15, 0.2, 0.25]  # With both signs and the baseline, 11 conditions.


def questions(model):
    """Texts that end in "(", and have no opening in common."""
    openers, tokenizer = sl.builtin_prompts(), model.tokenizer
    for seed in range(COUNT):
        words = " ".join([openers[seed], *random.Random(seed).sample(openers, 30)])
        yield tokenizer.decode(tokenizer.encode(words)[: LENGTH - 4]) + " Answer: ("


@torch.no_grad()
def measure(name, positions, args):
    torch.backends.mkldnn.enabled = not args.mkl
    model, layer = sl.load_model(MODELS[name], device=args.device), BLOCKS[name]
    vec = sl.extract(model, sl.Pairs.builtin(), layers=layer)[layer]
    asked = list(questions(model))
    pairs = sl.Pairs(*([own + letter for own in asked] for letter in "AB"), prompts=asked)
    options, results = {"strengths": STRENGTHS, "positions": positions}, []

    def ours(neutral):
        results.append(sl.evaluate(model, vec, pairs, neutral=neutral, **options))

    took = warm(ours, False)
    kl = warm(ours, True) - warm(ours, False)  # The first call also checked the model.

    plain = AutoModelForCausalLM.from_pretrained(MODELS[name], dtype=torch.float32).to(args.device)
    rows = encode(adapt(model), asked)
    letters = model.tokenizer.convert_tokens_to_ids(["A", "B"])
    answers = torch.tensor([letters] * len(rows), device=args.device)
    values = [sign * vec.with_strength(own).values for own in STRENGTHS for sign in (1, -1)]
    shifts, start = torch.stack([0 * vec.values, *values]).to(args.device), -(positions != "all")

    def theirs():
        results.append(baselines.hand_margins(plain, rows, answers, layer, shifts, start))

    by_hand = warm(theirs)
    margins = torch.tensor(results[0].table["margin"].to_numpy()).view_as(results[-1])
    return took, kl, by_hand, float((margins - results[-1].cpu()).abs().max())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["gpt2", "pythia", "smollm2"])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--mkl", action="store_true", help="keep steerlens from using oneDNN")
    args = parser.parse_args()
    print(machine(args.device))
    print("model    positions  steerlens  by hand  ratio  KL adds  largest difference")
    for name in args.models:
        for positions in ("response", "all"):
            ours, kl, theirs, error = apart(measure, name, positions, args)
            print(
                f"{name:<8} {positions:<9} {ours:10.1f} {theirs:8.1f} {theirs / ours:6.1f} "
                f"{kl:8.1f} {error:19.1e}",
                flush=True,
            )


if __name__ == "__main__":
    main()
