"""The slow, obvious version of steering, on plain transformers models."""

from contextlib import contextmanager

import torch

from tests.tiny import blocks


def steered_positions(positions, prompt_length, length):
    if positions == "all":
        return list(range(length))
    if positions == "prompt":
        return list(range(prompt_length))
    if positions == "response":
        return list(range(prompt_length - 1, length))
    return sorted({i if i >= 0 else prompt_length + i for i in positions} & set(range(length)))


@contextmanager
def torch_hook(plain, vec, prompt_length, positions="all", mode="add"):
    def hook(module, inputs, output):
        resid = (output if isinstance(output, torch.Tensor) else output[0]).clone()
        unit = vec.values / vec.values.norm()
        for position in steered_positions(positions, prompt_length, resid.shape[1]):
            if mode != "add":
                resid[0, position] -= (resid[0, position] @ unit) * unit
            if mode != "ablate":
                resid[0, position] += vec.values
        return resid if isinstance(output, torch.Tensor) else type(output)([resid, *output[1:]])

    with blocks(plain)[vec.layer].register_forward_hook(hook):
        yield


@torch.no_grad()
def log_probs(plain, ids, vec=None, prompt_length=None, **how):
    """Next-token log-probabilities at every position of one unpadded, uncached sequence."""
    if vec is None:
        return plain(torch.tensor([ids])).logits[0].log_softmax(-1)
    with torch_hook(plain, vec, prompt_length or len(ids), **how):
        return log_probs(plain, ids)


def greedy(plain, prompt, steps, vec=None, stops=(), **how):
    ids = list(prompt)
    while len(ids) < len(prompt) + steps and (len(ids) == len(prompt) or ids[-1] not in stops):
        ids.append(int(log_probs(plain, ids, vec, len(prompt), **how)[-1].argmax()))
    return tuple(ids[len(prompt) :])


def nll(plain, prompt, continuation, vec=None, **how):
    table = log_probs(plain, [*prompt, *continuation], vec, len(prompt), **how)[len(prompt) - 1 :]
    return -sum(float(table[i, token]) for i, token in enumerate(continuation)) / len(continuation)


def nucleus(logits, temperature, top_p):
    """The renormalised nucleus, by sorting."""
    probs, order = (logits.double() / temperature).softmax(-1).sort(descending=True)
    probs[probs.cumsum(-1) - probs >= top_p] = 0
    return torch.zeros_like(probs).scatter(-1, order, probs / probs.sum(-1, keepdim=True))
