"""Exact nucleus sampling, with noise that is a pure function of a row's key, step and token.

Every token in the nucleus draws an exponential waiting time, divided by its probability, and the
shortest wins. That picks each token with its renormalised probability. Two conditions with the
same key see the same times, so they pick the same token unless steering gives them cause not to.
"""

import hashlib
import math
from dataclasses import dataclass
from numbers import Real

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from steerlens.errors import InputError, ModelError, check_count

_SHORTLISTS = (64, 1024)  # Most nuclei fit the first; the rest are retried, at last on all tokens.
_TILE = 32  # rows whose probabilities fit in a CPU's cache
_GROUP = 16


@dataclass(frozen=True)
class Sampling:
    """How continuations are drawn. Temperature 0 is greedy."""

    max_new_tokens: int = 24
    temperature: float = 0.8
    top_p: float = 0.9

    def __post_init__(self) -> None:
        check_count("max_new_tokens", self.max_new_tokens)
        if not (isinstance(self.temperature, Real) and 0 <= self.temperature < math.inf):
            raise InputError(f"temperature must be 0 (greedy) or more, not {self.temperature!r}.")
        if not (isinstance(self.top_p, Real) and 0 < self.top_p <= 1):
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p!r}.")


def noise_key(seed: int, prompt: str, sample: int) -> int:
    """The 64 bits from which all of one sample's randomness follows."""
    message = f"{seed}:{sample}:{prompt}".encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(message, digest_size=8).digest(), "little", signed=True)


def waiting_times(
    keys: Int[Tensor, " row"], step: int, tokens: Int[Tensor, "row token"]
) -> Float[Tensor, "row token"]:
    """Independent Exp(1) draws, one for each key, step and token (SplitMix64 of a counter)."""
    bits = keys[:, None] + (tokens + (step << 32)) * _signed(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ _shift_right(bits, shift)) * _signed(factor)
    return -torch.log1p(_shift_right(bits, 1).float() * -(2.0**-63))


def sample(
    logits: Float[Tensor, "row d_vocab"], keys: Int[Tensor, " row"], step: int, how: Sampling
) -> Int[Tensor, " row"]:
    """Draw one token a row."""
    if how.temperature == 0:
        best, tokens = logits.max(-1)
        _check_finite(best)
        return tokens
    tokens = torch.empty_like(keys)
    pending = torch.arange(len(logits), device=logits.device)
    d_vocab = logits.shape[1]
    sizes = [size for size in _SHORTLISTS if size < d_vocab and how.top_p < 1] + [d_vocab]
    tile = _TILE if logits.is_cpu else len(logits)
    for size in sizes:
        draws = [
            _draw(logits.index_select(0, rows), keys[rows], step, how, size)
            for rows in pending.split(tile)
        ]
        drawn, settled, best = (torch.cat(part) for part in zip(*draws, strict=True))
        _check_finite(best)
        tokens[pending] = drawn
        pending = pending[~settled]
        if not len(pending):
            break
    return tokens


def _draw(
    logits: Float[Tensor, "row d_vocab"],
    keys: Int[Tensor, " row"],
    step: int,
    how: Sampling,
    size: int,
) -> tuple[Int[Tensor, " row"], Bool[Tensor, " row"], Float[Tensor, " row"]]:
    """Draw among the `size` likeliest tokens. Also say whether those held the whole nucleus."""
    probs = logits.float().div_(how.temperature).softmax(-1)
    settled = torch.ones_like(keys, dtype=torch.bool)
    if how.top_p == 1:
        tokens = torch.arange(size, device=probs.device).expand_as(probs)
    else:
        whole = size == probs.shape[1]
        probs, tokens = _likeliest(probs, size)
        cut = (probs.cumsum(-1) < how.top_p).sum(-1, keepdim=True).clamp(max=size - 1)
        probs = probs * (probs >= probs.gather(1, cut))  # Ties with the last token stay in.
        settled = settled if whole else probs[:, -1] == 0
    speed = probs / waiting_times(keys, step, tokens).clamp(min=1e-30)
    best, winner = speed.max(-1, keepdim=True)
    return tokens.gather(1, winner)[:, 0], settled, best[:, 0]


def _likeliest(
    probs: Float[Tensor, "row d_vocab"], size: int
) -> tuple[Float[Tensor, "row size"], Int[Tensor, "row size"]]:
    """`probs.topk(size)`, but quicker: the top tokens lie in the groups with the top maxima."""
    rows, d_vocab = probs.shape
    groups = d_vocab // _GROUP
    if size * 4 > groups:
        return probs.topk(size)
    maxima = probs[:, : groups * _GROUP].unflatten(1, (_GROUP, groups)).amax(1)
    members = torch.arange(_GROUP, device=probs.device)[:, None] * groups
    grouped = (maxima.topk(size, sorted=False).indices[:, None] + members).flatten(1)
    ungrouped = torch.arange(groups * _GROUP, d_vocab, device=probs.device).expand(rows, -1)
    candidates = torch.cat([grouped, ungrouped], 1)
    top, order = probs.gather(1, candidates).topk(size)
    return top, candidates.gather(1, order)


def _check_finite(values: Tensor) -> None:
    if not values.isfinite().all():
        raise ModelError(
            "The model's logits are NaN or infinite. Lower the strength, or use float32."
        )


def _signed(value: int) -> int:
    return value - 2**64


def _shift_right(bits: Tensor, shift: int) -> Tensor:
    return (bits >> shift) & (2 ** (64 - shift) - 1)  # torch's shift would copy the sign bit.
