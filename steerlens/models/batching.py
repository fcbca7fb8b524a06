"""How much work goes into a batch."""

from collections.abc import Callable, Iterator, Sequence, Sized
from typing import TypeVar

import psutil
import torch

from steerlens.errors import ModelError

Item = TypeVar("Item")
Result = TypeVar("Result")

_CPU_BUDGET = 2 * 2**30  # Larger batches are no faster on a CPU.


def memory_budget(device: torch.device) -> int:
    """The bytes that one batch may take: a part of what is free now."""
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return (torch.cuda.mem_get_info(device)[0] + idle) // 2
    return min(psutil.virtual_memory().available // 3, _CPU_BUDGET)


def by_length(
    rows: Sequence[Sized], max_tokens: int, max_rows: int | None = None
) -> Iterator[list[int]]:
    """Group indices so that each batch has rows of like length, and at most `max_tokens` padded."""
    batch: list[int] = []
    for index in sorted(range(len(rows)), key=lambda i: len(rows[i])):
        if batch and (len(batch) == max_rows or (len(batch) + 1) * len(rows[index]) > max_tokens):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def halving(
    work: Callable[[Sequence[Item]], Result], items: Sequence[Item], size: int
) -> Iterator[tuple[Sequence[Item], Result]]:
    """Do `work` on even batches of at most `size` items, and on half that if memory runs out."""
    done = 0
    while left := len(items) - done:
        batches = -(-left // size)
        batch = items[done : done - (-left // batches)]
        try:
            result = work(batch)
        except (RuntimeError, MemoryError) as error:
            if not _out_of_memory(error):
                raise
            if len(batch) == 1:
                raise ModelError(
                    "Out of memory with a single text in the batch. Free some memory, shorten "
                    "the texts, or load the model in bfloat16."
                ) from error
            size = len(batch) // 2
            continue
        yield batch, result
        done += len(batch)


def _out_of_memory(error: Exception) -> bool:
    # The CPU and MPS allocators raise a plain RuntimeError.
    phrases = ("can't allocate memory", "out of memory", "not enough memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        p in str(error) for p in phrases
    )
