"""The same jobs without steerlens, in plain transformers."""

from contextlib import ExitStack, suppress
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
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


def blocks(plain):
    return plain.base_model.h if hasattr(plain.base_model, "h") else plain.base_model.layers


def adding(plain, layer, shift, start=0):
    """Add `shift` to a block's output, from position `start` of each pass on."""

    def hook(_module, _inputs, output):
        (output if isinstance(output, torch.Tensor) else output[0])[:, start:] += shift

    return blocks(plain)[layer].register_forward_hook(hook)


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
    return [scores(logits(plain, part, real, **needed), part, decode) for part, real in parts]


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


class Enough(Exception):
    """Ends a pass after the last block that is read."""


def sorted_batches(rows, device, tokens=1024):
    """Right-padded batches of similar lengths, as large as a CPU runs best."""
    order = sorted(range(len(rows)), key=lambda index: len(rows[index]))
    size = max((tokens if device.type == "cpu" else 16 * tokens) // len(rows[order[-1]]), 1)
    for start in range(0, len(order), size):
        batch = [torch.tensor(rows[index]) for index in order[start : start + size]]
        lengths = torch.tensor([len(row) for row in batch], device=device)
        yield pad_sequence(batch, batch_first=True).to(device), lengths


def hand_read(plain, rows, layers, keep):
    """`keep(output, lengths)` at each of `layers`, with no head, no mask and no later block."""
    found = {layer: [] for layer in layers}

    def hook(layer, _module, _inputs, output):
        found[layer].append(
            keep(output if isinstance(output, torch.Tensor) else output[0], lengths)
        )
        if layer == max(layers):
            raise Enough

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(blocks(plain)[layer].register_forward_hook(partial(hook, layer)))
        for tokens, lengths in sorted_batches(rows, plain.device):  # noqa: B007
            with suppress(Enough):
                plain.base_model(tokens, use_cache=False)
    return {layer: torch.cat(parts) for layer, parts in found.items()}


def last_token(output, lengths):
    return output[torch.arange(len(output)), lengths - 1]


def hand_extract(plain, rows):
    """Each block's last-token activations. Their two means then cost nothing."""
    return hand_read(plain, rows, range(len(blocks(plain))), last_token)


def hand_gradients(plain, rows):
    """The gradient of the texts' log-probability for a vector at each block."""
    shifts = torch.zeros(len(blocks(plain)), plain.config.hidden_size, device=plain.device)
    shifts.requires_grad_()
    with torch.enable_grad(), ExitStack() as hooks:
        for layer, block in enumerate(blocks(plain)):
            hook = partial(lambda layer, _m, _i, output: output + shifts[layer], layer)
            hooks.enter_context(block.register_forward_hook(hook))
        for tokens, lengths in sorted_batches(rows, plain.device, 512):
            real = torch.arange(1, tokens.shape[1], device=plain.device) < lengths[:, None]
            found = plain(tokens[:, :-1], use_cache=False).logits
            F.cross_entropy(found[real], tokens[:, 1:][real], reduction="sum").backward()
    return shifts.grad


def hand_generate(plain, rows, layer, shift, new_tokens=NEW_TOKENS):
    tokens, mask = left_pad(rows, shift.device)
    how = {"do_sample": True, "temperature": TEMPERATURE, "top_p": TOP_P, "top_k": 0}
    lengths = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens}
    with adding(plain, layer, shift):
        return plain.generate(tokens, attention_mask=mask, pad_token_id=0, **lengths, **how)


def hand_nll(plain, rows, count):
    """The NLL of the last `count` tokens of each row."""
    losses = []
    for start in range(0, len(rows), 32):
        tokens, mask = left_pad(rows[start : start + 32], plain.device)
        needed = {"logits_to_keep": count, "use_cache": False}
        found = logits(plain, tokens[:, :-1], mask[:, :-1], **needed)
        losses.append(F.cross_entropy(found.flatten(0, 1), tokens[:, -count:].flatten()))
    return losses


def hand_lens(plain, rows, layer, shift):
    """How far the real change in the logits is from the vector sent straight to them."""
    direct, errors = plain.get_output_embeddings()(shift), []
    for tokens, _ in sorted_batches(rows, plain.device, 256):
        before = plain(tokens, use_cache=False).logits
        with adding(plain, layer, shift):
            change = plain(tokens, use_cache=False).logits - before
        change -= change.mean(-1, keepdim=True)
        errors.append(((change - direct).abs().max(), change.square().sum(), change.sum((0, 1))))
    return errors


def hand_search_step(plain, rows, layer, shift, head):
    """The gradient of both signs' KL over the tokens in `head`, as one step of a search needs."""
    shift = shift.clone().requires_grad_()
    for tokens, _ in sorted_batches(rows, plain.device):
        with torch.enable_grad():
            for sign in (1, -1):
                hook = partial(lambda sign, _m, _i, output: output + sign * shift, sign)
                with blocks(plain)[layer].register_forward_hook(hook):
                    normed = plain.base_model(tokens, use_cache=False).last_hidden_state
                steered = F.linear(normed, head).log_softmax(-1)
                (steered.exp() * steered).sum().backward()
    return shift.grad
