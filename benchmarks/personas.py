"""System prompts on SmolLM2: how much of each `distil` matches, and the panel's chat row.

python benchmarks/personas.py OUT matched  # five prompts, checked on plain transformers
python benchmarks/personas.py OUT effects  # three, as a prompt, a persona vector and `distil`

Everything is stored in the folder OUT, and the same command resumes from it.
"""

import argparse
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from equal_kl import compared, entailment, kept, remembered, sentiment, shifts, written, written_at
from measuring import MODELS
from transformers import AutoModelForCausalLM

import steerlens as sl
from steerlens.data.concepts import builtin_questions
from steerlens.stats.intervals import Resampler

PERSONAS = {
    "pirate": "Answer like a pirate.",
    "chef": "You are a chef. Bring food and cooking into every answer.",
    "gloomy": "You are miserable and hate everything. Answer in an unhappy, negative tone.",
    "teacher": "You teach five-year-olds. Use very simple words, and be warm and encouraging.",
    "poet": "You are a romantic poet. Answer in flowery verse, full of the moon and the stars.",
}
SCORERS = {
    "pirate": partial(entailment, "A pirate is speaking."),
    "chef": partial(entailment, "This text is about food."),
    "gloomy": lambda: lambda texts: 1 - sentiment()(texts),
}
NEUTRAL, TOKENS, PERSONA_QUESTIONS = "You are a helpful assistant.", 32, 48
BLOCK, BAND = 18, range(13, 25)

# Model-written, and none is among those that `distil` brings.
TOPICS = [
    "a library",
    "the desert",
    "a long wait",
    "new shoes",
    "an election",
    "winter",
    "a museum",
    "chores",
]
FORMS = [
    "What comes to mind when you think of {}?",
    "Write a few sentences about {}.",
    "I have to give a talk on {}. Where do I begin?",
    "What is one thing that people get wrong about {}?",
    "My cousin keeps going on about {}.",
    "Is there anything good about {}?",
]
QUESTIONS = [form.format(topic) for form in FORMS for topic in TOPICS]
GRID = Resampler(*np.divmod(np.arange(len(QUESTIONS)), len(TOPICS)))


def distilled(model, name, out):
    def make():
        result = sl.distil(model, PERSONAS[name])
        print(name, result)
        return result.vectors

    return kept(out / name / "distil.safetensors", make)


@torch.no_grad()
def answer_log_probs(plain, prompt, answer, vectors=None):
    with ExitStack() as hooks:
        for layer, vec in (vectors or {}).items():
            add = partial(lambda shift, _module, _inputs, output: output + shift, vec.values)
            hooks.enter_context(plain.model.layers[layer].register_forward_hook(add))
        tokens = torch.tensor([prompt + answer[:-1]])
        return plain(tokens, logits_to_keep=len(answer)).logits[0].log_softmax(-1)


def matched(model, out):
    """The share of each prompt's KL that is removed, on its own answers to `QUESTIONS`."""
    found = {name: distilled(model, name, out) for name in PERSONAS}
    plain = AutoModelForCausalLM.from_pretrained(MODELS["smollm2"], dtype=torch.float32)
    ids = partial(model.tokenizer.encode, add_special_tokens=False)
    bare = sl.chat_prompts(model, QUESTIONS)

    def measure(name):
        prompted = sl.chat_prompts(model, QUESTIONS, system=PERSONAS[name])
        answers = sl.generate(model, prompted, max_new_tokens=40)
        rows = []
        for with_system, without, answer in zip(prompted, bare, map(ids, answers), strict=True):
            teacher = answer_log_probs(plain, ids(with_system), answer)
            others = [answer_log_probs(plain, ids(without), answer, v) for v in (None, found[name])]
            rows.append(
                [*(float((teacher.exp() * (teacher - q)).sum()) for q in others), len(answer)]
            )
        steered = sl.generate(model, bare[::13], found[name], max_new_tokens=40)
        return {
            "rows": rows,
            "samples": list(zip(QUESTIONS[::13], answers[::13], steered, strict=True)),
        }

    shares = []
    for name in PERSONAS:
        stored = remembered(out / name / "matched.json", partial(measure, name))
        before, after, lengths = GRID.means(stored["rows"]).T
        shares.append(GRID.interval(1 - after / before, high=1))
        print(f"{name}: KL {before[0] / lengths[0]:.2f}, removed {np.round(shares[-1], 2)}")
        for question, prompted, steered in stored["samples"]:
            print(f"  {question}\n    prompted {prompted!r}\n    distilled {steered!r}", flush=True)
    print(f"Median {np.median([share.estimate for share in shares]):.2f}")


def persona_vectors(model, name):
    asked = builtin_questions(chat=True)[:PERSONA_QUESTIONS]
    pairs = sl.persona_pairs(model, PERSONAS[name], NEUTRAL, asked, max_new_tokens=TOKENS)
    return sl.extract(model, pairs, layers=BAND, pool="response")


def effects(model, name, out):
    """Each method's shift of the score, at the KL that the prompt itself has."""
    bare, scorer = sl.chat_prompts(model, QUESTIONS), SCORERS[name]()

    def scored(label, write):
        def make():
            found = write()
            return found | {"score": list(map(float, scorer(found["texts"])))}

        return remembered(out / name / f"{label}.json", make)

    unsteered = partial(written, model, bare, None, TOKENS)
    plain = scored("unsteered", partial(remembered, out / "unsteered.json", unsteered))
    prompted = sl.chat_prompts(model, QUESTIONS, system=PERSONAS[name])
    sides = {"prompt": scored("prompt", partial(written, model, prompted, None, TOKENS, bare))}
    kl = sides["prompt"]["kl"]
    means = kept(out / name / "persona.safetensors", partial(persona_vectors, model, name))
    for label, vectors in {
        f"persona vector, block {BLOCK}": means[BLOCK].with_strength(0.25),
        "persona vector, band": means.with_strength(0.25 / len(BAND)),
        "distil": distilled(model, name, out),
    }.items():
        sides[label] = scored(label, partial(written_at, model, bare, vectors, TOKENS, kl))
    found = {label: shifts(side, plain, "score", kl) for label, side in sides.items()}
    best = max((label for label in found if "persona" in label), key=lambda n: found[n].mean())
    rows = [{"method": label} | compared(each, found[best], GRID) for label, each in found.items()]
    print(f"{name}, at a KL of {kl:.2f}", pd.DataFrame(rows).round(2).to_string(), sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("part", choices=["matched", "effects"])
    args = parser.parse_args()
    model = sl.load_model(MODELS["smollm2"])
    if args.part == "matched":
        matched(model, args.out)
    else:
        for name in SCORERS:
            effects(model, name, args.out)


if __name__ == "__main__":
    main()
