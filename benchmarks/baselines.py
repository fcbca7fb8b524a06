"""The same jobs without steerlens, in plain transformers."""

import torch
from vaderSentiment.vaderSentiment import SentimentIntensityAnalyzer

NEW_TOKENS, TEMPERATURE, TOP_P = 24, 0.8, 0.9
VADER = SentimentIntensityAnalyzer()


def left_pad(rows, device):
    width = max(map(len, rows))
    tokens = torch.tensor([[0] * (width - len(row)) + list(row) for row in rows])
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])
    return tokens.to(device), mask.to(device)


def extend(tokens, mask, new):
    return torch.cat([tokens, new], 1), torch.cat([mask, torch.ones_like(new)], 1)


def logits(plain, tokens, mask, **options):
    positions = (mask.cumsum(-1) - 1).clamp(min=0)
    return plain(tokens, attention_mask=mask, position_ids=positions, **options).logits


def adding(plain, layer, shift, start=0):
    """Add `shift` to a block's output, from position `start` of each pass on."""

    def hook(_module, _inputs, output):
        (output if isinstance(output, torch.Tensor) else output[0])[:, start:] += shift

    blocks = plain.base_model.h if hasattr(plain.base_model, "h") else plain.base_model.layers
    return blocks[layer].register_forward_hook(hook)


def scores(found, tokens, decode):
    new = tokens[:, -NEW_TOKENS:]
    nll = -found[:, -NEW_TOKENS - 1 : -1].log_softmax(-1).gather(2, new[..., None]).mean((1, 2))
    return nll, [VADER.polarity_scores(decode(row))["compound"] for row in new.tolist()]


def study_loop(plain, rows, layer, shift, decode):
    """One condition by the study's method: no cache, a full sort, and a separate NLL pass."""
    tokens, mask = left_pad(rows, shift.device)
    with adding(plain, layer, shift):
        for _ in range(NEW_TOKENS):
            last = logits(plain, tokens, mask)[:, -1]
            probs, order = (last / TEMPERATURE).softmax(-1).sort(descending=True)
            probs[probs.cumsum(-1) - probs >= TOP_P] = 0
            tokens, mask = extend(tokens, mask, order.gather(1, torch.multinomial(probs, 1)))
    return scores(logits(plain, tokens, mask), tokens, decode)


def hand_sweep(plain, rows, layer, shifts, decode, start):
    """Cached `generate` with every condition in one batch and a vector per row, then the NLLs."""
    tokens, mask = left_pad(list(rows) * len(shifts), shifts.device)
    how = {"do_sample": True, "temperature": TEMPERATURE, "top_p": TOP_P, "top_k": 0}
    with adding(plain, layer, shifts.repeat_interleave(len(rows), 0)[:, None], start):
        whole = plain.generate(
            tokens, attention_mask=mask, max_new_tokens=NEW_TOKENS, pad_token_id=0, **how
        )
    tokens, mask = extend(tokens, mask, whole[:, tokens.shape[1] :])
    needed = {"logits_to_keep": NEW_TOKENS + 1, "use_cache": False}
    parts = zip(tokens.split(len(rows)), mask.split(len(rows)), strict=True)
    return [scores(logits(plain, part, own, **needed), part, decode) for part, own in parts]


def hand_margins(plain, rows, answers, layer, shifts, start):
    """One batched pass per condition, which gives the logits of both one-token answers."""
    tokens, mask = left_pad(rows, shifts.device)
    margins = []
    for shift in shifts:
        with adding(plain, layer, shift, start):
            last = logits(plain, tokens, mask, logits_to_keep=1, use_cache=False)[:, 0]
        positive, negative = last.gather(1, answers).T
        margins.append(positive - negative)
    return torch.stack(margins)
