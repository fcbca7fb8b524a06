"""`compress` against magnitude on GPT-1's block 9, and the figure of effect against bits.

python benchmarks/compression.py OUT

It shares the folder OUT with panel.py, and measures as that does.
"""

import argparse
from functools import partial
from pathlib import Path

import pandas as pd
from equal_kl import compared, kept
from matplotlib.figure import Figure
from panel import KL, Cell

import steerlens as sl
from steerlens.drawing.style import MUTED, series_style

SIZES = (3, 12, 48, 192)
DENSE = "block 9"


def rows(cell):
    dense = cell.blocks[DENSE]
    reference = cell.effects(DENSE, dense)
    yield {"method": "mean difference", "bits": 32 * dense.d_model} | compared(reference, reference)
    for k in SIZES:
        make = partial(sl.compress, cell.model, dense, cell.pairs, k)
        found = kept(cell.folder / f"{k} signs.safetensors", make)
        for method, signs in {"compress": found, "magnitude": dense.one_bit(k)}.items():
            figures = compared(cell.effects(f"{k} signs by {method}", signs), reference)
            yield {"method": f"signs by {method}", "k": k, "bits": signs.bits} | figures


def draw(table, path):
    figure = Figure(figsize=(5.2, 3.4), dpi=130, layout="constrained")
    ax = figure.subplots()
    for index, (method, series) in enumerate(table.groupby("method", sort=False)):
        errors = series["effect"] - series["effect_low"], series["effect_high"] - series["effect"]
        beside = series["bits"] * 1.04**index  # so that two error bars do not hide each other
        ax.errorbar(beside, series["effect"], errors, label=method, **series_style(index))
    ax.axhline(table["effect"].iloc[0], color=MUTED, lw=1, ls=":", zorder=0)
    ax.set(xscale="log", xlabel="Bits", ylabel=f"Effect under SST-2, at a KL of {KL}")
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False, loc="lower right")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    out = parser.parse_args().out
    table = pd.DataFrame(rows(Cell("gpt1", "sentiment", out)))
    print(table.round(2).to_string(index=False))
    draw(table, out / "effect-by-bits.png")


if __name__ == "__main__":
    main()
