"""`generate` and `nll`: text in, text or numbers out."""

from collections import Counter
from collections.abc import Iterable, Sequence

from steerlens.engine.decoder import Row
from steerlens.engine.likelihood import mean_nll
from steerlens.engine.runner import Engine
from steerlens.engine.sampling import Sampling, noise_key
from steerlens.errors import InputError, check_count
from steerlens.hooks import Mode, Positions, Vectors, set_aside
from steerlens.hooks.edits import as_vectors, edits_for
from steerlens.models import Adapter, Model, adapt
from steerlens.models.text import Ids, as_texts, check_fits, decode, encode, excerpt, tokenize
from steerlens.progress import progress


def generate(
    model: Model,
    prompts: str | Iterable[str],
    vec: Vectors | None = None,
    *,
    strength: float | None = None,
    positions: Positions = "all",
    mode: Mode = "add",
    max_new_tokens: int = Sampling.max_new_tokens,
    temperature: float = Sampling.temperature,
    top_p: float = Sampling.top_p,
    seed: int = 0,
    batch_size: int | None = None,
) -> list[str]:
    """Return a continuation of each prompt, steered by `vec` on top of whatever is attached.

    A prompt that is listed twice gets two different samples. Temperature 0 is greedy.
    `strength`, `positions` and `mode` are as for `attach`.
    """
    adapter, texts = adapt(model), as_texts(prompts, "prompt")
    how, seed = Sampling(max_new_tokens, temperature, top_p), check_count("seed", seed, 0)
    if vec is None and (strength is not None or mode != "add" or not _is_all(positions)):
        raise InputError("strength, positions and mode apply to vec. Pass a vector, or drop them.")
    edits = [] if vec is None else edits_for(adapter, as_vectors(vec, strength), mode, positions)
    encoded = encode(adapter, texts, room=max_new_tokens)
    rows = [
        Row(ids, noise_key(seed, text, number))
        for ids, (text, number) in zip(encoded, numbered(texts), strict=True)
    ]
    outputs = [""] * len(rows)
    # Attachments go to the engine as edits, which keeps the fused decoder in play.
    with set_aside(adapter) as standing, progress(len(rows), "Generating") as bar:
        engine = Engine(adapter, how, batch_size)
        for indices, completions in engine.run(rows, standing + edits, tick=bar.update):
            for index, completion in zip(indices, completions, strict=True):
                outputs[index] = decode(adapter, rows[index].prompt, completion.tokens)
    return outputs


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
                f"The continuation {excerpt(ending)} is empty, so it has no NLL. Drop it."
            )
    return mean_nll(adapter, starts, ends)


def encode_continuations(
    adapter: Adapter, prompts: Sequence[str], continuations: Sequence[str]
) -> tuple[list[Ids], list[Ids]]:
    """Tokenize prompts and their continuations, never merging a token across the boundary."""
    starts, ends = encode(adapter, prompts), tokenize(adapter, continuations)
    if not adapter.post_norm:  # GPT-1's tokens carry no spaces, so its texts simply follow on.
        # SentencePiece puts a space before a text that it tokenizes alone.
        heads = tokenize(adapter, prompts)
        wholes = tokenize(adapter, [p + c for p, c in zip(prompts, continuations, strict=True)])
        ends = [
            whole[len(head) :] if whole[: len(head)] == head else alone
            for head, whole, alone in zip(heads, wholes, ends, strict=True)
        ]
    for prompt, start, end in zip(prompts, starts, ends, strict=True):
        check_fits(adapter, prompt, len(start), len(end))
    return starts, ends


def numbered(prompts: Iterable[str]) -> list[tuple[str, int]]:
    """Pair each prompt with the number of times that it has already occurred."""
    seen: Counter[str] = Counter()
    pairs = []
    for prompt in prompts:
        pairs.append((prompt, seen[prompt]))
        seen[prompt] += 1
    return pairs


def _is_all(positions: Positions) -> bool:
    return isinstance(positions, str) and positions == "all"
