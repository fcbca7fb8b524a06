"""The ways to run one condition without steerlens. Each generates, scores and takes the NLL."""

import torch
from vaderSentiment.vaderSentiment import SentimentIntensityAnalyzer

NEW_TOKENS, TEMPERATURE, TOP_P = 24, 0.8, 0.9
VADER = SentimentIntensityAnalyzer()


def left_pad(rows, device):
    width = max(map(len, rows))
    tokens = torch.tensor([[0] * (width - len(row)) + list(row) for row in rows])
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])
    return tokens.to(device), mask.to(device)


def sorted_nucleus(logits):
    probs, order = (logits / TEMPERATURE).softmax(-1).sort(descending=True)
    probs[probs.cumsum(-1) - probs >= TOP_P] = 0
    return order.gather(1, torch.multinomial(probs, 1))


def extend(tokens, mask, new):
    return torch.cat([tokens, new], 1), torch.cat([mask, torch.ones_like(new)], 1)


def finish(logits, tokens, decode):
    new = tokens[:, -NEW_TOKENS:]
    nll = -logits[:, -NEW_TOKENS - 1 : -1].log_softmax(-1).gather(2, new[..., None]).mean()
    return nll, [VADER.polarity_scores(decode(row))["compound"] for row in new.tolist()]


def positions(mask):
    return (mask.cumsum(-1) - 1).clamp(min=0)


def adding(plain, layer, shift):
    def hook(_module, _inputs, output):
        if isinstance(output, torch.Tensor):
            return output + shift
        return type(output)([output[0] + shift, *output[1:]])

    return plain.transformer.h[layer].register_forward_hook(hook)


def study_loop(plain, rows, layer, shift, decode):
    """The study's method: transformers, no cache, a full sort, and a separate NLL pass."""
    tokens, mask = left_pad(rows, shift.device)
    with adding(plain, layer, shift):
        for _ in range(NEW_TOKENS):
            logits = plain(tokens, attention_mask=mask, position_ids=positions(mask)).logits
            tokens, mask = extend(tokens, mask, sorted_nucleus(logits[:, -1]))
    return finish(
        plain(tokens, attention_mask=mask, position_ids=positions(mask)).logits, tokens, decode
    )


def cached_generate(plain, rows, layer, shift, decode):
    """transformers' own cached `generate`, and a separate NLL pass."""
    tokens, mask = left_pad(rows, shift.device)
    how = {"do_sample": True, "temperature": TEMPERATURE, "top_p": TOP_P, "top_k": 0}
    with adding(plain, layer, shift):
        whole = plain.generate(
            tokens, attention_mask=mask, max_new_tokens=NEW_TOKENS, pad_token_id=0, **how
        )
    tokens, mask = extend(tokens, mask, whole[:, tokens.shape[1] :])
    return finish(
        plain(tokens, attention_mask=mask, position_ids=positions(mask)).logits, tokens, decode
    )


def bridge_loop(bridge, rows, layer, shift, decode):
    """TransformerLens 4's bridge, which has no KV cache for GPT-1."""
    tokens, mask = left_pad(rows, shift.device)
    with bridge.hooks(fwd_hooks=[(f"blocks.{layer}.hook_resid_post", lambda x, hook: x + shift)]):
        for _ in range(NEW_TOKENS):
            tokens, mask = extend(
                tokens, mask, sorted_nucleus(bridge(tokens, attention_mask=mask)[:, -1])
            )
    return finish(bridge(tokens, attention_mask=mask), tokens, decode)


def hand_batched(model, rows, layer, shifts, decode):
    """A hooked model with its KV cache, and several conditions in one batch."""
    from transformer_lens import TransformerLensKeyValueCache

    tokens, mask = left_pad(list(rows) * len(shifts), shifts.device)
    per_row = shifts.repeat_interleave(len(rows), 0)[:, None]
    cache = TransformerLensKeyValueCache.init_cache(model.cfg, shifts.device, len(tokens))
    fresh, fresh_mask = tokens, mask
    with model.hooks(fwd_hooks=[(f"blocks.{layer}.hook_resid_post", lambda x, hook: x + per_row)]):
        for _ in range(NEW_TOKENS):
            fresh = sorted_nucleus(
                model(fresh, attention_mask=fresh_mask, past_kv_cache=cache)[:, -1]
            )
            fresh_mask = torch.ones_like(fresh)
            tokens, mask = extend(tokens, mask, fresh)
    parts = zip(tokens.split(len(rows)), mask.split(len(rows)), strict=True)
    return [finish(model(part, attention_mask=own), part, decode) for part, own in parts]
