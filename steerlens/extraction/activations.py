"""Run texts through a model and pool each block's output."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from steerlens.errors import InputError, ModelError, check_count
from steerlens.extraction.reading import Pool, Reading, pair_readings
from steerlens.hooks import set_aside
from steerlens.models import Adapter, Model, adapt
from steerlens.models.batching import by_length, halving
from steerlens.models.text import pad
from steerlens.pairs import Pairs
from steerlens.progress import progress

Features = Float[Tensor, "text layer d_model"]
Norms = Float[Tensor, "text layer"]
Layers = int | Iterable[int] | None

_BATCH_TOKENS = 768


@dataclass(frozen=True)
class Activations:
    """Every text's pooled residual, in float32: the positive texts first, then the negative."""

    layers: list[int]
    values: Features
    norms: Norms
    positive: Bool[Tensor, " text"]
    readings: list[Reading]


def activations(
    model: Model,
    pairs: Pairs,
    *,
    layers: Layers = None,
    pool: Pool = "last",
    batch_size: int | None = None,
) -> Activations:
    """Return the residuals that `extract` averages, with attachments set aside."""
    adapter = adapt(model)
    blocks, read = resolve_layers(adapter, layers), pair_readings(adapter, pairs, pool)
    values = torch.empty(len(read), len(blocks), adapter.d_model)
    norms = torch.empty(len(read), len(blocks))
    with set_aside(adapter):
        for indices, pooled, lengths in pooled_batches(adapter, read, blocks, batch_size):
            values[indices], norms[indices] = pooled, lengths
    return Activations(blocks, values, norms, torch.arange(len(read)) < len(pairs.positive), read)


def resolve_layers(adapter: Adapter, layers: Layers) -> list[int]:
    """Return the wanted blocks in order; None means all of them."""
    wanted = range(adapter.n_layers) if layers is None else layers
    listed = wanted if isinstance(wanted, Iterable) else [wanted]
    if not (blocks := sorted({adapter.resolve_layer(layer) for layer in listed})):
        raise InputError("layers is empty. Give at least one block, or None for all.")
    return blocks


def pooled_batches(
    adapter: Adapter, read: Sequence[Reading], layers: Sequence[int], batch_size: int | None
) -> Iterator[tuple[list[int], Features, Norms]]:
    """Yield batches of text indices, their pooled residuals and their mean residual norms."""

    @torch.no_grad()
    def pool(indices: Sequence[int]) -> tuple[Features, Norms]:
        tokens, mask = pad(adapter, [read[i].ids[: read[i].span.stop] for i in indices])
        starts = torch.tensor([[read[i].span.start] for i in indices], device=mask.device)
        inside = mask.bool() & (torch.arange(mask.shape[1], device=mask.device) >= starts)
        resids = adapter.residuals(tokens, mask, layers)
        picked = torch.stack([resids[layer][inside].float().cpu() for layer in layers], 1)
        if not picked.isfinite().all():
            raise ModelError("The model's activations are NaN or infinite. Load it in float32.")
        texts = picked.split([len(read[i].span) for i in indices])
        return torch.stack([t.mean(0) for t in texts]), torch.stack(
            [t.norm(dim=-1).mean(0) for t in texts]
        )

    with progress(len(read), "Reading") as bar:
        for batch in text_batches(adapter, read, batch_size, _BATCH_TOKENS):
            for indices, (pooled, norms) in halving(pool, batch, len(batch)):
                yield list(indices), pooled, norms
                bar.update(len(indices))


def text_batches(
    adapter: Adapter, read: Sequence[Reading], batch_size: int | None, cpu_tokens: int
) -> Iterator[list[int]]:
    """Group texts of like length: `batch_size` of them, or as many as suit the device."""
    rows = [reading.ids for reading in read]
    if batch_size is not None:
        return by_length(rows, check_count("batch_size", batch_size) * adapter.n_ctx, batch_size)
    return by_length(rows, cpu_tokens * (1 if adapter.device.type == "cpu" else 8))
