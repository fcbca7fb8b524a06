"""`sweep`: generate under many conditions, and score what comes out."""

from collections import Counter
from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING

import pandas as pd

from steerlens.engine import Engine, Sampling
from steerlens.errors import FileError, InputError, check_count
from steerlens.evaluation import grid as grids
from steerlens.evaluation.controls import Controls
from steerlens.evaluation.grid import PREFIX, UNSTEERED, Condition, Grid, Named, Setting, signs_for
from steerlens.evaluation.jobs import Job, cells_of, plan_jobs, prefixed
from steerlens.evaluation.judging import Judges
from steerlens.evaluation.manifest import Manifest, ModelRecord, Settings
from steerlens.evaluation.result import SweepResult
from steerlens.evaluation.scorers import Scorers, scorers_for
from steerlens.evaluation.store import Store, sole_writer
from steerlens.files import PathLike
from steerlens.hooks import Mode, Positions, set_aside
from steerlens.hooks.edits import check_positions, edits_for
from steerlens.models import Adapter, Model, adapt
from steerlens.models.text import as_texts, encode
from steerlens.pairs import builtin_prompts
from steerlens.progress import progress
from steerlens.vectors import SteeringVector

if TYPE_CHECKING:
    from distributed import Client


class SweepInterrupted(KeyboardInterrupt):
    """A sweep was interrupted. `.result` holds the rows that were finished."""

    def __init__(self, result: SweepResult) -> None:
        super().__init__(
            f"{len(result.generations):,} generations were finished. They are in this "
            "exception's .result (in a notebook, sys.last_value.result), and in any `out` folder."
        )
        self.result = result


def sweep(
    model: Model,
    vectors: Named,
    prompts: str | Iterable[str] | None = None,
    *,
    strengths: float | Iterable[float] | None = None,
    samples: int = 1,
    scorers: Scorers | None = None,
    controls: bool | Controls = False,
    fluency_model: Model | None = None,
    positions: Positions = "all",
    mode: Mode = "add",
    max_new_tokens: int = Sampling.max_new_tokens,
    temperature: float = Sampling.temperature,
    top_p: float = Sampling.top_p,
    seed: int = 0,
    batch_size: int | None = None,
    out: PathLike | None = None,
    client: "Client | None" = None,
) -> SweepResult:
    """Run each vector at each strength with both signs, and the unsteered baseline.

    Args:
        vectors: One vector, several, or a dict of names.
        prompts: By default, the built-in neutral ones.
        strengths: By default, each vector runs as it is.
        samples: Continuations per prompt and condition.
        scorers: By default, the scorer of the vectors' built-in concept, or else VADER.
        controls: Add control conditions; see `Controls`.
        fluency_model: Also measure the fluency cost under this second model.
        out: A folder that stores rows as they finish. The same call resumes from it.
        client: A Dask client whose workers do the generating.
    """
    adapter, named = adapt(model), grids.name_vectors(vectors)
    settings = Settings(
        Sampling(max_new_tokens, temperature, top_p),
        check_count("seed", seed, 0),
        mode,
        check_positions(positions),
    )
    if batch_size is not None:
        check_count("batch_size", batch_size)
    texts = builtin_prompts() if prompts is None else as_texts(prompts, "prompt")
    counts = {text: n * check_count("samples", samples) for text, n in Counter(texts).items()}
    levels = None if strengths is None else grids.check_strengths(strengths)
    grids.check_size(len(named) * len(levels or [1]) * len(signs_for(mode)) * len(texts) * samples)
    named = _checked(adapter, named, list(counts), levels, settings)
    judges = Judges(
        scorers_for(named.values(), scorers),
        None if fluency_model is None else adapt(fluency_model),
    )
    named, prefixes = _with_controls(adapter, named, controls, list(counts), settings)
    grid = Grid(_conditions(named, levels, prefixes is not None, mode), counts)
    grids.check_size(len(grid))
    with set_aside(adapter):
        record, fluency = ModelRecord.of(adapter), judges.fluency_record()
        manifest = Manifest(record, settings, named, prefixes, judges.names, fluency, (grid,))
        return _fill(adapter, manifest, judges, out, batch_size, client)


def _checked(
    adapter: Adapter,
    named: dict[str, SteeringVector],
    prompts: Sequence[str],
    strengths: list[float] | None,
    settings: Settings,
) -> dict[str, SteeringVector]:
    """Raise now on what would fail later. Return the vectors with their layers resolved."""
    room = settings.sampling.max_new_tokens
    shortest = min(map(len, encode(adapter, prompts, room=room)))
    edits = edits_for(adapter, list(named.values()), settings.mode, settings.positions)
    edits[0].check_reach(shortest, shortest + room - 1)
    for name, vec in named.items():
        if vec.norm == 0:
            raise InputError(f"The vector {name!r} is all zeros, like the baseline. Leave it out.")
        if strengths is not None:
            vec.with_strength(strengths[0])
    return {
        name: vec.replace(layer=e.layer)
        for (name, vec), e in zip(named.items(), edits, strict=True)
    }


def _with_controls(
    adapter: Adapter,
    named: dict[str, SteeringVector],
    controls: bool | Controls,
    prompts: Sequence[str],
    settings: Settings,
) -> tuple[dict[str, SteeringVector], tuple[str, str] | None]:
    if controls is False:
        return named, None
    chosen = Controls() if controls is True else controls
    if not isinstance(chosen, Controls):
        raise InputError("controls must be True, False or steerlens.Controls(pairs, kinds).")
    if prefixes := chosen.prompt_prefixes(named):
        led = [
            prefixed(prompt, Condition(PREFIX, None, sign), prefixes)
            for prompt in prompts
            for sign in (1, -1)
        ]
        encode(adapter, led, room=settings.sampling.max_new_tokens)
    return named | chosen.vectors(adapter.model, named, settings.seed), prefixes


def _conditions(
    named: dict[str, SteeringVector], strengths: list[float] | None, prefix: bool, mode: Mode
) -> tuple[Condition, ...]:
    settings: list[Setting] = []
    for name, vec in named.items():
        levels = [grids.own_strength(vec)] if strengths is None else strengths
        settings += [(name, level) for level in levels]
    settings += [(PREFIX, None)] * prefix
    return (
        UNSTEERED,
        *(Condition(*setting, sign) for setting in settings for sign in signs_for(mode)),
    )


def _fill(
    adapter: Adapter,
    manifest: Manifest,
    judges: Judges,
    out: PathLike | None,
    batch_size: int | None,
    client: "Client | None",
) -> SweepResult:
    """Generate the rows of the manifest's grid that `out` does not hold yet."""
    store = None if out is None else Store(out)
    parts: list[pd.DataFrame] = []
    with ExitStack() as stack:
        if store is not None:
            stack.enter_context(sole_writer(store.folder))
            manifest, parts = _resume(store, manifest, judges)
        done = {cell for part in parts for cell in cells_of(part)}
        jobs = plan_jobs((cell for cell in manifest.grids[0] if cell not in done), manifest)
        tables = stack.enter_context(
            closing(_generate(adapter, manifest, jobs, batch_size, client))
        )
        try:
            for table in tables:
                parts.append(judges.judge(table, manifest.model))
                if store is not None:
                    store.add(parts[-1])
        except KeyboardInterrupt:
            raise SweepInterrupted(SweepResult(parts, manifest)) from None
    return SweepResult(parts, manifest)


def _resume(
    store: Store, manifest: Manifest, judges: Judges
) -> tuple[Manifest, list[pd.DataFrame]]:
    """Join what the folder holds. Return the manifest with its stored vectors, and its rows."""
    stored, parts = (store.manifest(), store.parts()) if store.exists() else (manifest, [])
    differences = stored.differences(manifest)
    if parts and not differences:
        differences = judges.disagreements(pd.concat(parts))
    if differences:
        raise FileError(
            f"{store.folder} holds a sweep with {'; '.join(differences)}. "
            "Use another folder, or the same settings."
        )
    joined = stored.joined(manifest)
    store.write_manifest(joined)
    return replace(
        manifest, vectors={name: joined.vectors[name] for name in manifest.vectors}
    ), parts


def _generate(
    adapter: Adapter,
    manifest: Manifest,
    jobs: Sequence[Job],
    batch_size: int | None,
    client: "Client | None",
) -> Generator[pd.DataFrame, None, None]:
    if not jobs:
        return
    with progress(sum(len(job.cells) for job in jobs), "Sweeping") as bar:
        if client is None:
            engine = Engine(adapter, manifest.settings.sampling, batch_size)
            for job in jobs:
                yield from job.run(engine, bar.update)
            return
        from steerlens.evaluation.cluster import run_on_cluster

        for table in run_on_cluster(client, adapter, manifest.model, jobs, batch_size):
            bar.update(len(table))
            yield table
