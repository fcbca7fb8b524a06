"""What the benchmarks share: timing, a process for each measurement, and the machine's name."""

import multiprocessing
import platform
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version

import torch

MODELS = {
    "gpt1": "openai-community/openai-gpt",
    "gpt2": "openai-community/gpt2",
    "pythia": "EleutherAI/pythia-160m",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
BLOCKS = {"gpt1": 9, "gpt2": 9, "pythia": 9, "smollm2": 22}  # three quarters deep


def seconds(work, *args, **kwargs):
    start = time.perf_counter()
    work(*args, **kwargs)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def warm(work, *args, **kwargs):
    """The time of a call, after a first one on a GPU, which loads its kernels on first use."""
    if torch.cuda.is_initialized():
        work(*args, **kwargs)
    return seconds(work, *args, **kwargs)


def peak_gb():
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def apart(work, *args):
    """Call `work` in a new process, so that its peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *args).result()


def machine(device, dtype="float32"):
    cpu = f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu
    libraries = (f"{own} {version(own)}" for own in ("torch", "transformer-lens", "transformers"))
    return f"{dtype} on {name}, {torch.get_num_threads()} threads; {', '.join(libraries)}"
