"""Each function that runs a model under steering, as what it gives beside what it should give.

A new function joins the laws by one entry in `FUNCTIONS`. It takes a case and some of its pairs,
and returns two arrays with a row for each text or pair.
"""

import numpy as np
import torch

import steerlens as sl
from steerlens.data.tokenizing import decode, encode
from steerlens.engine import Request
from steerlens.engine.levels import ready
from steerlens.engine.pooling import token_batches
from steerlens.sites import Place
from steerlens.steering import UNSTEERED
from tests import naive, tiny

LAST, GREEDY = tiny.LAYERS - 1, {"temperature": 0, "max_new_tokens": 3}
ALONG = tiny.vector(LAST, seed=99)


def output(case, prompt, continuation, steered=True):
    """The last block's output for one text alone, whose prompt ends where it is told to."""
    steering = ready(case.adapter, case.steering) if steered else UNSTEERED
    request = Request(prompt, steering, continuation=continuation)
    ((_, (found,)),) = token_batches(case.adapter, [request], [Place(LAST)], lambda _, x: x)
    return found[:, 0]


@torch.no_grad()
def log_probs(case, prompt, continuation, steered=True):
    """At the positions that draw the continuation, and the one after it."""
    x = output(case, prompt, continuation, steered)[None].to(case.adapter.device)
    ids = torch.zeros(x.shape[:2], dtype=torch.long, device=x.device)
    logits = case.adapter.logits(ids, ids + 1, keep=x.shape[1], taps={Place(LAST): lambda _: x})
    return logits[0, len(prompt) - 1 :].cpu().log_softmax(-1)


def total(case, prompt, continuation, steered=True):
    table = log_probs(case, prompt, continuation, steered)
    return float(table[range(len(continuation)), list(continuation)].sum())


def split(case, pairs):
    """Each text as its prompt and the rest. With or without `prompts`, the sides part there."""
    rows = encode(case.adapter, pairs.texts)
    sides = zip(rows[: len(pairs)], rows[len(pairs) :], strict=True)
    ends = [next(n for n in range(99) if a[n] != b[n]) for a, b in sides]
    if pairs.prompts:
        ends = list(map(len, encode(case.adapter, pairs.prompts)))
    return [(ids[:end], ids[end:]) for ids, end in zip(rows, ends * 2, strict=True)]


def margins(case, pairs, steered=True):
    totals = np.array([total(case, *text, steered) for text in split(case, pairs)])
    return totals[: len(pairs)] - totals[len(pairs) :]


def prompts_of(pairs):
    return [text.removesuffix(" good and warm") for text in map(str, pairs.positive)]


def greedy(case, pairs):
    """Each prompt and its continuation, found without a cache."""
    for prompt in encode(case.adapter, prompts_of(pairs)):
        new = ()
        while len(new) < GREEDY["max_new_tokens"] and not case.adapter.stop_ids & set(new):
            new += (int(log_probs(case, prompt, new)[-1].argmax()),)
        yield prompt, new


def greedy_texts(case, pairs):
    return [decode(case.adapter, new) for _, new in greedy(case, pairs)]


def activations(case, pairs):
    found = sl.activations(case.model, pairs, layers=LAST, pool=-1, steering=case.steering)
    return found[LAST], torch.stack([output(case, *text)[-1] for text in split(case, pairs)])


def project(case, pairs):
    table = sl.project(case.model, ALONG, pairs, steering=case.steering).table
    expected = [(output(case, *text) @ ALONG.unit).sum() for text in split(case, pairs)]
    return table.groupby("text", sort=False)["projection"].sum(), expected


def trace(case, pairs):
    found = sl.trace(case.model, case.steering, pairs, pool=-1).table["norm"][LAST]
    changes = [output(case, *t)[-1] - output(case, *t, False)[-1] for t in split(case, pairs)]
    return [found], [torch.stack(changes).mean(0).norm()]


def writers(case, pairs):
    found = sl.writers(case.model, ALONG, pairs, pool=-1, steering=case.steering).gap.estimate
    plus, minus = (activations(case, pairs)[1] @ ALONG.unit).chunk(2)
    return [found], [plus.mean() - minus.mean()]


def evaluate(case, pairs):
    table = sl.evaluate(case.model, case.steering, pairs, neutral=False).table
    return table.query("sign == 1").sort_values("pair")["margin"], margins(case, pairs)


def readers(case, pairs):
    found = sl.readers(case.model, case.steering, pairs, layers=[]).shift.estimate
    return [found], [(margins(case, pairs) - margins(case, pairs, False)).mean()]


def nll(case, pairs):
    prompts, ending = prompts_of(pairs), " good and warm"
    with sl.attach(case.model, case.steering):
        found = sl.nll(case.model, prompts, [ending] * len(prompts))
    new = tuple(case.adapter.tokenizer.encode(ending, add_special_tokens=False))
    return found, [-total(case, ids, new) / len(new) for ids in encode(case.adapter, prompts)]


def generate(case, pairs):
    found = sl.generate(case.model, prompts_of(pairs), case.steering, **GREEDY)
    return found, greedy_texts(case, pairs)


def stream(case, pairs):
    streams = (sl.stream(case.model, text, case.steering, **GREEDY) for text in prompts_of(pairs))
    return list(map("".join, streams)), greedy_texts(case, pairs)


def sweep(case, pairs):
    rows = sl.sweep(case.model, case.steering, prompts_of(pairs), scorers=len, **GREEDY).rows
    tables = [
        [log_probs(case, *text, steered)[:-1] for steered in (True, False)]
        for text in greedy(case, pairs)
    ]
    return rows.query("sign == 1")["kl"], [(p.exp() * (p - q)).sum(-1).mean() for p, q in tables]


@torch.no_grad()
def forward(case, pairs):
    rows = encode(case.adapter, prompts_of(pairs))
    tokens, mask = (part.to(case.adapter.device) for part in naive.padded(rows))
    with sl.attach(case.model, case.steering):
        found = case.model(tokens, attention_mask=mask)
    logits = getattr(found, "logits", found).cpu()
    last = logits[range(len(rows)), [len(ids) - 1 for ids in rows]].log_softmax(-1)
    return last, torch.stack([log_probs(case, ids, ())[0] for ids in rows])


def own_generate(case, pairs):
    found, expected = [], list(greedy(case, pairs))
    with sl.attach(case.model, case.steering):
        for prompt, new in expected:
            tokens = torch.tensor([prompt], device=case.adapter.device)
            found.append(tiny.greedy(case.model, tokens, len(new))[0, len(prompt) :].tolist())
    return list(map(str, found)), [str(list(new)) for _, new in expected]


BY_TEXT = [activations, project, evaluate, nll, generate, stream, sweep, forward, own_generate]
FUNCTIONS = [*BY_TEXT, trace, writers, readers]
