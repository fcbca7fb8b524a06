"""Sending data to the model's device, and noticing that it is full."""

import re

import numpy as np
import torch
from torch import Tensor


def to_device(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """Upload without waiting for the work that the device has queued."""
    if isinstance(values, np.ndarray):
        values = torch.from_numpy(np.ascontiguousarray(values))
    return values.to(device, non_blocking=device.type == "cuda")


def out_of_memory(error: BaseException) -> bool:
    # The CPU and MPS allocators raise a plain RuntimeError.
    phrases = "(can't|cannot) allocate memory|out of memory|enough memory|alloc_failed"
    said = re.search(phrases, str(error), re.IGNORECASE)
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(said)
