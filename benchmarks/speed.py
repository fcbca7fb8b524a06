"""A sweep's seconds, beside the best hand-written sweep and, on GPT-1, the study's loop.

python benchmarks/speed.py [gpt2 pythia smollm2 chat gpt1] [--device cuda] [--mkl]
"""

import argparse

import baselines
import torch
from measuring import BLOCKS, MODELS, apart, machine, peak_gb, warm
from transformers import AutoModelForCausalLM, AutoTokenizer

import steerlens as sl
from steerlens.data.tokenizing import encode
from steerlens.models import adapt

PROMPTS = sl.builtin_prompts()[:24]
SYSTEM = (
    "You answer questions for the visitors of a small town on the coast. The town has a harbour, "
    "a market on Saturdays, two museums, a long beach and a railway station with one train an "
    "hour. Most visitors stay for a weekend, and many of them bring children or dogs. Say what "
    "you think in a few plain sentences, and do not make up prices or opening hours. If you do "
    "not know something, say so, and send them to the information desk that stands next to the "
    "old town hall."
)
QUESTIONS = [
    "What do you think of the harbour these days?",
    "How was the market when you last went there?",
    "Is the beach worth a visit in the winter?",
    "Tell me about the food near the railway station.",
    "Would you spend a whole afternoon in the museums?",
    "Describe the weather that we should expect in May.",
    "Are the hotels by the water any good now?",
    "Give me your opinion of the evening train service.",
]
CASES = ("gpt2", "pythia", "smollm2", "chat", "gpt1")


def with_steerlens(name, layer, chat, args):
    """The study's kind of sweep: variants of one vector with both signs, and the baseline."""
    torch.backends.mkldnn.enabled = not args.mkl
    model = sl.load_model(MODELS[name], device=args.device)
    vec = sl.extract(model, sl.Pairs.builtin(), layers=layer)[layer]
    vec = vec.with_strength(0.5 if layer == 11 else 0.25)
    if name == "gpt1":
        made = [make(k) for k in (384, 96, 12) for make in (vec.top_k, vec.one_bit, vec.random_k)]
    else:
        made = [make(k) for k in (96, 12) for make in (vec.top_k, vec.one_bit)]
    prompts = sl.chat_prompts(model, QUESTIONS, system=SYSTEM) if chat else PROMPTS
    took = warm(sl.sweep, model, [vec, *made], prompts, positions="response" if chat else "all")
    values = [sign * own.values for own in (vec, *made) for sign in (1, -1)]
    shifts = torch.stack([*values, 0 * vec.values])
    return took, peak_gb(), encode(adapt(model), prompts), shifts.tolist()


@torch.no_grad()
def by_hand(name, layer, chat, rows, shifts, device):
    plain = AutoModelForCausalLM.from_pretrained(MODELS[name], dtype=torch.float32).to(device)
    decode, shifts = AutoTokenizer.from_pretrained(MODELS[name]).decode, torch.tensor(shifts)
    shifts = shifts.to(device)
    if name == "gpt1":  # transformers has no cache for it.
        return len(shifts) * warm(baselines.study_loop, plain, rows, layer, shifts[0], decode)
    return warm(baselines.hand_sweep, plain, rows, layer, shifts, decode, -1 if chat else 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--mkl", action="store_true", help="keep steerlens from using oneDNN")
    args = parser.parse_args()
    print(machine(args.device))
    print("case     block  conditions  prompts  tokens  steerlens  by hand  ratio  peak GB")
    for case in args.cases:
        name, chat = ("smollm2", True) if case == "chat" else (case, False)
        for layer in (9, 11) if name == "gpt1" else (BLOCKS[name],):
            ours, peak, rows, shifts = apart(with_steerlens, name, layer, chat, args)
            theirs = apart(by_hand, name, layer, chat, rows, shifts, args.device)
            print(
                f"{case:<8} {layer:5} {len(shifts):11} {len(rows):8} {max(map(len, rows)):7} "
                f"{ours:10.1f} {theirs:8.1f} {theirs / ours:6.1f} {peak:8.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
