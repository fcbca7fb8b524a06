"""The slow, obvious version of steering, on plain transformers models."""

import re
from contextlib import ExitStack, contextmanager

import torch

from steerlens.data.texts import Text
from steerlens.data.tokenizing import encode
from tests.tiny import blocks


def padded(rows, left=False):
    """The tokens and the mask of a batch."""
    width = max(map(len, rows))

    def filled(row):
        gap = [0] * (width - len(row))
        return [*gap, *row] if left else [*row, *gap]

    return [torch.tensor([*map(filled, part)]) for part in (rows, [[1] * len(r) for r in rows])]


def steered_positions(positions, prompt_length, length):
    if callable(positions):
        return [i for i in positions(prompt_length, length) if i < length]
    if positions == "all":
        return list(range(length))
    if positions == "prompt":
        return list(range(prompt_length))
    if positions == "response":
        return list(range(prompt_length - 1, length))
    if isinstance(positions, slice):
        ends = (
            e if e is None or e >= 0 else max(prompt_length + e, 0)
            for e in (positions.start, positions.stop)
        )
        return list(range(length))[slice(*ends, positions.step)]
    return sorted({i if i >= 0 else prompt_length + i for i in positions} & set(range(length)))


def edited(x, values, mode="add", keep_norm=False, limit=None, amount=1, to=0):
    """One token's activation."""
    unit = values / values.norm()
    if mode == "add":
        new = x + values.to(x.dtype)
    elif mode == "cap":
        new = x - max(x @ unit - limit, 0) * unit
    elif callable(mode):
        new = mode(x[None].clone(), values)[0]
    elif mode == "clamp":
        new = x - (x @ unit) * unit + values
    else:
        new = x - amount * (x @ unit - to) * unit
    return new * x.norm() / new.norm() if keep_norm else new


def on_output(module, change):
    def hook(_module, _inputs, output):
        if isinstance(output, torch.Tensor):
            return change(output)
        return type(output)([change(output[0]), *output[1:]])

    return module.register_forward_hook(hook)


def output_projection(block):
    """The linear layer that takes the heads' outputs, side by side."""
    ending = r"(attn|attention)\.(c_proj|o_proj|out_proj|dense)$"
    return next(module for name, module in block.named_modules() if re.search(ending, name))


@contextmanager
def at_site(plain, layer, site, change):
    """Pass what is at a site of a transformers model through `change`."""
    block, kind = blocks(plain)[layer], plain.config.model_type
    attention = next(
        (getattr(block, n) for n in ("attn", "self_attn", "attention") if hasattr(block, n)), None
    )
    mlp, scale, held = getattr(block, "mlp", None), getattr(block, "residual_multiplier", 1), []
    if hasattr(block, "post_feedforward_layernorm"):  # These normalise what they write.
        attention, mlp = block.post_attention_layernorm, block.post_feedforward_layernorm
    if kind == "bloom":
        attention, mlp = block.self_attention.dense, mlp.dense_4h_to_h

    def on_input(_module, inputs):
        return (change(inputs[0]), *inputs[1:])

    def through_attention(written):  # The stream is the block's input plus what attention wrote.
        return (change(held[-1] + scale * written) - held[-1]) / scale

    with ExitStack() as hooks:
        if site == "resid_pre":
            hooks.enter_context(block.register_forward_pre_hook(on_input))
        elif site == "z":
            hooks.enter_context(output_projection(block).register_forward_pre_hook(on_input))
        elif site == "resid_mid" and kind == "openai-gpt":
            hooks.enter_context(on_output(block.ln_1, change))
        elif site == "resid_mid":
            hooks.enter_context(block.register_forward_pre_hook(lambda _, a: held.append(a[0])))
            hooks.enter_context(on_output(attention, through_attention))
        elif site == "resid_post":
            hooks.enter_context(on_output(block, change))
        else:
            module = attention if site == "attn_out" else mlp
            hooks.enter_context(on_output(module, lambda x: change(scale * x) / scale))
        yield


def torch_hook(plain, vec, prompt_length, positions=None, **how):
    if positions is None:
        spared = how.get("mode") in ("ablate", "clamp", "cap")
        positions = slice(1, None) if spared and plain.config.model_type != "openai-gpt" else "all"

    def change(resid):
        resid = resid.clone()
        for position in steered_positions(positions, prompt_length, resid.shape[1]):
            resid[0, position] = edited(resid[0, position], vec.values, **how)
        return resid

    return at_site(plain, vec.layer, vec.site, change)


@torch.no_grad()
def log_probs(plain, ids, vec=None, prompt_length=None, **how):
    """Next-token log-probabilities at every position of one unpadded, uncached sequence.

    `vec` is one vector or several.
    """
    with ExitStack() as hooks:
        for each in [] if vec is None else vec if isinstance(vec, list) else [vec]:
            hooks.enter_context(torch_hook(plain, each, prompt_length or len(ids), **how))
        return plain(torch.tensor([ids])).logits[0].float().log_softmax(-1)


@torch.no_grad()
def activations(plain, ids, layer, site="resid_post"):
    found = []
    with at_site(plain, layer, site, lambda x: found.append(x[0].clone()) or x):
        plain(torch.tensor([ids]))
    return found[0]


def greedy(plain, prompt, steps, vec=None, stops=(), **how):
    ids = list(prompt)
    while len(ids) < len(prompt) + steps and (len(ids) == len(prompt) or ids[-1] not in stops):
        ids.append(int(log_probs(plain, ids, vec, len(prompt), **how)[-1].argmax()))
    return tuple(ids[len(prompt) :])


def nll(plain, prompt, continuation, vec=None, **how):
    table = log_probs(plain, [*prompt, *continuation], vec, len(prompt), **how)[len(prompt) - 1 :]
    return -sum(float(table[i, token]) for i, token in enumerate(continuation)) / len(continuation)


def kl(plain, prompt, continuation, vec, **how):
    """The mean KL(steered ‖ unsteered) at the positions that draw the continuation."""
    ids, drawing = [*prompt, *continuation], slice(len(prompt) - 1, -1)
    steered = log_probs(plain, ids, vec, len(prompt), **how)[drawing]
    return float((steered.exp() * (steered - log_probs(plain, ids)[drawing])).sum(-1).mean())


def margins(plain, adapter, pairs, vec=None, **how):
    """Σ log p(positive) − Σ log p(negative), over the tokens after those that both begin with.

    Where every answer is a letter in brackets, the letter is the last token that counts.
    """
    lettered = all(re.search(r"\([A-Z]\)$", text) for text in pairs.positive + pairs.negative)
    found, unread = [], ")" if lettered else ""
    for index, texts in enumerate(zip(pairs.positive, pairs.negative, strict=True)):
        a, b = encode(adapter, [Text.of(text).without(unread) for text in texts])
        shared = next(i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
        asked = len(encode(adapter, [pairs.prompts[index]])[0]) if pairs.prompts else shared
        tables = [(ids, log_probs(plain, ids, vec, min(asked, shared), **how)) for ids in (a, b)]
        plus, minus = (sum(t[i - 1, ids[i]] for i in range(shared, len(ids))) for ids, t in tables)
        found.append(float(plus - minus))
    return found


def nucleus(logits, temperature, top_p):
    """The renormalised nucleus, by sorting."""
    probs, order = (logits.double() / temperature).softmax(-1).sort(descending=True)
    probs[probs.cumsum(-1) - probs >= top_p] = 0
    return torch.zeros_like(probs).scatter(-1, order, probs / probs.sum(-1, keepdim=True))
