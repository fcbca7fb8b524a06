"""The one policy that sizes every batch: by device and free memory, and halved on running out."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence

import psutil
import torch

from steerlens.devices import out_of_memory
from steerlens.engine.requests import Read, Taken
from steerlens.errors import ModelError, check_count
from steerlens.models.adapter import Adapter

Members = Sequence[int]
"""Indices into the caller's own list."""

_CPU_BYTES = 3 * 2**29  # Larger batches are no faster on a CPU,
_CPU_ROWS, _CPU_TOKENS = 512, 1024  # and these keep a padded pass within its cache.
_DEVICE_ROWS = 4096


def memory_budget(device: torch.device) -> int:
    """The bytes that one batch may take: a part of what is free now."""
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return (torch.cuda.mem_get_info(device)[0] + idle) // 2
    if device.type == "mps":
        return (torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()) // 2
    return min(psutil.virtual_memory().available // 3, _CPU_BYTES)


def in_batches(
    work: Callable[[Members], Taken],
    items: Members,
    size: Callable[[Members], int],
    devices: Sequence[torch.device],
    batch_size: int | None = None,
    limit: int | None = None,
) -> Iterator[tuple[Members, Taken]]:
    """Do `work` on runs of `items`, each as long as fits. `size` gives the bytes that one takes.

    A `batch_size` overrules the estimate, but is halved like any other if memory runs out.
    """
    most = _CPU_ROWS if devices[0].type == "cpu" else _DEVICE_ROWS
    most = min(most, limit or most) if batch_size is None else check_count("batch_size", batch_size)
    while items:
        count = min(most, len(items))
        if batch_size is None and size(items[:count]) > (room := min(map(memory_budget, devices))):
            count = max(1, bisect_right(range(1, count), room, key=lambda n: size(items[:n])))
        batches_left = math.ceil(len(items) / count)
        batch = items[: math.ceil(len(items) / batches_left)]  # Leave no small one for last.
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


def token_bytes(adapter: Adapter, read: Read, blocks: int) -> int:
    """What a token takes during a pass. A backward pass keeps all the `blocks` that it crosses."""
    alive = 40 * (blocks if read.gradients else 1) + 2 * len(read.places)
    return alive * adapter.d_model * adapter.dtype.itemsize


def padded_token_bytes(needed: int, device: torch.device) -> int:
    """What to count for a token of a padded batch, which a CPU runs best within its cache."""
    return max(needed, _CPU_BYTES // _CPU_TOKENS) if device.type == "cpu" else needed
