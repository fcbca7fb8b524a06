"""`generate`, `stream` and `nll`: text in, text or numbers out."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Unpack

from steerlens.data.texts import as_texts
from steerlens.data.tokenizing import Ids, decode, encode, encode_continuations
from steerlens.engine.engine import Engine, in_order
from steerlens.engine.requests import UNSTEERED, Request
from steerlens.engine.sampling import Sampling, SamplingOptions, noise_key
from steerlens.errors import InputError, brief, check_count
from steerlens.models import Adapter, Model, adapt
from steerlens.progress import progress
from steerlens.steering import Intervention, Mode, Positions, Steering, as_intervention
from steerlens.steering.attachments import standing
from steerlens.steering.positions import check_positions


def generate(
    model: Model,
    prompts: str | Iterable[str],
    vec: Steering | None = None,
    *,
    strength: float | None = None,
    positions: Positions = "all",
    mode: Mode = "add",
    seed: int = 0,
    batch_size: int | None = None,
    **sampling: Unpack[SamplingOptions],
) -> list[str]:
    """Return a continuation of each prompt, steered by `vec` on top of whatever is attached.

    A prompt that is listed twice gets two different samples. `strength`, `positions` and `mode`
    are as for `attach`. The sampling options are `max_new_tokens` (24), `temperature` (0.8, and 0
    is greedy), `top_p` (0.9), `top_k` and `repetition_penalty`.
    """
    adapter, texts, how = adapt(model), as_texts(prompts, "prompt"), Sampling.of(sampling)
    steering = _steering(adapter, vec, strength, positions, mode)
    return continued(adapter, texts, steering, how, seed, batch_size)


def stream(
    model: Model,
    prompt: str,
    vec: Steering | None = None,
    *,
    strength: float | None = None,
    positions: Positions = "all",
    mode: Mode = "add",
    seed: int = 0,
    **sampling: Unpack[SamplingOptions],
) -> Iterator[str]:
    """Yield one prompt's continuation piece by piece. Joined, they are what `generate` gives."""
    adapter, texts, how = adapt(model), as_texts(prompt, "prompt"), Sampling.of(sampling)
    if len(texts) > 1:
        raise InputError(f"stream takes one prompt, not {len(texts)}. Use generate for several.")
    steering = _steering(adapter, vec, strength, positions, mode)
    return _pieces(
        adapter, Engine(adapter, _requests(adapter, texts, steering, how, seed), how).stream()
    )


def nll(
    model: Model, prompts: str | Iterable[str], continuations: str | Iterable[str]
) -> list[float]:
    """Return each continuation's mean NLL per token, in nats, under the model as it stands."""
    adapter, texts = adapt(model), as_texts(prompts, "prompt")
    endings = as_texts(continuations, "continuation", allow_blank=True)
    if len(texts) != len(endings):
        raise InputError(
            f"There are {len(texts)} prompts but {len(endings)} continuations. Give one for each."
        )
    starts, ends = encode_continuations(adapter, texts, endings)
    for ending, ids in zip(endings, ends, strict=True):
        if not ids:
            raise InputError(
                f"The continuation {brief(ending)} is empty, so it has no NLL. Drop it."
            )
    return mean_nll(adapter, starts, ends, standing(adapter))


def continued(
    adapter: Adapter,
    prompts: Sequence[str],
    steering: Intervention,
    how: Sampling,
    seed: int,
    batch_size: int | None = None,
) -> list[str]:
    """`generate`, under exactly this fitted intervention."""
    engine = Engine(adapter, _requests(adapter, prompts, steering, how, seed), how, batch_size)
    with progress(len(prompts), "Generating") as bar:
        return [
            decode(adapter, own.tokens) for own in in_order(engine.completions(tick=bar.update))
        ]


def mean_nll(
    adapter: Adapter,
    prompts: Sequence[Ids],
    continuations: Sequence[Ids],
    steering: Intervention = UNSTEERED,
) -> list[float]:
    """Each continuation's mean negative log-likelihood per token, in nats."""
    both = zip(prompts, continuations, strict=True)
    requests = [Request(prompt, steering, continuation=ids) for prompt, ids in both]
    return (
        [own.nll for own in in_order(Engine(adapter, requests).likelihoods())] if requests else []
    )


def _steering(
    adapter: Adapter, vec: Steering | None, strength: float | None, positions: Positions, mode: Mode
) -> Intervention:
    if vec is not None:
        return standing(adapter) + as_intervention(vec, strength, positions, mode).fitted_to(
            adapter
        )
    if strength is not None or mode != "add" or check_positions(positions) != "all":
        raise InputError("strength, positions and mode apply to vec. Pass a vector, or drop them.")
    return standing(adapter)


def _requests(
    adapter: Adapter, prompts: Sequence[str], steering: Intervention, how: Sampling, seed: int
) -> list[Request]:
    seed, seen, requests = check_count("seed", seed, 0), Counter[str](), []
    for text, ids in zip(prompts, encode(adapter, prompts, room=how.max_new_tokens), strict=True):
        requests.append(Request(ids, steering, noise_key(seed, text, seen[text])))
        seen[text] += 1
    return requests


def _pieces(adapter: Adapter, growing: Iterator[Ids]) -> Iterator[str]:
    """Hold back what may be the first bytes of a character."""
    said = text = ""
    for tokens in growing:
        text = decode(adapter, tokens)
        whole = text.rstrip("\N{REPLACEMENT CHARACTER}")
        if len(whole) > len(said):
            yield whole[len(said) :]
            said = whole
    if len(text) > len(said):
        yield text[len(said) :]
