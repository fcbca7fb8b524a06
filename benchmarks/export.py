"""How much of a steering's KL its LoRA reproduces, when plain peft loads it, on new prompts.

python benchmarks/export.py gpt2 pythia smollm2 gpt1
python benchmarks/export.py smollm2 --cases response cap erase stream distil
python benchmarks/export.py gpt2 --cases planted

The steered model writes twice as many tokens as `export` fits on, and transformers scores them.
The share is 1 − KL(steered ‖ LoRA) / KL(steered ‖ unsteered). The steerings are for formality.
"""

import argparse
import tempfile
import time

import numpy as np
import torch
from measuring import MODELS, machine
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import steerlens as sl
from steerlens.stats.intervals import Resampler

PROMPTS, TOKENS = 16, 96
SYSTEM = "You write in a very formal and official manner."
CASES = ["add", "ablate", "response", "cap", "erase", "stream", "distil", "planted"]


def steering(model, case):
    pairs, middle = sl.Pairs.builtin("formality")[::2], model.cfg.n_layers // 2
    if case == "distil":
        return sl.distil(model, SYSTEM, steps=1).intervention
    if case == "erase":
        return sl.eraser(model, pairs, middle)
    vec = sl.extract(model, pairs, layers=middle)[middle].with_strength(0.25)
    options = {
        "add": {},
        "ablate": {"mode": "ablate", "layers": "all"},
        "stream": {"mode": "ablate", "layers": "all", "sites": "all"},
        "response": {"positions": "response"},
        "cap": {"mode": "cap", "layers": "all", "limit": pairs.texts, "quantile": 0.5},
    }
    return sl.Intervention(vec, **options[case])


def new_prompts(model, tokenizer):
    """None of them is among the built-in questions on which `export` fits."""
    openers = sl.builtin_prompts()[:: 96 // PROMPTS]
    if not tokenizer.chat_template:
        return openers
    return sl.chat_prompts(model, [f'Tell a story that begins "{each}".' for each in openers])


@torch.no_grad()
def share(model, name, intervention, folder):
    plain = AutoModelForCausalLM.from_pretrained(MODELS[name], dtype=torch.float32)
    tokenizer = model.tokenizer if name == "gpt1" else AutoTokenizer.from_pretrained(MODELS[name])
    plain.tokenizer, prompts = tokenizer, new_prompts(model, tokenizer)
    answers = sl.generate(model, prompts, intervention, max_new_tokens=TOKENS)
    lora, rows = PeftModel.from_pretrained(plain, folder), []
    for prompt, answer in zip(prompts, answers, strict=True):
        asked = tokenizer.encode(prompt)
        ids = torch.tensor([asked + tokenizer.encode(answer, add_special_tokens=False)])
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(asked), -100)

        def log_probs(ids=ids, labels=labels, first=len(asked) - 1):  # noqa: B008
            return lora(input_ids=ids, labels=labels).logits[0, first:].log_softmax(-1)

        with lora.disable_adapter():
            unsteered = log_probs()
            with sl.attach(lora, intervention):
                steered = log_probs()
        rows.append([(steered.exp() * (steered - x)).sum() for x in (unsteered, log_probs())])
    resampler = Resampler.independent(len(rows))
    before, after = resampler.means(np.array(rows)).T
    return resampler.interval(1 - after / before, high=1)


def planted(model, name):
    """What `distil` recovers of a fine-tune that is only a bias, in the block that it is told."""
    (vec,) = steering(model, "add").vectors
    tuned = AutoModelForCausalLM.from_pretrained(MODELS[name], dtype=torch.float32)
    biases = [own for key, own in tuned.named_parameters() if f".{vec.layer}.mlp." in key]
    biases[-1].data += vec.values
    return sl.distil(model, tuned, layers=vec.layer, max_new_tokens=16).matched


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES[:2])
    args = parser.parse_args()
    print(machine(torch.device("cpu")))
    for name in args.models:
        model = sl.load_model(MODELS[name], device="cpu")
        for case in args.cases:
            if case == "planted":
                print(f"{name:<8} {case:<8} distil {planted(model, name):.1%}", flush=True)
                continue
            intervention = steering(model, case)
            with tempfile.TemporaryDirectory() as folder:
                wall, cpu = time.perf_counter(), time.process_time()
                result = sl.export(model, intervention, folder)
                took = (
                    f"{time.perf_counter() - wall:.0f} s ({time.process_time() - cpu:.0f} of CPU)"
                )
                found = share(model, name, intervention, folder)
            own = f".matched {result.matched:.1%} of a KL of {result.kl.estimate:.2g}"
            print(f"{name:<8} {case:<8} peft {found:.1%}; {own}; {took}", flush=True)


if __name__ == "__main__":
    main()
