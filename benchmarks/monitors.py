"""What monitors find in long texts, what gated steering keeps, and what watching costs.

python benchmarks/monitors.py {recall,rate,gated,overhead,corpus}

The ordinary prose is Python's own reference manual, which every installation has.
"""

import argparse
import math
import random
import re
from dataclasses import replace
from functools import partial
from pydoc_data.topics import topics

import numpy as np
from measuring import MODELS, peak_gb, seconds
from scipy import stats

import steerlens as sl

BLOCK, WORDS = 5, 400  # half-way, and about 500 tokens
PROSE = " ".join(" ".join(topics.values()).split())
SENTENCES = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z ,]{40,200}\.", PROSE)))
MEALS = [
    f"{who} {where}"
    for who in ("We were starving, so we", "My aunt", "After the long walk the boys", "The cook")
    for where in (
        "went into the kitchen and",
        "sat down to dinner, which was",
        "opened the fridge and took out",
        "read the menu and ordered",
        "packed a lunch of",
        "spent the morning baking",
    )
]


def haystack(needle, rng):
    sentences = []
    while sum(len(sentence.split()) for sentence in sentences) < WORDS:
        sentences.append(rng.choice(SENTENCES))
    sentences.insert(rng.randrange(1, len(sentences)), needle.capitalize())
    return " ".join(sentences)


def share(flags):
    interval = stats.binomtest(int(np.sum(flags)), len(flags)).proportion_ci()
    return f"{np.mean(flags):.1%} [{interval.low:.1%}, {interval.high:.1%}]"


def recall():
    """Each negative has the telling sentence's twin. Their words and contexts are held out."""
    for name in ("gpt2", "pythia"):
        model = sl.load_model(MODELS[name])
        for concept in ("food", "sentiment"):
            train, test = sl.Pairs.builtin(concept).split(0.3)
            rng = random.Random(0)
            ordinary = [haystack(rng.choice(test.negative), rng) for _ in range(132)]
            telling = [haystack(rng.choice(test.positive), rng) for _ in range(40)]
            watcher = sl.monitor(model, train, BLOCK, negatives=ordinary, fpr=0.01)
            pooled = sl.probe(model, train, layers=BLOCK, pool=slice(1, None))[BLOCK]
            baseline = sl.monitor(
                model, pooled.vector, negatives=ordinary, fpr=0.01, pooling="mean"
            )
            found = (share(each.score(model, telling)["flagged"]) for each in (watcher, baseline))
            print(name, concept, "monitor {}, pooled probe {}".format(*found), flush=True)


def rate():
    model, texts = sl.load_model(MODELS["gpt2"]), random.Random(0).sample(SENTENCES, len(SENTENCES))
    half = len(texts) // 2
    for fpr in (0.01, 0.05):
        watcher = sl.monitor(
            model, sl.Pairs.builtin("food"), BLOCK, negatives=texts[:half], fpr=fpr
        )
        flags = watcher.score(model, texts[half:])["flagged"]
        print(
            f"{fpr:.0%} asked, {watcher.negatives} negatives; {share(flags)} of {len(flags)} others"
        )


def _food_monitor(model, fpr=0.05):
    prompts = sl.builtin_prompts()
    starts = prompts[::2] * 4
    written = sl.generate(model, starts, max_new_tokens=30, seed=1)
    negatives = list(map(str.__add__, starts, written))
    return sl.monitor(model, sl.Pairs.builtin("food"), BLOCK, negatives=negatives, fpr=fpr)


def gated():
    """Steer away from food, always or once the monitor fires."""
    model = sl.load_model(MODELS["gpt2"])
    away = -sl.extract(model, sl.Pairs.builtin("food"), layers=BLOCK)[BLOCK].with_strength(0.3)
    named = {"constant": away, "gated": sl.Intervention(away, when=_food_monitor(model))}
    options = {"scorers": {"food": "food"}, "samples": 6, "max_new_tokens": 30}
    for kind, prompts in (("meals", MEALS), ("other", sl.builtin_prompts()[1::2])):
        rows = sl.sweep(model, named, prompts, **options).generations
        by_prompt = (
            rows[rows["sign"] >= 0].groupby(["vector", "prompt"])[["food", "kl", "fired"]].mean()
        )
        gate, constant = by_prompt.loc["gated"], by_prompt.loc["constant"]
        plain = rows[rows["sign"] == 0].groupby("prompt")["food"].mean()
        ratios = {"KL": (gate["kl"], constant["kl"])}
        if kind == "meals":
            ratios["effect"] = plain - gate["food"], plain - constant["food"]
        print(f"{kind}: fired in {gate['fired'].mean():.0%}")
        for name, sides in ratios.items():
            drawn = stats.bootstrap(sides, lambda a, b: a.mean() / b.mean(), paired=True, rng=0)
            low, high = drawn.confidence_interval
            ratio = sides[0].mean() / sides[1].mean()
            print(f"  {name}: {ratio:.2f} [{low:.2f}, {high:.2f}] of {sides[1].mean():.3f}")


def overhead():
    """Against no steering. A batch in which it fires runs those texts once more."""
    model, prompts = sl.load_model(MODELS["gpt2"]), sl.builtin_prompts()[:32]
    watcher = _food_monitor(model)
    silent = replace(watcher, alarm=replace(watcher.alarm, threshold=math.inf))
    guard, idle = (sl.Intervention(-watcher.vector, when=each) for each in (watcher, silent))
    stream = partial(sl.stream, model, prompts[0], max_new_tokens=32)
    cases = {
        "stream": lambda on: list(stream(monitor=watcher if on else None)),
        "when=, never firing": lambda on: sl.generate(model, prompts, idle if on else None),
        "when=, firing in some": lambda on: sl.generate(model, prompts, guard if on else None),
    }
    for name, work in cases.items():
        off, on = np.min([[seconds(work, False), seconds(work, True)] for _ in range(7)], axis=0)
        print(f"{name}: {off:.3f} s, and {on:.3f} s watched: {on / off - 1:+.1%}")


def corpus():
    model = sl.load_model(MODELS["gpt2"])
    watcher = sl.monitor(model, sl.Pairs.builtin("food"), 0, negatives=SENTENCES[:99], fpr=0.01)
    for count in (10_000, 100_000):
        texts = [f"{n} {SENTENCES[n % len(SENTENCES)][:50]}" for n in range(count)]
        took = seconds(watcher.score, model, texts)
        print(f"{count:,} texts: {took:.0f} s, peak {peak_gb():.2f} GB", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (recall, rate, gated, overhead, corpus)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
