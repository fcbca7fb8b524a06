"""Work on whole rows of logits: their NLL and KL, and exact sampling.

The noise is a pure function of a row's key, step and token.
Every token in the nucleus draws an exponential waiting time, divided by its probability, and the
shortest wins. That picks each token with its renormalised probability. Two conditions with the
same key see the same times, so they pick the same token unless steering gives them cause not to.
"""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self, TypedDict

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from steerlens.data.tokenizing import Ids
from steerlens.devices import to_device
from steerlens.engine.requests import Picked
from steerlens.errors import InputError, ModelError, check_count

HELD = 7 * 2**20  # logits at once on a CPU: few enough that their memory is reused,
SAMPLED = 2**21  # that they fit in its last cache,
_SCORED = 2**19  # or that several copies do.
_ON_A_DEVICE = 2**27
MAX_SAMPLES = 2_000_000  # in one call, and tokens in one of them
NOT_FINITE = -1
"""What is drawn from logits that are NaN or infinite."""

_SHORTLISTS = (128, 768, 6144)  # A nucleus that overflows one tries the next, then all tokens.
_GROUP = 16
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64

Probabilities = Float[Tensor, "row d_vocab"]
Step = int | Int[Tensor, " row"]


def tiles(count: int, d_vocab: int, device: torch.device, on_a_cpu: int) -> Iterator[slice]:
    """Even runs of `count` rows, each with about as many logits as to work on at once."""
    most = on_a_cpu if device.type == "cpu" else _ON_A_DEVICE
    parts = math.ceil(count / max(most // d_vocab, 64 if on_a_cpu == HELD else 8))
    return (slice(count * part // parts, count * (part + 1) // parts) for part in range(parts))


def surprise_and_kl(
    tokens: Int[Tensor, " token"], scorer: Picked, other: Picked | None
) -> Float[Tensor, "token 2"]:
    """Each token's NLL under `scorer` and, given another model's logits, KL(`other` ‖ `scorer`)."""
    found = []
    for tile in tiles(len(tokens), scorer.table.shape[1], tokens.device, _SCORED):
        log_p = _log_probs(scorer, tile)
        surprise = -log_p.gather(1, tokens[tile, None])[:, 0]
        if other is None:
            found.append(torch.stack([surprise, torch.zeros_like(surprise)], 1))
            continue
        log_q = _log_probs(other, tile)
        # A token that both rule out gives NaN here, and adds nothing.
        terms = log_p.sub_(log_q).mul_(log_q.exp_())
        found.append(torch.stack([surprise, terms.nansum(-1).neg_().clamp_(min=0)], 1))
    return torch.cat(found)


def not_finite() -> ModelError:
    return ModelError("The model's logits are NaN or infinite. Lower the strength, or use float32.")


def _log_probs(logits: Picked, tile: slice) -> Float[Tensor, "token d_vocab"]:
    return logits.values(tile).log_softmax(-1, dtype=torch.float32)


class SamplingOptions(TypedDict, total=False):
    """`Sampling`'s fields, as the keywords of any function that samples."""

    max_new_tokens: int
    temperature: float
    top_p: float
    top_k: int | None
    repetition_penalty: float


@dataclass(frozen=True)
class Sampling:
    """How continuations are drawn. Temperature 0 is greedy.

    As in transformers, the penalty comes first, then the temperature, `top_k` and `top_p`.
    """

    max_new_tokens: int = 24
    temperature: float = 0.8
    top_p: float = 0.9
    top_k: int | None = None
    repetition_penalty: float = 1.0

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        if unknown := options.keys() - SamplingOptions.__annotations__:
            raise InputError(
                f"There is no option {min(unknown)!r}. The sampling options are "
                f"{', '.join(SamplingOptions.__annotations__)}."
            )
        return cls(**options)

    @property
    def penalises(self) -> bool:
        return self.repetition_penalty != 1

    def __post_init__(self) -> None:
        check_count("max_new_tokens", self.max_new_tokens, 1, MAX_SAMPLES)
        if not (isinstance(self.temperature, Real) and 0 <= self.temperature < math.inf):
            raise InputError(f"temperature must be 0 (greedy) or more, not {self.temperature!r}.")
        if not (isinstance(self.top_p, Real) and 0 < self.top_p <= 1):
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p!r}.")
        if self.top_k is not None:
            check_count("top_k", self.top_k, 0)  # As in transformers, 0 turns it off.
        penalty = self.repetition_penalty
        if not (isinstance(penalty, Real) and 0 < penalty < math.inf):
            raise InputError(f"repetition_penalty must be above 0 (1 is none), not {penalty!r}.")


def noise_key(seed: int, prompt: str, sample: int) -> int:
    """The 64 bits from which all of one sample's randomness follows."""
    message = f"{seed}:{sample}:{prompt}".encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(message, digest_size=8).digest(), "little", signed=True)


def waiting_times(
    keys: Int[Tensor, " row"], step: Step, tokens: Int[Tensor, "*row token"]
) -> Float[Tensor, "row token"]:
    """Independent Exp(1) draws, one for each key, step and token (SplitMix64 of a counter)."""
    bits = _at_step(keys, step)[:, None] + tokens * _GOLDEN
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits.bitwise_xor_(_shift_right(bits, shift)).mul_(factor - 2**64)
    return _shift_right(bits, 1).float().mul_(-(2.0**-63)).log1p_().neg_()


def _at_step(keys: Int[Tensor, " row"], step: Step) -> Int[Tensor, " row"]:
    """Keys whose step 0 is this step."""
    return (
        keys + (keys.new_ones(1) * step << 32) * _GOLDEN if torch.is_tensor(step) or step else keys
    )


def sample(
    logits: Picked, keys: Int[Tensor, " row"], step: Step, how: Sampling, seen: Sequence[Ids] = ()
) -> Int[Tensor, " row"]:
    """Draw a token from each row of logits. The penalty needs the tokens `seen` in each."""
    tokens, d_vocab, keys = [], logits.table.shape[1], _at_step(keys, step)
    for tile in tiles(len(keys), d_vocab, keys.device, SAMPLED):
        scores = logits.values(tile).float()
        if how.penalises:
            scores = _penalised(scores, seen[tile], how.repetition_penalty)
        if how.temperature == 0:
            best, chosen = scores.max(-1)
            tokens.append(chosen.where(best.isfinite(), NOT_FINITE))
            continue
        scores = scores / how.temperature
        if how.top_k and how.top_k < d_vocab:
            scores.masked_fill_(scores < _likeliest(scores, how.top_k)[0][:, -1:], -math.inf)
        tokens.append(_from_nucleus(scores.softmax(-1), keys[tile], how))
    return torch.cat(tokens)


def _penalised(logits: Probabilities, seen: Sequence[Ids], penalty: float) -> Probabilities:
    width = max(map(len, seen))
    tokens = to_device(
        np.array([ids + ids[:1] * (width - len(ids)) for ids in seen]), logits.device
    )
    before = logits.gather(1, tokens)
    return logits.scatter(1, tokens, torch.where(before < 0, before * penalty, before / penalty))


def _from_nucleus(
    probs: Probabilities, keys: Int[Tensor, " row"], how: Sampling
) -> Int[Tensor, " row"]:
    tokens, pending = torch.empty_like(keys), torch.arange(len(keys), device=keys.device)
    # Each try makes a GPU wait, so it begins with a longer list.
    sizes = _SHORTLISTS[not probs.is_cpu :] if how.top_p < 1 or how.top_k else ()
    for size in (min(size, probs.shape[1]) for size in sizes):
        tokens[pending], unsettled = _from_shortlist(probs, keys, how.top_p, size)
        if size == probs.shape[1] or not len(again := unsettled.nonzero()[:, 0]):
            return tokens
        pending, probs, keys = pending[again], probs[again], keys[again]
    tokens[pending] = _from_all(probs, keys, how.top_p)
    return tokens


def _from_shortlist(
    probs: Probabilities, keys: Int[Tensor, " row"], top_p: float, size: int
) -> tuple[Int[Tensor, " row"], Bool[Tensor, " row"]]:
    """Draw among the `size` likeliest tokens. Also say where the nucleus may go beyond them."""
    probs, tokens = _likeliest(probs, size)
    if top_p < 1:
        cut = (probs.cumsum(-1) < top_p).sum(-1, keepdim=True).clamp(max=size - 1)
        probs = probs * (probs >= probs.gather(1, cut))  # Ties with the last token stay in.
    best, winner = _speeds(probs, keys, tokens).max(-1, keepdim=True)
    return tokens.gather(1, winner).where(best.isfinite(), NOT_FINITE)[:, 0], probs[:, -1] > 0


def _from_all(probs: Probabilities, keys: Int[Tensor, " row"], top_p: float) -> Int[Tensor, " row"]:
    """Without a sort: a winner that lies outside the nucleus drops out, with all that are rarer."""
    speeds = _speeds(probs, keys, torch.arange(probs.shape[1], device=probs.device))
    best, winner = speeds.max(-1, keepdim=True)
    tokens = winner.where(best.isfinite(), NOT_FINITE)[:, 0]
    rows = torch.arange(len(tokens), device=tokens.device)
    while top_p < 1 and len(rows):
        likelier = probs > probs.gather(1, winner)
        outside = (probs.where(likelier, 0).sum(-1) >= top_p).nonzero()[:, 0]
        rows, probs, speeds = rows[outside], probs[outside], speeds[outside] * likelier[outside]
        winner = speeds.argmax(-1, keepdim=True)
        tokens[rows] = winner[:, 0]
    return tokens


def _speeds(probs: Tensor, keys: Int[Tensor, " row"], tokens: Tensor) -> Float[Tensor, "row token"]:
    return probs / waiting_times(keys, 0, tokens).clamp_(min=1e-30)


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


def _shift_right(bits: Tensor, shift: int) -> Tensor:
    return (bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)  # The shift copies the sign bit.
