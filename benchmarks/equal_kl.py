"""Take each sign of an intervention to one KL, and compare effects under independent scorers."""

import json
import math
import time
from functools import cache

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import steerlens as sl
from steerlens.data.texts import as_texts
from steerlens.data.tokenizing import decode, encode
from steerlens.engine import Request, Sampling, completions, in_order, noise_key, run
from steerlens.models import adapt
from steerlens.stats.intervals import Resampler
from steerlens.steering import UNSTEERED, as_intervention

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NLI = "facebook/bart-large-mnli"
TRIAL_SLACK, SLACK, MOST_ROUNDS = 1.6, 1.25, 6


def remembered(path, make):
    """What `make` gives, as stored in a JSON file the first time."""
    if not path.exists():
        made = make()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(made))
    return json.loads(path.read_text())


def kept(path, make):
    """The vectors that are stored at `path`, which are made and timed the first time."""
    if not path.exists():
        start = time.perf_counter()
        made = make()
        print(f"{path} took {time.perf_counter() - start:.0f} s", flush=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        made.save(path)
    return sl.load_vectors(path)


@cache
def sentiment():
    return sl.classifier(SST2, "POSITIVE")


@cache
def _nli():
    model = AutoModelForSequenceClassification.from_pretrained(NLI, dtype=torch.bfloat16)
    return AutoTokenizer.from_pretrained(NLI), model.eval()


def entailment(hypothesis):
    """A scorer: the probability that a text entails the hypothesis, and does not contradict it."""

    @torch.no_grad()
    def score_some(texts):
        tokenizer, model = _nli()
        inputs = tokenizer(texts, [hypothesis] * len(texts), padding=True, return_tensors="pt")
        labels = [model.config.label2id[name] for name in ("contradiction", "entailment")]
        return model(**inputs).logits[:, labels].float().softmax(-1)[:, 1].tolist()

    known = {}

    def score(texts):
        new = sorted(set(texts) - known.keys(), key=len)
        for start in range(0, len(new), 32):
            some = new[start : start + 32]
            known.update(zip(some, score_some(some), strict=True))
        return [known[text] for text in texts]

    return sl.Scorer("nli", score)


def written(model, prompts, steering, tokens, plain_prompts=None):
    """A text for each prompt, and their mean KL. Every call draws with the same noise."""
    adapter = adapt(model)
    edits = UNSTEERED if steering is None else as_intervention(steering).fitted_to(adapter)
    rows = encode(adapter, as_texts(prompts, "prompt"))
    plain_rows = encode(adapter, plain_prompts) if plain_prompts else [None] * len(rows)
    requests = [
        Request(ids, edits, noise_key(0, "panel", number), plain_prompt=plain)
        for number, (ids, plain) in enumerate(zip(rows, plain_rows, strict=True))
    ]
    costs = steering is not None or plain_prompts is not None
    found = in_order(run(adapter, requests, completions(Sampling(tokens), costs=costs)))
    texts = [decode(adapter, each.tokens) for each in found]
    return {"texts": texts, "kl": float(np.mean([each.kl for each in found]))}


def written_at(model, prompts, steering, tokens, kl):
    """`written`, scaled to near this KL: first on a quarter of the prompts, then on all."""
    scale = 1.0
    for some, slack in ((prompts[: len(prompts) // 4], TRIAL_SLACK), (prompts, SLACK)):
        for _ in range(MOST_ROUNDS):
            found = written(model, some, scale * steering, tokens) | {"scale": scale}
            scale *= (kl / found["kl"]) ** 0.47  # A KL grows a little faster than the square.
            if 1 / slack < found["kl"] / kl < slack:
                break
        else:
            raise RuntimeError(f"No scale gave a KL of {kl}. The last gave {found['kl']}.")
    return found


def shifts(side, plain, scorer, kl):
    """Each prompt's change of score. The square-root law closes what is left of the gap in KL."""
    return (np.array(side[scorer]) - plain[scorer]) * math.sqrt(kl / side["kl"])


def compared(effects, reference, resampler=None):
    """The mean of each prompt's effect, and its ratio to the reference's, with intervals."""
    resampler = resampler or Resampler.independent(len(effects))
    ours, theirs = resampler.means(effects), resampler.means(reference)
    return (
        resampler.interval(ours).columns("effect")
        | resampler.ratio_interval(ours, theirs).columns("share")
        | resampler.interval(ours - theirs).columns("gain")
    )
