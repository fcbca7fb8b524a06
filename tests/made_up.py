"""Results whose rows are made up, so that the true value of every statistic is known."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import steerlens as sl
from steerlens.storage.conditions import Grid, conditions_for
from tests import tiny


@cache
def _manifest():
    return sl.SweepResult.load(Path(__file__).parent / "stored/v2/controlled_sweep").manifest


def sweep(names, prompts, strengths=(1.0,), draws=None, **columns):
    """A sweep of one sample a prompt. Each column is a function of the table of keys.

    The keys have `case`, the prompt's number, and `number`, the vector's. `draws` gives each name
    that many draws, as a random control has. The scorer is `score`.
    """
    pooled = {f"{name} #{n}": name for name in names for n in range(draws or 0)}
    named = dict.fromkeys(pooled or names, sl.Intervention(tiny.vector()))
    counts = {str(number): 1 for number in range(prompts)}
    grid = Grid(conditions_for(named, list(strengths), False), counts)
    manifest = replace(
        _manifest(),
        interventions=named,
        grids=(grid,),
        draws=pooled,
        prefixes=None,
        scorers={"score": ""},
    )
    rows = grid.keys().assign(text="", tokens=1, nll=0.0, kl=0.0, repetition=0.0, score=0.0)
    keys = rows.assign(case=rows["prompt"].astype(int), number=rows["vector"].factorize()[0] - 1)
    made = {name: column(keys) for name, column in columns.items()}
    return sl.SweepResult([rows.assign(**made)], manifest)
