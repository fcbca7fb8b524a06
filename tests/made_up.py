"""Results whose rows are made up, so that the true value of every statistic is known."""

import zlib
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

import steerlens as sl
from steerlens.data import Labelled
from steerlens.engine.reading import Reading
from steerlens.fitting.extraction import LabelledActivations
from steerlens.fitting.probing.by_block import probe_activations, recipe_for
from steerlens.sites import Place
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


def readings(data):
    """Each word is a token, and the same one ends every text and is read."""
    rows = [(*(zlib.crc32(word.encode()) for word in text.split()), 0) for text in data.texts]
    return [Reading(ids, [len(ids) - 1], len(ids)) for ids in rows]


def probed(data, features, **options):
    """Probe these activations: one block, and a row per text."""
    data, values = Labelled.of(data), torch.tensor(features, dtype=torch.float32)[:, None]
    read = LabelledActivations(data, [Place(0)], values, [1], torch.ones(1), readings(data), {}, 1)
    return probe_activations(read, 0, recipe_for(data, values.shape[-1], **options))
