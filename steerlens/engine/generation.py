"""`attach`, `generate`, `stream` and `nll`: a model under steering, as users call it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Unpack

import numpy as np

from steerlens.data.texts import as_continuations, as_texts
from steerlens.data.tokenizing import Ids, decode, encode, encode_continuations
from steerlens.engine.completions import check_reached, completions, growing
from steerlens.engine.engine import in_order, run
from steerlens.engine.levels import ready
from steerlens.engine.likelihoods import likelihoods
from steerlens.engine.requests import Request
from steerlens.engine.sampling import MAX_SAMPLES, Sampling, SamplingOptions, noise_key
from steerlens.errors import InputError, brief, check_count, warn
from steerlens.models import Adapter, Model, adapt
from steerlens.progress import progress
from steerlens.steering import Attachment, Intervention, Mode, Positions, Steering, as_intervention
from steerlens.steering.alarms import Alarm
from steerlens.steering.attachments import SteeringHook, hooks_for, standing
from steerlens.vectors.fitting import fitted


class Piece(str):
    """Some new text, and the highest level that a monitor reached on its tokens."""

    score: float = math.nan
    flagged: bool = False


def attach(
    model: Model,
    vec: Steering,
    *,
    strength: float | None = None,
    positions: Positions | None = None,
    mode: Mode = "add",
    name: str = "default",
) -> Attachment:
    """Steer `model` from now on, replacing any attachment of the same `name`.

    Args:
        vec: One vector, a list, a `VectorSet` or an `Intervention`.
        strength: Rescale to this fraction of the block's residual norm, as `with_strength` does.
        positions, mode: For plain vectors, as in `Intervention`.
    """
    adapter = adapt(model)
    steering = ready(adapter, as_intervention(vec, strength, positions, mode))
    return Attachment(model, name, steering).put_on()


def steering_hooks(
    vec: Steering,
    *,
    strength: float | None = None,
    positions: Positions | None = None,
    mode: Mode = "add",
    model: Model | None = None,
) -> list[tuple[str, SteeringHook]]:
    """Return hooks for TransformerLens's `fwd_hooks=`, with the options of `attach`.

    With `model`, the vectors are checked against it. Negative layers, `positions`, `when` and
    sparing massive tokens need it. For the last three, its passes are watched while the hooks live.
    """
    intervention = as_intervention(vec, strength, positions, mode)
    adapter = None if model is None else adapt(model)
    hooks = hooks_for(intervention if adapter is None else ready(adapter, intervention), adapter)
    return [(hook.place.hook, hook) for hook in hooks]


def generate(
    model: Model,
    prompts: str | Iterable[str],
    vec: Steering | None = None,
    *,
    strength: float | None = None,
    positions: Positions | None = None,
    mode: Mode = "add",
    samples: int = 1,
    seed: int = 0,
    batch_size: int | None = None,
    **sampling: Unpack[SamplingOptions],
) -> list[str]:
    """Return a continuation of each prompt, steered by `vec` on top of whatever is attached.

    With `samples`, each prompt has that many, one after another. A prompt that is listed twice
    gets other samples. `strength`, `positions` and `mode` are as for `attach`. The sampling
    options are `max_new_tokens` (24), `temperature` (0.8, and 0 is greedy), `top_p` (0.9), `top_k`
    and `repetition_penalty`.
    """
    adapter, texts, how = adapt(model), as_texts(prompts, "prompt"), Sampling.of(sampling)
    steering = as_it_stands(adapter, vec, strength, positions, mode)
    samples = check_count("samples", samples, 1, MAX_SAMPLES // len(texts) or 1)
    return continued(adapter, texts, steering, how, seed, batch_size, samples)


def stream(
    model: Model,
    prompt: str,
    vec: Steering | None = None,
    *,
    strength: float | None = None,
    positions: Positions | None = None,
    mode: Mode = "add",
    monitor: Any = None,
    seed: int = 0,
    **sampling: Unpack[SamplingOptions],
) -> Iterator[Piece]:
    """Yield one prompt's continuation piece by piece. Joined, they are what `generate` gives.

    With a `monitor`, here or as `when=`, each piece has its `.score` and whether it is `.flagged`.
    """
    adapter, texts, how = adapt(model), as_texts(prompt, "prompt"), Sampling.of(sampling)
    if len(texts) > 1:
        raise InputError(f"stream takes one prompt, not {len(texts)}. Use generate for several.")
    steering = as_it_stands(adapter, vec, strength, positions, mode)
    if not (monitor is None or isinstance(getattr(monitor, "alarm", None), Alarm)):
        raise InputError(f"monitor takes what steerlens.monitor returns, not {brief(monitor)}.")
    if shown := steering.alarm if monitor is None else monitor.as_test():
        fitted(adapter, shown.vector)
    pieces = streamed(adapter, texts[0], steering, how, seed, shown)
    return (piece for _, piece in pieces if piece)


def nll(
    model: Model, prompts: str | Iterable[str], continuations: str | Iterable[str]
) -> list[float]:
    """Return each continuation's mean NLL per token, in nats, under the model as it stands."""
    adapter, texts = adapt(model), as_texts(prompts, "prompt")
    endings = as_continuations(continuations, len(texts))
    starts, ends = encode_continuations(adapter, texts, endings)
    for ending, ids in zip(endings, ends, strict=True):
        if not ids:
            raise InputError(
                f"The continuation {brief(ending)} is empty, so it has no NLL. Drop it."
            )
    each = zip(texts, starts, ends, standing(adapter).for_each(len(texts)), strict=True)
    requests = [
        Request(start, steering, continuation=end, text=text) for text, start, end, steering in each
    ]
    return [found.nll for found in in_order(run(adapter, requests, likelihoods()))]


def continued(
    adapter: Adapter,
    prompts: Sequence[str],
    steering: Intervention,
    how: Sampling,
    seed: int,
    batch_size: int | None = None,
    samples: int = 1,
) -> list[str]:
    """`generate`, under exactly this fitted intervention."""
    requests = _requests(adapter, prompts, steering, how, seed, samples)
    with progress(len(requests), "Generating") as bar:
        read = completions(how, tick=bar.update)
        check_reached(adapter, requests, read)
        found = in_order(run(adapter, requests, read, batch_size))
    return [decode(adapter, completion.tokens) for completion in found]


def streamed(
    adapter: Adapter,
    prompt: str,
    steering: Intervention,
    how: Sampling,
    seed: int,
    shown: Alarm | None = None,
) -> Iterator[tuple[Ids, Piece]]:
    """`stream`, under exactly this fitted intervention: the tokens so far, and any new text."""
    requests, read = _requests(adapter, [prompt], steering, how, seed), growing(how, shown)
    check_reached(adapter, requests, read)
    ((_, continuations),) = run(adapter, requests, read)
    return _pieces(adapter, continuations, shown.threshold if shown else math.inf)


def as_it_stands(
    adapter: Adapter,
    vec: Steering | None,
    strength: float | None = None,
    positions: Positions | None = None,
    mode: Mode = "add",
) -> Intervention:
    """Whatever is attached, and then `vec`."""
    attached = standing(adapter)
    if vec is None:
        everywhere = positions is None or (isinstance(positions, str) and positions == "all")
        if strength is not None or mode != "add" or not everywhere:
            raise InputError(
                "strength, positions and mode apply to vec. Pass a vector, or drop them."
            )
        return attached
    steering = ready(adapter, as_intervention(vec, strength, positions, mode))
    if attached.repeats(steering):
        warn(
            "This vector is attached to the model too, so it is applied twice. Call "
            "steerlens.detach(model) first, or leave the vector out here.",
            stacklevel=3,
        )
    return attached + steering


def _requests(
    adapter: Adapter,
    prompts: Sequence[str],
    steering: Intervention,
    how: Sampling,
    seed: int,
    samples: int = 1,
) -> list[Request]:
    seed, seen, requests = check_count("seed", seed, 0), Counter[str](), []
    rows = encode(adapter, prompts, room=how.max_new_tokens)
    for text, ids, edits in zip(prompts, rows, steering.for_each(len(prompts)), strict=True):
        for sample in range(seen[text], seen[text] + samples):
            requests.append(Request(ids, edits, noise_key(seed, text, sample), text=text))
        seen[text] += samples
    return requests


def _pieces(
    adapter: Adapter, continuations: Iterator[tuple[Ids, float]], threshold: float
) -> Iterator[tuple[Ids, Piece]]:
    """Hold back what may be the first bytes of a character."""

    def piece(text: str) -> Piece:
        made = Piece(text[len(said) :])
        made.score, made.flagged = float(highest), bool(highest > threshold)
        return made

    said, text, highest = "", "", math.nan
    for tokens, level in continuations:
        text, highest = decode(adapter, tokens), np.fmax(highest, level)
        whole = text.rstrip("\N{REPLACEMENT CHARACTER}")
        yield tokens, piece(whole)
        if len(whole) > len(said):
            said, highest = whole, math.nan
    if len(text) > len(said):
        yield tokens, piece(text)
