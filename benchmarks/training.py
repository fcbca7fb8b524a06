"""`attach` on a plain model: what steering while training does, and what the hooks cost.

python benchmarks/training.py {recipes,overhead}
"""

import argparse
from contextlib import nullcontext
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import transformers as hf
from measuring import MODELS, seconds
from peft import LoraConfig, get_peft_model
from scipy import stats

import steerlens as sl

BLOCK, SEEDS = 6, 3
TOKENIZER = hf.AutoTokenizer.from_pretrained(MODELS["gpt2"], pad_token="<|endoftext|>")
COLLATE = hf.DataCollatorForLanguageModeling(TOKENIZER, mlm=False)


def with_lora(seed=0):
    hf.set_seed(seed)
    model = hf.AutoModelForCausalLM.from_pretrained(MODELS["gpt2"])
    return get_peft_model(model, LoraConfig(r=4, task_type="CAUSAL_LM", fan_in_fan_out=True))


def rows(texts):
    return [TOKENIZER(str(text)) for text in texts]


def tuned(texts, steering, seed):
    model = with_lora(seed)
    how = {"max_steps": 24, "learning_rate": 3e-3, "seed": seed, "save_strategy": "no"}
    with TemporaryDirectory() as folder, sl.attach(model, steering) if steering else nullcontext():
        hf.Trainer(model, hf.TrainingArguments(folder, **how), COLLATE, rows(texts)).train()
    return model.eval()


def recipes():
    """Fine-tune on the gloomy side of some pairs. Gloom in other text is the side effect."""
    train, test = sl.Pairs.builtin().split(0.3, by="context")
    base = with_lora().eval()
    vec = sl.extract(base, train, layers=BLOCK)[BLOCK]
    steerings = {
        "plain": None,
        "preventative, 0.1": sl.Intervention(-vec.with_strength(0.1)),
        "preventative, 0.3": sl.Intervention(-vec.with_strength(0.3)),
        "ablation": sl.Intervention(vec, mode="ablate", layers="all", to=train.texts),
    }
    prompts = sl.builtin_prompts()

    def measured(model):
        texts = sl.generate(model, prompts, max_new_tokens=12)
        loss = model(**COLLATE(rows(test.negative))).loss.item()
        return pd.Series(sl.vader()(texts)), loss

    before, loss = measured(base)
    print(f"before: VADER {before.mean():.2f}, held-out loss {loss:.2f}")
    found = {}
    for name, steering in steerings.items():
        runs = [measured(tuned(train.negative, steering, seed)) for seed in range(SEEDS)]
        scores, losses = zip(*runs, strict=True)
        found[name] = np.mean(scores, axis=0)
        said = f"{name}: held-out loss {np.mean(losses):.2f}, VADER {found[name].mean():.2f}"
        if steering:
            low, high = stats.ttest_rel(found[name], found["plain"]).confidence_interval()
            said += f", against plain {(low + high) / 2:+.2f} [{low:+.2f}, {high:+.2f}]"
        print(said, flush=True)


def overhead():
    model, texts = with_lora(), sl.Pairs.builtin().negative[:16]
    vec, batch = sl.extract(model.eval(), sl.Pairs.builtin()[:8])[BLOCK], COLLATE(rows(texts))
    prompt = TOKENIZER("The room was", return_tensors="pt")
    lengths = {"min_new_tokens": 32, "max_new_tokens": 32, "pad_token_id": 0}
    jobs = {
        "generate": partial(model.generate, **prompt, **lengths),
        "a training step": lambda: model(**batch).loss.backward(),
    }

    def attached(job, positions):
        with sl.attach(model, vec, positions=positions):
            return seconds(job)

    for name, job in jobs.items():
        times = [(seconds(job), attached(job, "all"), attached(job, "response")) for _ in range(12)]
        plain, every, response = np.min(times, axis=0)
        print(f"{name}: {plain:.3f} s; {every / plain - 1:+.1%}, {response / plain - 1:+.1%}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (recipes, overhead)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
