"""The one policy that sizes every batch: by device and free memory, and halved on running out."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import TypeVar

import psutil
import torch

from steerlens.errors import ModelError, check_count
from steerlens.models.adapter import Adapter
from steerlens.models.first_use import abilities

Result = TypeVar("Result")
Batch = Sequence[int]
"""Indices into the caller's own list."""

_CPU_BYTES = 3 * 2**29  # Larger batches are no faster on a CPU,
_CPU_ROWS, _CPU_TOKENS = 512, 1024  # and these keep a padded pass within its cache.
_DEVICE_ROWS = 4096


def memory_budget(device: torch.device) -> int:
    """The bytes that one batch may take: a part of what is free now."""
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return (torch.cuda.mem_get_info(device)[0] + idle) // 2
    return min(psutil.virtual_memory().available // 3, _CPU_BYTES)


def in_batches(
    work: Callable[[Batch], Result],
    items: Batch,
    size: Callable[[Batch], int],
    devices: Sequence[torch.device],
    batch_size: int | None = None,
) -> Iterator[tuple[Batch, Result]]:
    """Do `work` on runs of `items`, each as long as fits. `size` gives the bytes that one takes.

    A `batch_size` overrules the estimate, but is halved like any other if memory runs out.
    """
    most = _CPU_ROWS if devices[0].type == "cpu" else _DEVICE_ROWS
    most = most if batch_size is None else check_count("batch_size", batch_size)
    while items:
        count = min(most, len(items))
        if batch_size is None and size(items[:count]) > (room := min(map(memory_budget, devices))):
            count = max(1, bisect_right(range(1, count), room, key=lambda n: size(items[:n])))
        batch = items[: -(-len(items) // -(-len(items) // count))]  # Leave no small one for last.
        try:
            result = work(batch)
        except (RuntimeError, MemoryError) as error:
            if not out_of_memory(error):
                raise
            if len(batch) == 1:
                raise ModelError(
                    "Out of memory with a single text in the batch. Free some memory, shorten "
                    "the texts, or load the model in bfloat16."
                ) from error
            most = len(batch) // 2
            continue
        yield batch, result
        items = items[len(batch) :]


def padded_batches(
    work: Callable[[Batch], Result],
    lengths: Sequence[int],
    token_bytes: Callable[[int], int],
    devices: Sequence[torch.device],
    batch_size: int | None = None,
) -> Iterator[tuple[Batch, Result]]:
    """`in_batches` for rows that are padded to one length, at which a token takes `token_bytes`."""
    floor = _CPU_BYTES // _CPU_TOKENS * (devices[0].type == "cpu")

    def size(batch: Batch) -> int:
        width = lengths[batch[-1]]
        return len(batch) * width * max(token_bytes(width), floor)

    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    for _, alike in groupby(order, lambda index: (lengths[index] // 32).bit_length()):
        yield from in_batches(work, list(alike), size, devices, batch_size)


def pass_bytes(adapter: Adapter, length: int, *, blocks: int = 1, logits: bool = False) -> int:
    """What a token takes in a forward pass. A backward pass keeps several `blocks` at once."""
    block = 40 * adapter.d_model * adapter.dtype.itemsize + 10 * adapter.model.cfg.n_heads * length
    return blocks * block + logits * (8 + adapter.dtype.itemsize) * abilities(adapter).d_vocab


def out_of_memory(error: BaseException) -> bool:
    # The CPU and MPS allocators raise a plain RuntimeError.
    phrases = ("can't allocate memory", "cannot allocate memory", "out of memory", "enough memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        phrase in str(error).lower() for phrase in phrases
    )
