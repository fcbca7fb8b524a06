"""A short report on a GPU: the laws, and sweeps against transformers. It needs no network.

make gpu
"""

import argparse
import subprocess
import sys
import warnings
from pathlib import Path

import torch
from baselines import hand_sweep
from measuring import machine, peak_gb, warm
from random_llamas import SHAPES, llama, texts, vector

import steerlens as sl

STRENGTHS = [0.1, 0.2, 0.3]
TESTS = ["tests/laws", "tests/test_accelerator.py"]


def sweep_times(shape, device, prompts):
    """Of steerlens, and of transformers' `generate` with an NLL pass."""
    model = llama(shape, device, torch.bfloat16)
    vec, rows = vector(model), model.tokenizer(prompts)["input_ids"]
    factors = [0, *STRENGTHS, *(-strength for strength in STRENGTHS)]
    shifts = torch.stack([factor * vec.values for factor in factors]).to(device, model.dtype)
    ours = warm(sl.sweep, model, vec, prompts, strengths=STRENGTHS, scorers=len)
    with torch.no_grad():
        return ours, warm(hand_sweep, model, rows, vec.layer, shifts, model.tokenizer.decode, 0)


def report(device, shapes, prompts=96):
    print(machine(device, "bfloat16"))
    for shape in shapes:
        try:
            ours, by_hand = sweep_times(shape, device, texts(prompts, 6, 14))
        except torch.OutOfMemoryError:
            print(f"{shape}: too large for this card")
            continue
        print(
            f"{shape}, {7 * prompts} rows: steerlens {ours:.2f} s, transformers {by_hand:.2f} s, "
            f"ratio {by_hand / ours:.2f}, peak {peak_gb():.1f} GB",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=["1B", "8B"])
    shapes = parser.parse_args().shapes
    if (device := torch.accelerator.current_accelerator(check_available=True)) is None:
        sys.exit("torch finds no GPU. Install its build for your card in .venv.")
    warnings.simplefilter("ignore", sl.SteerlensWarning)
    report(device, shapes)
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=line", "--disable-warnings", *TESTS]
    sys.exit(subprocess.run(pytest, cwd=Path(__file__).parents[1], check=False).returncode)


if __name__ == "__main__":
    main()
