"""The time to resume a finished sweep of 21,000 rows, and of ten times as many.

python benchmarks/resume.py

The rows are made up, in parts of 256, so that only the resuming takes time.
"""

import tempfile
from dataclasses import replace
from functools import partial

import torch
from measuring import seconds

import steerlens as sl
from steerlens.storage.conditions import Grid
from steerlens.storage.folder import Folder

STRENGTHS, PART_ROWS = [step / 20 for step in range(1, 11)], 256


def measure(model, prompt_count, out):
    vec = sl.SteeringVector(torch.ones(model.cfg.d_model), 9, resid_norm=20.0)
    prompts = [f"room {number} was" for number in range(prompt_count)]
    sweep = partial(sl.sweep, model, vec, strengths=STRENGTHS, scorers=len, max_new_tokens=1)
    first = sweep(prompts[:1], out=f"{out}/first")
    grid = Grid(first.manifest.grids[0].conditions, dict.fromkeys(prompts, 1))
    manifest, folder = replace(first.manifest, grids=(grid,)), Folder(f"{out}/whole")
    rows = grid.keys().assign(tokens=1, nll=1.0, kl=0.0, repetition=0.0)
    rows["text"] = [f"text {number}" for number in range(len(rows))]
    rows["len"] = rows["text"].str.len().astype(float)
    folder.write_manifest(manifest)
    for start in range(0, len(rows), PART_ROWS):
        folder.write_part(manifest, rows[start : start + PART_ROWS])
    print(f"{len(rows):>7,} rows {seconds(sweep, prompts, out=folder.path):5.1f} s", flush=True)


if __name__ == "__main__":
    gpt1 = sl.load_model("gpt1", device="cpu")
    for count in (1000, 10_000):
        with tempfile.TemporaryDirectory() as scratch:
            measure(gpt1, count, scratch)
