"""`replicate`: both stages and every analysis, into one folder."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd

from steerlens.analysis.channels import rank_channels
from steerlens.analysis.cosine_law import SPARSE_KINDS, retention
from steerlens.analysis.lens import LensResult, logit_lens
from steerlens.data import CONCEPTS, Pairs, builtin_prompts
from steerlens.data.texts import as_texts, is_templated
from steerlens.data.tokenizing import encode
from steerlens.drawing import Axes, Canvas, Figure, Shown, View
from steerlens.drawing.analyses import claims_figure
from steerlens.engine.reading import pair_readings
from steerlens.errors import InputError, check_count
from steerlens.evaluation import SweepResult, sweep
from steerlens.evaluation.running import Client
from steerlens.evaluation.scoring.choosing import Spec, as_scorers
from steerlens.evaluation.sweep import summary_at_mean_cost
from steerlens.files import PathLike
from steerlens.fitting.extraction import labelled_activations, mean_differences
from steerlens.fitting.probing.by_block import probe_activations
from steerlens.fitting.probing.validation import split
from steerlens.models import Adapter, Model, adapt
from steerlens.replication import stages
from steerlens.replication.claims import Findings, judge
from steerlens.replication.outputs import (
    REPORT,
    claimed,
    claims_view,
    digest,
    folder_of_size,
    write_once,
    write_outputs,
)
from steerlens.replication.stages import PROMPTS, Design, Size, scaled_block
from steerlens.storage.identity import ModelRecord
from steerlens.storage.manifest import Manifest
from steerlens.vectors import VectorSet, load_vectors

# The settings that the study chose. They are fixed here, so the lens does not depend on stage A.
_LENS_STRENGTHS = {9: 0.25, 11: 0.5}
_LIBRARIES = ("steerlens", "transformer-lens", "torch")


@dataclass(frozen=True, repr=False, eq=False)
class Replication(Shown):
    """`.claims` has a row per claim, `.checks` the numbers behind them, `.findings` the rest."""

    claims: pd.DataFrame
    checks: pd.DataFrame
    report: Path
    findings: Findings

    def plot(self, *, ax: Axes | None = None, caption: bool = True) -> Figure:
        """Draw each check's interval against its accepted range."""
        return claims_figure(self.checks, Canvas(ax, caption))

    def view(self) -> View:
        return replace(claims_view(self.claims), note=f"Report: {self.report}")


def replicate(
    model: Model,
    pairs: Pairs | None = None,
    prompts: Iterable[str] | None = None,
    *,
    out: PathLike,
    quick: bool = False,
    more_prompts: Iterable[str] | None = None,
    samples: int | Mapping[int, int] = 1,
    supports: int | None = None,
    scorer: Spec | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    client: Client | None = None,
) -> Replication:
    """Run the study on this model, and judge its seven claims. The same call resumes from `out`.

    `more_prompts`, `samples` and `supports` enlarge stage B, and reuse the texts that `out` holds.
    The result's `needs` column says which of them an inconclusive claim lacks.

    Args:
        pairs: By default, the built-in sentiment pairs.
        prompts: By default, the first 24 built-in ones.
        out: An empty folder, for the generations, tables, figures and `report.html`.
        quick: A small grid with shorter texts, which tests the pipeline more than the claims.
        more_prompts: Further prompts for stage B. Those already among `prompts` are skipped.
        samples: The least samples a prompt in stage B. `{1: 8}` gives 8 to only the vectors that
            claim 1 rests on.
        supports: The random supports for each k, for claim 4. By default 3, or 1 if `quick`.
        scorer: What to measure, such as the pairs themselves. A built-in concept has its own.
        client: A Dask client whose workers do the generating.
    """
    adapter = adapt(model)
    pairs = Pairs.builtin("sentiment") if pairs is None else pairs
    texts = builtin_prompts()[:PROMPTS] if prompts is None else as_texts(prompts, "prompt")
    design = Design.of(adapter.n_layers, adapter.d_model, quick)
    size, more = Size.of(design, samples, supports), _new_prompts(more_prompts, texts)
    _check_inputs(adapter, pairs, texts, design, check_count("seed", seed, 0), batch_size)
    encode(adapter, texts + more, room=design.max_new_tokens)
    if scorer is None and pairs.concept not in CONCEPTS:
        raise InputError(
            "These pairs are your own, so say what to measure. Pass scorer=pairs for a judge that "
            "is learned from them, or scorer='vader' for sentiment."
        )
    scorers = as_scorers([str(pairs.concept) if scorer is None else scorer])
    settings = {
        "pairs": digest(
            pairs.positive, pairs.negative, pairs.paired, pairs.groups, pairs.unread_suffix
        ),
        "prompts": digest(texts),
        "quick": bool(quick),
        "scorer": scorers[0].name,
        "seed": int(seed),
    }
    with claimed(out, ModelRecord.of(adapter), settings) as folder:
        run = partial(
            sweep,
            model,
            prompts=texts,
            scorers=scorers,
            max_new_tokens=design.max_new_tokens,
            seed=seed,
            batch_size=batch_size,
            out=folder / "sweep",
            client=client,
        )
        runs = run, partial(run, prompts=texts + more)
        found = _measure(model, pairs, folder, runs, design, size, seed, batch_size)
        claims, checks = judge(found)
        facts = {
            "model": f"{adapter.name or adapter.architecture}, {adapter.dtype}, {adapter.device}",
            "pairs": pairs,
            "prompts": f"{len(texts)}, continued by {design.max_new_tokens} tokens",
            "more prompts in stage B": len(more),
            "least samples a prompt, for claims 1 to 4": ", ".join(map(str, size.samples.values())),
            "random supports for each k": size.supports,
            "grid": "quick, which tests the pipeline more than the claims" if quick else "full",
            "generations": f"{len(found.sweep.generations):,}",
            "scorer": scorers[0].name,
            "seed": seed,
        }
        outputs = folder_of_size(folder, design, size, more)
        write_outputs(outputs, found, claims, checks, facts | {n: version(n) for n in _LIBRARIES})
    return Replication(claims, checks, outputs / REPORT, found)


def _new_prompts(more_prompts: Iterable[str] | None, prompts: list[str]) -> list[str]:
    if more_prompts is None:
        return []
    given, known = as_texts(more_prompts, "prompt"), set(prompts)
    if {*map(is_templated, given)} != {is_templated(prompts[0])}:
        raise InputError("Pass both lists of prompts through chat_prompts, or neither.")
    if not (new := [text for text in dict.fromkeys(given) if text not in known]):
        raise InputError("The run already has all of the further prompts. Give some new ones.")
    return new


def _check_inputs(
    adapter: Adapter,
    pairs: Pairs,
    prompts: list[str],
    design: Design,
    seed: int,
    batch_size: int | None,
) -> None:
    """Raise before the folder is tied to settings that cannot run."""
    split(pairs, pair_readings(adapter, pairs, "last"), np.random.default_rng(seed))
    if len(set(prompts)) < 2:
        raise InputError("Verdicts need intervals over prompts. Give at least two different ones.")
    if batch_size is not None:
        check_count("batch_size", batch_size)


def _measure(
    model: Model,
    pairs: Pairs,
    folder: Path,
    runs: tuple[stages.Sweeper, stages.Sweeper],
    design: Design,
    size: Size,
    seed: int,
    batch_size: int | None,
) -> Findings:
    read = labelled_activations(model, pairs, batch_size=batch_size)
    probed, channels = probe_activations(read, seed), rank_channels(read, pairs)
    # A resumed run takes the stored vectors, since rounding could reorder their coordinates.
    stored = folder / "vectors.safetensors"
    # Strength is the study's here: a fraction of the mean norm at the token that is read.
    write_once(stored, mean_differences(read, pairs, read.read_norms.tolist()).save)
    vectors = load_vectors(stored)
    run_a, run_b = runs
    first = stages.stage_a(run_a, vectors, design)
    grid = summary_at_mean_cost(first)
    chosen = stages.choose(grid, len(design.samples))
    sweeps = [first, *stages.stage_b(run_b, vectors, chosen, design, size, seed)]
    # The folder may also hold a larger run's texts, which are no part of this one.
    manifest = reduce(Manifest.joined, (part.manifest for part in sweeps))
    result = SweepResult([part.rows for part in sweeps], manifest)
    summary = summary_at_mean_cost(result)
    sparse = summary[summary.set_index(["layer", "strength"]).index.isin(chosen)]
    law = retention(result) if sparse["kind"].isin(SPARSE_KINDS).any() else None
    lenses = _lenses(model, vectors)
    return Findings(design, vectors, result, grid, chosen, sparse, law, probed, channels, lenses)


def _lenses(model: Model, vectors: VectorSet) -> dict[int, LensResult]:
    strengths = {scaled_block(b, len(vectors)): size for b, size in _LENS_STRENGTHS.items()}
    return {
        layer: logit_lens(model, vectors[layer].with_strength(strength))
        for layer, strength in strengths.items()
        if vectors[layer].norm
    }
